"""The one scorer: teacher-forced token probabilities for many spans."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.models.engine.forward import logits_at, pack_spans
from forgetmark_eval.models.engine.kernels import fast_linears
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.progress import progress_bar

Result = TypeVar("Result")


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

    def read(logits: Tensor, targets: Tensor) -> Score:
        total = float(token_log_probabilities(logits, targets).sum())
        return Score(total, len(targets), bool((logits.max(-1).indices == targets).all()))

    return read_logits(model, spans, read, label=label)


def likeliest_next(model: LanguageModel, prompts: Sequence[tuple[int, ...]], count: int) -> list[dict[int, float]]:
    """The tokens that are most likely to follow each prompt, likeliest first, with their log-probabilities."""

    def read(logits: Tensor, _: Tensor) -> dict[int, float]:
        scores, ids = logits[0].log_softmax(-1).topk(min(count, logits.shape[-1]))
        return dict(zip(ids.tolist(), scores.tolist(), strict=True))

    return read_logits(model, [Span((*prompt, 0), len(prompt)) for prompt in prompts], read)


def perplexities(model: LanguageModel, texts: Sequence[str]) -> list[float]:
    encoded = model.tokenizer(list(texts), add_special_tokens=False)["input_ids"] if texts else []
    return [math.exp(-text.mean) for text in score(model, [Span((model.start_id, *tokens), 1) for tokens in encoded])]


def read_logits(
    model: LanguageModel, spans: Sequence[Span], read: Callable[[Tensor, Tensor], Result], *, label: str | None = None
) -> list[Result]:
    """Call `read(logits, targets)` for each span, with one float32 row of logits for each target."""
    return read_each(model, spans, lambda _, logits, targets: read(logits, targets), label=label)


@torch.no_grad()
def read_each(
    model: LanguageModel,
    spans: Sequence[Span],
    read: Callable[[int, Tensor, Tensor], Result],
    *,
    label: str | None = None,
) -> list[Result]:
    """As `read_logits`, with the span's index first."""
    results: dict[int, Result] = {}
    with fast_linears(model.network), progress_bar(label, len(spans), unit="text") as bar:
        for pack, nodes in pack_spans(model, spans):
            rows = {node: row for row, node in enumerate(dict.fromkeys(nodes))}
            with logits_at(model, pack, list(rows)) as logits:
                require_finite(model, logits)
                lengths = [len(spans[member].targets) for member in pack.members]
                wanted = torch.tensor([rows[node] for node in nodes], device=logits.device).split(lengths)
                for member, own_rows in zip(pack.members, wanted, strict=True):
                    targets = torch.tensor(spans[member].targets, device=logits.device)
                    results[member] = read(member, logits.index_select(0, own_rows).float(), targets)
            bar.update(len(pack.members))
    return [results[index] for index in range(len(spans))]


def token_log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def mean_nll(logits: Tensor, targets: Tensor) -> Tensor:
    return -token_log_probabilities(logits, targets).mean()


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
