"""Tables of results, which the terminal, the report and CSV files all show."""

import csv
import io
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

Entry = str | int | float | tuple[float, float] | None
"""A pair is an interval."""


class Sheet(NamedTuple):
    title: str
    rows: Sequence[dict[str, Entry]]

    @property
    def header(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def text_rows(self) -> list[list[str]]:
        header = self.header
        return [[_text(row.get(name)) for name in header] for row in self.rows]

    def as_csv(self) -> str:
        """At full precision, with each interval as two columns."""
        intervals = {name for row in self.rows for name, entry in row.items() if isinstance(entry, tuple)}
        ends = {name: (" low", " high") if name in intervals else ("",) for name in self.header}
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(_inert(name + end) for name in ends for end in ends[name])
        for row in self.rows:
            writer.writerow([part for name in ends for part in _parts(row.get(name), len(ends[name]))])
        return text.getvalue()


class Reportable(Protocol):
    @property
    def notes(self) -> list[str]: ...

    def sheets(self) -> list[Sheet]: ...

    def model_dump(self, *, mode: Literal["json"], exclude: set[str] | None = None) -> dict[str, Any]: ...


def _parts(entry: Entry, width: int) -> Iterator[object]:
    yield from entry if isinstance(entry, tuple) else [_inert(entry) if isinstance(entry, str) else entry] * width


def _inert(text: str) -> str:
    """A spreadsheet would run these as formulas."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _text(entry: Entry) -> str:
    if isinstance(entry, tuple):
        return " to ".join(f"{end:.3f}" for end in entry)
    if isinstance(entry, float):
        return f"{entry:.1e}" if 0 < abs(entry) < 1e-4 else f"{entry:.4f}" if abs(entry) < 10 else f"{entry:.1f}"
    return "-" if entry is None else printable(str(entry))


def printable(text: str) -> str:
    """Without control characters, which could redraw a terminal."""
    return "".join(" " if unicodedata.category(character) == "Cc" else character for character in text)
