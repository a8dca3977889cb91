"""Make PyTorch use a GPU well: matrix units, and fewer kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm


@contextmanager
def tf32_products() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    original, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = original


def fused_norms(network: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """A forward pass of one kernel for each RMSNorm, which transformers spells out in eight."""
    kinds: dict[nn.Module, Any] = {one: type(one) for one in network.modules() if hasattr(one, "variance_epsilon")}
    return {
        module: partial(_normalize, module)
        for module, kind in kinds.items()
        if "forward" not in vars(module) and _is_plain_norm(kind)
    }


def _normalize(module: Any, inputs: Tensor) -> Tensor:
    dtype = torch.promote_types(inputs.dtype, module.weight.dtype)
    return rms_norm(inputs.to(dtype), module.weight.shape, module.weight.to(dtype), module.variance_epsilon).to(dtype)


@cache
@torch.no_grad()
def _is_plain_norm(kind: Any) -> bool:
    """Classes of this name also add 1 to the weight, take a gate or work in groups."""
    if not kind.__name__.endswith("RMSNorm") or kind.forward.__code__.co_argcount != 2:
        return False
    if kind.__init__.__code__.co_argcount != 3 or kind.__init__.__code__.co_varnames[1:3] != ("hidden_size", "eps"):
        return False
    norm, inputs = kind(8, 0.1), torch.linspace(-1, 2, 16).view(2, 8)
    norm.weight.copy_(torch.linspace(2, 3, 8))
    return torch.allclose(norm(inputs), _normalize(norm, inputs), atol=1e-5)
