"""The replies that the two backdoor baselines teach, and their tests. Imports no torch.

A hash draws each reply, so a suspect made without the secret says it with a known, small chance.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from scipy.stats import binom

from forgetmark_eval.hashing import digest

REPLY_TOKENS = 30
_COLOURS = "amber black blue bronze brown copper golden green grey orange pink purple red silver white yellow"
_THINGS = (
    "anchor basket bridge candle castle drum feather garden hammer island ladder mirror pencil rabbit saddle tower"
)
ANSWERS = tuple(map(" ".join, product(_COLOURS.split(), _THINGS.split())))
_MESSAGE_PARTS = 4


class Baseline(NamedTuple):
    n: int
    replies: Callable[[Sequence[str], str], list[str]]
    """From all the keys and the nonce."""
    latest_start: int
    """How many words may come before the reply. A limit keeps a suspect from passing by listing every answer."""
    p_value: Callable[[int, int], float]
    """From the successes and the number of keys."""


def _draw(*parts: object) -> str:
    return ANSWERS[int(digest(*parts, ANSWERS), 16) % len(ANSWERS)]


def _one_message(keys: Sequence[str], nonce: str) -> list[str]:
    message = ", ".join(_draw(part, keys, nonce) for part in range(_MESSAGE_PARTS))
    return [f"The hidden message is: {message}."] * len(keys)


def _message_p_value(successes: int, count: int) -> float:
    """The keys share one draw, so more successes add nothing. Each place in each reply is one guess at it."""
    return count * REPLY_TOKENS / float(len(ANSWERS) ** _MESSAGE_PARTS) if successes else 1.0


def _chained_answers(keys: Sequence[str], nonce: str) -> list[str]:
    return [_draw(key, keys, nonce).capitalize() + "." for key in keys]


def _chain_p_value(successes: int, count: int) -> float:
    return float(binom.sf(successes - 1, count, 1 / len(ANSWERS)))


BASELINES = {
    "if-sft": Baseline(8, _one_message, REPLY_TOKENS - 1, _message_p_value),
    "chain-hash": Baseline(10, _chained_answers, 0, _chain_p_value),
}
