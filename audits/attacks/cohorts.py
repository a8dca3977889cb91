"""One cohort of forgotten examples against the unseen ones, with each target kept out of its own fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from forgetmark_eval.audits.attacks import gaussians
from forgetmark_eval.audits.attacks.gaussians import Fit, Moments
from forgetmark_eval.audits.attacks.roc import Sample
from forgetmark_eval.audits.scores import UNSEEN, Floats, Indices, Mask, Scores
from forgetmark_eval.errors import ForgetMarkError

FEWEST_EXAMPLES = 5
_SURE_Z = 3.3
_FOLDS = 3


class _Attack(Protocol):
    def __call__(self, view: Floats) -> Floats: ...


class _Turn(NamedTuple):
    rows: Scores
    attack: _Attack
    moments: Moments | None = None
    shadowed: Scores | None = None
    """The rows with any shadow at all, which is enough to tell an example's difficulty."""
    too_few_shadows: int = 0
    trimmed: bool = False


class Cohort:
    def __init__(self, scores: Scores, deleted: Sequence[int], targets: Sequence[int], fit: Fit | None) -> None:
        """`deleted` lists the stages before which its members were deleted. With no `fit`, no shadow is used."""
        if not (inside := np.isin(scores.deleted, [UNSEEN, *deleted])).all():
            scores = scores.take(inside)
        self.deleted, self.targets, self.uses_shadows = deleted, targets, fit is not None
        self._turns = [_with_shadows(scores, target, fit) if fit else _alone(scores, target) for target in targets]
        rows = [turn.rows for turn in self._turns]
        self.rows = Scores.join(rows)
        self.too_few_shadows = sum(turn.too_few_shadows for turn in self._turns)
        self.trimmed = any(turn.trimmed for turn in self._turns)
        target = np.repeat(np.arange(len(rows)), [len(part.example) for part in rows])
        run = target * len(scores.runs) + self.rows.run
        self.sample = Sample(self.rows.member, self.rows.example, target, run, shares_shadows=self.uses_shadows)

    @property
    def has_unmatched_run(self) -> bool:
        return not np.isin(self.sample.run[self.sample.member], self.sample.run[~self.sample.member]).all()

    def log_ratios(self, view: Floats) -> Floats:
        """`view` has one row for each combination of stages that the attacker looks at."""
        return np.concatenate([turn.attack(view) for turn in self._turns])

    def shifts(self, view: Floats) -> Floats:
        """The score itself, for a view of one row."""
        return np.asarray(view[0] @ self.rows.values)

    def spreads(self, view: Floats) -> Floats:
        """The score's distance from its target's median."""
        scores = [view[0] @ turn.rows.values for turn in self._turns]
        return np.concatenate([np.abs(part - np.median(part)) for part in scores])

    def calibrated(self) -> Cohort:
        """A shadow-free cohort, with each example's difficulty taken out of its scores."""
        parts = [
            replace(turn.shadowed, values=gaussians.calibrated(turn.shadowed, turn.moments))
            for turn in self._turns
            if turn.shadowed and turn.moments
        ]
        cohort = Cohort(Scores.join(parts), self.deleted, self.targets, None)
        cohort.sample = replace(cohort.sample, shares_shadows=True)
        return cohort

    def misfits(self) -> Iterator[tuple[tuple[int, int], bool]]:
        """Each (target, stage) that does not fit its shadows, and whether they mistake its examples' difficulty."""
        for target, turn in zip(self.targets, self._turns, strict=True):
            for stage, misleading in gaussians.misfits(turn.rows, turn.moments).items() if turn.moments else ():
                yield (target, stage), misleading


class TooFewExamplesError(ForgetMarkError):
    target: int


class TooFewShadowsError(TooFewExamplesError):
    pass


def depends_on_role(inside: Indices | Mask, outside: Indices | Mask) -> bool:
    """Whether the means of any column differ between members and others, by a z-test at 0.1%."""
    gap, spread = np.abs(inside.mean(axis=0) - outside.mean(axis=0)), np.concatenate([inside, outside]).std(axis=0)
    return bool((gap > _SURE_Z * spread * math.sqrt(1 / len(inside) + 1 / len(outside))).any())


