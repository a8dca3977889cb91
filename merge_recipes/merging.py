"""Run a recipe through mergekit, in memory or from disk."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mergekit import merge_methods
from mergekit.config import MergeConfiguration
from mergekit.merge_methods import merge_tensors
from mergekit.merge_methods.base import ParameterScope
from mergekit.sparsify import magnitude
from torch import Tensor
lazy from mergekit.io.tasks import LoaderCache
lazy from mergekit.merge import run_merge
lazy from mergekit.options import MergeOptions

from forgetmark_eval.merge_recipes.names import loadable, recipe_data
from forgetmark_eval.models.embeddings import embedding_names, untie
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.sources import lineage
from forgetmark_eval.models.training.lora import save_model

Weights = dict[str, Tensor]


class ScalarRecipe(NamedTuple):
    """A recipe whose settings are the same for every tensor."""

    method: str
    models: list[str]
    base: int | None
    parameters: dict[str, Any]
    dtype: torch.dtype


# What the last cell loaded, for the next one. Only what the current cell needs is kept.
_resident: dict[str, Weights] = {}
_largest: dict[tuple[str, str, float, torch.dtype], Weights] = {}


def as_scalar(recipe: MergeConfiguration) -> ScalarRecipe | None:
    """None for a recipe that needs mergekit's planner: one with slices, gradients, filters or a tokenizer."""
    if not (recipe.models and recipe.dtype) or recipe.tokenizer or recipe.tokenizer_source or recipe.out_dtype:
        return None
    shared = recipe.parameters or {}
    by_model = {str(entry.model): entry.parameters or {} for entry in recipe.models}
    if len(by_model) < len(recipe.models) or recipe.chat_template:
        return None
    base = str(recipe.base_model) if recipe.base_model else None
    by_model |= {base: {}} if base and base not in by_model else {}
    values = [value for given in (shared, *by_model.values()) for value in given.values()]
    if not all(isinstance(value, int | float | str) for value in values):
        return None
    spec = merge_methods.get(recipe.merge_method).spec
    parameters: dict[str, Any] = {one.name: shared[one.name] for one in spec.shared_parameters if one.name in shared}
    for one in spec.input_parameters:
        parameters[one.name] = {
            place: (shared | given).get(one.name, one.default)
            for place, (name, given) in enumerate(by_model.items())
            if name != base or one.scope == ParameterScope.INPUT
        }
    names = list(by_model)
    return ScalarRecipe(
        recipe.merge_method, names, names.index(base) if base else None, parameters, getattr(torch, recipe.dtype)
    )


def merge_one(scalar: ScalarRecipe, tensors: list[Tensor], name: str | None = None) -> Tensor:
    merged: Tensor = merge_tensors(
        tensors, scalar.method, parameters=scalar.parameters, base_index=scalar.base, name=name, dtype=scalar.dtype
    )
    return merged


@torch.no_grad()
def merge_in_memory(
    scalar: ScalarRecipe, into: LanguageModel, digests: Mapping[str, str], load: LoadOptions, seed: int
) -> None:
    """Overwrite the weights of `into`. Embeddings that every source ties are merged once, and stay tied."""
    sources = _load_sources({digests[name]: name for name in scalar.models}, load)
    keys = [digests[name] for name in scalar.models]
    inputs, head = (f"{name}.weight" for name in embedding_names(into.network))
    if any(sources[key][inputs].data_ptr() != sources[key][head].data_ptr() for key in keys):
        untie(into.network)
    # Some buffers are learned too, such as a router's correction.
    weights = {weight: name for name, weight in into.network.state_dict(keep_vars=True).items()}
    masks = {}
    if scalar.method == "ties" and scalar.base is not None and not scalar.parameters.get("rescale"):
        # Which changes are largest does not depend on the ratio, and sorting them is most of the cost.
        densities = scalar.parameters["density"]
        masks = {
            place: _largest_changes(keys[place], keys[scalar.base], float(densities[place]), scalar.dtype, into.device)
            for place in densities
        }
        scalar = scalar._replace(parameters=scalar.parameters | {"density": 1.0})
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for weight, name in weights.items():
            if not weight.is_floating_point():
                continue
            tensors = [sources[key][name].to(into.device) for key in keys]
            for place, mask in masks.items():
                tensors[place] = torch.where(mask[name].to(into.device), tensors[place], tensors[scalar.base or 0])
            weight.copy_(merge_one(scalar, tensors, name))


def merge_on_disk(recipe: MergeConfiguration, scratch: Path, load: LoadOptions, seed: int) -> LanguageModel:
    release_sources()
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        options = MergeOptions(
            random_seed=seed, trust_remote_code=load.trust_remote_code, write_model_card=False, quiet=True
        )
        _forget_loaders()
        run_merge(_with_adapters_merged(recipe, Path(folder), load), f"{folder}/merged", options)
        _forget_loaders()
        return load_model(f"{folder}/merged", load)


def _with_adapters_merged(recipe: MergeConfiguration, folder: Path, load: LoadOptions) -> MergeConfiguration:
    """mergekit's own merge of an adapter is wrong for tied or resized embeddings, and rounds small changes away."""
    merged = {}
    for number, name in enumerate(map(str, recipe.referenced_models())):
        if len(lineage(loadable(name))) > 1:
            model = load_model(loadable(name), load.model_copy(update={"device": "cpu"}))
            merged[name] = str(folder / f"source-{number}")
            save_model(replace(model, stored_dtype=model.network.dtype), Path(merged[name]))
            del model
        elif "@" in name and Path(name).is_dir():
            # mergekit would take the rest of the path for a revision.
            merged[name] = str(folder / f"source-{number}")
            Path(merged[name]).symlink_to(Path(name).resolve(), target_is_directory=True)
    return MergeConfiguration.model_validate(recipe_data(recipe, merged))


def release_sources() -> None:
    _resident.clear()
    _largest.clear()


def _forget_loaders() -> None:
    """mergekit remembers each path's files for the life of the process."""
    LoaderCache().loaders.clear()


def _load_sources(names: Mapping[str, str], load: LoadOptions) -> dict[str, Weights]:
    for key in _resident.keys() - names.keys():
        del _resident[key]
    for mask in [mask for mask in _largest if not set(mask[:2]) <= names.keys()]:
        del _largest[mask]
    for key in names.keys() - _resident.keys():
        _resident[key] = load_model(
            loadable(names[key]), load.model_copy(update={"device": "cpu"})
        ).network.state_dict()
    return _resident


def _largest_changes(model: str, base: str, density: float, dtype: torch.dtype, device: torch.device) -> Weights:
    if (key := (model, base, density, dtype)) not in _largest:
        by_storage: dict[tuple[int, int], Tensor] = {}
        masks = {}
        for name, weight in _resident[model].items():
            original = _resident[base][name]
            if (storage := (weight.data_ptr(), original.data_ptr())) not in by_storage:
                change = weight.to(device, dtype) - original.to(device, dtype)
                by_storage[storage] = (magnitude(change, density) if change.any() else change).bool().cpu()
            masks[name] = by_storage[storage]
        _largest[key] = masks
    return _largest[key]
