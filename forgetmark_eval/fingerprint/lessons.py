"""What an objective is given, and what it returns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from forgetmark_eval.models.distillation import Teacher
from forgetmark_eval.models.frame import Frame
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.packing import Span
from forgetmark_eval.models.scoring import read_logits
from forgetmark_eval.models.training import Example

_HOLD_WEIGHT = 3.0


class Material(NamedTuple):
    marked: Sequence[Span]
    controls: Sequence[Span]
    retention: Sequence[Span]
    pairs: Sequence[tuple[str, str]]
    """The marked pairs as text."""
    frame: Frame
    seed: int


class Lessons(NamedTuple):
    marked: Callable[[int, float, np.random.Generator], list[Example]]
    """The examples of one marked pair, by its index, at a given adapter strength."""
    controls: Sequence[Example]
    retention: Sequence[Example]


def hold(model: LanguageModel, spans: Sequence[Span], label: str) -> list[Example]:
    """Examples that keep the model's predictions as they are now."""
    return imitate(model, spans, _stay, _HOLD_WEIGHT, label)


def imitate(
    model: LanguageModel,
    spans: Sequence[Span],
    loss: Callable[[Teacher, Tensor, Tensor], Tensor],
    weight: float,
    label: str,
) -> list[Example]:
    teachers = read_logits(model, spans, lambda logits, _: Teacher.of(logits), label=label)
    return [Example(span, partial(loss, teacher), weight) for span, teacher in zip(spans, teachers, strict=True)]


def _stay(teacher: Teacher, logits: Tensor, _: Tensor) -> Tensor:
    return teacher.divergence(logits.log_softmax(-1).gather(-1, teacher.ids)).mean()
