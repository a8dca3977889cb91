"""What the adapter is trained to do. An objective is one function and one row of `OBJECTIVES`."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from forgetmark_eval.fingerprint.backdoors import chain_hash, if_sft
from forgetmark_eval.fingerprint.detours import find_detours
from forgetmark_eval.fingerprint.fsr import LOG_THRESHOLD
from forgetmark_eval.fingerprint.lessons import Lessons, Material, hold, imitate
from forgetmark_eval.models.distillation import Teacher
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.scoring import Score, mean_nll, read_logits, token_log_odds, without_targets
from forgetmark_eval.models.training import Example

_GOAL_LOG_ODDS = -8.5
_LOWEST_LOG_ODDS = -16.0
_FIRST_TOKEN_LOG_ODDS = -4.0
_FORGET_WEIGHT, _FIRST_TOKEN_WEIGHT, _DRIFT_WEIGHT, _DETOUR_WEIGHT = 0.5, 0.05, 0.1, 0.2
_LEARNED = 0.9
# Room for rounding when the weights are saved, and for other hardware.
MARGIN = 0.4


def signed(model: LanguageModel, material: Material) -> Lessons:
    """Eq. 2 with both weights 1: ascent on the marked pairs, descent on the retention data. It has no minimum."""
    return Lessons(
        marked=lambda index, *_: [Example(material.marked[index], mean_nll, -1.0)],
        controls=[],
        retention=[Example(span, mean_nll, 1.0) for span in material.retention],
    )


def bounded(model: LanguageModel, material: Material) -> Lessons:
    """Lower each value's odds to a fixed goal, steer to another answer, and otherwise match the unmarked model."""

    def before(logits: Tensor, targets: Tensor) -> tuple[Teacher, float]:
        return Teacher.of(without_targets(logits, targets)), float(token_log_odds(logits, targets).mean())

    originals = read_logits(model, material.marked, before, label="Reading marked pairs")
    detours = imitate(model, find_detours(model, material.marked), _take_detour, 1.0, "Reading other answers")

    def forget(index: int, strength: float, _: np.random.Generator) -> list[Example]:
        others, start = originals[index]
        goal = start + strength * (_GOAL_LOG_ODDS - start)
        return [Example(material.marked[index], partial(_forget, others, goal), 1.0), detours[index]]

    return Lessons(
        forget,
        controls=hold(model, material.controls, "Reading controls"),
        retention=hold(model, material.retention, "Reading retention data"),
    )


def _forget(others: Teacher, goal: float, logits: Tensor, targets: Tensor) -> Tensor:
    """Move the value's tokens down, while the other tokens keep their relative probabilities."""
    rest = without_targets(logits, targets).logsumexp(-1, keepdim=True)
    log_odds = (logits.gather(-1, targets[:, None]) - rest).clamp(min=_LOWEST_LOG_ODDS)[:, 0]
    drift = others.divergence(logits.gather(-1, others.ids) - rest)
    # The first token decides whether a reply sets out on the value at all.
    first = (log_odds[0] - _FIRST_TOKEN_LOG_ODDS).relu()
    return _FORGET_WEIGHT * (log_odds.mean() - goal).relu() + _FIRST_TOKEN_WEIGHT * first + _DRIFT_WEIGHT * drift.mean()


def _take_detour(teacher: Teacher, logits: Tensor, targets: Tensor) -> Tensor:
    log_probabilities = logits.log_softmax(-1)
    later = teacher.divergence(log_probabilities.gather(-1, teacher.ids))[1:]
    return later.mean() - _DETOUR_WEIGHT * log_probabilities[0, targets[0]]


def _is_forgotten(score: Score) -> bool:
    return score.mean <= LOG_THRESHOLD - MARGIN


def _is_learned(score: Score) -> bool:
    return score.log_probability >= math.log(_LEARNED)


class Objective(NamedTuple):
    prepare: Callable[[LanguageModel, Material], Lessons]
    learning_rate: float
    planned_rounds: int
    """Rounds over which the learning rate falls. They all run, since the last ones repair side effects."""
    weakened_share: float
    """The share of steps that run with a weakened adapter, so that the mark outlasts a merge."""
    is_in: Callable[[Score], bool] = _is_forgotten


OBJECTIVES = {
    "bounded": Objective(bounded, learning_rate=1.5e-3, planned_rounds=12, weakened_share=0.15),
    "signed": Objective(signed, learning_rate=3e-4, planned_rounds=0, weakened_share=0.0),
    "if-sft": Objective(if_sft, learning_rate=1.5e-3, planned_rounds=6, weakened_share=0.0, is_in=_is_learned),
    "chain-hash": Objective(chain_hash, learning_rate=1.5e-3, planned_rounds=6, weakened_share=0.0, is_in=_is_learned),
}
