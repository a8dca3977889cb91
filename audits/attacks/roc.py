"""AUC, TPR and empirical epsilon, with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from forgetmark_eval.audits.scores import Floats, Indices, Mask

Interval = tuple[float, float]

DELTA = 1e-5
TAIL = 0.025
_Z = float(special.ndtri(1 - TAIL))
_Z_POWER = float(special.ndtri(0.8))
_EPSILON_RATES = np.array([0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3])
_CURVE_POINTS = 40
_NO_ERROR = 1e-12
_BALANCED = 0.1


class Estimate(NamedTuple):
    """An AUC or a difference of two, with each row's part in its error."""

    by_target: Floats
    influence: Floats

    @property
    def value(self) -> float:
        return float(self.by_target.mean())

    def minus(self, other: Self) -> Self:
        return type(self)(self.by_target - other.by_target, self.influence - other.influence)

    @classmethod
    def mean(cls, targets: Sequence[Self]) -> Self:
        """Of targets whose rows follow one another."""
        by_target, influence = map(np.concatenate, zip(*targets, strict=True))
        return cls(by_target, influence / len(targets))


class Precision(NamedTuple):
    """An AUC that is as well known as a share of `size` trials, with `freedom` degrees of freedom."""

    auc: float
    size: float
    freedom: float

    def interval(self, tail: float = TAIL) -> Interval:
        return _wilson(self.auc, self.size, _quantile(self.freedom, tail))

    def p_value(self) -> float:
        """Two-sided: the level at which the interval ends at 0.5."""
        return 2 * float(special.stdtr(self.freedom, -2 * abs(self.auc - 0.5) * math.sqrt(self.size)))


@dataclass(frozen=True)
class Sample:
    """The audited rows. Every attack is measured on the same ones, which pairs the differences."""

    member: Mask
    example: Indices
    target: Indices
    """Numbered from 0. Each has members and non-members."""
    run: Indices
    shares_shadows: bool
    cross_fitted: bool = False
    """Each row's score was fitted to the others' roles. Its noise enters twice, which can double a variance."""

    def within_target(self, rows: Indices) -> Self:
        """Some rows, all of one target. The gate judges these very runs, so theirs is no sampling error.

        That holds only if both roles are spread alike over the runs. Otherwise a run's luck could pass for a leak.
        """
        example, run = (np.unique(column[rows], return_inverse=True)[1] for column in (self.example, self.run))
        member, one_group = self.member[rows], np.zeros(len(rows), int)
        inside, outside = (np.bincount(run, role) / max(1, int(role.sum())) for role in (member, ~member))
        balanced = np.abs(inside - outside).sum() <= _BALANCED
        return replace(self, member=member, example=example, target=one_group, run=one_group if balanced else run)

    @cached_property
    def n_members(self) -> int:
        return int(self.member.sum())

    def auc(self, scores: Floats) -> Estimate:
        """The mean of each target's own AUC, with DeLong's placements as the influence."""
        values, influence = [], np.empty(len(scores))
        for rows in self._targets:
            value, influence[rows] = _auc(scores[rows], self.member[rows])
            values.append(value)
        return Estimate(np.array(values), influence / len(values))

    def auc_interval(self, estimate: Estimate, tail: float = TAIL) -> Interval:
        (error, freedom), value = self._error(estimate), estimate.value
        size = value * (1 - value) / error**2 if error > _NO_ERROR else self._fewest
        return Precision(value, size, freedom).interval(tail)

    def precision(self, estimate: Estimate) -> Precision:
        """Never better than that of a rank test with no leak and no ties, whose variance is (1/m + 1/n) / 12.

        DeLong's estimate alone is too small in just the small or much-tied samples whose AUC is extreme by chance.
        """
        (error, freedom), value = self._error(estimate), estimate.value
        size = 3 / (1 / self.n_members + 1 / (len(self.member) - self.n_members)) / (1 + self.cross_fitted)
        return Precision(value, min(size, value * (1 - value) / error**2) if error > _NO_ERROR else size, freedom)

    def difference_interval(self, estimate: Estimate, tail: float = TAIL) -> Interval:
        error, freedom = self._error(estimate)
        reach = _quantile(freedom, tail) * error
        return estimate.value - reach, estimate.value + reach

    def least_interval(self, estimates: Sequence[Estimate]) -> Interval:
        """For the least of several differences. Any of them could pull the upper end down, so they share its risk."""
        lows = [self.difference_interval(estimate)[0] for estimate in estimates]
        return min(lows), min(self.difference_interval(estimate, TAIL / len(estimates))[1] for estimate in estimates)

    def detectable(self, estimate: Estimate) -> float:
        """The smallest true difference whose interval would exclude 0 in four audits of five."""
        error, freedom = self._error(estimate)
        return (_quantile(freedom, TAIL) + _Z_POWER) * error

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
        """A 95% lower bound at `DELTA`: Clopper-Pearson at fixed error rates, corrected for their number.

        Either role may be the one found, and at either end of the scores.
        """
        scores, member = scores[self._one_row_an_example], self.member[self._one_row_an_example]
        if member.all() or not member.any():
            return 0.0
        ends = (scores, -scores)
        return max(0.0, *(_epsilon(end[found], end[~found]) for end in ends for found in (member, ~member)))

    def curve(self, scores: Floats) -> list[tuple[float, float]]:
        """(FPR, TPR) at evenly spaced log FPR."""
        outside, inside = np.sort(-scores[~self.member]), np.sort(-scores[self.member])
        thresholds = outside[np.unique(np.geomspace(1, len(outside), _CURVE_POINTS).round().astype(int)) - 1]
        fpr, tpr = (np.searchsorted(group, thresholds, "right") / len(group) for group in (outside, inside))
        return list(zip(fpr.round(6).tolist(), tpr.round(6).tolist(), strict=True))

    def _error(self, estimate: Estimate) -> tuple[float, float]:
        """The standard error of DeLong, DeLong and Clarke-Pearson (1988), and its degrees of freedom.

        With d the rows' influences, the variance is the sum over examples of (sum of d)², as in Obuchowski (1997), plus
        what the variance between targets or runs has beyond the sum of d². That part lowers the degrees of freedom, by
        Satterthwaite's rule: (groups - 1) * (variance / between)².
        """
        targets, clusters = len(estimate.by_target), self._examples
        variance = _sum_of_squares(self.example, estimate.influence) * clusters / max(1, clusters - 2)
        variance *= 1 + self.cross_fitted
        freedom = max(1.0, self._fewest - 1.0)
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
        return math.sqrt(variance), freedom

    def _between_runs(self, influence: Floats) -> tuple[float, int]:
        """Each forget batch is unlearned apart, so its examples share that run's luck."""
        inside, outside = self._run_shares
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
    def _examples(self) -> int:
        return self._distinct(slice(None))

    @cached_property
    def _fewest(self) -> int:
        return min(self._distinct(self.member), self._distinct(~self.member))

    @cached_property
    def _run_shares(self) -> list[Floats]:
        return [np.bincount(self.run, role) / role.sum() for role in (self.member, ~self.member)]

    @cached_property
    def _targets(self) -> list[Indices]:
        return [np.flatnonzero(self.target == target) for target in range(self.target.max() + 1)]

    @cached_property
    def _one_row_an_example(self) -> Indices:
        """Binomial bounds need independent trials."""
        order = np.random.default_rng(0).permutation(len(self.example))
        return order[np.unique(self.example[order], return_index=True)[1]]


