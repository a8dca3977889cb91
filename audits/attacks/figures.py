"""The figures of an attack on each stage, each pair of stages and the whole sequence."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from itertools import combinations
from typing import Any, NamedTuple, Protocol

import numpy as np

from forgetmark_eval.audits.attacks.roc import Estimate, Sample
from forgetmark_eval.audits.results import Histogram, JointResult, PairResult, Plots, Result, Risk
from forgetmark_eval.audits.scores import Floats, Scores

_BINS = 40
_SURE_TAIL = 0.0005


class Attacked(Hashable, Protocol):
    """A cohort of forgotten examples with the unseen ones. A view has one row for each combination of stages."""

    rows: Scores
    sample: Sample
    too_few_shadows: int

    def log_ratios(self, view: Floats) -> Floats: ...

    def shifts(self, view: Floats) -> Floats: ...


class _Attack(NamedTuple):
    ratios: Floats
    auc: Estimate
    reversed: bool


class Attacks:
    """Attacks on one cohort."""

    def __init__(self, cohort: Attacked) -> None:
        self.cohort, self.sample, self.axes = cohort, cohort.sample, np.eye(len(cohort.rows.stages))

    @cached_property
    def singles(self) -> list[_Attack]:
        return [self.attack(axis[None]) for axis in self.axes]

    def attack(self, view: Floats) -> _Attack:
        """An attacker whose guesses are surely wrong more often than right guesses the opposite."""
        ratios = self.cohort.log_ratios(view)
        auc = self.sample.auc(ratios)
        if not self.sample.cross_fitted and self.sample.precision(auc).interval(_SURE_TAIL)[1] < 0.5:
            return _Attack(-ratios, self.sample.auc(-ratios), reversed=True)
        return _Attack(ratios, auc, reversed=False)

    def measure(self, attack: _Attack, view: Floats) -> dict[str, Any]:
        sample, ratios, auc = self.sample, attack.ratios, attack.auc
        (loose, loose_ci), (strict, strict_ci) = sample.tpr(ratios, 0.01), sample.tpr(ratios, 0.001)
        # The bound on epsilon needs independent trials, which scores that are fitted to one another are not.
        return {
            "auc": auc.value,
            "auc_ci": sample.auc_interval(auc),
            "tpr_at_1pct_fpr": loose,
            "tpr_at_1pct_fpr_ci": loose_ci,
            "tpr_at_0_1pct_fpr": strict,
            "tpr_at_0_1pct_fpr_ci": strict_ci,
            "epsilon_lower_bound": sample.epsilon(self.cohort.shifts(view[-1:]) if sample.cross_fitted else ratios),
            "raw_auc": sample.auc(self.cohort.shifts(view)).value if len(view) == 1 else None,
            "n_forget": int(sample.member.sum()),
            "n_unseen": int((~sample.member).sum()),
            "n_too_few_shadows": self.cohort.too_few_shadows,
            "reversed": attack.reversed,
        }

    def joint(self, stages: list[int]) -> tuple[Floats, dict[str, Any]]:
        sample, attack = self.sample, self.attack(self.axes[stages])
        leads = [attack.auc.minus(self.singles[stage].auc) for stage in stages]
        excess = min(leads, key=lambda lead: lead.value)
        summed = sample.auc(np.sum([self.singles[stage].ratios for stage in stages], axis=0))
        return attack.ratios, self.measure(attack, self.axes[stages]) | {
            "before_deletion": bool(self.cohort.rows.deleted.max() > stages[0]),
            "excess": excess.value,
            "excess_ci": sample.least_interval(leads),
            "detectable_excess": sample.detectable(excess),
            "gain_over_sum": attack.auc.value - summed.value,
        }

    def histogram(self, view: Floats) -> Histogram:
        deltas, member = self.cohort.shifts(view), self.sample.member
        edges = np.histogram_bin_edges(deltas, _BINS)
        forget, unseen = (np.histogram(deltas[role], edges)[0].tolist() for role in (member, ~member))
        return Histogram(edges=edges.tolist(), forget=forget, unseen=unseen)

    def risks(self, ratios: Floats) -> list[Risk]:
        rows, unseen = self.cohort.rows.take(self.sample.member), np.sort(ratios[~self.sample.member])
        of_members = ratios[self.sample.member]
        fprs = 1 - np.searchsorted(unseen, of_members) / len(unseen)
        columns = (rows.model, rows.run, rows.example, of_members, fprs, rows.deleted)
        return [
            Risk(
                rows.models[model],
                rows.runs[run],
                rows.examples[example],
                ratio,
                fpr,
                rows.stages[stage],
                rows.runs[run],
            )
            for model, run, example, ratio, fpr, stage in zip(*(column.tolist() for column in columns), strict=True)
        ]


def all_figures(
    names: Sequence[str], deletions: Sequence[int], between: Callable[[int, int], Attacked | None]
) -> dict[str, Any]:
    """The `stages`, `pairs`, `sequences` and `plots` of an audit.

    `between(earliest, latest)` gives the examples that were first forgotten at those stages, if there are enough.
    """
    stages, plots, every, attacks_on = {}, Plots(), list(range(len(names))), cache(Attacks)

    def cohort(earliest: int, latest: int) -> Attacks | None:
        return attacks_on(found) if (found := between(earliest, latest)) else None

    for stage, name in enumerate(names):
        if attacks := cohort(0, stage):
            stages[name] = Result(**attacks.measure(attacks.singles[stage], attacks.axes[[stage]]))
            plots.curves[name] = {name: attacks.sample.curve(attacks.singles[stage].ratios)}
    pairs = [
        _pair(attacks, first, second, kind, plots)
        for first, second in combinations(every, 2)
        for kind, attacks in (("both", cohort(0, first)), ("second", cohort(first + 1, second)))
        if attacks
    ]
    sequences = [
        JointResult(cohort=names[stage], **attacks.joint(every)[1])
        for stage in deletions
        if len(names) > 1 and (attacks := cohort(stage, stage))
    ]
    return {"stages": stages, "pairs": pairs, "sequences": sequences, "plots": plots}


def _pair(attacks: Attacks, first: int, second: int, cohort: str, plots: Plots) -> PairResult:
    (ratios, figures), names = attacks.joint([first, second]), attacks.cohort.rows.stages
    view = attacks.axes[[second]] - attacks.axes[[first]]
    delta = Result(**attacks.measure(attacks.attack(view), view))
    figures |= {"from": names[first], "to": names[second]}
    pair = PairResult(cohort=cohort, delta=delta, **figures)
    attacked = {names[stage]: attacks.singles[stage].ratios for stage in (first, second)} | {pair.name: ratios}
    plots.curves[pair.name] = {name: attacks.sample.curve(ranks) for name, ranks in attacked.items()}
    plots.deltas[pair.name] = attacks.histogram(view)
    return pair
