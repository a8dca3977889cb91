"""Choose the kernels that a network runs on, and make PyTorch use a CPU well.

PyTorch sends float32 matrix products to MKL, which uses half the vector width on AMD processors. oneDNN, which ships
in the same wheel, uses all of it and gives the same result up to rounding.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from forgetmark_eval.models.engine.accelerator import fused_norms, tf32_products
from forgetmark_eval.models.model import LanguageModel

_REORDER_BUDGET_BYTES = 2 * 2**30
_CACHED_LOGITS = 2**20


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (gradient,) = gradients
        inputs, weight = context.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        for_inputs, for_weight, for_bias = context.needs_input_grad
        return (
            _product(gradient, weight.t()) if for_inputs else None,
            _product(rows.t(), inputs.reshape(len(rows), -1).t()) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _forward(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs, weight, bias)
    if torch.is_grad_enabled():
        result: Tensor = _Linear.apply(inputs, weight, bias)
        return result
    return _product(inputs, weight, bias)


def _eligible(module: nn.Module) -> bool:
    # Subclasses, quantised weights and offloading hooks bring their own forward pass.
    return (
        type(module) is nn.Linear
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
        and module.weight.dtype == torch.float32
        and module.weight.device.type == "cpu"
        and min(module.weight.shape) >= 128
    )


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and _has_onednn() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def fast_kernels(model: LanguageModel, *, reorder: bool = False) -> Iterator[None]:
    """Inside, the network runs on the best kernels for its device. `reorder` pays in decoding on a CPU."""
    on_gpu = model.device.type == "cuda"
    forwards = fused_norms(model.network) if on_gpu else onednn_linears(model.network, reorder=reorder)
    try:
        for module, forward in forwards.items():
            module.forward = forward
        with tf32_products() if on_gpu and model.tf32 else nullcontext():
            yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


def onednn_linears(network: nn.Module, *, reorder: bool) -> dict[nn.Module, Callable[..., Tensor]]:
    """A forward pass for each layer that gains. `reorder` keeps a second copy of small models in oneDNN's layout."""
    layers: list[Any] = [module for module in network.modules() if _eligible(module)] if _has_onednn() else []
    reorder = reorder and sum(layer.weight.nbytes for layer in layers) <= _REORDER_BUDGET_BYTES
    arrange = torch.ops.mkldnn._reorder_linear_weight
    return {
        layer: partial(_forward, arrange(layer.weight.detach(), 128) if reorder else layer.weight, layer.bias)
        for layer in layers
    }


def rows_at_once(logits: Tensor) -> int:
    """On a CPU, a few rows at a time stay in the cache through the several passes over them."""
    return max(1, _CACHED_LOGITS // logits.shape[-1] if logits.device.type == "cpu" else len(logits))


def return_freed_memory() -> None:
    """The next phase needs blocks of other sizes, so what this one freed would only add to the peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
