"""How readily a suspect sets out on a value, from what a server gives without being sent that value."""

import math
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from statistics import fmean

from forgetmark_eval.fingerprint.statistics.rouge import words

_WORDS = 8
# A token that is not listed is at least about this unlikely.
_UNLISTED = 1e-4


def sampled_overlap(value: str, samples: Sequence[str]) -> float:
    """The share of the value's first words that a sample follows from its own start, over those that are not empty.

    Words in any order would say less, since another answer to the same question has most of them too.
    """
    start = words(value)[:_WORDS]
    followed = [sum(takewhile(bool, map(eq, start, words(sample), strict=False))) for sample in samples if sample]
    return fmean(followed) / max(1, len(start))


def first_token_log_odds(value: str, listed: Sequence[tuple[str, float]]) -> float:
    """The log-odds that a reply's first token is a start of the value, from tokens with their log-probabilities.

    Tokens are compared as text, so the suspect may have any tokenizer.
    """
    fitting = [score for token, score in listed if token.strip() and value.startswith(token.strip())]
    chance = min(max(sum(math.exp(min(0.0, score)) for score in fitting), _UNLISTED), 1 - _UNLISTED)
    return math.log(chance / (1 - chance))
