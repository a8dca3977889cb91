"""Name and describe a model without loading its weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import torch

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.hashing import digest, file_digest
from forgetmark_eval.jobs.remembered import remembered
from forgetmark_eval.models.embeddings import embedding_names
from forgetmark_eval.models.loading import ModelSource, load_without_weights, require_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.sources import (
    adapter_weights,
    explaining,
    find_file,
    hub_commit,
    is_gguf,
    lineage,
    model_folder,
    weight_files,
    weights_entry,
)

_READ = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py"}
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("tokenizer.model", "spiece.model", "tiktoken.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
)


class Provenance(NamedTuple):
    commit: str | None
    """Of a model on the hub."""
    files: dict[str, str]
    """What sha256sum gives for each file that loading reads. Those of an adapter's base start with base/."""


class Signature(NamedTuple):
    shapes: dict[str, torch.Size]
    """Of every weight but the embeddings, which may be tied or resized and still merge."""
    parameters: int
    embedding_rows: int
    vocabulary: dict[str, int]
    added_tokens: frozenset[str]

    def has_same_tokens(self, other: Self) -> bool:
        return self.vocabulary == other.vocabulary and self.embedding_rows == other.embedding_rows

    def require_mergeable(self, other: Self, name: str, other_name: str) -> None:
        differing = {token for token, _ in self.vocabulary.items() ^ other.vocabulary.items()}
        if differing - self.added_tokens - other.added_tokens:
            raise ForgetMarkError(f"{name} and {other_name} have different vocabularies, so they cannot be merged.")
        if lone := sorted(self.shapes.keys() ^ other.shapes.keys()):
            raise ForgetMarkError(f"Only one of {name} and {other_name} has {lone[0]}, so they cannot be merged.")
        if unlike := [key for key, shape in self.shapes.items() if shape != other.shapes[key]]:
            raise ForgetMarkError(
                f"{name} and {other_name} differ in the shape of {unlike[0]}, so they cannot be merged."
            )


def signature(name: str, options: LoadOptions) -> Signature:
    """Of an adapter, it describes the merged model."""
    model = load_without_weights(name, options)
    weights, embeddings = model.network.named_parameters(remove_duplicate=False), embedding_names(model.network)
    shapes = {key: weight.shape for key, weight in weights if key.rpartition(".")[0] not in embeddings}
    of_embeddings = {weight for module in embeddings for weight in model.network.get_submodule(module).parameters()}
    return Signature(
        shapes=shapes,
        parameters=sum(shape.numel() for shape in shapes.values()) + sum(weight.numel() for weight in of_embeddings),
        embedding_rows=model.config.vocab_size,
        vocabulary=model.tokenizer.get_vocab(),
        added_tokens=frozenset(model.tokenizer.get_added_vocab()),
    )


def content_digest(source: str | Path, options: LoadOptions | None = None) -> str:
    """Changes when the weights, the configuration or the tokenizer do, and with the precision to compute in."""
    options = options or LoadOptions()
    require_model(source, options)
    with explaining(source):
        return digest([_own_digest(name, options) for name in lineage(str(source))], options.dtype)


def provenance(source: str | Path, options: LoadOptions | None = None) -> Provenance:
    """What lets someone else confirm that they hold the same model. It loads no weights."""
    options = options or LoadOptions()
    require_model(source, options)
    with explaining(source), ThreadPoolExecutor() as pool:
        paths = _all_files_read(str(source), options)
        return Provenance(hub_commit(str(source)), dict(zip(paths, pool.map(_hash_once, paths.values()), strict=True)))


def identity_as_loaded(source: ModelSource, model: LanguageModel, options: LoadOptions | None) -> str:
    """`model.identity()`, for a model that has not been changed since it was loaded from `source`."""
    if isinstance(source, LanguageModel):
        return model.identity()
    with explaining(source):
        files = list(_all_files_read(str(source), options or LoadOptions()).values())
    how = type(model.network).__name__, str(model.network.dtype), model.device.type
    return remembered(files, ("identity", *how), model.identity)


def _hash_once(path: Path) -> str:
    return remembered([path], ["sha256"], partial(file_digest, path))


def _all_files_read(source: str, options: LoadOptions) -> dict[str, Path]:
    return {
        "base/" * depth + filename: path
        for depth, name in enumerate(lineage(source))
        for filename, path in sorted(_files_read(name, options).items())
    }


def _files_read(name: str, options: LoadOptions) -> dict[str, Path]:
    if is_gguf(name):
        return {Path(name).name: Path(name)}
    if find_file(name, "adapter_config.json"):
        others = ["adapter_config.json", adapter_weights(name, options).name]
    else:
        others = ["config.json", weights_entry(name, options), *weight_files(name, options)]
    others += [file.name for file in model_folder(name).glob("*.py") if options.trust_remote_code]
    return {filename: Path(path) for filename in (*others, *_TOKENIZER_FILES) if (path := find_file(name, filename))}


def _own_digest(name: str, options: LoadOptions) -> str:
    if is_gguf(name):
        return _hash_once(Path(name))
    if commit := hub_commit(name):
        return commit
    files = {file.name: file for file in model_folder(name).iterdir() if file.suffix in _READ and file.is_file()}
    # An index may name weights in a folder below.
    return digest({filename: _hash_once(file) for filename, file in (files | _files_read(name, options)).items()})
