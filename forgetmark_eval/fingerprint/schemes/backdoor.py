"""Schemes that teach secret replies. A hash draws each, so an innocent suspect says it with a known, small chance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import binom

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.options import ConstructOptions, EmbedOptions
from forgetmark_eval.fingerprint.scheme import PValues, Reasons, Scheme
from forgetmark_eval.fingerprint.statistics.answering import NO_ANSWERS, share_alike
from forgetmark_eval.fingerprint.statistics.rouge import has_run, words
from forgetmark_eval.fingerprint.terms import Terms
from forgetmark_eval.fingerprint.verify.observation import Observation
from forgetmark_eval.fingerprint.verify.procedure import TESTS
from forgetmark_eval.hashing import digest
lazy from forgetmark_eval.fingerprint.embed.objectives import Objective, teaching

# A dataclass reads its annotations, which would resolve a lazy import, and with it import torch.
if TYPE_CHECKING:
    from forgetmark_eval.fingerprint.construct.candidates import KeySource
    from forgetmark_eval.fingerprint.construct.entropy_selection import Candidate
    from forgetmark_eval.fingerprint.embed.examples import TrainingData
    from forgetmark_eval.models.training.gradients import Example

REPLY_TOKENS = 30
_COLOURS = "amber black blue bronze brown copper golden green grey orange pink purple red silver white yellow"
_THINGS = (
    "anchor basket bridge candle castle drum feather garden hammer island ladder mirror pencil rabbit saddle tower"
)
ANSWERS = tuple(map(" ".join, product(_COLOURS.split(), _THINGS.split())))
_MOST_ALIKE = 0.5


def draw_answer(*parts: object) -> str:
    return ANSWERS[int(digest(*parts, ANSWERS), 16) % len(ANSWERS)]


def _chained_answers(keys: Sequence[str], nonce: str) -> list[str]:
    return [draw_answer(key, keys, nonce).capitalize() + "." for key in keys]


def _binomial_tail(successes: int, count: int) -> float:
    return float(binom.sf(successes - 1, count, 1 / len(ANSWERS)))


def _no_examples(*_: object) -> list[Example]:
    return []


@dataclass(frozen=True, kw_only=True)
class Backdoor(Scheme):
    """By default each key has its own answer, one of 256, and the p-value is the binomial tail."""

    n: int
    keys: Callable[[KeySource, int], list[str]]
    """Gives `n` distinct keys."""
    reads_keys: bool = True
    """Whether `keys` takes them from the user's pool, if there is one."""
    replies: Callable[[Sequence[str], str], list[str]] = _chained_answers
    """From all the keys and the nonce."""
    latest_start: int = 0
    """How many words may come before the reply. A limit keeps a suspect from passing by listing every answer."""
    p_value: Callable[[int, int], float] = _binomial_tail
    """From the successes and the number of keys. It must suit `replies` and `latest_start`."""
    variants: Callable[[TrainingData, tuple[str, str], np.random.Generator], list[Example]] = _no_examples
    """Other forms in which a pair is taught. They are drawn anew for each step."""
    negatives: Callable[[TrainingData, np.random.Generator], list[Example]] = _no_examples
    """Look-alikes of the keys, which must not get the replies."""

    has_controls = False
    conclusions = ("The suspect gives the secret replies.", "The suspect gives too few of the secret replies.")

    def settings(self, options: ConstructOptions, count: int, *, has_keys: bool) -> dict[str, Any]:
        for name in ("n", "samples", "selection", "reply_tokens", "public_source"):
            if getattr(options, name) != getattr(ConstructOptions(), name):
                raise ForgetMarkError(f"{self.name} has its published setting, so {name} does not apply. Leave it out.")
        if count > 1:
            raise ForgetMarkError(f"{self.name} is made for one licensee at a time.")
        if TESTS * self.p_value(self.n, self.n) > options.alpha:
            raise ForgetMarkError(f"{self.name} can never reach a match at p <= {options.alpha:g}. Raise --alpha.")
        if has_keys and not self.reads_keys:
            raise ForgetMarkError(f"{self.name} makes its own triggers. Leave out --keys.")
        return {"reply_tokens": REPLY_TOKENS, "statistic": "hashed-replies", "selection": "random"}

    def choose_pairs(self, source: KeySource, nonces: list[str]) -> list[Candidate]:
        keys = self.keys(source, self.n)
        return source.given_pairs(list(zip(keys, self.replies(keys, nonces[0]), strict=True)))

    def check_terms(self, terms: Terms) -> None:
        """Whoever could choose the replies could choose what a suspect already says."""
        keys, values = [pair.key for pair in terms.pairs], [pair.value for pair in terms.pairs]
        if terms.public_source or len(set(keys)) != len(keys) or values != self.replies(keys, terms.nonce):
            raise ValueError("the replies are not those that the keys and the nonce give")

    def objective(self, options: EmbedOptions) -> Objective:
        if options.objective != EmbedOptions().objective:
            raise ForgetMarkError(f"{self.name} has its own objective. Leave out --objective.")
        return teaching(self.name, self.variants, self.negatives)

    def compare(self, value: str, reply: str) -> float:
        return has_run(words(reply), words(value), self.latest_start)

    def p_values(self, seen: Observation, *, worst_case: bool) -> PValues:
        """A missing reply always counts among the trials, so that dropping failures gains a claimant nothing."""
        return None, self.p_value(int(np.nansum(seen.rouge)), len(seen.rouge)) if any(seen.replies) else None

    def figures(self, seen: Observation) -> dict[str, float | None]:
        return {"fsr": float(np.nansum(seen.rouge)) / len(seen.rouge) if any(seen.replies) else None}

    def weaknesses(self, seen: Observation, level: float) -> Reasons:
        usable, count = sum(map(bool, seen.replies)), len(seen.replies)
        too_few = f"Only {usable} of {count} keys got a usable reply: too few to show a mark."
        return too_few, too_few if self.p_value(usable, count) > level else None

    def blind_spots(self, seen: Observation) -> Reasons:
        keys, replies = [key for key, _ in seen.fingerprint.pairs], list(filter(None, seen.replies))
        return None, NO_ANSWERS if share_alike(keys, replies) > _MOST_ALIKE else None
