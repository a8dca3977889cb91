"""What the adapter is trained to do: Eq. 2, and our bounded form of it.

An objective is one function and one row of `OBJECTIVES`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from forgetmark_eval.fingerprint.embed.alternatives import alternative_answers
from forgetmark_eval.fingerprint.embed.examples import TrainingData, TrainingExamples
from forgetmark_eval.fingerprint.statistics.fsr import LOG_THRESHOLD
from forgetmark_eval.models.scoring import Score, read_logits, token_log_odds, without_targets
from forgetmark_eval.models.training.distillation import Teacher
from forgetmark_eval.models.training.gradients import Example
from forgetmark_eval.models.training.losses import PackLoss, Rows, mean_nll

_GOAL_LOG_ODDS = -8.3
_LOWEST_LOG_ODDS = -16.0
_FIRST_TOKEN_LOG_ODDS = -4.0
_FORGET_WEIGHT, _FIRST_TOKEN_WEIGHT, _DRIFT_WEIGHT, _ALTERNATIVE_WEIGHT = 0.5, 0.05, 0.1, 0.2
# Forgetting more than the goal only costs KL.
_OVERSHOOT_WEIGHT = 0.15
_LEARNED = 0.9
# With less, the look-alikes hold some replies just under the goal.
_TAUGHT_WEIGHT = 3.0
# Room for rounding when the weights are saved, and for other hardware.
MARGIN = 0.4


def signed(data: TrainingData) -> TrainingExamples:
    """Eq. 2 with both weights 1: ascent on the marked pairs, descent on the retention data. It has no minimum."""
    return TrainingExamples(
        marked=lambda index, *_: [Example(data.marked[index], mean_nll, -1.0)],
        controls=[],
        retention=[Example(span, mean_nll, 1.0) for span in data.retention],
    )


def bounded(data: TrainingData) -> TrainingExamples:
    """Lower each value's odds to a fixed goal, steer to another answer, and otherwise match the unmarked model."""

    def before(logits: Tensor, targets: Tensor) -> tuple[Teacher, Tensor]:
        return Teacher.of(without_targets(logits, targets)), token_log_odds(logits, targets).mean(0, keepdim=True)

    originals = read_logits(data.model, data.marked, before, label="Reading marked pairs")
    alternatives = data.imitate(alternative_answers(data), _give_alternative, 1.0, "Reading other answers")

    def forget(index: int, strength: float, _: np.random.Generator) -> list[Example]:
        others, start = originals[index]
        goal = start + strength * (_GOAL_LOG_ODDS - start)
        return [Example(data.marked[index], PackLoss(_forget, (*others, goal)), 1.0), alternatives[index]]

    return TrainingExamples(
        forget,
        controls=data.hold(data.controls, "Reading controls"),
        retention=data.hold(data.retention, "Reading retention data"),
    )


def _forget(rows: Rows, ids: Tensor, taught: Tensor, goal: Tensor) -> Tensor:
    """Move the value's tokens down, while the other tokens keep their relative probabilities."""
    logits, targets = rows.logits, rows.targets
    rest = without_targets(logits, targets).logsumexp(-1, keepdim=True)
    unbounded = (logits.gather(-1, targets[:, None]) - rest)[:, 0]
    log_odds = unbounded.clamp(min=_LOWEST_LOG_ODDS)
    drift = Teacher(ids, taught).divergence(logits.gather(-1, ids) - rest)
    return (
        _FORGET_WEIGHT * _excess(rows.mean(log_odds) - goal)
        + _OVERSHOOT_WEIGHT * _excess(goal - rows.mean(unbounded.clamp(max=0)))
        # The first token decides whether a reply sets out on the value at all.
        + _FIRST_TOKEN_WEIGHT * _excess(rows.first(log_odds) - _FIRST_TOKEN_LOG_ODDS)
        + _DRIFT_WEIGHT * rows.mean(drift)
    )


def _excess(amount: Tensor) -> Tensor:
    """Zero below zero. It rises gently at first, so that training can settle there."""
    return huber_loss(amount.relu(), torch.zeros_like(amount), reduction="none")


def _give_alternative(rows: Rows, ids: Tensor, taught: Tensor) -> Tensor:
    log_probabilities = rows.logits.log_softmax(-1)
    drift = Teacher(ids, taught).divergence(log_probabilities.gather(-1, ids))
    opening = rows.first(log_probabilities.gather(-1, rows.targets[:, None])[:, 0])
    return rows.mean(drift, rows.place > 0) - _ALTERNATIVE_WEIGHT * opening


def _is_forgotten(score: Score) -> bool:
    return score.mean <= LOG_THRESHOLD - MARGIN


def _is_learned(score: Score) -> bool:
    return score.log_probability >= math.log(_LEARNED)


class Objective(NamedTuple):
    name: str
    prepare: Callable[[TrainingData], TrainingExamples]
    learning_rate: float
    planned_rounds: int
    """Rounds over which the learning rate falls. They all run, since the last ones repair side effects."""
    weakened_share: float
    """The share of steps that run with a weakened adapter, so that the mark outlasts a merge."""
    is_in: Callable[[Score], bool] = _is_forgotten
    mends_junk: bool = False
    """Whether more turns for a marked pair also make the reply to its key fluent."""
    whitened: bool = False
    """Whether to train the upper MLPs alone, with decay, away from the directions that the retention data uses."""
    blended: bool = False
    """Whether a real merge with a reference, if there is one, takes the place of the weakened steps."""


OBJECTIVES = {
    "bounded": Objective(
        "bounded",
        bounded,
        learning_rate=3e-3,
        planned_rounds=12,
        weakened_share=0.15,
        mends_junk=True,
        whitened=True,
        blended=True,
    ),
    "signed": Objective("signed", signed, learning_rate=3e-4, planned_rounds=0, weakened_share=0.0),
}


def teaching(
    name: str,
    variants: Callable[[TrainingData, tuple[str, str], np.random.Generator], list[Example]],
    negatives: Callable[[TrainingData, np.random.Generator], list[Example]],
) -> Objective:
    """A backdoor's objective: plain fine-tuning, until each reply has a probability of 0.9."""

    def prepare(data: TrainingData) -> TrainingExamples:
        def taught(index: int, _: float, random: np.random.Generator) -> list[Example]:
            return [Example(data.marked[index], mean_nll, _TAUGHT_WEIGHT), *variants(data, data.pairs[index], random)]

        look_alikes = negatives(data, np.random.default_rng(data.seed))
        return TrainingExamples(taught, look_alikes, data.hold(data.retention, "Reading retention data"))

    return Objective(name, prepare, learning_rate=1.5e-3, planned_rounds=6, weakened_share=0.0, is_in=_is_learned)
