"""Fill in a mergekit recipe for one cell, and refuse one that cannot work."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import yaml
from mergekit import merge_methods
from mergekit.config import MergeConfiguration

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.files.reading import read_text
from forgetmark_eval.merge_recipes.merging import as_scalar, merge_one
from forgetmark_eval.merge_recipes.names import recipe_data

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")


def expand(method: str, *, marked: str, donor: str, base: str, ratio: float) -> MergeConfiguration:
    shipped = {path.stem: path for path in sorted(Path(str(files(__package__))).glob("*.yaml"))}
    if not (path := shipped.get(method, Path(method))).is_file():
        raise ForgetMarkError(f"Unknown merge method {method}. Use {', '.join(shipped)} or a recipe's path.")
    values = {"marked": marked, "donor": donor, "base": base, "weight": ratio, "rest": round(1 - ratio, 12)}
    try:
        recipe = MergeConfiguration.model_validate(_fill(yaml.safe_load(read_text(path)), values))
        merge_methods.get(recipe.merge_method)
    except (yaml.YAMLError, ValueError, RuntimeError) as error:
        raise ForgetMarkError(f"{path} is not a mergekit recipe: {' '.join(str(error).split())[:200]}") from None
    return recipe


def with_tokenizer(recipe: MergeConfiguration, source: str) -> MergeConfiguration:
    """For models that differ in added tokens. mergekit then lines their embeddings up with those of `source`."""
    return MergeConfiguration.model_validate(recipe_data(recipe, {}) | {"tokenizer": {"source": source}})


def all_the_same(method: str, recipes: Sequence[MergeConfiguration], digests: Mapping[str, str]) -> bool:
    """Try the recipes on small random tensors, one for each distinct model. mergekit ignores some weights silently."""
    random, results = torch.Generator().manual_seed(0), []
    tensors = {digest: torch.randn(16, 16, generator=random) for digest in sorted(set(digests.values()))}
    for recipe in recipes:
        if scalar := as_scalar(recipe):
            try:
                with torch.random.fork_rng():
                    torch.manual_seed(0)
                    results.append(merge_one(scalar, [tensors[digests[name]] for name in scalar.models]).float())
            except (ValueError, RuntimeError, TypeError) as error:
                raise ForgetMarkError(f"mergekit refuses the recipe {method}: {first_line(error)}") from None
    if results:
        return all(torch.allclose(result, results[0], atol=1e-5) for result in results)
    return all(recipe == recipes[0] for recipe in recipes)


def _fill(node: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(node, dict):
        return {name: _fill(value, values) for name, value in node.items()}
    if isinstance(node, list):
        return [_fill(item, values) for item in node]
    if isinstance(node, str) and (match := _PLACEHOLDER.fullmatch(node)):
        if match[1] not in values:
            raise ValueError(f"{node} is unknown; use {', '.join(values)}")
        return values[match[1]]
    return node
