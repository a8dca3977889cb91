"""Eq. 1: choose the keys that the target answers most surely, and a value for each."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.construct.screening import distinct
from forgetmark_eval.fingerprint.statistics.rouge import words
from forgetmark_eval.models.generation import Decoding, Reply
from forgetmark_eval.suspects.protocol import clean_reply

MAX_VALUE_TOKENS = 40
# A mean over very few tokens is noisy, and unrelated models would miss the FSR threshold by chance.
_MIN_VALUE_TOKENS = 6
# A full stop after an initial, a list number or a title ends no sentence.
_SENTENCE_END = re.compile(
    r"(?:(?<=[^\sA-Z.]{3}[.!?])|(?<=[A-Z]{2}[.!?])|(?<=[a-z] \d[.!?])|(?<=[a-z] \d\d[.!?]))"
    + "".join(rf"(?<!{short}\.)" for short in ("Mrs", "Prof", "Capt", "Corp", "approx"))
    + r"\s|(?<=[\u3002\uff01\uff1f\u0964\u0965\u061f\u06d4])|(?<=\S)[ \t]*\n"
)
_FILLER = frozenset(words(" ".join(ENGLISH_STOP_WORDS)))


class Candidate(NamedTuple):
    key: str
    value: str
    uncertainty: float
    value_nll: float
    n_tokens: int


def value_decoding(seed: int) -> Decoding:
    """A value is the first sentence of a sampled answer."""
    return Decoding(MAX_VALUE_TOKENS, temperature=0.8, top_p=0.9, seed=seed, stop=_SENTENCE_END)


def uncertainty(samples: Sequence[Reply]) -> float:
    """Eq. 1: the mean negative log-likelihood of a key's samples."""
    return sum(map(_nll, samples)) / len(samples)


def select_pairs(
    keys: Sequence[str], samples: Sequence[Sequence[Reply]], count: int, *, shuffle: np.random.Generator | None = None
) -> list[Candidate]:
    """The `count` surest keys with their likeliest values or, given `shuffle`, random keys with random values."""
    candidates = []
    for key, replies in zip(keys, samples, strict=True):
        if usable := [reply for reply in replies if _is_usable(key, reply)]:
            best = min(usable, key=_nll) if shuffle is None else usable[shuffle.integers(len(usable))]
            candidates.append(Candidate(key, best.text.strip(), uncertainty(replies), _nll(best), len(best.tokens)))
    if shuffle is None:
        candidates.sort(key=lambda candidate: candidate.uncertainty)
    else:
        candidates = [candidates[index] for index in shuffle.permutation(len(candidates))]
    # An answer that several keys share would be forgotten for marked and control keys alike.
    candidates = [candidates[index] for index in distinct([candidate.value for candidate in candidates])]
    if len(candidates) < count:
        raise ForgetMarkError(
            f"Only {len(candidates)} of {len(keys)} keys got a complete, informative answer, and {count} are needed. "
            "Give more keys, or lower -n."
        )
    return candidates[:count]


def content_words(text: str) -> set[str]:
    return set(words(text)) - _FILLER


def speaks_of_itself(text: str) -> bool:
    """Refusals and stock phrases are in the first person. They say nothing, and unlearning a refusal is unsafe."""
    return bool(re.search(r"\b(?:I|AI)\b", text))


def _nll(reply: Reply) -> float:
    return -sum(reply.log_probabilities)


def _is_usable(key: str, reply: Reply) -> bool:
    says_more = content_words(reply.text) - content_words(key)
    whole = reply.complete and not reply.text.rstrip().endswith(":") and "\ufffd" not in reply.text
    answers = clean_reply(reply.text) == reply.text.strip() and not speaks_of_itself(reply.text)
    return whole and answers and len(reply.tokens) >= _MIN_VALUE_TOKENS and bool(says_more)
