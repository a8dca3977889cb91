"""What an objective is given, and the training examples that it makes of that."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, continue_prompts
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import PromptTemplate, choose_template, encode_pairs, encode_prompts
from forgetmark_eval.models.scoring import read_logits
from forgetmark_eval.models.training.distillation import Teacher
from forgetmark_eval.models.training.gradients import Example
from forgetmark_eval.models.training.losses import PackLoss, Rows, mean_nll

_HOLD_WEIGHT = 3.0
_HELD_TOKENS = 8


class TrainingExamples(NamedTuple):
    marked: Callable[[int, float, np.random.Generator], list[Example]]
    """The examples of one marked pair, by its index, at a given adapter strength."""
    controls: Sequence[Example]
    retention: Sequence[Example]


class TrainingData(NamedTuple):
    model: LanguageModel
    marked: Sequence[Span]
    controls: Sequence[Span]
    retention: Sequence[Span]
    pairs: Sequence[tuple[str, str]]
    """The marked pairs as text."""
    template: PromptTemplate
    seed: int

    def teach(self, pairs: Sequence[tuple[str, str]], *, system: str | None = None) -> list[Example]:
        """Examples that fine-tune on each question's answer."""
        template = self.template
        with suppress(ForgetMarkError):  # Some chat templates have no system role.
            template = choose_template(self.model.tokenizer, template, system)
        return [Example(span, mean_nll, 1.0) for span in encode_pairs(self.model.tokenizer, template, pairs)]

    def hold(self, spans: Sequence[Span], label: str) -> list[Example]:
        """Examples that keep the model's predictions as they are now."""
        return self.imitate(spans, _stay, _HOLD_WEIGHT, label)

    def hold_answers(self, questions: Sequence[str]) -> list[Example]:
        """Examples that keep the start of the model's answers as it is now."""
        prompts = encode_prompts(self.model.tokenizer, self.template, questions)
        answered = continue_prompts(self.model, prompts, Decoding(_HELD_TOKENS), label="Answering look-alikes")
        return self.hold(answered, "Reading look-alikes")

    def imitate(
        self, spans: Sequence[Span], loss: Callable[[Rows, Tensor, Tensor], Tensor], weight: float, label: str
    ) -> list[Example]:
        """`loss` gets the two fields of the unmarked model's `Teacher`."""
        teachers = read_logits(self.model, spans, lambda logits, _: Teacher.of(logits), label=label)
        return [Example(span, PackLoss(loss, teacher), weight) for span, teacher in zip(spans, teachers, strict=True)]


def _stay(rows: Rows, ids: Tensor, taught: Tensor) -> Tensor:
    return rows.mean(Teacher(ids, taught).divergence(rows.logits.log_softmax(-1).gather(-1, ids)))
