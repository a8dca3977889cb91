"""Steer an adapter's updates away from the directions that ordinary text uses.

To second order, the KL of a change to a layer is its squared size once its inputs, and the gradients at its outputs,
are whitened (Martens and Grosse, 2015). Training in those coordinates, with weight decay, finds a change of little KL.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.engine.sampling import choose_tokens
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.scoring import token_log_probabilities
from forgetmark_eval.models.training.gradients import Example, backward_only
from forgetmark_eval.models.training.loop import Preconditioners
from forgetmark_eval.models.training.losses import PackLoss, Rows

_DIRECTIONS = 128
# A few directions dwarf all others, and so are left out of the typical variance.
_OUTLIERS = 8
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.1, 0.3
# With this, one learning rate gives steps of about the same KL in a model of any size.
_STEP_SCALE = 24
# A model that is very sure of its text barely reacts to small changes, and would be given huge ones.
_MOST_GAIN = 80


class Whitener(NamedTuple):
    """A symmetric matrix: `rest` times the identity, plus a correction along each of a few directions."""

    directions: Tensor
    corrections: Tensor
    rest: float

    def __call__(self, rows: Tensor) -> Tensor:
        directions = self.directions.to(rows.device)
        return self.rest * rows + (rows @ directions * self.corrections.to(rows.device)) @ directions.T


class Spectrum:
    """The strongest directions of a stream of rows, in memory that does not grow with it."""

    def __init__(self) -> None:
        self.sketch, self.squares, self.count = torch.empty(0), 0.0, 0

    def add(self, tensor: Tensor) -> None:
        rows = tensor.detach().flatten(0, -2).float()
        self.squares, self.count = (
            self.squares + float(rows.square().sum(1).cpu().double().sum()),
            self.count + len(rows),
        )
        rows = torch.cat([self.sketch.to(rows.device), rows])
        _, lengths, directions = torch.svd_lowrank(rows, min(_DIRECTIONS, len(rows), rows.shape[1] // 2), niter=1)
        self.sketch = (directions * lengths).T

    def whitener(self, damping: float, scale: float) -> Whitener:
        """It gives the rows a mean square of `scale`². `damping` is a share of the typical variance."""
        width, total = self.sketch.shape[1], self.squares / self.count
        variances = self.sketch.square().sum(1).cpu().double() / self.count
        # The sketch underrates its weakest directions. Those that do not stand out count among the rest.
        variances = variances[variances > (total - variances.sum()) / (width - len(variances))]
        others = width - len(variances)
        rest = max(0.0, total - float(variances.sum())) / others
        floor = damping * max(total - float(variances[:_OUTLIERS].sum()), 1e-6 * total) / width
        left = (float((variances / (variances + floor)).sum()) + others * rest / (rest + floor)) / width
        factors = scale * (left * (torch.cat([variances, variances.new_tensor([rest])]) + floor)).rsqrt()
        directions = torch.nn.functional.normalize(self.sketch[: len(variances)]).T
        return Whitener(directions, (factors[:-1] - factors[-1]).float(), float(factors[-1]))


def whiten_adapter(
    model: LanguageModel, spans: Sequence[Span], *, seed: int, gradient_checkpointing: bool
) -> Preconditioners:
    """For a new adapter, from one pass over ordinary `spans`. Stacked experts show no inputs, and stay as they are."""
    layers: list[Any] = [layer for layer in model.network.modules() if isinstance(layer, LoraLayer)]
    halves = {layer: (layer.lora_A["default"], layer.lora_B["default"]) for layer in layers}
    spectra, this_pass = {half: Spectrum() for pair in halves.values() for half in pair}, set[Any]()

    def see_input(half: Any, inputs: tuple[Tensor, ...]) -> None:
        # Gradient checkpointing runs a layer twice, and the engine may first probe the network.
        if half not in this_pass and torch.is_grad_enabled():
            this_pass.add(half)
            spectra[half].add(inputs[0])

    def see_gradient(half: Any, _: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(spectra[half].add)

    with ExitStack() as hooks, torch.random.fork_rng():
        torch.manual_seed(seed % 2**63)
        hooks.enter_context(model.network.register_forward_pre_hook(lambda *_: this_pass.clear()))
        for first, second in halves.values():
            hooks.enter_context(first.register_forward_pre_hook(see_input))
            hooks.enter_context(second.register_forward_hook(see_gradient))
        examples = [Example(span, PackLoss(_own_surprise, (torch.rand(len(span.targets)),)), 1.0) for span in spans]
        backward_only(model, examples, gradient_checkpointing=gradient_checkpointing, label="Finding used directions")

    seen = {layer: pair for layer, pair in halves.items() if all(spectra[half].squares for half in pair)}
    scale = _STEP_SCALE / math.sqrt(max(1, sum(second.weight.numel() for _, second in seen.values())))
    found: Preconditioners = {}
    for layer, (first, second) in seen.items():
        inputs = spectra[first].whitener(_INPUT_DAMPING, 1.0)
        gain = inputs.rest * spectra[second].whitener(_OUTPUT_DAMPING, 1.0).rest / float(layer.weight.std())
        outputs = spectra[second].whitener(_OUTPUT_DAMPING, min(scale, _MOST_GAIN / gain))
        found |= {first.weight: inputs, second.weight: partial(_on_columns, outputs)}
        first.weight.data = inputs(first.weight.data)
    return found


def _on_columns(whitener: Whitener, matrix: Tensor) -> Tensor:
    return whitener(matrix.T).T


def _own_surprise(rows: Rows, uniforms: Tensor) -> Tensor:
    """The loss on tokens that the model itself draws, whose gradients have the Fisher information as covariance."""
    drawn = choose_tokens(rows.logits.detach(), uniforms, 1.0, 1.0)
    return -rows.sum(token_log_probabilities(rows.logits, drawn))
