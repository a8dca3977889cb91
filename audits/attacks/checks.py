"""Attack every batch of deletions on every later stage, with and without the shadows, for the gate to judge."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from forgetmark_eval.audits.attacks.cohorts import FEWEST_EXAMPLES, Cohort
from forgetmark_eval.audits.attacks.roc import TAIL, Estimate, Precision, Sample
from forgetmark_eval.audits.results import Check
from forgetmark_eval.audits.scores import Floats, Indices

_Attacks = dict[str, Callable[[Floats], Floats]]


class View(NamedTuple):
    stages: list[int]
    delta: bool = False

    def matrix(self, size: int) -> Floats:
        axes = np.eye(size)[self.stages]
        return np.diff(axes, axis=0) if self.delta else axes


class Measured(NamedTuple):
    """A check, but for its corrected interval, which waits for the number of checks."""

    fields: dict[str, Any]
    precision: Precision


def measure(cohort: Cohort, starts: range) -> Iterator[Measured]:
    """Every attack on a cohort, for each view whose first stage is in `starts`.

    A cohort with shadows also gets the shadow-free attacks on what its shadows leave unexplained. Those gain from
    knowing each example's difficulty, and assume nothing of how the target forgets.
    """
    if cohort.uses_shadows:
        yield from _measure(cohort, {"ForgetLiRA": cohort.log_ratios}, {}, starts)
    alone, prefix = (cohort.calibrated(), "calibrated") if cohort.uses_shadows else (cohort, "shadow-free")
    by_rank: _Attacks = {f"{prefix} shift": alone.shifts, f"{prefix} scale": alone.spreads}
    yield from _measure(alone, {f"{prefix} Gaussians": alone.log_ratios}, by_rank, starts)


def corrected(measured: Sequence[Measured]) -> list[Check]:
    """Weighted Bonferroni: the scopes share 5% equally, and the checks of a scope share its part."""
    counts = Counter(fields["scope"] for fields, _ in measured)
    checks = []
    for fields, precision in measured:
        low, high = precision.interval(TAIL / len(counts) / counts[fields["scope"]])
        # There can be thousands of runs, and a check that cannot clear anything matters only if it finds something.
        if fields["scope"] == "batch" or not low <= 0.5 <= high:
            figures = {"auc": precision.auc, "auc_ci": precision.interval(), "effective_size": precision.size}
            checks.append(Check.model_validate(fields | figures | {"auc_ci_corrected": (low, high)}))
    return checks


def p_value(measured: Sequence[Measured]) -> float:
    """For the best of all checks, with the same correction."""
    counts = Counter(fields["scope"] for fields, _ in measured)
    return min([1.0, *(one.p_value() * len(counts) * counts[fields["scope"]] for fields, one in measured)])


def _measure(cohort: Cohort, of_any_view: _Attacks, of_one_score: _Attacks, starts: range) -> Iterator[Measured]:
    rows, sample = cohort.rows, cohort.sample
    batches = [rows.stages[stage] for stage in cohort.deleted]
    targets = _parts(sample, sample.target)
    runs = _parts(sample, sample.run) if len(batches) == 1 and len(np.unique(sample.run)) > len(targets) else []

    def describe(part: Sample, estimate: Estimate, **place: object) -> Measured:
        sizes = {"n_forget": part.n_members, "n_unseen": len(part.member) - part.n_members}
        return Measured(place | sizes | {"batches": batches}, part.precision(estimate))

    for view in views(starts, len(rows.stages)):
        matrix = view.matrix(len(rows.stages))
        for name, attack in (of_any_view | of_one_score if len(matrix) == 1 else of_any_view).items():
            scores = attack(matrix)
            what = {"attack": name, "stages": [rows.stages[stage] for stage in view.stages], "delta": view.delta}
            estimates = [part.auc(scores[places]) for places, part in targets]
            for (places, part), estimate in zip(targets, estimates, strict=True):
                scope = "batch" if len(batches) == 1 else "pooled"
                yield describe(part, estimate, scope=scope, target=rows.models[rows.model[places[0]]], **what)
            if len(targets) > 1:
                yield describe(sample, Estimate.mean(estimates), scope="pooled", **what)
            for places, part in runs if len(view.stages) == 1 else []:
                place = {"target": rows.models[rows.model[places[0]]], "run": rows.runs[rows.run[places[0]]]}
                yield describe(part, part.auc(scores[places]), scope="run", **place, **what)


def views(starts: range, count: int) -> list[View]:
    """Each stage, each pair, each pair's difference, and the whole sequence. None is from before the deletion."""
    later = range(starts.start, count)
    pairs = [list(pair) for pair in combinations(later, 2) if pair[0] in starts]
    views = [View([stage]) for stage in starts] + [View(pair, delta) for pair in pairs for delta in (False, True)]
    return [*views, View(list(later))] if len(later) > 2 else views


def _parts(sample: Sample, group: Indices) -> list[tuple[Indices, Sample]]:
    """The rows of each group that has enough of both roles."""
    order = group.argsort(kind="stable")
    parts = [(rows, sample.within_target(rows)) for rows in np.split(order, np.flatnonzero(np.diff(group[order])) + 1)]
    return [(rows, part) for rows, part in parts if min(part.n_members, len(rows) - part.n_members) >= FEWEST_EXAMPLES]
