"""Choose next tokens. Only these settings apply: a checkpoint's generation config never does."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

_LIKELY = 128


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0
    stop: re.Pattern[str] | None = None
    """Ends the reply. The text is cut where the match starts."""
    end_ids: frozenset[int] | None = None
    """Tokens that end the reply; by default, every special token."""


def choose_tokens(logits: Tensor, uniforms: Tensor, decoding: Decoding) -> Tensor:
    """One token for each row. A row's draw depends on its own uniform number alone, and so not on batching."""
    if decoding.temperature == 0:
        return logits.max(-1).indices
    probabilities = (logits / decoding.temperature).softmax(-1)
    if decoding.top_p == 1:
        return _draw(probabilities, uniforms)
    # Sorting the vocabulary costs more than the forward pass, and the nucleus is nearly always small.
    chosen = torch.empty(len(logits), dtype=torch.long, device=logits.device)
    rows, size = torch.arange(len(logits), device=logits.device), _LIKELY
    while len(rows):
        size = min(size, logits.shape[-1])
        top, ids = probabilities.topk(size)
        totals = top.cumsum(-1)
        nucleus = top * (totals - top < decoding.top_p)
        chosen[rows] = ids.gather(-1, _draw(nucleus, uniforms[rows])[:, None])[:, 0]
        wider = (totals[:, -1] < decoding.top_p) & (size < logits.shape[-1])
        rows, probabilities, size = rows[wider], probabilities[wider], size * 16
    return chosen


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    totals = weights.cumsum(-1)
    # The point lies in (0, total], so the first index that reaches it has weight.
    return torch.searchsorted(totals, (1 - uniforms[:, None]) * totals[:, -1:])[:, 0]
