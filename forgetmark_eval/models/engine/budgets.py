"""How much work goes into one pass: little enough for a CPU's cache, or enough to fill an accelerator's memory."""

import math
from typing import Any

import torch

from forgetmark_eval.models.model import LanguageModel

_CPU_TOKENS, _CPU_LOGITS, _CPU_ROWS, _CPU_CACHE_BYTES = 1024, 2**25, 256, 2**30
# Beyond these, an accelerator gets no quicker.
_MOST_TOKENS, _MOST_ROWS = 16_384, 4096
_FEWEST_TOKENS = 512
# A logit in its own precision, and a few float32 tensors of its shape.
_LOGIT_BYTES = 24
# A block's activations for one token, in units of its width. Training keeps those of every block.
_ACTIVATIONS = 24
# For an accelerator that does not say.
_ASSUMED_BYTES = 2**33


def pack_budget(model: LanguageModel) -> tuple[int, int]:
    """The most tokens in a pack, and the most rows of logits."""
    config, free = model.config, free_bytes(model.device)
    if free is None:
        return _CPU_TOKENS, _CPU_LOGITS // config.vocab_size
    blocks = config.num_hidden_layers if torch.is_grad_enabled() else 2
    token_bytes = blocks * _ACTIVATIONS * config.hidden_size * model.network.dtype.itemsize
    tokens = min(max(_round_down(free / 3 / token_bytes), _FEWEST_TOKENS), _MOST_TOKENS)
    return tokens, _round_down(free / 3 / (_LOGIT_BYTES * config.vocab_size))


def decoding_rows(model: LanguageModel, length: int) -> int:
    """How many replies, of up to `length` tokens with their prompts, to decode at once."""
    config, free = model.config, free_bytes(model.device)
    cache_bytes = length * 2 * config.num_hidden_layers * _key_width(config) * model.network.dtype.itemsize
    if free is None:
        return max(1, min(_CPU_ROWS, _CPU_CACHE_BYTES // cache_bytes))
    return min(_MOST_ROWS, _round_down(free / 3 / (cache_bytes + _LOGIT_BYTES * config.vocab_size)))


def free_bytes(device: torch.device) -> int | None:
    """None on a CPU. What PyTorch holds for reuse counts as free."""
    if device.type != "cuda":
        return None if device.type == "cpu" else _ASSUMED_BYTES
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _key_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int((getattr(config, "num_key_value_heads", None) or heads) * head_size)


def _round_down(count: float) -> int:
    """To a power of two, so that a small change in free memory seldom changes the packs, and with them the rounding."""
    return 1 << int(math.log2(max(1, count)))
