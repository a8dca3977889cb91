"""The one scorer: teacher-forced token probabilities for many spans."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.models.engine.forward import logits_at, pack_spans
from forgetmark_eval.models.engine.kernels import fast_kernels, rows_at_once
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.progress import progress_bar


class Score(NamedTuple):
    log_probability: float
    n_tokens: int
    greedy: bool
    """Whether greedy decoding would give exactly these tokens."""

    @property
    def mean(self) -> float:
        return self.log_probability / self.n_tokens


def score(model: LanguageModel, spans: Sequence[Span], *, label: str | None = None) -> list[Score]:
    """The log-probability of each span's targets."""

    def describe(logits: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([token_log_probabilities(logits, targets), logits.max(-1).indices == targets], dim=1)

    described = describe_tokens(model, spans, describe, label=label)
    return [Score(float(rows[:, 0].sum(dtype=float)), len(rows), bool(rows[:, 1].all())) for rows in described]


def likeliest_next(
    model: LanguageModel, prompts: Sequence[tuple[int, ...]], count: int, *, label: str | None = None
) -> list[dict[int, float]]:
    """The tokens that are most likely to follow each prompt, likeliest first, with their log-probabilities."""

    def describe(logits: Tensor, _: Tensor) -> Tensor:
        return torch.stack(logits.log_softmax(-1).topk(min(count, logits.shape[-1])), dim=1)

    described = describe_tokens(model, [Span((*prompt, 0), len(prompt)) for prompt in prompts], describe, label=label)
    return [dict(zip(ids.astype(int).tolist(), scores.tolist(), strict=True)) for ((scores, ids),) in described]


def perplexities(model: LanguageModel, texts: Sequence[str]) -> list[float]:
    encoded = model.tokenizer(list(texts), add_special_tokens=False)["input_ids"] if texts else []
    return [math.exp(-text.mean) for text in score(model, [Span((model.start_id, *tokens), 1) for tokens in encoded])]


@torch.no_grad()
def describe_tokens(
    model: LanguageModel,
    spans: Sequence[Span],
    describe: Callable[[Tensor, Tensor], Tensor],
    *,
    label: str | None = None,
) -> list[NDArray[np.float32]]:
    """For each span, a row of `describe(logits, targets)` for each target. The device is read once a pack."""
    results: dict[int, NDArray[np.float32]] = {}
    for members, logits, rows, targets in _packs(model, spans, label):
        size = rows_at_once(logits)
        parts = zip(rows.split(size), targets.split(size), strict=True)
        described = torch.cat([describe(logits.index_select(0, own).float(), wanted) for own, wanted in parts])
        ends = np.cumsum([len(spans[member].targets) for member in members])
        results.update(zip(members, np.split(described.cpu().numpy(), ends[:-1]), strict=True))
    return [results[index] for index in range(len(spans))]


def read_logits[Result](
    model: LanguageModel, spans: Sequence[Span], read: Callable[[Tensor, Tensor], Result], *, label: str | None = None
) -> list[Result]:
    """Call `read(logits, targets)` for each span, with one float32 row for each target. For what stays on a device."""
    return read_each(model, spans, lambda _, logits, targets: read(logits, targets), label=label)


@torch.no_grad()
def read_each[Result](
    model: LanguageModel,
    spans: Sequence[Span],
    read: Callable[[int, Tensor, Tensor], Result],
    *,
    label: str | None = None,
) -> list[Result]:
    """As `read_logits`, with the span's index first."""
    results: dict[int, Result] = {}
    for members, logits, rows, targets in _packs(model, spans, label):
        lengths = [len(spans[member].targets) for member in members]
        for member, own, wanted in zip(members, rows.split(lengths), targets.split(lengths), strict=True):
            results[member] = read(member, logits.index_select(0, own).float(), wanted)
    return [results[index] for index in range(len(spans))]


def _packs(
    model: LanguageModel, spans: Sequence[Span], label: str | None
) -> Iterator[tuple[list[int], Tensor, Tensor, Tensor]]:
    """Each pack's members and logits, and the row and the token of each of their targets."""
    with progress_bar(label, len(spans), unit="text") as bar:
        for pack, nodes in pack_spans(model, spans):
            rows = {node: row for row, node in enumerate(dict.fromkeys(nodes))}
            with fast_kernels(model), logits_at(model, pack, list(rows)) as logits:
                require_finite(model, logits)
            targets = [token for member in pack.members for token in spans[member].targets]
            wanted = torch.tensor([[rows[node] for node in nodes], targets], device=logits.device)
            yield pack.members, logits, wanted[0], wanted[1]
            bar.update(len(pack.members))


def token_log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def without_targets(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.scatter(-1, targets[:, None], -torch.inf)


def token_log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    """log p - log(1 - p), which stays exact, and keeps its gradient, where p rounds to 1."""
    return logits.gather(-1, targets[:, None])[:, 0] - without_targets(logits, targets).logsumexp(-1)


def require_finite(model: LanguageModel, logits: Tensor) -> None:
    if not logits.amax(-1).isfinite().all():
        raise ForgetMarkError(
            f"{model.name} gives NaN or infinite scores. Try --dtype float32; if that fails, its weights are damaged."
        )