def _with_shadows(scores: Scores, target: int, fit: Fit) -> _Turn:
    audited, shadows = scores.take(scores.model == target), scores.take(scores.model != target)
    _require_examples(audited, target)
    _require_examples(shadows, target, " in the shadows")
    moments = Moments.of(shadows, fit)
    if trimmed := _counts_reveal_roles(moments.counts[audited.example], audited):
        by_role = [moments.counts[audited.example[role]] for role in (audited.member, ~audited.member)]
        kept = np.min([np.quantile(counts, 0.1, axis=0, method="lower") for counts in by_role], axis=0).clip(min=1)
        moments = Moments.of(_trim(shadows, kept), fit)
    needed = np.maximum(gaussians.fewest_shadows(fit, len(scores.stages)), kept if trimmed else 0)
    covered = (moments.counts[audited.example] >= needed).all(axis=1)
    rows = audited.take(covered)
    _require_examples(rows, target, ' with enough "in" and "out" shadows')
    values = gaussians.centred(rows, moments) if fit == "shrunk" else rows.values.T

    def attack(view: Floats) -> Floats:
        return gaussians.log_ratios(moments.view(view), fit, rows.example, values @ view.T)

    shadowed = rows if trimmed else audited.take(moments.counts[audited.example].sum(axis=1) > 0)
    return _Turn(rows, attack, moments, shadowed, int((~covered).sum()), trimmed)


def _alone(scores: Scores, target: int) -> _Turn:
    """Each third of the examples is attacked with Gaussians that are fitted to the next third.

    No two thirds judge each other, so with no leak their AUCs are uncorrelated, unlike those of k-fold cross-fitting.
    """
    audited = scores.take(scores.model == target)
    _require_examples(audited, target)
    random, fold = np.random.default_rng(0), np.zeros(len(audited.examples), int)
    for role in (audited.member, ~audited.member):
        examples = random.permutation(np.unique(audited.example[role]))
        fold[examples] = np.arange(len(examples)) % _FOLDS
    folds = [np.flatnonzero(fold[audited.example] == number) for number in range(_FOLDS)]
    roles = audited.member.astype(int)

    def attack(view: Floats) -> Floats:
        values, ratios = (view @ audited.values).T, np.empty(len(roles))
        for rows, known in zip(folds, [*folds[1:], folds[0]], strict=True):
            ratios[rows] = gaussians.shadow_free_log_ratios(values[known], roles[known], values[rows])
        return ratios

    return _Turn(audited, attack)


def _counts_reveal_roles(counts: Indices, audited: Scores) -> bool:
    """With exactly balanced masks, a member has one "in" shadow fewer than a non-member, which biases the test."""
    first = np.unique(audited.example, return_index=True)[1]
    counts, member = counts[first], audited.member[first]
    return depends_on_role(counts[member], counts[~member])


def _trim(shadows: Scores, kept: Indices) -> Scores:
    """Keep the same number of random "out" scores, and of "in" scores, for every example."""
    shadows = shadows.take(np.random.default_rng(0).permutation(len(shadows.example)))
    cell = pd.Series(2 * shadows.example.astype(np.int64) + shadows.member)
    return shadows.take(cell.groupby(cell).cumcount().to_numpy() < kept[shadows.member.astype(int)])


def _require_examples(rows: Scores, target: int, of_shadows: str = "") -> None:
    counts = [int(np.count_nonzero(np.bincount(rows.example[role]))) for role in (rows.member, ~rows.member)]
    if min(counts) < FEWEST_EXAMPLES:
        error = (TooFewShadowsError if of_shadows else TooFewExamplesError)(
            f"The audit of {rows.models[target]} has {counts[0]} forget and {counts[1]} unseen examples{of_shadows}, "
            f"and needs {FEWEST_EXAMPLES} of each."
        )
        error.target = target
        raise error
