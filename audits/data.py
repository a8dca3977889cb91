"""The provider's examples, from a file or a hub data set."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
lazy import datasets

from forgetmark_eval.audits.config import Columns, Data, Ids
from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.files.reading import read_text
from forgetmark_eval.files.tables import read_table, tidy

MAX_LABELS = 200
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".gz")


class Item(NamedTuple):
    text: str
    answer: str


@dataclass(frozen=True)
class Dataset:
    """Rows with the same content are one item, so that deleting one deletes its copies too."""

    by_id: dict[str, Item]
    labels: tuple[str, ...]
    """Empty for free text."""

    @property
    def items(self) -> list[Item]:
        return list(self.ids)

    @property
    def ids(self) -> dict[Item, str]:
        first: dict[Item, str] = {}
        for name, item in self.by_id.items():
            first.setdefault(item, name)
        return first

    def find(self, ids: Ids, what: str) -> list[Item]:
        lines = read_text(ids).splitlines() if isinstance(ids, Path) else ids
        if not (names := [line.strip() for line in lines if line.strip()]):
            raise ForgetMarkError(f"{what} names no example.")
        if unknown := [name for name in names if name not in self.by_id]:
            raise ForgetMarkError(f"{what} names the example {unknown[0]!r}, which is not in the training data.")
        return list(dict.fromkeys(self.by_id[name] for name in names))


def load_dataset(data: Data) -> Dataset:
    if Path(data.source).suffix.lower() in TABLE_SUFFIXES or Path(data.source).is_file():
        frame = read_table(Path(data.source), column_names(data))
    else:
        rows = load_hub_rows(data.source, data.subset, data.split, data.rows, None if data.labels else data.label)
        frame = tidy(pd.DataFrame(rows), column_names(data), (), numbers=(), source=data.source)
    return dataset_of(frame.iloc[: data.rows], data, data.source)


def column_names(columns: Columns) -> list[str]:
    return [name for name in (columns.text or columns.prompt, columns.label or columns.response, columns.id) if name]


def dataset_of(frame: pd.DataFrame, columns: Columns, source: str) -> Dataset:
    frame = frame[column_names(columns)]
    if frame.empty:
        raise ForgetMarkError(f"{source} has no rows.")
    for name in frame:
        if (empty := frame[name].isna()).any():
            raise ForgetMarkError(f"{source}: row {empty.argmax()} (from 0) has an empty {name}.")
    texts, answers, *given = (frame[name].tolist() for name in frame)
    ids = given[0] if given else [str(row) for row in range(len(frame))]
    if (twice := pd.Index(ids).duplicated()).any():
        raise ForgetMarkError(f"{source} has duplicate rows with the id {ids[twice.argmax()]}.")
    labels: tuple[str, ...] = ()
    if columns.label:
        words = _label_words(answers, columns.labels, source)
        labels = tuple(dict.fromkeys(words.values()))
        # A prompt has one example a line.
        texts, answers = [" ".join(text.split()) for text in texts], [words[answer] for answer in answers]
    return Dataset(dict(zip(ids, map(Item, texts, answers, strict=True), strict=True)), labels)


def _label_words(values: Sequence[str], words: dict[str, str] | None, source: str) -> dict[str, str]:
    words = words or {value: value for value in _spelled_once(sorted(set(values)), source)}
    if unknown := set(values) - set(words):
        raise ForgetMarkError(f"{source} has the label {min(unknown)!r}, which `labels` does not list.")
    if not 2 <= len(set(words.values())) <= MAX_LABELS:
        raise ForgetMarkError(f"{source} needs 2 to {MAX_LABELS} labels. For free text, use prompt and response.")
    return words


def _spelled_once(labels: list[str], source: str) -> list[str]:
    spellings: dict[str, str] = {}
    for label in labels:
        if (first := spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)) != label:
            raise ForgetMarkError(
                f"{source} has the labels {first!a} and {label!a}. Spell them alike, or give `labels` a word for each."
            )
    return labels


def load_hub_rows(name: str, subset: str | None, split: str, limit: int | None, label: str | None) -> list[Any]:
    """The column `label` gets the names of its classes, if it has any."""
    try:
        found = datasets.load_dataset(name, subset, split=split)
    except (OSError, ValueError, RuntimeError) as error:
        raise ForgetMarkError(f"{name} is no file, and no data set that loads: {first_line(error)}") from None
    rows: list[Any] = found.take(min(limit or len(found), len(found))).to_list()
    if isinstance(feature := found.features.get(label), datasets.ClassLabel):
        return [row | {label: dict(enumerate(feature.names)).get(row[label])} for row in rows]
    return rows
