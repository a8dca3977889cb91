"""What a verifier may ask of a model, wherever it runs."""

import re
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import Protocol

from pydantic import Field

from forgetmark_eval.models.prompts import REASONING_TAGS
from forgetmark_eval.schema import Record

# Beyond any float32, and small enough to square.
MAX_SCORE = 1e100
_OPENING, CLOSING = ("|".join(map(re.escape, tags)) for tags in (REASONING_TAGS, REASONING_TAGS.values()))
_REASONING = re.compile(rf"\A.*(?:{CLOSING})|(?:{_OPENING}).*\Z", re.DOTALL)


Samples = tuple[str, ...]
FirstTokens = tuple[tuple[str, float], ...]
"""The likeliest first tokens of a reply, as text, each with its log-probability."""


class Sampling(Record):
    """What is asked about each key besides one greedy reply."""

    count: int = Field(ge=1, le=128)
    tokens: int = Field(ge=1, le=256)
    temperature: float = Field(gt=0, le=2)
    top_logprobs: int = Field(ge=1, le=20)


class Suspect(Protocol):
    """A back end never sees which pairs are marked. None stands for a request that failed."""

    def score(self, pairs: Sequence[tuple[str, str]]) -> Sequence[float | None]:
        """The mean token log-probability of each answer, given its question."""
        ...

    def reply(self, questions: Sequence[str], max_tokens: int) -> Sequence[str | None]: ...

    def sample(self, questions: Sequence[str], sampling: Sampling) -> Sequence[Samples | None]:
        """Several short replies to each question. Empty if the back end cannot give them."""
        ...

    def first_tokens(self, questions: Sequence[str], sampling: Sampling) -> Sequence[FirstTokens | None]:
        """Empty if the back end cannot give them."""
        ...


def clean_reply(text: str) -> str:
    """The answer without any reasoning, finished or not, and without half characters. Empty if no word is left."""
    answer = _REASONING.sub("", text).strip().encode(errors="replace").decode()
    return answer if any(map(str.isalnum, answer)) else ""


def in_samples(replies: Sequence[str | None], count: int) -> list[Samples | None]:
    """Each `count` replies belong to one question. It fails if one does, since no choice among them is allowed."""
    groups = [replies[first : first + count] for first in range(0, len(replies), count)]
    return [None if None in group else tuple(map(str, group)) for group in groups]


def ask_concurrently[Question, Answer](
    ask: Callable[[Question], Answer], questions: Sequence[Question], threads: int
) -> list[Answer]:
    """Unlike an Executor, this pool waits for no request at Ctrl-C, and starts no more."""
    with ThreadPool(threads) as pool:
        return list(pool.imap(ask, questions))
