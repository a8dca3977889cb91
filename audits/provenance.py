"""What an audit looked at, so that its reader can tell that it is about their models and data."""

import datetime as dt
from collections.abc import Iterable
from importlib.metadata import version
from typing import Self

from pydantic import Field

from forgetmark_eval.files.sheets import Entry, Sheet
from forgetmark_eval.hashing import digest
from forgetmark_eval.schema import Record


class Source(Record):
    role: str
    name: str
    commit: str | None = None
    sha256: dict[str, str] = Field(default_factory=dict)
    """By file, as sha256sum gives it. A hub data set has a digest of its records."""
    records: int | None = None

    def row(self) -> dict[str, Entry]:
        weights = [name for name in self.sha256 if name.endswith((".safetensors", ".bin")) and "base/" not in name]
        shown = [self.sha256[name] for name in weights or self.sha256]
        return {
            "Role": self.role,
            "Name": self.name + (f"@{self.commit}" if self.commit and "@" not in self.name else ""),
            "Records": self.records,
            "SHA-256": f"{len(shown)} files, {digest(shown)}" if len(shown) > 1 else "".join(shown) or None,
        }


class Audited(Record):
    date: dt.date
    version: str
    sources: list[Source]
    prompt: str | None = None

    @classmethod
    def today(cls, sources: Iterable[Source], prompt: str | None = None) -> Self:
        date = dt.datetime.now(dt.UTC).date()
        return cls(date=date, version=version("forgetmark-eval"), sources=list(sources), prompt=prompt)

    def sheet(self) -> Sheet:
        return Sheet("What was audited", [source.row() for source in self.sources])
