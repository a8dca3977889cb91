"""Find the files behind a model's name: a folder, an adapter, a GGUF file, or NAME or NAME@REVISION on the hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.files.reading import read_json_values
from forgetmark_eval.models.options import LoadOptions


def split_revision(name: str) -> tuple[str, str | None]:
    """A path that holds an @ stays a path."""
    repository, _, revision = name.partition("@")
    return (name, None) if _looks_like_path(name) or Path(name).exists() or not revision else (repository, revision)


def is_gguf(name: str | Path) -> bool:
    """Ollama's files have no suffix."""
    if not Path(name).is_file():
        return False
    with Path(name).open("rb") as file:
        return Path(name).suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def find_file(name: str, filename: str) -> str | None:
    if Path(name).is_file():
        return None
    repository, revision = split_revision(name)
    if revision and Path(repository).is_dir():
        raise ValueError(f"{repository} is a folder, and only a model on the hub has revisions")
    return cached_file(
        repository,
        filename,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def lineage(name: str) -> list[str]:
    """`name`, then the base of each adapter in turn. The last is a whole model."""
    names = [name]
    while adapter_config := find_file(names[-1], "adapter_config.json"):
        settings = _read_object(adapter_config)
        base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not base or not isinstance(base, str):
            raise ValueError("adapter_config.json names no other model as its base")
        if _looks_like_path(base) and not Path(base).is_dir():
            raise ValueError(f"its base model {base} is gone; correct the path in adapter_config.json")
        if revision and not Path(base).is_dir() and "@" not in base:
            base = f"{base}@{revision}"
        if base in names:
            raise ValueError("adapter_config.json names no other model as its base")
        names.append(base)
    return names


def weights_entry(name: str, options: LoadOptions) -> str:
    """The name of the file that holds a whole model's weights, or that lists their shards."""
    config = find_file(name, "config.json")
    stems = ["model.safetensors", "pytorch_model.bin"] if options.allow_pickle else ["model.safetensors"]
    usual = [stem + ending for stem in stems for ending in ("", ".index.json")]
    named = _read_object(config).get("transformers_weights") if config else None
    for filename in [named] if named else usual:
        if find_file(name, _inside(filename)):
            return str(filename)
    raise OSError("no file named model.safetensors")


def weight_files(name: str, options: LoadOptions) -> dict[str, Path]:
    """Those of a whole model that transformers will read, by name. A model on the hub is downloaded."""
    # transformers prefers a distributed checkpoint to any other in the folder.
    if any(Path(name).glob("shard-?????-model-?????-of-?????.safetensors")):
        return {path.name: path for path in Path(name).glob("*.safetensors")}
    filenames = [entry := weights_entry(name, options)]
    if entry.endswith(".index.json"):
        filenames = sorted(set(dict(_read_object(str(find_file(name, entry)))["weight_map"]).values()))
    if not options.allow_pickle and not all(str(filename).endswith(".safetensors") for filename in filenames):
        raise OSError("no file named model.safetensors")
    found = {filename: find_file(name, _inside(filename)) for filename in filenames}
    if missing := [filename for filename, path in found.items() if not path]:
        raise ValueError(f"{missing[0]} is missing; get a whole copy")
    return {filename: Path(str(path)) for filename, path in found.items()}


def adapter_weights(name: str, options: LoadOptions) -> Path:
    weights = find_file(name, "adapter_model.safetensors")
    if not (weights := weights or (find_file(name, "adapter_model.bin") if options.allow_pickle else None)):
        raise OSError("no file named adapter_model.safetensors")
    return Path(weights)


def model_folder(name: str) -> Path:
    return Path(str(find_file(name, "adapter_config.json") or find_file(name, "config.json"))).parent


def hub_commit(name: str) -> str | None:
    """The hub's cache names a snapshot by its commit."""
    return None if Path(name).exists() else model_folder(name).name


@contextmanager
def explaining(source: str | Path) -> Iterator[None]:
    """Turn what the libraries raise about a bad model into one line."""
    path = Path(source)
    if path.suffix.lower() == ".gguf" and not path.exists() and (_looks_like_path(source) or "/" not in str(source)):
        raise ForgetMarkError(f"The file {source} does not exist. Check the path.")
    if _looks_like_path(source) and not path.exists():
        raise ForgetMarkError(f"The model folder {source} does not exist. Check the path.")
    try:
        if path.is_file() and not is_gguf(source):
            raise ForgetMarkError(f"{source} is a file, and not GGUF. Name the model's folder.")
        yield
    except ForgetMarkError, MemoryError:
        raise
    # A bad config can raise anything, and tokenizers raises Exception itself.
    except Exception as error:  # noqa: BLE001
        raise ForgetMarkError(_explain(str(source), error)) from None


def _read_object(path: str) -> dict[str, Any]:
    values = read_json_values(Path(path))
    return values[0] if values and isinstance(values[0], dict) else {}


def _inside(filename: Any) -> str:
    """A suspect's index could otherwise have us hash and report any file of this machine."""
    if Path(filename).is_absolute() or ".." in Path(filename).parts:
        raise ValueError("it names weights outside its own folder")
    return str(filename)


def _looks_like_path(source: str | Path) -> bool:
    """A revision may hold slashes, as refs/pr/1 does."""
    return isinstance(source, Path) or source.startswith((".", "/", "~")) or source.partition("@")[0].count("/") > 1


def _explain(name: str, error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"{name} needs a library that is missing or too old, so install it: {first_line(error)}"
    if "trust_remote_code" in str(error):
        return f"{name} needs its own code to run. If you trust it, pass --trust-remote-code."
    if re.search(r"file named \w*model\.safetensors", str(error)):
        return f"{name} has no safetensors weights. If it has pickle weights that you trust, pass --allow-pickle."
    if not Path(name).exists() and isinstance(error, OSError):
        checks = "the name, the revision" if "@" in name else "the name"
        return f"The model {name} is not a folder, and the hub did not serve it. Check {checks} and your access."
    return f"Cannot load the model {name}: {first_line(error)}"
