"""Save and open fingerprint files, and read the pair files of the paper's authors."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Final, Literal, Self

from pydantic import AliasPath, Field

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import load_result, read_records, text_field
from forgetmark_eval.files.writing import write_text
from forgetmark_eval.fingerprint.options import MAX_PAIRS
from forgetmark_eval.fingerprint.terms import DIGEST_LENGTHS, Fingerprint, Pair, Terms, is_whole_hash
from forgetmark_eval.schema import Record

_LATEST_VERSION = 2
_FORMAT: Final = "forgetmark-fingerprint"
FingerprintSource = str | Path | Fingerprint
_PUBLIC_VALUE = "[0-9a-f]{32,}"
_RESTORE = "Restore it from a backup."


class StoredFingerprint(Record):
    format: Literal["forgetmark-fingerprint"]
    format_version: int
    commitment: str
    public_value: str | None = None
    seal: str | None = None
    """Shows an edit of the public value, which the commitment cannot cover."""
    terms: Terms

    @classmethod
    def of(cls, fingerprint: Fingerprint) -> Self:
        if fingerprint.terms is None or fingerprint.commitment is None:
            raise ForgetMarkError("A bare list of pairs cannot be saved as a fingerprint. Make one with construct.")
        return cls(
            format=_FORMAT,
            format_version=2 if fingerprint.tranches else 1,
            commitment=fingerprint.commitment,
            public_value=fingerprint.public_value,
            seal=fingerprint.identity if fingerprint.public_value else None,
            terms=fingerprint.terms,
        )

    def open(self, name: str, *, draft: bool = False) -> Fingerprint:
        # A value that the terms do not announce would let a claimant search for a split after committing.
        value = self.public_value if self.terms.public_source else None
        fingerprint = Fingerprint.from_terms(self.terms, value)
        if self != self.of(fingerprint):
            raise ForgetMarkError(f"{name} was edited: its contents no longer give its commitment. {_RESTORE}")
        return _in_state(fingerprint, name, draft=draft)


class _InEvidence(Record):
    """What a doubter needs from evidence in order to ask the suspect again."""

    model_config = Record.model_config | {"extra": "ignore"}

    fingerprint: StoredFingerprint
    weights: str | None = Field(default=None, validation_alias=AliasPath("procedure", "settings", "weights_sha256"))


class _Keys(Record):
    """All that is needed of a neighbour, whose scheme may not be installed."""

    model_config = Record.model_config | {"extra": "ignore"}

    pairs: tuple[Pair, ...] = Field(validation_alias=AliasPath("terms", "pairs"))


def save_fingerprint(fingerprint: Fingerprint, path: Path | str) -> None:
    """Write a file that only its owner can read. An existing file is never replaced."""
    stored = StoredFingerprint.of(fingerprint).model_dump(mode="json", exclude_none=True)
    write_text(Path(path), json.dumps(stored, indent=1, ensure_ascii=False) + "\n", private=True, overwrite=False)


def load_fingerprint(source: FingerprintSource) -> Fingerprint:
    """Open a fingerprint, derive its split again, and refuse it if it was edited."""
    return _load(source, draft=False)


def fingerprints_in(folder: Path) -> list[Path]:
    """The JSON files that are fingerprints, or were before they were damaged. Evidence and results are passed over."""
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".json" and path.is_file())
    return [path for path in paths if _FORMAT.encode() in (text := path.read_bytes()) and b'"transcript":' not in text]


def keys_beside(*paths: Path | None) -> list[str]:
    """The keys of every fingerprint, or draft of one, in the folders of `paths`."""
    folders = {path.resolve().parent for path in paths if path and not path.is_fifo()}
    files = [file for folder in folders for file in fingerprints_in(folder)]
    return [pair.key for file in files for pair in load_result(_Keys, file).pairs]


def spell_public_value(typed: str) -> str:
    """The one spelling, so that a claimant cannot try several."""
    return "".join(typed.split()).lower().removeprefix("0x")


def seal(draft: FingerprintSource, public_value: str, output: Path | str) -> Fingerprint:
    """Draw the split of a `draft` from the `public_value` that its source published, and write it to `output`."""
    value = spell_public_value(public_value)
    if not re.fullmatch(_PUBLIC_VALUE, value) or not is_whole_hash(value):
        raise ForgetMarkError(
            "The public value must be a whole hash: 32 hexadecimal digits, or 40, 56, 64, 96 or 128. "
            "Paste all of it, with any leading zeros."
        )
    terms = StoredFingerprint.of(_load(draft, draft=True)).terms
    save_fingerprint(fingerprint := Fingerprint.from_terms(terms, value), output)
    return fingerprint


def _load(source: FingerprintSource, *, draft: bool) -> Fingerprint:
    if isinstance(source, Fingerprint):
        return _in_state(source, "This fingerprint", draft=draft)
    path = Path(source)
    records = read_records(path)
    head = records[0] if len(records) == 1 and isinstance(records[0], dict) else {}
    if head.get("format") == "forgetmark-evidence":
        evidence = _InEvidence.parse(head, source=f"{path} is damaged. First bad field")
        opened = evidence.fingerprint.open(str(path), draft=draft)
        return replace(opened, path=path, is_from_evidence=True, accused_weights=evidence.weights)
    if not head.keys() & {"format", "terms"}:
        return _open_pairs(head.get("fingerprint_set", records), path)
    if head.get("format_version", 1) not in range(1, _LATEST_VERSION + 1):
        raise ForgetMarkError(
            f"{path} has format version {head['format_version']}, and this release reads up to version "
            f"{_LATEST_VERSION}. Upgrade forgetmark-eval."
        )
    stored = StoredFingerprint.parse(head, source=f"{path} was edited or damaged. {_RESTORE} First bad field")
    return replace(stored.open(str(path), draft=draft), path=path)


def _in_state(fingerprint: Fingerprint, name: str, *, draft: bool) -> Fingerprint:
    value = fingerprint.public_value
    if value is not None and (not re.fullmatch(_PUBLIC_VALUE, value) or _is_padded(value)):
        raise ForgetMarkError(
            f"{name} spells its public value in another way than seal does, which gives another split. "
            "It proves nothing."
        )
    if fingerprint.is_draft and not draft:
        raise ForgetMarkError(
            f"{name} still awaits its public value. Run forgetmark seal, and use the file that it writes."
        )
    if draft and not fingerprint.is_draft:
        raise ForgetMarkError(f"{name} already has its split. Only construct --public-source makes a draft to seal.")
    return fingerprint


def _is_padded(value: str) -> bool:
    """Whether it is a whole hash with zeros put before it."""
    shorter = range(len(value.lstrip("0")), len(value))
    return not is_whole_hash(value) and any(length in shorter for length in DIGEST_LENGTHS)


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
    return Fingerprint(tuple(pairs), marked=(True,) * len(pairs), query_order=tuple(range(len(pairs))), path=path)
