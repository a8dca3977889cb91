"""Save and open the result files that `report` reads."""

from pathlib import Path
from typing import TypeVar

from forgetmark_eval.reading import read_json_values
from forgetmark_eval.schema import Record
from forgetmark_eval.writing import write_text

Result = TypeVar("Result", bound=Record)


def save_result(result: Record, path: Path) -> None:
    write_text(path, result.model_dump_json(indent=1) + "\n")


def load_result(kind: type[Result], path: Path) -> Result:
    return kind.parse(read_json_values(path)[0], source=f"{path} is damaged, or from a later release. First bad field")
