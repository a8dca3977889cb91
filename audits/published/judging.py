"""From what the models predict to the audit of their releases. Imports no torch."""

from collections.abc import Mapping
from functools import cache
from itertools import pairwise

import numpy as np

from forgetmark_eval.audits.attacks import checks
from forgetmark_eval.audits.attacks.cohorts import FEWEST_EXAMPLES
from forgetmark_eval.audits.attacks.figures import Attacks, all_figures
from forgetmark_eval.audits.attacks.gate import judge
from forgetmark_eval.audits.attacks.one_run import judge_canaries
from forgetmark_eval.audits.attacks.verdict import LEVEL, RANDOM_SPLIT, conclude
from forgetmark_eval.audits.published.cohorts import FittedCohort
from forgetmark_eval.audits.published.control import control, style, subjects
from forgetmark_eval.audits.published.pool import Pool
from forgetmark_eval.audits.published.scores import Readings, Scorer, Tokens
from forgetmark_eval.audits.results import Audit, Check, Control, Gate, Result, Risk
from forgetmark_eval.audits.scores import UNSEEN, Scores

BEFORE = "before deletion"
_SURELY_DIFFERENT = 0.01
# A fit to fewer deleted records than this is mostly noise.
_FEWEST_TO_FIT = 20
_BLIND = (
    "The attacks see no trace of these records even in the model from before the deletion. Check that the records and "
    "the prompt are those that it was trained on, and give a reference model or more records."
)
_UNCONFIRMED = " This holds if the two files are a random split of one pool. If in doubt, confirm it with --retrained."


