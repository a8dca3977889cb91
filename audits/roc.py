"""AUC, TPR and empirical epsilon, with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from forgetmark_eval.audits.scores import Floats, Indices, Mask

Interval = tuple[float, float]

DELTA = 1e-5
_TAIL = 0.025
_Z = float(special.ndtri(1 - _TAIL))
_Z_POWER = float(special.ndtri(0.8))
_EPSILON_RATES = np.array([0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3])
_CURVE_POINTS = 40


class Estimate(NamedTuple):
    """An AUC or a difference of two, with each row's part in its error."""

    by_target: Floats
    influence: Floats

    @property
    def value(self) -> float:
        return float(self.by_target.mean())

    def minus(self, other: Self) -> Self:
        return type(self)(self.by_target - other.by_target, self.influence - other.influence)


@dataclass(frozen=True)
class Sample:
    """The audited rows. Every attack is measured on the same ones, which pairs the differences."""

    member: Mask
    example: Indices
    target: Indices
    """Numbered from 0. Each has members and non-members."""
    run: Indices
    shares_shadows: bool

    def auc(self, scores: Floats) -> Estimate:
        """The mean of each target's own AUC, with DeLong's placements as the influence."""
        values, influence = [], np.empty(len(scores))
        for inside, outside in self._groups:
            above = _share_below(scores[inside], scores[outside])
            values.append(above.mean())
            influence[inside] = (above - values[-1]) / len(inside)
            influence[outside] = (1 - _share_below(scores[outside], scores[inside]) - values[-1]) / len(outside)
        return Estimate(np.array(values), influence / len(values))

    def auc_interval(self, estimate: Estimate) -> Interval:
        error, quantile = self._error(estimate)
        value, fewest = estimate.value, min(self._distinct(self.member), self._distinct(~self.member))
        return _wilson(value, value * (1 - value) / error**2 if error > 1e-12 else fewest, quantile)

    def difference_interval(self, estimate: Estimate) -> Interval:
        error, quantile = self._error(estimate)
        return estimate.value - quantile * error, estimate.value + quantile * error

    def least_interval(self, estimates: Sequence[Estimate]) -> Interval:
        """For the least of several differences. Any of them could pull the upper end down, so they share its risk."""
        lows = [self.difference_interval(estimate)[0] for estimate in estimates]
        errors = [self._error(estimate, _TAIL / len(estimates)) for estimate in estimates]
        return min(lows), min(e.value + math.prod(error) for e, error in zip(estimates, errors, strict=True))

    def detectable(self, estimate: Estimate) -> float:
        """The smallest true difference whose interval would exclude 0 in four audits of five."""
        error, quantile = self._error(estimate)
        return (quantile + _Z_POWER) * error

    def tpr(self, scores: Floats, fpr: float) -> tuple[float, Interval] | tuple[None, None]:
        """None if `fpr` is less than one non-member. The interval counts the doubt about the threshold too."""
        outside, inside = np.sort(scores[~self.member])[::-1], scores[self.member]
        if self._distinct(~self.member) * fpr < 1:
            return None, None
        threshold = outside[int(fpr * len(outside))]
        rate, (low, high) = self._rate(scores > threshold, self.member)
        _, doubt = self._rate(scores > threshold, ~self.member, about=fpr)
        strict, lenient = ((inside > outside[min(int(f * len(outside)), len(outside) - 1)]).mean() for f in doubt)
        return rate, (
            max(0.0, rate - math.hypot(rate - low, rate - strict)),
            min(1.0, rate + math.hypot(high - rate, lenient - rate)),
        )

    def epsilon(self, scores: Floats) -> float:
        """A 95% lower bound at `DELTA`: Clopper-Pearson at fixed error rates, corrected for their number."""
        scores, member = scores[self._one_row_an_example], self.member[self._one_row_an_example]
        if member.all() or not member.any():
            return 0.0
        return max(0.0, _epsilon(scores[member], scores[~member]), _epsilon(-scores[~member], -scores[member]))

    def curve(self, scores: Floats) -> list[tuple[float, float]]:
        """(FPR, TPR) at evenly spaced log FPR."""
        outside, inside = np.sort(-scores[~self.member]), np.sort(-scores[self.member])
        thresholds = outside[np.unique(np.geomspace(1, len(outside), _CURVE_POINTS).round().astype(int)) - 1]
        fpr, tpr = (np.searchsorted(group, thresholds, "right") / len(group) for group in (outside, inside))
        return list(zip(fpr.round(6).tolist(), tpr.round(6).tolist(), strict=True))

    def _error(self, estimate: Estimate, tail: float = _TAIL) -> tuple[float, float]:
        """The standard error, clustered by example and by target or run, and the quantile that goes with it."""
        targets, clusters = len(estimate.by_target), self._distinct(slice(None))
        variance = _sum_of_squares(self.example, estimate.influence) * clusters / max(1, clusters - 2)
        freedom = max(1.0, min(self._distinct(self.member), self._distinct(~self.member)) - 1.0)
        if targets > 1:
            # When targets are each other's shadows, the noise of two models enters twice: once in each role.
            variance *= 2 if self.shares_shadows else 1
            between, groups = float(estimate.by_target.var(ddof=1)) / targets, targets
            freedom = min(freedom, targets - 1)
        else:
            between, groups = self._between_runs(estimate.influence)
        if between > 0:
            variance += max(0.0, between - float(estimate.influence @ estimate.influence))
            freedom = min(freedom, (groups - 1) * max(1.0, variance / between) ** 2)
        return math.sqrt(variance), float(special.stdtrit(freedom, 1 - tail))

    def _between_runs(self, influence: Floats) -> tuple[float, int]:
        """Each forget batch is unlearned apart, so its examples share that run's luck."""
        inside, outside = (np.bincount(self.run, role) / role.sum() for role in (self.member, ~self.member))
        if (runs := int(np.count_nonzero(inside))) < 2:
            return 0.0, 1
        # Where unseen examples crowd into few runs, those runs' luck is unknown, and is taken to be like the others'.
        spread = (np.bincount(self.run, influence * self.member)[inside > 0] / inside[inside > 0]).var(ddof=1)
        unmatched = np.square((outside - inside).clip(min=0)).sum()
        return _sum_of_squares(self.run, influence) * runs / (runs - 1) + float(spread * unmatched), runs

    def _rate(self, flagged: Mask, rows: Mask, about: float | None = None) -> tuple[float, Interval]:
        rate, count = float(flagged[rows].mean()), int(rows.sum())
        errors = (flagged[rows] - rate) / count
        variance = max(_sum_of_squares(group[rows], errors) for group in (self.example, self.target, self.run))
        size = min(count, rate * (1 - rate) / variance) if variance else self._distinct(rows)
        return rate, _wilson(rate if about is None else about, size, _Z)

    def _distinct(self, rows: Mask | slice) -> int:
        return int(np.count_nonzero(np.bincount(self.example[rows])))

    @cached_property
    def _groups(self) -> list[tuple[Indices, Indices]]:
        own = [np.flatnonzero(self.target == target) for target in range(self.target.max() + 1)]
        return [(rows[self.member[rows]], rows[~self.member[rows]]) for rows in own]

    @cached_property
    def _one_row_an_example(self) -> Indices:
        """Binomial bounds need independent trials."""
        order = np.random.default_rng(0).permutation(len(self.example))
        return order[np.unique(self.example[order], return_index=True)[1]]


def _share_below(scores: Floats, others: Floats) -> Floats:
    others, order, shares = np.sort(others), scores.argsort(), np.empty(len(scores))
    shares[order] = others.searchsorted(scores[order], "left") + others.searchsorted(scores[order], "right")
    return shares / (2 * len(others))


def _sum_of_squares(group: Indices, errors: Floats) -> float:
    return float(np.square(np.bincount(group, errors)).sum())


def _wilson(share: float, size: float, quantile: float) -> Interval:
    weight = quantile**2 / size
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (share + weight / 2 - reach) / (1 + weight)), min(1.0, (share + weight / 2 + reach) / (1 + weight))


def _epsilon(positives: Floats, negatives: Floats) -> float:
    level = 0.05 / (4 * len(_EPSILON_RATES))
    false = (_EPSILON_RATES * len(negatives)).astype(int)
    true = (positives > np.sort(negatives)[::-1][false, None]).sum(axis=1)
    highest_fpr = special.betaincinv(false + 1, len(negatives) - false, 1 - level)
    lowest_tpr = np.where(true > 0, special.betaincinv(np.maximum(true, 1), len(positives) - true + 1, level), 0)
    return float(np.log(np.maximum(lowest_tpr - DELTA, 1e-300) / highest_fpr).max())
