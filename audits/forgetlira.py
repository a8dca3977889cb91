"""Pairwise ForgetLiRA: attack each stage, each pair of stages and the whole sequence. Imports no torch."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from forgetmark_eval.audits.cohorts import Cohort, TooFewExamplesError
from forgetmark_eval.audits.gaussians import Fit
from forgetmark_eval.audits.results import Audit, Histogram, JointResult, PairResult, Plots, Result, Risk
from forgetmark_eval.audits.roc import Estimate
from forgetmark_eval.audits.scores import UNSEEN, Floats, Scores, arrange, long_table
from forgetmark_eval.audits.sources import read_scores
from forgetmark_eval.errors import ForgetMarkError

_RESOLVED = 10
_BINS = 40


def audit_scores(
    table: pd.DataFrame | Path | str | Sequence[Path | str], target: str | Sequence[str], *, fit: Fit = "shrunk"
) -> Audit:
    """Audit a long table, or files of one. Several targets take turns, each with all other models as its shadows."""
    if fit not in get_args(Fit):
        raise ForgetMarkError(f"Unknown fit {fit!r}. Use one of {', '.join(get_args(Fit))}.")
    scores = arrange(table) if isinstance(table, pd.DataFrame) else arrange(*read_scores(table))
    names = list(dict.fromkeys(map(str, [target] if np.ndim(target) == 0 else target)))
    if not names or (set(names) - set(scores.models)):
        unknown = ", ".join(name for name in names if name not in scores.models)
        raise ForgetMarkError(f"Unknown target {unknown}. The models include {', '.join(scores.models[:12])}.")
    return _Auditor(scores, [scores.models.index(name) for name in names], fit).audit()


def audit_arrays(
    scores: ArrayLike, forget: ArrayLike, *, stages: Sequence[str], target: int | Sequence[int] = 0, fit: Fit = "shrunk"
) -> Audit:
    """`scores` is (model, example, stage). `forget` is (model, example): True for forgotten, False for unseen."""
    return audit_scores(long_table(scores, forget, stages), [str(index) for index in np.ravel(target)], fit=fit)


class _Attacks:
    """Attacks on one cohort."""

    def __init__(self, cohort: Cohort) -> None:
        self.cohort, self.sample, self.axes = cohort, cohort.sample, np.eye(len(cohort.rows.stages))

    @cached_property
    def singles(self) -> list[tuple[Floats, Estimate]]:
        ratios = [self.cohort.log_ratios(axis[None]) for axis in self.axes]
        return [(own, self.sample.auc(own)) for own in ratios]

    def measure(self, ratios: Floats, view: Floats) -> dict[str, Any]:
        sample, auc = self.sample, self.sample.auc(ratios)
        (loose, loose_ci), (strict, strict_ci) = sample.tpr(ratios, 0.01), sample.tpr(ratios, 0.001)
        return {
            "auc": auc.value,
            "auc_ci": sample.auc_interval(auc),
            "tpr_at_1pct_fpr": loose,
            "tpr_at_1pct_fpr_ci": loose_ci,
            "tpr_at_0_1pct_fpr": strict,
            "tpr_at_0_1pct_fpr_ci": strict_ci,
            "epsilon_lower_bound": sample.epsilon(ratios),
            "raw_auc": sample.auc(view[0] @ self.cohort.rows.values).value if len(view) == 1 else None,
            "n_forget": int(sample.member.sum()),
            "n_unseen": int((~sample.member).sum()),
            "n_too_few_shadows": self.cohort.too_few_shadows,
        }

    def joint(self, stages: list[int]) -> tuple[Floats, dict[str, Any]]:
        sample, ratios = self.sample, self.cohort.log_ratios(self.axes[stages])
        auc = sample.auc(ratios)
        leads = [auc.minus(self.singles[stage][1]) for stage in stages]
        excess = min(leads, key=lambda lead: lead.value)
        gain = auc.minus(sample.auc(np.sum([self.singles[stage][0] for stage in stages], axis=0)))
        return ratios, self.measure(ratios, self.axes[stages]) | {
            "before_deletion": bool(self.cohort.rows.deleted.max() > stages[0]),
            "excess": excess.value,
            "excess_ci": sample.least_interval(leads),
            "detectable_excess": sample.detectable(excess),
            "gain_over_sum": gain.value,
            "gain_over_sum_ci": sample.difference_interval(gain),
        }

    def histogram(self, view: Floats) -> Histogram:
        deltas, member = view[0] @ self.cohort.rows.values, self.sample.member
        edges = np.histogram_bin_edges(deltas, _BINS)
        forget, unseen = (np.histogram(deltas[role], edges)[0].tolist() for role in (member, ~member))
        return Histogram(edges=edges.tolist(), forget=forget, unseen=unseen)

    def risks(self, ratios: Floats) -> list[Risk]:
        rows, unseen = self.cohort.rows.take(self.sample.member), np.sort(ratios[~self.sample.member])
        own = ratios[self.sample.member]
        columns = (rows.model, rows.run, rows.example, own, 1 - np.searchsorted(unseen, own) / len(unseen))
        return [
            Risk(rows.models[model], rows.runs[run], rows.examples[example], ratio, fpr)
            for model, run, example, ratio, fpr in zip(*(column.tolist() for column in columns), strict=True)
        ]


class _Auditor:
    def __init__(self, scores: Scores, targets: list[int], fit: Fit) -> None:
        (self.scores, self.clipped), self.targets = scores.without_outliers(), targets
        self.fit = fit if len(scores.models) > 1 else None
        self.deletions = sorted(set(np.unique(scores.deleted[np.isin(scores.model, targets)]).tolist()) - {UNSEEN})
        self.cohorts: dict[tuple[int, ...], _Attacks | None] = {}
        self.skipped: list[str] = []
        self.plots = Plots()

    def audit(self) -> Audit:
        names, count = self.scores.stages, len(self.scores.stages)
        stages = {}
        for stage, name in enumerate(names):
            if attacks := self._cohort(0, stage):
                ratios = attacks.singles[stage][0]
                stages[name] = Result(**attacks.measure(ratios, attacks.axes[[stage]]))
                self.plots.curves[name] = {name: attacks.sample.curve(ratios)}
        if not stages:
            raise ForgetMarkError(
                self.skipped[0] if self.skipped else "The target has no example with the role forget."
            )
        pairs = [
            self._pair(attacks, first, second, cohort)
            for first, second in combinations(range(count), 2)
            for cohort, attacks in (("both", self._cohort(0, first)), ("second", self._cohort(first + 1, second)))
            if attacks
        ]
        sequences, risks = [], []
        for stage in self.deletions:
            if attacks := self._cohort(stage, stage):
                ratios, figures = attacks.joint(list(range(count)))
                sequences.append(JointResult(cohort=names[stage], **figures))
                risks += attacks.risks(ratios)
        return Audit(
            targets=[self.scores.models[target] for target in self.targets],
            n_shadows=len(self.scores.models) - 1,
            shadow_free=self.fit is None,
            stages=stages,
            pairs=pairs,
            sequences=sequences if count > 1 else [],
            notes=self._notes(),
            plots=self.plots,
        ).model_copy(update={"risks": sorted(risks, key=lambda risk: -risk.log_ratio)})

    def _cohort(self, earliest: int, latest: int) -> _Attacks | None:
        """The examples that were first forgotten at one of these stages."""
        deleted = tuple(stage for stage in self.deletions if earliest <= stage <= latest)
        if deleted and deleted not in self.cohorts:
            try:
                self.cohorts[deleted] = _Attacks(Cohort(self.scores, deleted, self.targets, self.fit))
            except TooFewExamplesError as error:
                self.cohorts[deleted] = None
                stages = " or ".join(self.scores.stages[stage] for stage in deleted)
                self.skipped.append(f"Examples first deleted before {stages} cannot be audited. {error}")
        return self.cohorts.get(deleted)

    def _pair(self, attacks: _Attacks, first: int, second: int, cohort: str) -> PairResult:
        ratios, figures = attacks.joint([first, second])
        view = attacks.axes[[second]] - attacks.axes[[first]]
        delta = Result(**attacks.measure(attacks.cohort.log_ratios(view), view))
        figures |= {"from": self.scores.stages[first], "to": self.scores.stages[second]}
        pair = PairResult(cohort=cohort, delta=delta, **figures)
        attacked = {pair.first: attacks.singles[first][0], pair.to: attacks.singles[second][0], pair.name: ratios}
        self.plots.curves[pair.name] = {name: attacks.sample.curve(own) for name, own in attacked.items()}
        self.plots.deltas[pair.name] = attacks.histogram(view)
        return pair

    def _notes(self) -> list[str]:
        cohorts = [attacks.cohort for attacks in self.cohorts.values() if attacks]
        unseen = min(len(np.unique(cohort.rows.example[~cohort.rows.member])) for cohort in cohorts)
        left_out = max(cohort.too_few_shadows for cohort in cohorts)
        unresolved = " or ".join(f"{fpr:.1%}" for fpr in (0.01, 0.001) if unseen * fpr < _RESOLVED)
        notes = {
            "There are no shadows, so these are shadow-free tests of the scores and their differences. A third of the "
            "examples calibrated them. They are weaker, and need forget and unseen examples from one distribution.": (
                self.fit is None
            ),
            "The intervals are for this one target model, and not for its training recipe.": len(self.targets) == 1,
            f"{unseen:,} unseen examples cannot resolve an FPR of {unresolved}: that is under ten of them.": unresolved,
            f'{left_out:,} audited scores are left out for having too few "in" or "out" shadows.': left_out,
            f"{self.clipped:,} scores lie far outside all others and were clipped. Look for stand-ins like -9999.": (
                self.clipped
            ),
            "Attacks on examples deleted after the first stage also see a model that still had them as training data. "
            "Even exact unlearning cannot bring those to 0.5, so --fail-above ignores them.": self.deletions[-1] > 0,
            "A run has forget examples and no unseen ones, so a difference between runs can look like a leak. "
            "Score unseen examples in every run.": any(cohort.has_unmatched_run for cohort in cohorts),
            "The number of shadows depended on an example's role, as with exactly balanced masks. They were trimmed "
            "to equal counts.": any(cohort.trimmed for cohort in cohorts),
        }
        return [note for note, applies in notes.items() if applies] + self.skipped
