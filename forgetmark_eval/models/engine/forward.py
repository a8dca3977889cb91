"""The one forward pass: logits for chosen nodes of a pack, and for no others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from forgetmark_eval.models.engine.attention import (
    Layout,
    TreeLayout,
    custom_attention,
    run_with_layout,
    steady_attention,
)
from forgetmark_eval.models.engine.budgets import pack_budget
from forgetmark_eval.models.engine.packing import Pack, Span, pack_sequences
from forgetmark_eval.models.model import LanguageModel


def pack_inputs(model: LanguageModel, sequences: Sequence[tuple[int, ...]], outputs: Sequence[int]) -> Iterator[Pack]:
    model.require_fits(max(map(len, sequences), default=0))
    max_tokens, max_outputs = pack_budget(model)
    return pack_sequences(sequences, outputs, max_tokens=max_tokens, max_outputs=max_outputs, limit=model.packing_limit)


def pack_spans(model: LanguageModel, spans: Sequence[Span]) -> Iterator[tuple[Pack, list[int]]]:
    """Packs, each with the node that predicts every target of its members, in order."""
    if any(not 0 < span.start < len(span.tokens) for span in spans):
        raise ValueError("A span needs at least one token of context and one to predict.")
    model.require_embedded(span.tokens for span in spans)
    for pack in pack_inputs(model, [span.tokens[:-1] for span in spans], [len(span.targets) for span in spans]):
        paths = zip(pack.members, pack.paths, strict=True)
        yield pack, [node for member, path in paths for node in path[spans[member].start - 1 :]]


@contextmanager
def logits_at(model: LanguageModel, pack: Pack, nodes: Sequence[int], layout: Layout | None = None) -> Iterator[Tensor]:
    """Yield one row of logits for each of `nodes`. A backward pass belongs inside, as it may run layers again."""
    device = model.device
    if pack.longest <= model.packing_limit:
        tokens, depths = torch.tensor([[pack.tokens], [pack.depths]], device=device)
        with custom_attention(model.network), _only_rows(model, nodes):
            yield run_with_layout(model.network, tokens, depths, layout or TreeLayout(pack, device))[0]
        return
    # Padding goes on the right, where no causal model can see it.
    width = pack.longest
    padded = [[pack.tokens[node] for node in path] + [0] * (width - len(path)) for path in pack.paths]
    places = {node: row * width + depth for row, path in enumerate(pack.paths) for depth, node in enumerate(path)}
    with steady_attention(), _only_rows(model, [places[node] for node in nodes]):
        yield model.network(input_ids=torch.tensor(padded, device=device), use_cache=False).logits[0]


@contextmanager
def _only_rows(model: LanguageModel, rows: Sequence[int]) -> Iterator[None]:
    """Drop the other positions just before the output layer, which keeps any scaling that the model does after it."""
    index = torch.tensor(rows, device=model.device)

    def select(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0].flatten(0, -2).index_select(0, index.to(inputs[0].device))[None]

    with model.network.get_output_embeddings().register_forward_pre_hook(select):
        yield
