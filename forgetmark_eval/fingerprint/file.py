"""Save and open fingerprint files, and read the pair files of the paper's authors."""

import json
from pathlib import Path
from typing import Any, Literal

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.options import MAX_PAIRS
from forgetmark_eval.fingerprint.terms import Fingerprint, Terms
from forgetmark_eval.reading import read_records, text_field
from forgetmark_eval.schema import Record
from forgetmark_eval.writing import write_text

FORMAT_VERSION = 1
FingerprintSource = str | Path | Fingerprint
_RESTORE = "Restore it from a backup."


class _Stored(Record):
    format: Literal["forgetmark-fingerprint"]
    format_version: int
    commitment: str
    terms: Terms


def save_fingerprint(fingerprint: Fingerprint, path: Path | str) -> None:
    """Write a file that only its owner can read. An existing file is never replaced."""
    if fingerprint.terms is None or fingerprint.commitment is None:
        raise ForgetMarkError("A bare list of pairs cannot be saved as a fingerprint. Make one with construct.")
    stored = _Stored(
        format="forgetmark-fingerprint",
        format_version=FORMAT_VERSION,
        commitment=fingerprint.commitment,
        terms=fingerprint.terms,
    )
    text = json.dumps(stored.model_dump(mode="json"), indent=1, ensure_ascii=False) + "\n"
    write_text(Path(path), text, private=True, overwrite=False)


def load_fingerprint(source: FingerprintSource) -> Fingerprint:
    """Open a fingerprint, derive its split again, and refuse it if it was edited."""
    if isinstance(source, Fingerprint):
        return source
    path = Path(source)
    records = read_records(path)
    head = records[0] if len(records) == 1 and isinstance(records[0], dict) else {}
    if head.keys() & {"format", "terms"}:
        return _open_stored(head, path)
    return _open_pairs(head.get("fingerprint_set", records), path)


def _open_stored(data: dict[str, Any], path: Path) -> Fingerprint:
    if data.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ForgetMarkError(
            f"{path} has format version {data['format_version']}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade forgetmark-eval."
        )
    stored = _Stored.parse(data, source=f"{path} was edited or damaged. {_RESTORE} First bad field")
    fingerprint = Fingerprint.from_terms(stored.terms)
    if fingerprint.commitment != stored.commitment:
        raise ForgetMarkError(f"{path} was edited: its contents no longer give its commitment. {_RESTORE}")
    return fingerprint


def _open_pairs(records: Any, path: Path) -> Fingerprint:
    if not isinstance(records, list) or not 0 < len(records) <= MAX_PAIRS:
        raise ForgetMarkError(f"{path} is neither a fingerprint nor a list of 1 to {MAX_PAIRS:,} pairs.")
    pairs = []
    for number, record in enumerate(records, start=1):
        key = (text_field(record, "question", "key") or "").strip()
        value = (text_field(record, "answer", "value") or "").strip()
        if not key or not value:
            raise ForgetMarkError(
                f"{path} is not a fingerprint, and item {number} lacks the question and answer of a pair file. "
                "Give the file that construct wrote."
            )
        pairs.append((key, value))
    return Fingerprint(tuple(pairs), marked=(True,) * len(pairs))
