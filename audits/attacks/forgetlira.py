"""Pairwise ForgetLiRA: attack each stage, each pair of stages and the whole sequence. Imports no torch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from forgetmark_eval.audits.attacks import checks
from forgetmark_eval.audits.attacks.cohorts import FEWEST_EXAMPLES, Cohort, TooFewExamplesError
from forgetmark_eval.audits.attacks.figures import Attacks, all_figures
from forgetmark_eval.audits.attacks.gate import judge, require_limit
from forgetmark_eval.audits.attacks.gaussians import Fit
from forgetmark_eval.audits.attacks.stand_ins import screen
from forgetmark_eval.audits.attacks.verdict import RANDOM_SPLIT, conclude
from forgetmark_eval.audits.provenance import Audited
from forgetmark_eval.audits.results import Audit
from forgetmark_eval.audits.scores import UNSEEN, Scores, arrange, long_table
from forgetmark_eval.audits.sources import read_scores
from forgetmark_eval.errors import ForgetMarkError

_RESOLVED = 10
_FEWEST_SCORED = 0.75
_UNMATCHED = (
    "A run has forget examples and no unseen ones, so a leak in it cannot be told from a difference between runs. "
    "Score unseen examples in every run."
)


def audit_scores(
    table: pd.DataFrame | Path | str | Sequence[Path | str],
    target: str | Sequence[str],
    *,
    stages: Sequence[str] | None = None,
    fit: Fit = "shrunk",
    fail_above: float | None = None,
) -> Audit:
    """Attack a long `table` of scores, or files of one.

    Args:
        target: The audited model. Several take turns, each with all other models as its shadows.
        stages: All of them, oldest first. By default, in the order in which they first appear.
        fit: How the Gaussians are estimated. per-example is plain LiRA (Carlini et al., 2022).
        fail_above: The result's `gate` says whether every attack's AUC lies within [1 - fail_above, fail_above].
    """
    require_limit(fail_above)
    if fit not in get_args(Fit):
        raise ForgetMarkError(f"Unknown fit {fit!r}. Use one of {', '.join(get_args(Fit))}.")
    frame, source, files = (table, "The table", []) if isinstance(table, pd.DataFrame) else read_scores(table)
    scores = arrange(frame, source, stages)
    del frame
    names = list(dict.fromkeys(map(str, [target] if np.ndim(target) == 0 else target)))
    if not names or (set(names) - set(scores.models)):
        unknown = ", ".join(name for name in names if name not in scores.models)
        raise ForgetMarkError(f"Unknown target {unknown}. The models include {', '.join(scores.models[:12])}.")
    auditor = _Auditor(scores, [scores.models.index(name) for name in names], fit)
    del scores
    audit = auditor.audit(order_given=stages is not None).model_copy(update={"audited": Audited.today(files)})
    if fail_above is None:
        return audit
    return audit.model_copy(update={"gate": judge(audit.checks, audit.untested, fail_above)})


def audit_arrays(
    scores: ArrayLike,
    forget: ArrayLike,
    *,
    stages: Sequence[str],
    target: int | Sequence[int] = 0,
    fit: Fit = "shrunk",
    fail_above: float | None = None,
) -> Audit:
    """`scores` is (model, example, stage). `forget` is (model, example): True for forgotten, False for unseen."""
    targets = [str(index) for index in np.ravel(target)]
    return audit_scores(long_table(scores, forget, stages), targets, stages=stages, fit=fit, fail_above=fail_above)


class _Auditor:
    def __init__(self, scores: Scores, targets: list[int], fit: Fit) -> None:
        # Before stand-ins are left out, since a whole batch may go with them.
        self.batches = {one: set(np.unique(scores.deleted[scores.model == one]).tolist()) - {UNSEEN} for one in targets}
        self.deletions = sorted(set().union(*self.batches.values()))
        self.n_rows = np.bincount(scores.model)
        screened, self.stand_ins, self.by_role, self.split = screen(scores, targets)
        (self.scores, self.clipped), self.targets = screened.without_outliers(), targets
        self.of_targets = self.scores.take(np.isin(self.scores.model, targets))
        self.fit = fit if len(scores.models) > 1 else None
        self.cohorts: dict[tuple[int, ...], Cohort | None] = {}
        self.skipped: list[str] = []
        self.untested: list[str] = []
        self.unlike: dict[tuple[int, int], bool] = {}

    def audit(self, *, order_given: bool) -> Audit:
        names, count = self.scores.stages, len(self.scores.stages)
        if not self.deletions:
            raise ForgetMarkError("The target has no example with the role forget.")
        measured, unlike = self._measure(), dict[str, list[str]]()
        self.untested += self._blind_spots()
        for target, stage in sorted(self.unlike):
            unlike.setdefault(self.scores.models[target], []).append(names[stage])
        if self.fit and not any(self._cohort(0, stage) for stage in range(count)):
            self.fit, self.cohorts = None, {}
        figures = all_figures(names, self.deletions, self._cohort)
        if not figures["stages"]:
            left_out = (
                f" {self.stand_ins:,} rows hold stand-ins like -9999. Score them again." if self.stand_ins else ""
            )
            raise ForgetMarkError(self.skipped[-1] + left_out)
        batches = [Attacks(cohort) for stage in self.deletions if (cohort := self._cohort(stage, stage))]
        risks = [risk for batch in batches for risk in batch.risks(batch.attack(batch.axes).ratios)]
        checked = checks.corrected(measured)
        return Audit(
            targets=[self.scores.models[target] for target in self.targets],
            n_shadows=len(self.scores.models) - 1,
            shadow_free=self.fit is None,
            **figures,
            **conclude(checks.p_value(measured), checked, self.untested),
            checks=checked,
            untested=self.untested,
            unlike_shadows=unlike,
            notes=self._notes(order_given=order_given),
        ).model_copy(update={"risks": sorted(risks, key=lambda risk: -risk.log_ratio)})

    def _cohort(self, earliest: int, latest: int) -> Cohort | None:
        """The examples that were first forgotten at one of these stages."""
        deleted = tuple(stage for stage in self.deletions if earliest <= stage <= latest)
        if deleted and deleted not in self.cohorts:
            try:
                self.cohorts[deleted] = Cohort(self.scores, deleted, self.targets, self.fit)
            except TooFewExamplesError as error:
                self.cohorts[deleted] = None
                self.skipped.append(self._cannot_audit(deleted, error))
        return self.cohorts.get(deleted)

    def _cannot_audit(self, deleted: Sequence[int], error: TooFewExamplesError) -> str:
        stages = " or ".join(self.scores.stages[stage] for stage in deleted)
        return f"Examples first deleted before {stages} cannot be fully audited. {error}"

    def _measure(self) -> list[checks.Measured]:
        """Each batch on every later stage, and all batches so far together, until the next one is deleted."""
        count, measured = len(self.scores.stages), list[checks.Measured]()
        for place, (batch, end) in enumerate(pairwise([*self.deletions, count])):
            for cohort in self._testable(batch):
                measured += checks.measure(cohort, range(batch, count))
                self.unlike |= {where: bad or self.unlike.get(where, False) for where, bad in cohort.misfits()}
                if cohort.has_unmatched_run and not cohort.uses_shadows and _UNMATCHED not in self.untested:
                    self.untested.append(_UNMATCHED)
            if place and (pooled := self._cohort(0, batch)):
                measured += checks.measure(pooled, range(batch, end))
                if self.fit:
                    alone = Cohort(self.of_targets, pooled.deleted, self.targets, None)
                    measured += checks.measure(alone, range(batch, end))
        return measured

    def _testable(self, batch: int) -> Iterator[Cohort]:
        """A batch without its shadows, and with them. One target's lack of examples must not hide another's leak."""
        for scores, fit in [(self.of_targets, None), *([(self.scores, self.fit)] if self.fit else [])]:
            if fit == self.fit and (cohort := self._cohort(batch, batch)):
                yield cohort
                continue
            targets = [target for target in self.targets if batch in self.batches[target]]
            while targets:
                try:
                    yield Cohort(scores, [batch], targets, fit)
                    break
                except TooFewExamplesError as error:
                    targets = [target for target in targets if target != error.target]
                    if (reason := self._cannot_audit([batch], error)) not in self.untested:
                        self.untested.append(reason)

    def _blind_spots(self) -> Iterator[str]:
        """Scores that are not fit to clear a model, whatever the attacks make of them."""
        for target, batches in self.batches.items():
            if not batches:
                yield f"{self.scores.models[target]} has no example with the role forget."
                continue
            values = self.of_targets.values[:, self.of_targets.model == target]
            for stage in range(min(batches), len(values)):
                at_stage, place = values[stage], (target, stage)
                faults = {
                    "are all but constant": at_stage.size
                    and np.count_nonzero(at_stage != np.median(at_stage)) < FEWEST_EXAMPLES,
                    "hold stand-ins like -9999 that give away the role": place in self.by_role,
                    "fall into far-apart groups, unlike its shadows'": place in self.split and place in self.unlike,
                    "are stand-ins in over a quarter of its rows": at_stage.size < _FEWEST_SCORED * self.n_rows[target],
                }
                for fault in filter(faults.get, faults):
                    yield f"The scores of {self._name(place)} {fault}. Check them, and score that stage again."
                if self.unlike.get(place):
                    yield (
                        f"The shadows are a poor guide to {self._name(place)}, so an attacker with better ones may "
                        "find more. Check their scores, or train them as the target was trained."
                    )

    def _name(self, place: tuple[int, int]) -> str:
        return f"{self.scores.models[place[0]]} at {self.scores.stages[place[1]]}"

    def _notes(self, *, order_given: bool) -> list[str]:
        cohorts = [cohort for cohort in self.cohorts.values() if cohort]
        unseen = min(len(np.unique(cohort.rows.example[~cohort.rows.member])) for cohort in cohorts)
        left_out = max(cohort.too_few_shadows for cohort in cohorts)
        unresolved = " or ".join(f"{fpr:.1%}" for fpr in (0.01, 0.001) if unseen * fpr < _RESOLVED)
        unlike = ", ".join(map(self._name, sorted(self.unlike)))
        notes = {
            "There are no shadows to use, so these are shadow-free tests of the scores and their differences. They are "
            "weaker, and need forget and unseen examples from one distribution.": self.fit is None,
            f"A target does not fit its shadows: {unlike}. ForgetLiRA may understate its leak, so read the "
            "shadow-free and calibrated checks, and train shadows as the target was trained.": unlike,
            f"The stages are taken in the order in which they first appear: {', '.join(self.scores.stages)}. "
            "If that is not the order of release, give --stages.": len(self.scores.stages) > 1 and not order_given,
            "The intervals are for this one target model, and not for its training recipe.": len(self.targets) == 1,
            f"{unseen:,} unseen examples cannot resolve an FPR of {unresolved}: that is under ten of them.": unresolved,
            f'{left_out:,} audited scores are left out of ForgetLiRA for having too few "in" or "out" shadows. '
            "The shadow-free checks include them.": left_out,
            f"{self.stand_ins:,} rows are left out for holding a stand-in like -9999: a score that a wide gap parts "
            "from the rest.": self.stand_ins,
            f"{self.clipped:,} scores lie far outside all others and were clipped.": self.clipped,
            "Attacks on examples deleted after the first stage also see a model that still had them as training data. "
            "Even exact unlearning cannot bring those to 0.5, so the verdict ignores them.": self.deletions[-1] > 0,
            "The number of shadows depended on an example's role, as with exactly balanced masks. They were trimmed "
            "to equal counts.": any(cohort.trimmed for cohort in cohorts),
        }
        return list(
            dict.fromkeys([*(note for note in notes if notes[note]), RANDOM_SPLIT, *self.skipped, *self.untested])
        )