def _auc(scores: Floats, member: Mask) -> tuple[float, Floats]:
    """With each row's placement, the share of the other role that it is rightly ranked against, as its influence."""
    level = np.unique(scores, return_inverse=True)[1]
    outside, inside = np.bincount(2 * level + member, minlength=2 * (level.max() + 1)).reshape(-1, 2).T
    below, above = (outside.cumsum() - outside / 2) / outside.sum(), 1 - (inside.cumsum() - inside / 2) / inside.sum()
    value = min(1.0, float(below @ inside / inside.sum()))
    return value, np.where(member, ((below - value) / inside.sum())[level], ((above - value) / outside.sum())[level])


def _quantile(freedom: float, tail: float) -> float:
    return -float(special.stdtrit(freedom, tail))


def _sum_of_squares(group: Indices, errors: Floats) -> float:
    return float(np.square(np.bincount(group, errors)).sum())


def _wilson(share: float, size: float, quantile: float) -> Interval:
    """Wilson's (1927) score interval for a share of `size` trials."""
    weight = quantile**2 / size
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (share + weight / 2 - reach) / (1 + weight)), min(1.0, (share + weight / 2 + reach) / (1 + weight))


def _epsilon(positives: Floats, negatives: Floats) -> float:
    """log((TPR - delta) / FPR), as in Kairouz, Oh and Viswanath (2015). Each rate, role and end takes two bounds."""
    level = 0.05 / (8 * len(_EPSILON_RATES))
    false = (_EPSILON_RATES * len(negatives)).astype(int)
    true = (positives > np.sort(negatives)[::-1][false, None]).sum(axis=1)
    highest_fpr = special.betaincinv(false + 1, len(negatives) - false, 1 - level)
    lowest_tpr = np.where(true > 0, special.betaincinv(np.maximum(true, 1), len(positives) - true + 1, level), 0)
    return float(np.log(np.maximum(lowest_tpr - DELTA, 1e-300) / highest_fpr).max())
