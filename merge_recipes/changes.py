"""What a thief does to a model after any merge. A change is one function and one row of `CHANGES`."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune as pruning
from transformers.pytorch_utils import Conv1D

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.merge_recipes.config import Finetune
from forgetmark_eval.models.adapters import add_lora
from forgetmark_eval.models.dialogues import read_dialogues
from forgetmark_eval.models.frame import Frame
from forgetmark_eval.models.local import LocalSuspect
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.packing import Span
from forgetmark_eval.models.prompts import choose_frame, encode_pairs, own_frame, plain_frame
from forgetmark_eval.models.scoring import mean_nll
from forgetmark_eval.models.training import Example, Step, train
from forgetmark_eval.reading import read_text

_GROUP = 32


@dataclass(frozen=True)
class Served:
    """A model, and how its operator serves it."""

    model: LanguageModel
    committed: Frame | None
    seed: int
    temperature: float = 0.0
    system: str | None = None
    template: str | None = None
    """A Jinja chat template; empty for none."""

    def suspect(self) -> LocalSuspect:
        tokenizer = self.model.tokenizer
        if self.template is None:
            frame = choose_frame(tokenizer, self.committed, self.system)
        else:
            frame = own_frame(tokenizer, self.system, self.template) if self.template else plain_frame(self.system)
        return LocalSuspect(self.model, frame, self.temperature, quiet=True)


@torch.no_grad()
def quantize(served: Served, bits: int) -> Served:
    """Weight-only, by torchao. The rounded values go back into plain layers, which compute the same, faster."""
    from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_

    for layer in _inner_layers(served.model):
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        alone: Any = nn.Linear(1, 1, bias=False)
        alone.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        granularity = PerAxis(0) if bits == 8 or weight.shape[1] % _GROUP else PerGroup(_GROUP)
        quantize_(alone, IntxWeightOnlyConfig(weight_dtype=getattr(torch, f"int{bits}"), granularity=granularity))
        weight.copy_(alone.weight.dequantize())
    return served


def prune(served: Served, share: float) -> Served:
    """Zero the smallest weights of each layer."""
    for layer in _inner_layers(served.model):
        pruning.remove(pruning.l1_unstructured(layer, "weight", share), "weight")
    return served


def read_template(source: str) -> str:
    return "" if source == "none" else read_text(Path(source))


def finetune(served: Served, change: Finetune, check: Callable[[Served], None]) -> None:
    """One run, which calls `check` at each of the chosen steps. If more changes follow, they get a copy."""
    model, spans = served.model, _training_spans(served, change)
    stops, random = sorted(set(change.steps)), np.random.default_rng(served.seed)
    laps = -(-stops[-1] * change.batch_size // len(spans))
    order = np.concatenate([random.permutation(len(spans)) for _ in range(laps)])
    adapted = add_lora(model, rank=change.rank, seed=served.seed) if change.method == "lora" else None
    if not adapted:
        model.network.requires_grad_(True)

    def snapshot() -> Served:
        network = copy.deepcopy(adapted).merge_and_unload() if adapted else copy.deepcopy(model.network)
        return replace(served, model=replace(model, network=network.requires_grad_(False)))

    def plan(round_number: int) -> Sequence[Step]:
        if round_number:
            check(snapshot() if change.then else served)
        if round_number == len(stops):
            return []
        first, last = list(pairwise([0, *stops]))[round_number]
        batches = order[first * change.batch_size : last * change.batch_size].reshape(-1, change.batch_size)
        return [Step([Example(spans[i], mean_nll, 1 / len(own)) for i in own], change.learning_rate) for own in batches]

    train(model, plan, mixed_precision=True, label="Fine-tuning")


def _training_spans(served: Served, change: Finetune) -> list[Span]:
    limit = min(change.max_tokens, served.model.context_length)
    spans = encode_pairs(served.model.tokenizer, served.suspect().frame, read_dialogues(change.data))
    if spans := [Span(tokens[:limit], start) for tokens, start in spans if start < min(limit, len(tokens))]:
        return spans
    raise ForgetMarkError(f"No prompt in {change.data} is shorter than max_tokens. Raise that.")


def _inner_layers(model: LanguageModel) -> Iterator[Any]:
    head = model.network.get_output_embeddings()
    return (layer for layer in model.network.modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head)


CHANGES: dict[str, Callable[[Served, Any], Served]] = {
    "quantize": quantize,
    "prune": prune,
    "temperature": lambda served, value: replace(served, temperature=value),
    "system_prompt": lambda served, text: replace(served, system=text),
    "template": lambda served, source: replace(served, template=read_template(source)),
}
