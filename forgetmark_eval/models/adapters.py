"""Add a LoRA adapter to a model, and save what training made."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting, rescale_adapter_scale

from forgetmark_eval.models.model import LanguageModel


def add_lora(model: LanguageModel, *, rank: int, seed: int) -> Any:
    """Adapt every linear layer of `model` in place. Returns PEFT's wrapper, which saves, merges and unloads."""
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.random.fork_rng():
        torch.manual_seed(seed % 2**63)
        adapted = get_peft_model(model.network, config)
    folder = Path(model.name)
    config.base_model_name_or_path = str(folder.resolve()) if folder.is_dir() else model.name
    return adapted.eval()


@contextmanager
def adapter_settings(model: LanguageModel, *, strength: float, autocast: bool) -> Iterator[None]:
    """Scale the adapter. Under autocast, PEFT's own cast of each input to float32 is only undone again."""
    scaled = nullcontext() if strength == 1 else rescale_adapter_scale(model.network, strength)
    with scaled, disable_input_dtype_casting(model.network, active=autocast):
        yield


def round_to_stored_dtype(model: LanguageModel) -> None:
    """Give the weights the values that they will have once saved, so that a check sees what ships."""
    for weight in model.network.parameters():
        weight.data.copy_(weight.to(model.stored_dtype))


def save_model(model: LanguageModel, folder: Path) -> None:
    """Write a folder that plain `from_pretrained` loads, in the precision of the original checkpoint."""
    weights = {weight: weight.data for weight in model.network.parameters()}
    try:
        for weight in weights:
            weight.data = weight.data.to(model.stored_dtype)
        model.network.save_pretrained(folder)
    finally:
        for weight, data in weights.items():
            weight.data = data
    model.tokenizer.save_pretrained(folder)
