"""Read users' text, JSON and JSON Lines files."""

import json
from pathlib import Path
from typing import Any

from forgetmark_eval.errors import ForgetMarkError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ForgetMarkError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ForgetMarkError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_json_values(path: Path) -> list[Any]:
    """Every top-level JSON value of a file: one for JSON, one a line for JSON Lines."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    values, position = [], 0
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ForgetMarkError(
                f"{path} is not valid JSON at line {error.lineno} ({error.msg.removesuffix(' at')}). "
                "It may be truncated: fix that line or restore the file."
            ) from None
        values.append(value)
    if not values:
        raise ForgetMarkError(f"{path} is empty.")
    return values


def read_records(path: Path) -> list[Any]:
    """The items of a JSON array, or the lines of a JSON Lines file, whatever the file is called."""
    values = read_json_values(path)
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def text_field(record: Any, *names: str) -> str | None:
    """The first of the named fields that holds text, in any letter case."""
    if not isinstance(record, dict):
        return None
    fields = {name.strip().lower(): value for name, value in record.items()}
    return next((fields[name] for name in names if isinstance(fields.get(name), str)), None)
