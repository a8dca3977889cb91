"""Read users' text, JSON and JSON Lines files."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.schema import Record

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def read_text(path: Path) -> str:
    with explaining_read(path), open_text(path) as file:
        return file.read()


def open_text(path: Path) -> TextIO:
    return gzip.open(path, "rt", encoding="utf-8-sig") if is_gzip(path) else path.open(encoding="utf-8-sig")


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def explaining_read(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise ForgetMarkError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (EOFError, zlib.error, OSError) as error:
        if reason := getattr(error, "strerror", None):
            raise ForgetMarkError(f"Cannot read {path}: {reason}. Check the path.") from None
        raise ForgetMarkError(f"{path} is damaged or truncated: {first_line(error)}") from None


def read_json_values(path: Path) -> list[Any]:
    """Every top-level JSON value of a file: one for JSON, one a line for JSON Lines."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    values, position = [], 0
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        start = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            if error.pos == 0:
                raise ForgetMarkError(f"{path} is not JSON or JSON Lines. Convert it to one of them.") from None
            raise ForgetMarkError(
                f"{path} is not valid JSON at line {error.lineno} ({error.msg.removesuffix(' at')}). "
                "It may be truncated: fix that line or restore the file."
            ) from None
        except ValueError, RecursionError:
            raise ForgetMarkError(f"{path} has a huge number, or endless nesting. Restore the file.") from None
        if "\\ud" in text[start:position].lower() and _HALF_CHARACTER.search(json.dumps(value, ensure_ascii=False)):
            line = text.count("\n", 0, start) + 1
            raise ForgetMarkError(f"{path}: the value at line {line} has half an emoji (a lone \\ud...). Remove it.")
        values.append(value)
    if not values:
        raise ForgetMarkError(f"{path} is empty.")
    return values


def read_records(path: Path) -> list[Any]:
    """The items of a JSON array, or the lines of a JSON Lines file, whatever the file is called."""
    values = read_json_values(path)
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def text_field(record: Any, *names: str) -> str | None:
    """The first of the named fields that holds text, in any letter case. Null counts as empty text."""
    if not isinstance(record, dict):
        return None
    fields = {name.strip().lower(): "" if value is None else value for name, value in record.items()}
    texts = [fields[name] for name in names if isinstance(fields.get(name), str)]
    return next(filter(None, texts), "") if texts else None


def load_result[Result: Record](kind: type[Result], path: Path) -> Result:
    return kind.parse(read_json_values(path)[0], source=f"{path} is damaged, or from a later release. First bad field")
