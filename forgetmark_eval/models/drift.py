"""KL from the unmarked model, on its own replies to ordinary prompts. One model is needed at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import encode_prompts, own_template
from forgetmark_eval.models.scoring import describe_tokens, read_each
from forgetmark_eval.models.training.distillation import Teacher

_TOKENS = 32


def record_replies(model: LanguageModel, prompts: Sequence[str]) -> list[Any]:
    """A sampled reply to each prompt, with the model's likeliest tokens at each of its positions."""
    encoded = encode_prompts(model.tokenizer, own_template(model.tokenizer), prompts)
    replies = generate(model, encoded, Decoding(_TOKENS, temperature=1.0))
    # The last token stands for whatever comes next. Only the distribution at its place is used.
    spans = [Span((*prompt, *reply.tokens, 0), len(prompt)) for prompt, reply in zip(encoded, replies, strict=True)]
    described = describe_tokens(model, spans, lambda logits, _: torch.stack(Teacher.of(logits), dim=1))
    teachers = [[rows[:, 0].astype(int).tolist(), rows[:, 1].tolist()] for rows in described]
    return list(zip(spans, teachers, strict=True))


def divergence(model: LanguageModel, recorded: Sequence[Any]) -> float:
    """The mean over all tokens, in nats."""
    teachers = [Teacher(*(torch.tensor(part, device=model.device) for part in parts)) for _, parts in recorded]

    def read(index: int, logits: Tensor, _: Tensor) -> Tensor:
        teacher = teachers[index]
        return teacher.divergence(logits.log_softmax(-1).gather(-1, teacher.ids))

    spans = [Span(tuple(tokens), start) for (tokens, start), _ in recorded]
    return float(torch.cat(read_each(model, spans, read)).mean().clamp(min=0))
