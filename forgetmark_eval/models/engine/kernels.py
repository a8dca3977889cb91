"""Make PyTorch use a CPU well.

PyTorch sends float32 matrix products to MKL, which uses half the vector width on AMD processors. oneDNN, which ships
in the same wheel, uses all of it and gives the same result up to rounding.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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
        result: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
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
def fast_linears(network: nn.Module, *, reorder: bool = False) -> Iterator[None]:
    """Use oneDNN inside. `reorder` keeps a second copy of small models in its layout, which pays in decoding."""
    layers: list[Any] = [module for module in network.modules() if _eligible(module)] if _has_onednn() else []
    reorder = reorder and sum(layer.weight.nbytes for layer in layers) <= _REORDER_BUDGET_BYTES
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 128) if reorder else layer.weight
            layer.forward = partial(_forward, weight, layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def rows_at_once(logits: Tensor) -> int:
    """On a CPU, a few rows at a time stay in the cache through the several passes over them."""
    return max(1, _CACHED_LOGITS // logits.shape[-1] if logits.device.type == "cpu" else len(logits))


def return_freed_memory() -> None:
    """The next phase needs blocks of other sizes, so what this one freed would only add to the peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
