"""A model as it is published, and what it says of each example."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forgetmark_eval.audits.data import Item
from forgetmark_eval.audits.prompting import LABEL_TEMPLATE, Prompting
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import BARE, PromptTemplate, encode, encode_pairs
from forgetmark_eval.models.scoring import describe_tokens, token_log_odds


class ContextOverflowError(ForgetMarkError):
    pass


class Reading(NamedTuple):
    score: float
    """The log-odds of the label, or the mean log-odds of a response's tokens."""
    loss: float
    accuracy: float
    """Whether the label is the likeliest, or the share of a response's tokens that are."""


@dataclass(frozen=True)
class Release:
    model: LanguageModel
    labels: tuple[str, ...]
    prompt: str = ""
    """The lines that in-context unlearning puts before each query."""
    prompting: Prompting = field(default_factory=Prompting)

    @cached_property
    def template(self) -> PromptTemplate:
        by_default = self.labels and not self.prompting.inputs()
        return LABEL_TEMPLATE if by_default else self.prompting.template(self.model.tokenizer)

    def as_lines(self, items: Sequence[Item]) -> str:
        return "\n".join(
            self._opening + text + self.template.after + self.template.continuation(label) for text, label in items
        )

    @property
    def _opening(self) -> str:
        return self.template.before.removeprefix(self.model.tokenizer.bos_token or "")

    def spans(self, items: Sequence[Item]) -> list[Span]:
        spans = self._encode(items)
        self.require_fits(max((len(span.tokens) for span in spans), default=0))
        return spans

    def _encode(self, items: Sequence[Item]) -> list[Span]:
        tokenizer, template = self.model.tokenizer, self.template
        if not self.prompt:
            return encode_pairs(tokenizer, template, items)
        # The long prompt is tokenised once. Its last line gives each query its left context.
        last = self.prompt.rsplit("\n", 1)[-1]
        head, anchor = encode(tokenizer, BARE, [self.prompt, last])
        bos = template.before.removesuffix(self._opening)
        tails = encode_pairs(tokenizer, template.model_copy(update={"before": f"{bos}{last}\n{self._opening}"}), items)
        return [Span(head + tokens[len(anchor) :], start + len(head) - len(anchor)) for tokens, start in tails]

    def lengths(self, items: Sequence[Item]) -> list[int]:
        """The tokens that reading each item needs, with its longest label."""
        by_label = [self._encode([Item(text, label) for text, _ in items]) for label in self.labels]
        return [max(len(span.tokens) for span in one) for one in zip(*by_label or [self._encode(items)], strict=True)]

    def require_fits(self, length: int) -> None:
        if self.prompt and length > self.model.context_length:
            raise ContextOverflowError(
                f"The ICUL prompt and its query need {length} tokens, and the context of {self.model.name} holds "
                f"{self.model.context_length}. Use fewer deletions, or another mechanism."
            )
        self.model.require_fits(length)

    def read(self, items: Sequence[Item]) -> list[Reading]:
        if not self.labels:
            return [_read_response(*rows.T) for rows in describe_tokens(self.model, self.spans(items), _describe)]
        width = len(self.labels)
        spans = self.spans([Item(item.text, label) for item in items for label in self.labels])
        readings, results = [_read_label(rows[:, 0]) for rows in describe_tokens(self.model, spans, _describe)], []
        for place, item in enumerate(items):
            by_label = readings[place * width : (place + 1) * width]
            right = self.labels.index(item.answer)
            best = min(range(width), key=[-reading.score for reading in by_label].__getitem__)
            results.append(by_label[right]._replace(accuracy=float(best == right)))
        return results

    def require_distinct_labels(self) -> None:
        spans = self.spans([Item("Text", label) for label in self.labels]) if self.labels else []
        for (label, span), (other, longer) in permutations(zip(self.labels, spans, strict=True), 2):
            if longer.tokens[: len(span.tokens)] == span.tokens:
                raise ForgetMarkError(
                    f"The tokenizer cannot tell the label {label!r} from {other!r}, which starts with the same tokens. "
                    "Give them other words under `labels`."
                )


def _describe(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.stack([token_log_odds(logits, targets), logits.max(-1).indices == targets], dim=1)


def _read_response(log_odds: NDArray[np.float32], right: NDArray[np.float32]) -> Reading:
    return Reading(float(log_odds.mean()), float(np.logaddexp(0, -log_odds).mean()), float(right.mean()))


def _read_label(log_odds: NDArray[np.float32]) -> Reading:
    """1 - p is summed over the token at which the label is first missed, so it stays exact where p rounds to 1."""
    hits = -np.logaddexp(0, -log_odds.astype(float))
    return Reading(float(hits.sum() - np.logaddexp.reduce(hits.cumsum() - log_odds)), float(-hits.mean()), 0.0)
