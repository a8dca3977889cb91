"""One cohort of forgotten examples against the unseen ones, with each target kept out of its own fit."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from forgetmark_eval.audits import gaussians
from forgetmark_eval.audits.gaussians import Cells, Fit
from forgetmark_eval.audits.roc import Sample
from forgetmark_eval.audits.scores import UNSEEN, Floats, Indices, Scores
from forgetmark_eval.errors import ForgetMarkError

_FEWEST_EXAMPLES = 5
_BALANCED_Z = 3.3
_CALIBRATION_ONE_IN = 3


class _Attack(Protocol):
    def __call__(self, view: Floats) -> Floats: ...


class _Turn(NamedTuple):
    rows: Scores
    attack: _Attack
    too_few_shadows: int = 0
    trimmed: bool = False


class Cohort:
    def __init__(self, scores: Scores, deleted: Collection[int], targets: Sequence[int], fit: Fit | None) -> None:
        """`deleted` lists the stages before which its members were deleted. With no `fit`, no shadow is used."""
        if not (inside := np.isin(scores.deleted, [UNSEEN, *deleted])).all():
            scores = scores.take(inside)
        self._turns = [_with_shadows(scores, target, fit) if fit else _alone(scores, target) for target in targets]
        rows = [turn.rows for turn in self._turns]
        self.rows = Scores.join(rows)
        self.too_few_shadows = sum(turn.too_few_shadows for turn in self._turns)
        self.trimmed = any(turn.trimmed for turn in self._turns)
        target = np.repeat(np.arange(len(rows)), [len(own.example) for own in rows])
        run = target * len(scores.runs) + self.rows.run
        self.sample = Sample(self.rows.member, self.rows.example, target, run, shares_shadows=fit is not None)

    @property
    def has_unmatched_run(self) -> bool:
        return not np.isin(self.sample.run[self.sample.member], self.sample.run[~self.sample.member]).all()

    def log_ratios(self, view: Floats) -> Floats:
        """`view` has one row for each combination of stages that the attacker looks at."""
        return np.concatenate([turn.attack(view) for turn in self._turns])


class TooFewExamplesError(ForgetMarkError):
    pass


def _with_shadows(scores: Scores, target: int, fit: Fit) -> _Turn:
    own, shadows = scores.take(scores.model == target), scores.take(scores.model != target)
    _require_examples(own, target, "")
    _require_examples(shadows, target, " in the shadows")
    cells = Cells.of(shadows, fit)
    if trimmed := _counts_reveal_roles(cells.counts[own.example], own):
        by_role = [cells.counts[own.example[role]] for role in (own.member, ~own.member)]
        kept = np.min([np.quantile(counts, 0.1, axis=0, method="lower") for counts in by_role], axis=0).clip(min=1)
        cells = Cells.of(_trim(shadows, kept), fit)
    needed = np.maximum(gaussians.fewest_shadows(fit, len(scores.stages)), kept if trimmed else 0)
    covered = (cells.counts[own.example] >= needed).all(axis=1)
    rows = own.take(covered)
    _require_examples(rows, target, ' with enough "in" and "out" shadows')
    values = gaussians.centred(rows, cells) if fit == "shrunk" else rows.values.T

    def attack(view: Floats) -> Floats:
        return gaussians.log_ratios(cells.view(view), fit, rows.example, values @ view.T)

    return _Turn(rows, attack, int((~covered).sum()), trimmed)


def _alone(scores: Scores, target: int) -> _Turn:
    """A third of the examples show which way, and how far, forgotten ones move. The rest are audited."""
    own = scores.take(scores.model == target)
    _require_examples(own, target, "", _FEWEST_EXAMPLES * _CALIBRATION_ONE_IN)
    random, roles = np.random.default_rng(0), (own.member, ~own.member)
    spent = [random.permutation(np.unique(own.example[role]))[::_CALIBRATION_ONE_IN] for role in roles]
    calibrating = np.isin(own.example, np.concatenate(spent))
    known, rows = own.take(calibrating), own.take(~calibrating)
    return _Turn(rows, partial(_shadow_free, known, rows))


def _shadow_free(known: Scores, rows: Scores, view: Floats) -> Floats:
    return gaussians.shadow_free_log_ratios((view @ known.values).T, known.member.astype(int), (view @ rows.values).T)


def _counts_reveal_roles(counts: Indices, own: Scores) -> bool:
    """With exactly balanced masks, a member has one "in" shadow fewer than a non-member, which biases the test."""
    first = np.unique(own.example, return_index=True)[1]
    counts, member = counts[first], own.member[first]
    gap = np.abs(counts[member].mean(axis=0) - counts[~member].mean(axis=0))
    return bool((gap > _BALANCED_Z * counts.std(axis=0) * math.sqrt(1 / member.sum() + 1 / (~member).sum())).any())


def _trim(shadows: Scores, kept: Indices) -> Scores:
    """Keep the same number of random "out" scores, and of "in" scores, for every example."""
    shadows = shadows.take(np.random.default_rng(0).permutation(len(shadows.example)))
    cell = pd.Series(2 * shadows.example.astype(np.int64) + shadows.member)
    return shadows.take(cell.groupby(cell).cumcount().to_numpy() < kept[shadows.member.astype(int)])


def _require_examples(rows: Scores, target: int, condition: str, fewest: int = _FEWEST_EXAMPLES) -> None:
    counts = [int(np.count_nonzero(np.bincount(rows.example[role]))) for role in (rows.member, ~rows.member)]
    if min(counts) < fewest:
        raise TooFewExamplesError(
            f"The audit of {rows.models[target]} has {counts[0]} forget and {counts[1]} unseen examples{condition}, "
            f"and needs {fewest} of each."
        )
