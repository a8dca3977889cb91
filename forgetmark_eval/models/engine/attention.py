"""Attention over a prefix tree, plugged into transformers through its attention interface."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from forgetmark_eval.models.engine.packing import Pack, pack_sequences
from forgetmark_eval.models.engine.placement import execution_device

_NAME = "forgetmark"
_CPU_BLOCK, _ACCELERATOR_BLOCK = 64, 1024
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class Layout(Protocol):
    """Decides which keys each query sees. Tensors are (batch, heads, tokens, head size)."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


class TreeLayout:
    """Each node sees its ancestors. Queries go in blocks, so the cost follows the depth and not the pack's size."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        ends = torch.tensor(pack.ends)
        self._size = _CPU_BLOCK if device.type == "cpu" else _ACCELERATOR_BLOCK
        self._blocks: list[tuple[Tensor, Tensor]] = []
        self._repeated: dict[tuple[int, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
        for first in range(0, len(ends), self._size):
            queries = torch.arange(first, min(first + self._size, len(ends)))[:, None]
            keys = torch.nonzero(ends[: first + self._size] > first).flatten()
            visible = (keys <= queries) & (queries < ends[keys])
            self._blocks.append((keys.to(device), torch.where(visible, 0.0, -torch.inf).to(device)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Heads that share keys pose as further queries of one head. A GPU's fused kernels refuse them with a mask.
        key, value, (heads, _, size) = key[0], value[0], query[0].shape
        attend = _attend_by_products if torch.is_autocast_enabled("cpu") else _attend_fused
        results = []
        for block, (keys, mask) in zip(
            query[0].split(self._size, dim=1), self._masks(heads // len(key), query.dtype), strict=True
        ):
            grouped = block.reshape(len(key), -1, size)
            attended = attend(grouped, key.index_select(1, keys), value.index_select(1, keys), mask, scale)
            results.append(attended.reshape(heads, block.shape[1], -1).transpose(0, 1))
        return torch.cat(results)[None].transpose(1, 2)

    def _masks(self, group: int, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        if (group, dtype) not in self._repeated:
            self._repeated[group, dtype] = [(keys, mask.to(dtype).repeat(group, 1)) for keys, mask in self._blocks]
        return self._repeated[group, dtype]


def _attend_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    return scaled_dot_product_attention(query[None], key[None], value[None], attn_mask=mask, scale=scale)[0]


def _attend_by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """In bfloat16 on a CPU, this trains four times as fast as the fused kernel."""
    return torch.baddbmm(mask, query, key.transpose(1, 2), alpha=scale or query.shape[-1] ** -0.5).softmax(-1) @ value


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
    except (NotImplementedError, TypeError):
        return False
    expected, actual = plain.float().log_softmax(-1), tree.float().log_softmax(-1)
    tolerance = 2e-3 if plain.dtype == torch.float32 else 0.1
    return bool((expected - actual).std() <= tolerance * expected.std())
