"""Attention over a prefix tree, plugged into transformers through its attention interface."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from forgetmark_eval.models.engine.packing import Pack, pack_sequences
from forgetmark_eval.models.engine.placement import execution_device

_NAME = "forgetmark"
# A GPU's attention kernel copies a mask whose rows are of another length.
_ALIGNMENT = 16
_BLOCK, _LONGEST_BLOCK = 64, 1024
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class Layout(Protocol):
    """Decides which keys each query sees. Tensors are (batch, heads, tokens, head size)."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


class TreeLayout:
    """Each node sees its ancestors. Queries go in blocks, so the cost follows the depth and not the pack's size.

    A CPU takes one block at a time. An accelerator takes them all at once, each padded to the most keys.
    """

    def __init__(self, pack: Pack, device: torch.device, *, at_once: bool | None = None) -> None:
        ends, at_once = torch.tensor(pack.ends), device.type != "cpu" if at_once is None else at_once
        # A block needs about its own keys and one path, so in a longer block that path costs less.
        size = min(_LONGEST_BLOCK, _BLOCK * math.ceil(pack.longest / _BLOCK / 2)) if at_once else _BLOCK
        starts = range(0, len(ends), size)
        keys = [torch.nonzero(ends[: first + size] > first).flatten() for first in starts]
        queries = [torch.arange(first, min(first + size, len(ends))) for first in starts]
        groups = [(queries, keys)] if at_once else [([own], [seen]) for own, seen in zip(queries, keys, strict=True)]
        self._groups = [_Blocks.of(*group, ends.to(device), _ALIGNMENT if at_once else 1) for group in groups]
        self._masks: dict[tuple[int, torch.dtype], list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Heads that share keys pose as further queries of one head. A GPU's fused kernels refuse them with a mask.
        (_, heads, count, size), key_heads = query.shape, key.shape[1]
        if (kind := (heads // key_heads, query.dtype)) not in self._masks:
            self._masks[kind] = [group.mask.to(query.dtype).repeat(1, 1, kind[0], 1) for group in self._groups]
        attend = _attend_by_products if torch.is_autocast_enabled("cpu") else scaled_dot_product_attention
        lengths, results = [group.mask.shape[1] * group.mask.shape[2] for group in self._groups], []
        queries = pad(query[0], (0, 0, 0, sum(lengths) - count)) if sum(lengths) > count else query[0]
        for own, group, mask in zip(queries.split(lengths, dim=1), self._groups, self._masks[kind], strict=True):
            _, blocks, length, _ = group.mask.shape
            grouped = own.reshape(key_heads, -1, blocks, length, size).transpose(1, 2).flatten(2, 3)
            keys, values = (one[0].index_select(1, group.keys).unflatten(1, (blocks, -1)) for one in (key, value))
            attended = attend(grouped, keys, values, mask, scale=scale).unflatten(2, (-1, length))
            results.append(attended.permute(1, 3, 0, 2, 4).reshape(blocks * length, heads, -1))
        return (torch.cat(results) if len(results) > 1 else results[0])[None, :count].transpose(1, 2)


class _Blocks(NamedTuple):
    """Blocks of queries that go into one call."""

    keys: Tensor
    mask: Tensor
    """(1, block, query, key)"""

    @classmethod
    def of(cls, queries: list[Tensor], keys: list[Tensor], ends: Tensor, alignment: int) -> Self:
        # Padding asks what the last node asks, and offers a key that comes after every node.
        asking = pad_sequence(queries, batch_first=True, padding_value=len(ends) - 1).to(ends.device)[:, :, None]
        offered = pad_sequence(keys, batch_first=True, padding_value=len(ends))
        offered = pad(offered, (0, -offered.shape[1] % alignment), value=len(ends)).to(ends.device)[:, None]
        real = offered.clamp(max=len(ends) - 1)
        return cls(real.flatten(), torch.where((offered <= asking) & (asking < ends[real]), 0.0, -torch.inf)[None])


def _attend_by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float | None) -> Tensor:
    """For one block. In bfloat16 on a CPU, this trains four times as fast as the fused kernel."""
    scores = torch.baddbmm(mask[0], query.squeeze(1), key.squeeze(1).mT, alpha=scale or query.shape[-1] ** -0.5)
    return (scores.softmax(-1) @ value.squeeze(1))[:, None]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, forgetmark_layout: Layout, **settings: Any
) -> tuple[Tensor, None]:
    if mask is not None or any(settings.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("This attention variant needs the plain path.")
    return forgetmark_layout.attend(query, key, value, settings.get("scaling")).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attention)


def steady_attention() -> AbstractContextManager[None]:
    """Leave out cuDNN's kernel, which plans anew for each shape. Every pack and decoding step has another."""
    kernels: AbstractContextManager[None] = sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
    return kernels


@contextmanager
def custom_attention(network: Any) -> Iterator[None]:
    """Inside, `run_with_layout` works. The network may be borrowed, so it is left as it was found."""
    config = network.config.get_text_config()
    original = config._attn_implementation
    config._attn_implementation = _NAME
    try:
        with steady_attention():
            yield
    finally:
        config._attn_implementation = original


def run_with_layout(network: Any, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    logits: Tensor = network(input_ids=tokens, position_ids=positions, use_cache=False, forgetmark_layout=layout).logits
    return logits


def packing_limit(network: Any) -> int:
    """The longest sequence for which tree attention equals the network's own; 0 if there is none."""
    config = network.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        not getattr(network, "_supports_attention_backend", False)
        or kinds - {"full_attention", "sliding_attention"}
        or len(set(getattr(network, "hf_device_map", {}).values())) > 1
    ):
        return 0
    # Past the window a layer hides distant tokens, and past the original length some position encodings change
    # with the longest sequence of the batch.
    limits = ("sliding_window", "original_max_position_embeddings", "max_position_embeddings")
    limit = min((getattr(config, name, None) or 2**31 for name in limits), default=0)
    return limit if _tree_matches_plain(network, min(limit, 6)) else 0


@torch.no_grad()
def _tree_matches_plain(network: Any, length: int) -> bool:
    """Flags can be wrong, so compare the two paths on a sequence that shares its pack with another."""
    tokens = torch.linspace(3, network.config.get_text_config().vocab_size // 4, 2 * length).long().tolist()
    sequences = [tuple(tokens[:length]), (tokens[0], *tokens[length + 1 :])]
    (pack,) = pack_sequences(sequences, [1, 1], max_tokens=2 * length, max_outputs=2, limit=length)
    device = execution_device(network)
    plain = network(input_ids=torch.tensor([sequences[pack.members[1]]], device=device), use_cache=False).logits[0]
    try:
        with custom_attention(network):
            inputs = torch.tensor([[pack.tokens], [pack.depths]], device=device)
            tree = run_with_layout(network, inputs[0], inputs[1], TreeLayout(pack, device))[0, pack.paths[1]]
    except NotImplementedError, TypeError:
        return False
    expected, actual = plain.float().log_softmax(-1), tree.float().log_softmax(-1)
    tolerance = 2e-3 if plain.dtype == torch.float32 else 0.1
    return bool((expected - actual).std() <= tolerance * expected.std())
