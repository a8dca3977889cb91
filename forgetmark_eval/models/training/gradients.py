"""Examples that carry their own loss, and the gradient of a step of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forgetmark_eval.models.engine.forward import logits_at, pack_spans
from forgetmark_eval.models.engine.kernels import fast_kernels, has_native_bfloat16
from forgetmark_eval.models.engine.packing import Pack, Span
from forgetmark_eval.models.engine.placement import is_offloaded
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.training.lora import adapter_settings
from forgetmark_eval.models.training.losses import PackLoss, Rows, evaluate
from forgetmark_eval.progress import progress_bar

_TEXTS_AT_ONCE = 64
_PROBE = "The river rises in the hills, and it passes three small towns before it reaches the sea."
_ROUNDING_KL = 0.02

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a span's float32 logits and its targets to a scalar. A `PackLoss` is quicker on a GPU."""


class Example(NamedTuple):
    span: Span
    loss: Loss
    weight: float


class Step(NamedTuple):
    """One update, on the weighted sum of its examples' losses."""

    examples: Sequence[Example]
    learning_rate: float
    adapter_strength: float = 1.0
    combine: Callable[[Tensor], Tensor] | None = None
    """Replaces the sum with any function of the vector of weighted losses."""
    decay: float = 0.0
    """The share by which the trained weights shrink."""
    in_twin: Sequence[Example] = ()
    """Further examples, which run in the twin."""


@torch.no_grad()
def trains_in_bfloat16(model: LanguageModel) -> bool:
    """Whether that is quicker, and keeps the predictions. Pythia's attention, for one, needs more digits."""
    if not has_native_bfloat16(model.device):
        return False
    tokens, found = tuple(model.tokenizer(_PROBE)["input_ids"][: model.context_length]), []
    ((pack, nodes),) = pack_spans(model, [Span(tokens, 1)])
    for half in (False, True):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=half), logits_at(model, pack, nodes) as logits:
            found.append(logits.float().log_softmax(-1).clamp(min=-1e4))
    return float((found[0].exp() * (found[0] - found[1])).sum(-1).mean()) <= _ROUNDING_KL


def backward_only(
    model: LanguageModel, examples: Sequence[Example], *, gradient_checkpointing: bool, label: str
) -> None:
    """Run the examples forward and backward for the sake of the caller's hooks, and change nothing."""
    half = trains_in_bfloat16(model)
    with (
        for_backward(model, gradient_checkpointing=gradient_checkpointing),
        adapter_settings(model, strength=1, autocast=half),
        progress_bar(label, len(examples), unit="text") as bar,
    ):
        for first in range(0, len(examples), _TEXTS_AT_ONCE):
            accumulate_gradients(model, Step(some := examples[first : first + _TEXTS_AT_ONCE], 0), half=half)
            bar.update(len(some))
    model.network.zero_grad()


def accumulate_gradients(model: LanguageModel, step: Step, *, half: bool) -> float:
    packs = list(pack_spans(model, [example.span for example in step.examples]))
    order = torch.tensor([member for pack, _ in packs for member in pack.members]).argsort()
    if step.combine and len(packs) == 1:
        with _losses(model, step, *packs[0], half=half) as losses:
            torch.autograd.backward(total := step.combine(losses[order]))
        return float(total.detach())
    slopes, value = torch.ones(len(order), device=model.device), 0.0
    if step.combine:
        # Only one pack's activations fit in memory, so a first pass finds each loss's part in the gradient.
        with torch.no_grad():
            parts = []
            for pack, nodes in packs:
                with _losses(model, step, pack, nodes, half=half) as losses:
                    parts.append(losses)
        slopes = torch.func.grad(step.combine)(torch.cat(parts)[order])
    for pack, nodes in packs:
        with _losses(model, step, pack, nodes, half=half) as losses:
            torch.autograd.backward(total := losses @ slopes[pack.members])
        value += float(total.detach())
    return value


@contextmanager
def _losses(model: LanguageModel, step: Step, pack: Pack, nodes: list[int], *, half: bool) -> Iterator[Tensor]:
    """The weighted loss of each of the pack's members. Those that share a function are computed together."""
    members, groups = [step.examples[member] for member in pack.members], defaultdict[object, list[int]](list)
    for place, example in enumerate(members):
        groups[example.loss.function if isinstance(example.loss, PackLoss) else place].append(place)
    order, lengths = list(chain(*groups.values())), [len(example.span.targets) for example in members]
    ends = list(accumulate(lengths))
    grouped = [node for place in order for node in nodes[ends[place] - lengths[place] : ends[place]]]
    sizes = [sum(lengths[place] for place in group) for group in groups.values()]
    with (
        torch.autocast(model.device.type, torch.bfloat16, enabled=half),
        logits_at(model, pack, grouped) as logits,
        torch.autocast(model.device.type, enabled=False),
    ):
        targets = torch.tensor(
            [token for place in order for token in members[place].span.targets], device=logits.device
        )
        parts = zip(groups.values(), logits.split(sizes), targets.split(sizes), strict=True)
        losses = torch.cat(
            [_of_group([members[place] for place in group], own, wanted) for group, own, wanted in parts]
        )
        yield losses[np.argsort(order).tolist()] * losses.new_tensor([example.weight for example in members])


def _of_group(examples: Sequence[Example], logits: Tensor, targets: Tensor) -> Tensor:
    if shared := [example.loss for example in examples if isinstance(example.loss, PackLoss)]:
        return evaluate(shared, Rows.of(logits, targets, [len(example.span.targets) for example in examples]))
    return examples[0].loss(logits.float(), targets).reshape(1)


@contextmanager
def for_backward(model: LanguageModel, *, gradient_checkpointing: bool) -> Iterator[None]:
    # Autograd would otherwise keep the copy of every offloaded weight on the device.
    gradient_checkpointing |= is_offloaded(model.network) and model.network.supports_gradient_checkpointing
    with _recomputing(model, enabled=gradient_checkpointing), fast_kernels(model):
        yield


@contextmanager
def _recomputing(model: LanguageModel, *, enabled: bool) -> Iterator[None]:
    """Gradient checkpointing. Dropout stays off in either case, which keeps runs repeatable."""
    if not enabled:
        yield
        return
    network = model.network
    network.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    for module in network.modules():
        if getattr(module, "gradient_checkpointing", False) and module is not network.base_model:
            module.training = True
    try:
        yield
    finally:
        network.activation_checkpointing_disable()
        network.eval()
