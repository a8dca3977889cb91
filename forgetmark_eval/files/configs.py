"""Read YAML configs."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, ValidationInfo

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import read_text
from forgetmark_eval.registry import Registry
from forgetmark_eval.schema import Record


class _TextLoader(yaml.BaseLoader):
    """Leaves types to the schema, so that the label `no` and the id `007` stay text."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in names[:place]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_config[Config: Record](kind: type[Config], source: Config | Path | str) -> Config:
    if isinstance(source, kind):
        return source
    path = Path(str(source))
    text = read_text(path)
    try:
        data = yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        hint = " Replace its tabs and no-break spaces with plain spaces." if {"\t", "\xa0"} & set(text) else ""
        raise ForgetMarkError(
            f"{path} is not valid YAML{place}: {getattr(error, 'problem', 'bad character')}.{hint}"
        ) from None
    if data is None:
        raise ForgetMarkError(f"{path} is empty.")
    return kind.parse(data, source=str(path), folder=path.resolve().parent)


def known[Entry](registry: Registry[Entry], reference: str) -> Entry:
    """For a validator, whose error then names the field."""
    try:
        return registry.resolve(reference)
    except ForgetMarkError as error:
        raise ValueError(str(error)) from None


def beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser())


def _folder_or_hub_name(name: str, info: ValidationInfo) -> str:
    local = beside_config(Path(name), info)
    return str(local.resolve()) if local.exists() or name.startswith((".", "/", "~")) else name


FilePath = Annotated[Path, AfterValidator(beside_config)]
"""Relative to the config file."""
Location = Annotated[str, AfterValidator(_folder_or_hub_name)]
"""A path relative to the config file, or else a hub name."""
