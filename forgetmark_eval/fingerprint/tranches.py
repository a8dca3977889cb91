"""A fingerprint in parts that are spent one at a time, and the tests that may be made on them."""

from itertools import combinations_with_replacement
from typing import Annotated, Self

from pydantic import Field, model_validator

from forgetmark_eval.fingerprint.options import MAX_PAIRS
from forgetmark_eval.schema import Record

Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
MAX_TRANCHES = 8
_FEWEST_MARKED = 16


class Tranche(Record):
    """Its pairs are at hand if it has its `nonce`. Evidence has only the `digest` of one that it withholds."""

    size: int = Field(ge=2, le=2 * MAX_PAIRS, multiple_of=2)
    """Marked pairs and controls together."""
    nonce: Hash | None = None
    digest: Hash | None = None

    @model_validator(mode="after")
    def _held_or_withheld(self) -> Self:
        if (self.nonce is None) == (self.digest is None):
            raise ValueError("a tranche has either a nonce or a digest")
        return self


class AllowedTest(Record):
    """A test on some consecutive tranches, which are numbered from 1. Its share of alpha is its part of all weights."""

    first: int = Field(ge=1, le=MAX_TRANCHES)
    last: int = Field(ge=1, le=MAX_TRANCHES)
    weight: int = Field(ge=1, le=10**6)

    @property
    def tranches(self) -> range:
        return range(self.first, self.last + 1)


def tranche_sizes(n: int) -> list[int]:
    """For `n` marked pairs. The first, which is spent most often, is the smallest."""
    count = max(1, min(MAX_TRANCHES, n // _FEWEST_MARKED))
    return [2 * ((n + place) // count) for place in range(count)]


def allowed_tests(count: int) -> list[AllowedTest]:
    """Every run of consecutive tranches, so that any reserve can be tested without what was spent.

    All of them together need the most power, for a faint mark. One alone has the fewest splits, and so comes next.
    """
    weights = {1: 2, count: 2 * count}
    runs = combinations_with_replacement(range(1, count + 1), 2)
    return [AllowedTest(first=first, last=last, weight=weights.get(last - first + 1, 1)) for first, last in runs]
