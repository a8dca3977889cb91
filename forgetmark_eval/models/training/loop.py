"""The one training loop. What is learned comes from the loss function that each example carries."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.writing import atomic_file
from forgetmark_eval.models.engine.kernels import return_freed_memory
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.training.gradients import Step, accumulate_gradients, for_backward, trains_in_bfloat16
from forgetmark_eval.models.training.lora import adapter_settings
from forgetmark_eval.progress import progress_bar


class Twin(NamedTuple):
    """Another network with an adapter of the same shapes, which follows the trained one and adds to its gradient."""

    model: LanguageModel
    adapter_strength: float


Preconditioners = dict[Tensor, Callable[[Tensor], Tensor]]
"""For some weights, a symmetric linear map P. The optimizer then works on w, where the weight is P w."""


Rounds = Callable[[int], Sequence[Step]]
"""The steps of a round, or none to stop. It must depend on the round and the weights alone, so that a run resumes."""


def train(
    model: LanguageModel,
    rounds: Rounds,
    *,
    checkpoint: Path | None = None,
    mixed_precision: bool = False,
    gradient_checkpointing: bool = False,
    preconditioners: Preconditioners | None = None,
    twin: Twin | None = None,
    label: str | None = None,
) -> int:
    """Train the parameters that require gradients, and return the number of steps, counting any before a resume."""
    parameters, maps = _trained(model), preconditioners or {}
    optimizer = torch.optim.AdamW(parameters.values(), betas=(0.9, 0.99), weight_decay=0.0, fused=True)
    first_round, steps_done = _restore(checkpoint, parameters, optimizer)
    half = mixed_precision and trains_in_bfloat16(model)
    for round_number in count(first_round):
        steps = rounds(round_number)
        if not steps:
            break
        with (
            for_backward(model, gradient_checkpointing=gradient_checkpointing),
            for_backward(twin.model, gradient_checkpointing=gradient_checkpointing) if twin else nullcontext(),
            progress_bar(label and f"{label}, round {round_number + 1}", len(steps), unit="step") as bar,
        ):
            for step in steps:
                with adapter_settings(model, strength=step.adapter_strength, autocast=half):
                    loss = accumulate_gradients(model, step, half=half)
                if twin and step.in_twin:
                    loss += _add_twin_gradients(parameters, twin, step, half=half)
                norm = _update(optimizer, maps, step)
                steps_done += 1
                if not math.isfinite(loss + norm):
                    raise ForgetMarkError(
                        f"The loss became NaN or infinite at step {steps_done}. Lower the learning rate."
                    )
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
        if checkpoint:
            return_freed_memory()
            state = {"weights": parameters, "optimizer": optimizer.state_dict(), "done": (round_number + 1, steps_done)}
            with atomic_file(checkpoint, private=True) as draft, draft.open("wb") as file:
                torch.save(state, file)
    return steps_done


def train_steps(
    model: LanguageModel, steps: Sequence[Step], *, all_weights: bool = False, label: str | None = None
) -> None:
    """Run a fixed list of steps, on the adapter or on every weight."""
    if all_weights:
        model.network.requires_grad_(True)
    try:
        train(model, lambda round_number: [] if round_number else steps, label=label)
    finally:
        model.network.requires_grad_(False)


def _trained(model: LanguageModel) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.network.named_parameters() if weight.requires_grad}


@torch.no_grad()
def _update(optimizer: torch.optim.Optimizer, maps: Preconditioners, step: Step) -> float:
    """Take one step, and return the norm of the gradient before clipping."""
    (group,) = optimizer.param_groups
    before = {weight: weight.clone() for weight in maps}
    for weight, precondition in maps.items():
        if weight.grad is not None:
            weight.grad = precondition(weight.grad).contiguous()
    norm = float(torch.nn.utils.clip_grad_norm_(group["params"], 1.0))
    group["lr"] = step.learning_rate
    optimizer.step()
    optimizer.zero_grad()
    for weight, old in before.items():
        weight.copy_(old + maps[weight](weight - old))
    for weight in group["params"] if step.decay else ():
        weight.mul_(1 - step.decay)
    return norm


def _add_twin_gradients(parameters: dict[str, Tensor], twin: Twin, step: Step, *, half: bool) -> float:
    copies = _trained(twin.model)
    for name, copy in copies.items():
        copy.data.copy_(parameters[name])
    with adapter_settings(twin.model, strength=twin.adapter_strength, autocast=half):
        loss = accumulate_gradients(twin.model, Step(step.in_twin, step.learning_rate), half=half)
    found = {parameters[name]: copy.grad for name, copy in copies.items() if copy.grad is not None}
    torch.autograd.backward(list(found), [gradient.to(weight.device) for weight, gradient in found.items()])
    twin.model.network.zero_grad()
    return loss


def _restore(checkpoint: Path | None, parameters: dict[str, Tensor], optimizer: torch.optim.Optimizer) -> Iterable[int]:
    if checkpoint is None or not checkpoint.exists():
        return 0, 0
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    for name, weight in parameters.items():
        weight.data.copy_(state["weights"][name])
    optimizer.load_state_dict(state["optimizer"])
    return tuple(state["done"])
