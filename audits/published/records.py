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
from forgetmark_eval.files.reading import text_field
from forgetmark_eval.files.tables import read_rows
from forgetmark_eval.hashing import digest, file_digest

MAX_RECORDS = 100_000
Kind = Literal["dialogues", "labelled rows", "plain texts"]

_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question"),
    "input": ("input",),
    "response": ("output", "response", "completion", "answer"),
    "text": ("text", "sentence", "content"),
    "label": ("label",),
    "id": ("id", "example"),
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
    names = {field: (given,) for field, given in dict(columns).items() if isinstance(given, str)} if columns else _NAMES
    if is_file := path.is_file() or path.suffix.lower() in TABLE_SUFFIXES:
        found = read_rows(path, [one for group in names.values() for one in group])
    else:
        dataset, subset, split = [*name.split(":", 2), "", ""][:3]
        label = None if columns and columns.labels else names.get("label", [None])[0]
        found = load_hub_rows(dataset, subset or None, split or "train", MAX_RECORDS + 1, label)
    if not 0 < len(found) <= MAX_RECORDS:
        raise ForgetMarkError(f"{name} has {len(found):,} records. Give 1 to {MAX_RECORDS:,}, such as a random sample.")
    kind, rows = _parse(found, name, names, columns.labels if columns else None)
    return Records(name, file_digest(path) if is_file else digest([row.turns for row in rows]), kind, rows)


def _parse(
    found: list[Any], source: str, names: Mapping[str, tuple[str, ...]], words: dict[str, str] | None
) -> tuple[Kind, list[Row]]:
    kinds, rows = set[Kind](), []
    for number, given in enumerate(found):
        fields = given if isinstance(given, dict) else {"text": given}
        try:
            own = _named(fields, names)
            kind, turns = _turns(own, words)
        except ValueError as error:
            raise ForgetMarkError(f"{source}: row {number} (from 0) {error}") from None
        kinds.add(kind)
        rows.append(Row(_text(own.get("id", number)), turns, fields))
    if len(kinds) > 1:
        raise ForgetMarkError(
            f"{source} mixes {' and '.join(sorted(kinds))}. Fill the empty cells, or audit them apart."
        )
    return kinds.pop(), rows


def _named(fields: dict[str, Any], names: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """The fields that are not empty, under our names."""
    filled = {name.strip().casefold(): value for name, value in fields.items() if _is_filled(value)}
    present = {ours: [one.casefold() for one in group if one.casefold() in filled] for ours, group in names.items()}
    return {ours: filled[group[0]] for ours, group in present.items() if group}


def _is_filled(value: Any) -> bool:
    return bool(value) if isinstance(value, list | dict) else not pd.isna(value) and bool(str(value).strip())


def _turns(own: dict[str, Any], words: dict[str, str] | None) -> tuple[Kind, Turns]:
    if "messages" in own:
        return "dialogues", _chat(own["messages"])
    if isinstance(own.get("prompt"), list) and "response" in own:
        return "dialogues", _chat([*own["prompt"], *own["response"]])
    if "response" in own and (question := [_text(own[name]) for name in ("prompt", "input") if name in own]):
        return "dialogues", (Turn("user", "\n\n".join(question)), Turn("assistant", _text(own["response"])))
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
    except (AttributeError, TypeError, ValueError):
        raise ValueError("has messages that are no JSON list of roles and contents.") from None
    if not {"user", "assistant"} <= {turn.role for turn in turns if turn.content}:
        raise ValueError("has no user message with an assistant's reply.")
    return tuple(turn for turn in turns if turn.content)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("has a list or an object where text belongs.")
    whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if whole else value).replace("\r\n", "\n").strip()
