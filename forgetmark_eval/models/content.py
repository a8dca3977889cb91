"""Name a model by its content, without loading it."""

import hashlib
from pathlib import Path

from forgetmark_eval.hashing import digest
from forgetmark_eval.models.loading import find_file, lineage, require_model
from forgetmark_eval.models.options import LoadOptions

_READ = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py"}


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
