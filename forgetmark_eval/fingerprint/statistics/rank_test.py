"""The rank test of marked against control scores. Plain functions on arrays."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, stdtrit
from scipy.stats import rankdata

Floats = NDArray[np.float64]
Labels = NDArray[np.bool_]
Strata = NDArray[np.int64]

_EXACT_LIMIT = 400
# Differences below this are rounding, which varies between machines and should not vary the p-value.
_DECIMALS = 3
_SMALLEST = 1e-300


def residuals(scores: Floats, covariates: Floats) -> Floats:
    """What the stored scores (one column a model) leave unexplained. The fit never sees the labels."""
    design = np.column_stack([np.ones(len(scores)), covariates])
    unexplained: Floats = scores - design @ np.linalg.lstsq(design, scores)[0]
    return unexplained.round(_DECIMALS)


def rank_sum_p_value(scores: Floats, marked: Labels, strata: Strata | None = None) -> float:
    """The chance that a random split of the same sizes ranks the marked scores this low or lower.

    This is Wilcoxon's (1945) test: exact, ties included, up to 400 scores, and an upper bound beyond that. Where each
    of several `strata` was split apart, ranks are taken within each and their sums are added, after van Elteren (1960).
    """
    if not np.isfinite(scores).all():
        raise ValueError("Scores must be finite.")
    parts = [part for part in _parts(marked, strata) if marked[part].any() and not marked[part].all()]
    if not parts:
        return 1.0
    # Doubled, the mean ranks of ties are whole numbers.
    ranks = [np.rint(2 * rankdata(scores[part])).astype(np.int64) for part in parts]
    ranks = [own - own.min() for own in ranks]
    unit = max(1, np.gcd.reduce(np.concatenate(ranks)))
    ranks, sizes = [own // unit for own in ranks], [int(marked[part].sum()) for part in parts]
    total = sum(int(own[marked[part]].sum()) for own, part in zip(ranks, parts, strict=True))
    if sum(map(len, ranks)) > _EXACT_LIMIT:
        return chernoff_bound(ranks, sizes, total)
    nulls = [_null_distribution(tuple(np.sort(own).tolist()), size) for own, size in zip(ranks, sizes, strict=True)]
    chances = reduce(lambda so_far, null: np.convolve(so_far[: total + 1], null), nulls)
    return min(1.0, float(chances[: total + 1].sum()))


def _parts(marked: Labels, strata: Strata | None) -> list[Labels]:
    return [np.ones(len(marked), bool)] if strata is None else [strata == stratum for stratum in np.unique(strata)]


class Shift(NamedTuple):
    mean: float
    low: float
    high: float


def mean_shift(scores: Floats, marked: Labels) -> Shift | None:
    """The marked mean minus the control mean, with a 95% interval. None if a half has fewer than two scores.

    The interval is Welch's, with the degrees of freedom of the smaller half, which is Hsu's conservative choice.
    """
    halves = scores[marked], scores[~marked]
    if (smaller := min(map(len, halves))) < 2:
        return None
    mean = float(halves[0].mean() - halves[1].mean())
    reach = float(stdtrit(smaller - 1, 0.975)) * math.sqrt(sum(half.var(ddof=1) / len(half) for half in halves))
    return Shift(*(round(figure, _DECIMALS) + 0.0 for figure in (mean, mean - reach, mean + reach)))


def smallest_p_value(marked: Labels, strata: Strata | None = None) -> float:
    """The p-value when every marked score is below every control."""
    splits = sum(_log_splits(int(part.sum()), int(marked[part].sum())) for part in _parts(marked, strata))
    return max(_SMALLEST, math.exp(-splits))


@lru_cache(maxsize=16)
def _null_distribution(ranks: tuple[int, ...], size: int) -> Floats:
    """P(sum = s) for `size` of the sorted `ranks` drawn without replacement, by counting subsets."""
    lowest = np.cumsum((0, *ranks)).tolist()
    counts = np.zeros((size + 1, sum(ranks[-size:]) + 1))
    counts[0, 0] = 1
    for seen, rank in enumerate(ranks):
        # Visit only subsets that can still reach `size`, and only the sums that they can have.
        for taken in range(min(seen, size - 1), max(0, size - len(ranks) + seen) - 1, -1):
            low, high = lowest[taken], lowest[seen] - lowest[seen - taken] + 1
            counts[taken + 1, low + rank : high + rank] += counts[taken, low:high]
    chances: Floats = counts[size] / math.comb(len(ranks), size)
    return chances


def chernoff_bound(ranks: Sequence[NDArray[np.int64]], sizes: Sequence[int], total: int) -> float:
    """An upper bound on P(sum <= total), where each stratum gives `size` of its ranks.

    For any t >= 0, and any shift a for each stratum, the choices with such a sum number at most
    exp(t * total - sum(a * size)) * prod(1 + exp(a - t * rank)). A poor optimum loosens the bound but cannot break it.
    """
    centred, strata = (
        np.concatenate([own - own.mean() for own in ranks]),
        np.repeat(range(len(ranks)), list(map(len, ranks))),
    )
    expected = sum(size * own.mean() for own, size in zip(ranks, sizes, strict=True))
    spread = max(float(centred.std()), 1.0)
    values, limit = centred / spread, (total - expected) / spread

    def log_count(point: Floats) -> tuple[float, Floats]:
        shifts, tilt = point[:-1], point[-1]
        exponents = shifts[strata] - tilt * values
        shares = expit(exponents)
        value = np.logaddexp(0, exponents).sum() - shifts @ sizes + tilt * limit
        return float(value), np.append(np.bincount(strata, shares) - sizes, limit - shares @ values)

    bounds = [*[(None, None)] * len(ranks), (0, 1e4)]
    best = minimize(log_count, np.append(np.zeros(len(ranks)), 0.1), jac=True, bounds=bounds)
    splits = sum(map(_log_splits, map(len, ranks), sizes, strict=True))
    return max(_SMALLEST, math.exp(min(0.0, log_count(best.x)[0] - splits)))


def _log_splits(count: int, size: int) -> float:
    return math.log(math.comb(count, size))