class Judge:
    def __init__(
        self, pool: Pool, tokens: Tokens, stages: Mapping[str, Readings], references: Mapping[str, Readings]
    ) -> None:
        """`stages` has the releases in order, after the model from `BEFORE` if there is one."""
        self.pool, self.names, self.first = pool, list(stages), int(BEFORE in stages)
        self.scorer, self.references = Scorer(tokens, [*stages.values()], [*references.values()]), references
        deleted = np.where(pool.batch == UNSEEN, UNSEEN, pool.batch + self.first)
        values = np.array([self.scorer.of_stage(stage)[:, 0] for stage in range(len(stages))])
        zeros, each = np.zeros(len(deleted), int), np.arange(len(deleted))
        self.scores = Scores(self.names, ["releases"], [""], [*map(str, each)], zeros, zeros, each, deleted, values)
        self.deletions = np.unique(deleted[deleted != UNSEEN]).tolist()
        self.cohort = cache(lambda batches: FittedCohort(self.scores, self.scorer, batches))

    def audit(self, *, fail_above: float | None, by_coins: bool) -> Audit:
        """With `by_coins`, the records are canaries."""
        tested, untested = self._plan()
        measured = [one for cohort, starts in tested for one in cohort.measure(starts)]
        p_value = min(1.0, len(tested) * min(cohort.p_value(starts) for cohort, starts in tested))
        canaries = None
        if by_coins:
            ((cohort, starts),) = tested
            canaries = judge_canaries(cohort.lead_scores(starts), cohort.rows.member)
            p_value = min(1.0, 2 * p_value, 2 * canaries.p_value)
        if not self._reacts():
            untested.append("A release gives all records the same scores, which no working model does. Check it.")
        before = self._before() if self.first else None
        if before and before.auc_ci[0] <= 0.5:
            untested.append(_BLIND)
        checked = checks.corrected(measured)
        conclusion, gate = conclude(p_value, checked, untested), fail_above and judge(checked, untested, fail_above)
        if conclusion["verdict"] == "leak" and not (by_coins or "retrained" in self.references):
            conclusion["reason"] += _UNCONFIRMED
        blind, reason = self._control(checked, by_coins=by_coins)
        if reason:
            conclusion |= {"verdict": "inconclusive", "auc_ruled_out": None, "reason": reason}
            gate = fail_above and Gate(limit=fail_above, outcome="undecided", reason=reason)
        figures = all_figures(self.names, self.deletions, self._between)
        return Audit(
            **conclusion,
            **figures,
            targets=self.scores.models,
            n_shadows=0,
            shadow_free=True,
            checks=checked,
            untested=untested,
            gate=gate or None,
            control=blind,
            canaries=canaries,
            before=before,
            notes=[*self._notes(by_coins=by_coins), *untested],
        ).model_copy(update={"risks": sorted(self._risks(), key=lambda risk: (risk.fpr, -risk.log_ratio))})

    def _between(self, earliest: int, latest: int) -> FittedCohort | None:
        batches = tuple(stage for stage in self.deletions if earliest <= stage <= latest)
        return self.cohort(batches) if np.isin(self.scores.deleted, batches).sum() >= FEWEST_EXAMPLES else None

    def _plan(self) -> tuple[list[tuple[FittedCohort, range]], list[str]]:
        """Each batch on every later release, and all batches so far together, until the next one is deleted."""
        tested, untested, count = [], [], len(self.names)
        for place, (batch, end) in enumerate(pairwise([*self.deletions, count])):
            if cohort := self._between(batch, batch):
                tested.append((cohort, range(batch, count)))
            else:
                untested.append(
                    f"Fewer than {FEWEST_EXAMPLES} records were deleted before {self.names[batch]}, so they cannot be "
                    "tested on their own."
                )
            if place and (cohort := self._between(0, batch)):
                tested.append((cohort, range(batch, end)))
        return tested, untested

    def _reacts(self) -> bool:
        return all(np.ptp(readings.log_odds) > 0 for readings in self.scorer.stages[self.first :])

    def _control(self, checked: list[Check], *, by_coins: bool) -> tuple[Control | None, str | None]:
        """With the reason why it rules out a verdict, if it does."""
        blocks = {f"the {name} model": self.scorer.of_reference(readings) for name, readings in self.references.items()}
        if len(self.references) > 1:
            blocks["what the retrained model learned"] = self.scorer.between_references()
        if not by_coins:
            blocks["their wording and length alone"] = style(self.pool.records)
        # Fine-tuning favours the subjects of the retained records, and only a retrained model shows whether it did.
        if not by_coins and "retrained" not in self.references:
            blocks["their subjects alone"] = subjects(self.pool.records)
        found, may_reach = control(blocks, self.pool.batch)
        # One fair split in twenty differs at the 5% level, which must not hide a leak that goes well beyond it.
        outdone = max(check.proven for check in checked) > may_reach
        if found is None or found.p_value > (_SURELY_DIFFERENT if outdone else LEVEL):
            return found, None
        return found, (
            f"The deleted and the unseen records can be told apart by {found.attack} (AUC {found.auc:.2f}, "
            f"p = {found.p_value:.2g}), so a difference in the releases need not be a leak. Draw both from one pool at "
            "random. Check that neither --base nor --retrained was trained on them, and if whole subjects were "
            "deleted, give --retrained."
        )

    def _before(self) -> Result:
        attacks = Attacks(self.cohort(tuple(self.deletions)))
        return Result(**attacks.measure(attacks.attack(attacks.axes[:1]), attacks.axes[:1]))

    def _risks(self) -> list[Risk]:
        """From the releases after each record's deletion. A small batch borrows the fit of the batches before it."""
        ids, risks = self.pool.ids(), []
        for stage in self.deletions:
            enough = (self.scores.deleted == stage).sum() >= _FEWEST_TO_FIT
            attacks = Attacks(self.cohort((stage,) if enough else tuple(one for one in self.deletions if one <= stage)))
            file = self.pool.forget[stage - self.first].name
            for risk in attacks.risks(attacks.cohort.log_ratios(attacks.axes[stage:])):
                if risk.stage == self.names[stage]:
                    risks += [risk._replace(example=name, batch=file) for name in ids[int(risk.example)]]
        return risks

    def _notes(self, *, by_coins: bool) -> list[str]:
        notes = {
            RANDOM_SPLIT: not by_coins,
            "The records were chosen by secret coins, so the p-value assumes nothing of them.": by_coins,
            "There is no reference model, so the attacks cannot tell a hard record from a forgotten one. "
            "Give --base, or better --retrained, to find far smaller leaks.": not self.references,
            "The figures are for these releases, and not for the method that made them.": True,
        }
        return [note for note in notes if notes[note]]
