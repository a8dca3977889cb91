"""Make PyTorch use a GPU well: matrix units, fewer kernels, and steps that are launched as one."""

import warnings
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


class Recording:
    """Replays the kernels of `step`, which takes its inputs from tensors that stay in place and may be run twice."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self._step, self._graph = step, torch.cuda.CUDAGraph()
        self._output: Tensor | None = None
        self._tried = False

    def __call__(self) -> Tensor:
        if self._output is not None:
            self._graph.replay()
            return self._output
        if self._tried:
            return self._step()
        self._tried = True
        if (expected := _without_waiting(self._step)) is None:
            return self._step()
        # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than many steps.
        with torch.cuda.stream(_recording_stream(expected.device)):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                output = self._step()
            finally:
                self._graph.capture_end()
        self._graph.replay()
        self._output = output if torch.allclose(output, expected, rtol=0.01, atol=0.01) else None
        return expected


@cache
def _recording_stream(device: torch.device) -> Any:
    """cuBLAS sets itself up on a stream's first product, which cannot be recorded."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(8, 8, device=device)
        nn.functional.linear(square @ square, square, square[0])
    return stream


def _without_waiting(step: Callable[[], Tensor]) -> Tensor | None:
    """None if the host has to read a result on the way, as most mixtures of experts do. That cannot be recorded."""
    original = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        return step()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode(original)
