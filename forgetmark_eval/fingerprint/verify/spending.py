"""The owner's record of the tranches that others have seen. No p-value and no verdict depends on it."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import read_json_values
from forgetmark_eval.files.sheets import Entry, Sheet
from forgetmark_eval.files.writing import beside
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.schema import Record

Disclosed = Literal["keys", "keys and values", "evidence"]


class Disclosure(Record):
    time: str
    """In ISO 8601, and UTC."""
    tranche: int
    what: Disclosed
    to: str
    """A server's address, or the file of evidence."""


class Spending(Record):
    sizes: list[int]
    """The keys in each tranche."""
    disclosures: list[Disclosure]
    unspent: list[int]

    @property
    def notes(self) -> list[str]:
        advice = "" if self.unspent else " Rotate the keys before the next release."
        return [f"{len(self.unspent)} of {len(self.sizes)} tranches are unspent.{advice}"]

    def sheets(self) -> list[Sheet]:
        rows: list[dict[str, Entry]] = []
        for number, size in enumerate(self.sizes, start=1):
            latest = {(one.what, one.to): one.time for one in self.disclosures if one.tranche == number}
            seen = [
                {"Disclosed": what, "To": to, "Last on": time.partition("T")[0]} for (what, to), time in latest.items()
            ]
            rows += [{"Tranche": number, "Keys": size, **one} for one in seen or [{"Disclosed": "nothing"}]]
        return [Sheet("Tranches", rows)]


def spent(fingerprint: FingerprintSource) -> Spending:
    """Which tranches of a fingerprint file were sent to a server, or written into evidence."""
    fingerprint = load_fingerprint(fingerprint)
    if not (path := _record_of(fingerprint)) or not fingerprint.terms:
        raise ForgetMarkError("Only a fingerprint file with tranches has such a record. Give one that construct wrote.")
    lines = read_json_values(path) if path.exists() and path.stat().st_size else []
    disclosures = [Disclosure.parse(line, source=f"{path} is damaged. First bad field") for line in lines]
    return Spending(
        sizes=[tranche.size for tranche in fingerprint.terms.tranches],
        disclosures=disclosures,
        unspent=sorted(set(fingerprint.tranches) - {one.tranche for one in disclosures}),
    )


def note_disclosure(fingerprint: Fingerprint, tranches: Iterable[int], what: Disclosed, to: str) -> None:
    """Call it first, so that a kill cannot leave a disclosure unrecorded."""
    if path := _record_of(fingerprint):
        now = datetime.now(UTC).isoformat(timespec="seconds")
        lines = [Disclosure(time=now, tranche=number, what=what, to=to) for number in sorted(tranches)]
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write("".join(line.model_dump_json() + "\n" for line in lines))


def _record_of(fingerprint: Fingerprint) -> Path | None:
    if fingerprint.path and fingerprint.tranches and not fingerprint.is_from_evidence:
        return beside(fingerprint.path, fingerprint.identity, "spent.jsonl")
    return None
