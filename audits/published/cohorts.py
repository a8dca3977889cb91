"""Attack one cohort of deleted records, against the unseen ones, on any view of the releases."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from forgetmark_eval.audits.attacks.checks import Measured, View, views
from forgetmark_eval.audits.attacks.cross_fit import CrossFit, extremes, normal_scores, permutation_p_value
from forgetmark_eval.audits.attacks.roc import Sample
from forgetmark_eval.audits.published.scores import Scorer
from forgetmark_eval.audits.scores import UNSEEN, Floats, Scores


class FittedCohort:
    too_few_shadows = 0

    def __init__(self, scores: Scores, scorer: Scorer, deleted: Sequence[int]) -> None:
        """`scores` has every record's lead score at each stage. `deleted` lists the stages of this cohort's batches."""
        self.rows, self._scorer, self.deleted = (
            scores.take(np.isin(scores.deleted, [UNSEEN, *deleted])),
            scorer,
            deleted,
        )
        one_group, each = np.zeros(len(self.rows.example), int), np.arange(len(self.rows.example))
        self._fixed = Sample(self.rows.member, each, one_group, one_group, shares_shadows=False)
        self.sample = Sample(self.rows.member, each, one_group, one_group, shares_shadows=False, cross_fitted=True)

    def log_ratios(self, view: Floats) -> Floats:
        return self._fit(_named(view)).log_ratios(self.rows.member)

    def shifts(self, view: Floats) -> Floats:
        """The score that is fixed without the roles, for one stage or one change."""
        stages, delta = _named(view)
        scores = self._scorer.of_change(*stages) if delta else self._scorer.of_stage(*stages)
        return np.asarray(scores[self.rows.example, 0])

    def _later_views(self, starts: range) -> list[View]:
        """Of the pairs, only neighbours and those with the first release. The whole sequence stands for the rest."""
        every = views(starts, len(self.rows.stages))
        return [view for view in every if view.stages[0] in (starts.start, view.stages[-1], view.stages[-1] - 1)]

    def lead_scores(self, starts: range) -> list[Floats]:
        """For each release and each change."""
        return [
            self.shifts(view.matrix(len(self.rows.stages))) for view in self._later_views(starts) if _is_one_score(view)
        ]

    def p_value(self, starts: range) -> float:
        """For the best attack on any view whose first stage is in `starts`."""
        attacks = []
        for view in self._later_views(starts):
            attacks.append(self._fit(view))
            attacks += [CrossFit.of(normal_scores(scores[:, None])) for scores in self._fixed_scores(view).values()]
        attacks += [attack for scores in self.lead_scores(starts) for attack in extremes(scores)]
        return permutation_p_value(attacks, self.rows.member)

    def measure(self, starts: range) -> Iterator[Measured]:
        rows = self.rows
        shared: dict[str, object] = {"scope": "batch" if len(self.deleted) == 1 else "pooled", "target": rows.models[0]}
        shared |= {"batches": [rows.stages[stage] for stage in self.deleted]}
        shared |= {"n_forget": int(rows.member.sum()), "n_unseen": int((~rows.member).sum())}
        for view in self._later_views(starts):
            fields = shared | {"stages": [rows.stages[stage] for stage in view.stages], "delta": view.delta}
            fitted = self.sample.precision(self.sample.auc(self._fit(view).log_ratios(rows.member)))
            # A fit that does worse than chance has found noise, and its opposite is no attack.
            yield Measured(fields | {"attack": "cross-fitted"}, fitted._replace(auc=max(0.5, fitted.auc)))
            for name, scores in self._fixed_scores(view).items():
                yield Measured(fields | {"attack": name}, self._fixed.precision(self._fixed.auc(scores)))

    def _fixed_scores(self, view: View) -> dict[str, Floats]:
        if not _is_one_score(view):
            return {}
        scores = self.shifts(view.matrix(len(self.rows.stages)))
        return {"shadow-free shift": scores, "shadow-free scale": np.abs(scores - np.median(scores))}

    def _fit(self, view: View) -> CrossFit:
        blocks = [] if view.delta else [self._scorer.of_stage(stage) for stage in view.stages]
        blocks += [self._scorer.of_change(*pair) for pair in pairwise(view.stages)]
        return CrossFit.of(np.hstack(blocks)[self.rows.example])


def _is_one_score(view: View) -> bool:
    return view.delta or len(view.stages) == 1


def _named(matrix: Floats) -> View:
    return View(np.flatnonzero(matrix.any(axis=0)).tolist(), delta=bool(matrix.min() < 0))
