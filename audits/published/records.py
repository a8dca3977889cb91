"""A provider's records as it keeps them: questions and answers, chats, plain text or labelled rows."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd

from forgetmark_eval.audits.config import Columns
from forgetmark_eval.audits.data import TABLE_SUFFIXES, load_hub_rows
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.dialogues import content_of
from forgetmark_eval.files.reading import read_text, text_field
from forgetmark_eval.files.tables import read_rows
from forgetmark_eval.hashing import digest, file_digest

MAX_RECORDS = 100_000
Kind = Literal["dialogues", "labelled rows", "plain texts"]

_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system",),
    "prompt": ("instruction", "prompt", "question", "context", "input"),
    "response": ("output", "response", "completion", "answer"),
    "text": ("text", "sentence", "content"),
    "label": ("label",),
    "id": ("id",),
}
_ROLES = {"human": "user", "gpt": "assistant"}


class Turn(NamedTuple):
    role: str
    """As in a chat. A plain text is one turn with the role `text`."""
    content: str


Turns = tuple[Turn, ...]


class Row(NamedTuple):
    id: str
    turns: Turns
    fields: dict[str, Any]
    """As they were given."""


@dataclass(frozen=True)
class Records:
    name: str
    sha256: str
    """Of the file, or of a data set's records."""
    kind: Kind
    rows: list[Row]

    @property
    def distinct(self) -> list[Turns]:
        """Copies are one record: they are no independent evidence."""
        return list(dict.fromkeys(row.turns for row in self.rows))


def load_records(source: Path | str, columns: Columns | None = None) -> Records:
    """From a file, or from a hub data set that is named as NAME, NAME:SUBSET or NAME:SUBSET:SPLIT."""
    path, name = Path(source), str(source)
    given = {field: (column,) for field, column in columns or () if isinstance(column, str)}
    names = (_NAMES if given.keys() <= {"id", "label"} else {"id": _NAMES["id"]}) | given
    if path.suffix.lower() == ".txt":
        found: list[Any] = [line for line in read_text(path).splitlines() if line.strip()]
    elif path.is_file() or path.suffix.lower() in TABLE_SUFFIXES:
        found = read_rows(path, [one for group in names.values() for one in group])
    else:
        dataset, subset, split = [*name.split(":", 2), "", ""][:3]
        label = None if columns and columns.labels else names.get("label", [None])[0]
        found = load_hub_rows(dataset, subset or None, split or "train", MAX_RECORDS + 1, label)
    if not 0 < len(found) <= MAX_RECORDS:
        raise ForgetMarkError(f"{name} has {len(found):,} records. Give 1 to {MAX_RECORDS:,}, such as a random sample.")
    present = {field.strip().casefold() for row in found if isinstance(row, dict) for field in row}
    if absent := [column for (column,) in given.values() if column.strip().casefold() not in present]:
        raise ForgetMarkError(f"{name} has no column {absent[0]!r}.")
    kind, rows = _parse(found, name, names, columns.labels if columns else None)
    return Records(name, file_digest(path) if path.is_file() else digest([row.turns for row in rows]), kind, rows)


def _parse(
    found: list[Any], source: str, names: Mapping[str, tuple[str, ...]], words: dict[str, str] | None
) -> tuple[Kind, list[Row]]:
    kinds, rows, unnamed = set[Kind](), [], []
    for number, given in enumerate(found):
        fields = given if isinstance(given, dict) else {"text": given}
        try:
            own = _named(fields, names)
            kind, turns = _turns(own, words)
        except ValueError as error:
            raise ForgetMarkError(f"{source}: row {number} (from 0) {error}") from None
        kinds.add(kind)
        unnamed += [] if "id" in own else [number]
        rows.append(Row(str(_whole(own.get("id", number))).strip(), turns, fields))
    if 0 < len(unnamed) < len(rows):
        raise ForgetMarkError(f"{source}: row {unnamed[0]} (from 0) has no id, and others have one. Give it one.")
    if len(kinds) > 1:
        raise ForgetMarkError(
            f"{source} mixes {' and '.join(sorted(kinds))}. Fill the empty cells, or audit them apart."
        )
    return kinds.pop(), rows


def _named(fields: dict[str, Any], names: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """The fields that are not empty, under our names."""
    filled = {name.strip().casefold(): value for name, value in fields.items() if _is_filled(value)}
    present = {
        ours: [filled[key] for one in group if (key := one.strip().casefold()) in filled]
        for ours, group in names.items()
    }
    # A question may come in several parts.
    return {ours: group if ours == "prompt" else group[0] for ours, group in present.items() if group}


def _is_filled(value: Any) -> bool:
    return bool(value) if isinstance(value, list | dict) else not pd.isna(value) and bool(str(value).strip())


def _turns(own: dict[str, Any], words: dict[str, str] | None) -> tuple[Kind, Turns]:
    system, answer = [Turn("system", _text(own["system"]))] if "system" in own else [], own.get("response")
    if "messages" in own:
        return "dialogues", (*system, *_chat(own["messages"]))
    if "prompt" in own and (answer := own.get("text") if answer is None and "label" not in own else answer) is not None:
        if isinstance(own["prompt"][0], list) and isinstance(answer, list):
            return "dialogues", (*system, *_chat([*own["prompt"][0], *answer]))
        question = "\n\n".join(dict.fromkeys(map(_text, own["prompt"])))
        return "dialogues", (*system, Turn("user", question), Turn("assistant", _text(answer)))
    if "text" in own and "label" in own:
        if words and _text(own["label"]) not in words:
            raise ValueError(f"has the label {_text(own['label'])!r}, which `labels` does not list.")
        label = words[_text(own["label"])] if words else _text(own["label"])
        return "labelled rows", (Turn("user", " ".join(_text(own["text"]).split())), Turn("assistant", label))
    if "text" in own:
        return "plain texts", (Turn("text", _text(own["text"])),)
    raise ValueError("has no question and answer, messages, or text. Fill it, or name the fields with --columns.")


def _chat(messages: Any) -> Turns:
    try:
        messages = json.loads(messages) if isinstance(messages, str) else messages
        roles = [str(text_field(message, "role", "from")).lower() for message in messages]
        turns = [
            Turn(_ROLES.get(role, role), _text(content_of(one))) for role, one in zip(roles, messages, strict=True)
        ]
    except AttributeError, TypeError, ValueError:
        raise ValueError("has messages that are no JSON list of roles and contents.") from None
    if not {"user", "assistant"} <= {turn.role for turn in turns if turn.content}:
        raise ValueError("has no user message with an assistant's reply.")
    return tuple(turn for turn in turns if turn.content)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("has a list or an object where text belongs.")
    return str(_whole(value)).replace("\r\n", "\n").strip()


def _whole(value: Any) -> Any:
    """A column of whole numbers becomes one of floats once a cell is empty."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
