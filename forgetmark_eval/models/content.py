"""Name and describe a model without loading its weights."""

import hashlib
from pathlib import Path
from typing import NamedTuple, Self

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.hashing import digest
from forgetmark_eval.models.loading import find_file, lineage, require_model
from forgetmark_eval.models.options import LoadOptions

_READ = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py"}


class Outline(NamedTuple):
    shapes: dict[str, torch.Size]
    vocabulary: str

    @property
    def parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def require_same(self, other: Self, name: str, other_name: str) -> None:
        if self.vocabulary != other.vocabulary:
            raise ForgetMarkError(f"{name} and {other_name} have different vocabularies, so they cannot be merged.")
        if differing := [key for key in self.shapes | other.shapes if self.shapes.get(key) != other.shapes.get(key)]:
            raise ForgetMarkError(
                f"{name} and {other_name} differ in the shape of {differing[0]}, so they cannot be merged."
            )


def outline(name: str, options: LoadOptions) -> Outline:
    trust = options.trust_remote_code
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust)
        network = AutoModelForCausalLM.from_config(config, trust_remote_code=trust, attn_implementation=None)
    vocabulary = AutoTokenizer.from_pretrained(name, trust_remote_code=trust).get_vocab()
    return Outline({key: weight.shape for key, weight in network.named_parameters()}, digest(vocabulary))


def content_digest(source: str | Path, options: LoadOptions | None = None) -> str:
    """Changes when the weights, the configuration or the tokenizer do, and with the precision to compute in."""
    require_model(source, options)
    return digest([_own_digest(name) for name in lineage(str(source))], (options or LoadOptions()).dtype)


def model_folder(name: str) -> Path:
    return Path(str(find_file(name, "adapter_config.json") or find_file(name, "config.json"))).parent


def _own_digest(name: str) -> str:
    folder = model_folder(name)
    if not Path(name).is_dir():
        return folder.name  # The hub's cache names a snapshot by its commit.
    return digest({file.name: _file_digest(file) for file in folder.iterdir() if file.suffix in _READ})


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
