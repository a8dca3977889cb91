"""Add a LoRA adapter to a model, and save what training made."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting, rescale_adapter_scale
from peft.tuners.lora import LoraLayer
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.models.engine.placement import is_on_disk, on_disk
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.multimodal import is_multimodal, other_modalities
from forgetmark_eval.models.sources import find_file, lineage, split_revision
from forgetmark_eval.models.training.matrices import expert_names

# They are copied, since loading a processor takes torchvision.
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)
# A whole shard passes through the host's memory.
_SHARD_SIZE = "5GB"
# In fewer blocks, MLPs alone cannot tell one prompt from another.
_DEEP = 12


def add_lora(model: LanguageModel, *, rank: int, seed: int, upper_mlps: bool = False) -> Any:
    """Adapt every linear layer and expert of the language model. Returns PEFT's wrapper, which saves and merges.

    `upper_mlps` leaves out attention and the lowest fifth of the blocks, unless the network is shallow or its MLPs
    are stacked experts.
    """
    # Llama 4's router is a linear layer that returns a pair, which PEFT cannot adapt.
    routers = [name for name, module in model.network.named_modules() if type(module).__name__ == "Llama4Router"]
    others = set(other_modalities(model.network))
    layers = [name for name in others if isinstance(model.network.get_submodule(name), torch.nn.Linear)]
    experts = [name for name in expert_names(model.network) if name.rpartition(".")[0] not in others]
    is_deep = model.config.num_hidden_layers >= _DEEP
    layers += _attention_and_lowest(model) if upper_mlps and is_deep and not experts else []
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        target_parameters=experts or None,
        exclude_modules=routers + layers or None,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed % 2**63)
        adapted = get_peft_model(model.network, config)
    base, config.revision = split_revision(model.name)
    config.base_model_name_or_path = str(Path(base).resolve()) if Path(base).is_dir() else base
    return adapted.eval()


def _attention_and_lowest(model: LanguageModel) -> list[str]:
    modules = dict(model.network.named_modules())
    attention = tuple(f"{name}." for name, module in modules.items() if type(module).__name__.endswith("Attention"))
    lowest = tuple(f".{block}." for block in range(model.config.num_hidden_layers // 5))
    linears = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    return [name for name in linears if name.startswith(attention) or _block_of(name) in lowest]


def _block_of(name: str) -> str | None:
    return match[0] if (match := re.search(r"\.\d+\.", name)) else None


@contextmanager
def adapter_settings(model: LanguageModel, *, strength: float, autocast: bool) -> Iterator[None]:
    """Scale the adapter. Under autocast, PEFT's own cast of each input to float32 is only undone again."""
    scaled = nullcontext() if strength == 1 else rescale_adapter_scale(model.network, strength)
    with scaled, disable_input_dtype_casting(model.network, active=autocast):
        yield


@contextmanager
def as_saved(model: LanguageModel) -> Iterator[None]:
    """Inside, each layer runs with its adapter merged and rounded as when saved. Training can go on afterwards."""
    unmerged = {}

    def weight_of(layer: Any) -> Any:
        return getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))

    def merge(layer: Any, _: object) -> None:
        weight = weight_of(layer)
        unmerged[layer], weight.data = weight.data, weight.data.clone()
        layer.merge()
        weight.data.copy_(weight.to(model.stored_dtype))

    def restore(layer: Any, *_: object) -> None:
        weight_of(layer).data = unmerged.pop(layer)
        layer.merged_adapters.clear()

    with ExitStack() as hooks:
        for module in model.network.modules():
            if isinstance(module, LoraLayer) and isinstance(module, torch.nn.Module):
                hooks.enter_context(module.register_forward_pre_hook(merge))
                hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def round_to_stored_dtype(model: LanguageModel) -> None:
    """Give the weights the values that they will have once saved, so that a check sees what ships."""
    for weight in model.network.parameters():
        if weight.is_floating_point() and weight.dtype != model.stored_dtype:
            weight.data.copy_(weight.to(model.stored_dtype))


def require_room(model: LanguageModel, folder: Path) -> None:
    needed = sum(weight.numel() for weight in model.network.parameters()) * model.stored_dtype.itemsize
    existing = next(parent for parent in folder.parents if parent.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise ForgetMarkError(
            f"The model takes {needed / 2**30:.1f} GiB, and {existing} has {free / 2**30:.1f} GiB free. "
            "Free some space, or write it elsewhere."
        )


def save_model(model: LanguageModel, folder: Path) -> None:
    """Write a folder that plain `from_pretrained` loads, in the precision of the original checkpoint."""
    network = model.network
    weights = {weight: weight.data for weight in network.parameters() if weight.dtype != model.stored_dtype}
    for part in network.config.sub_configs:
        if config := getattr(network.config, part, None):
            config.dtype = model.stored_dtype
    # transformers loads settings that it refuses to save, such as a temperature without sampling.
    settings, network.generation_config = network.generation_config, GenerationConfig()
    try:
        for weight, data in weights.items():
            weight.data = (
                on_disk(data.to(model.stored_dtype)) if is_on_disk(data) else data.to("cpu", model.stored_dtype)
            )
        network.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    finally:
        network.generation_config = settings
        for weight, data in weights.items():
            weight.data = data
    settings.to_json_file(folder / "generation_config.json")
    model.tokenizer.save_pretrained(folder)
    for name in reversed(lineage(model.name)) if is_multimodal(network.config) else ():
        for filename in _PROCESSOR_FILES:
            if path := find_file(name, filename):
                shutil.copyfile(path, folder / filename)
