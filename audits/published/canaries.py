"""Choose records by secret coins, for a provider to train on and then delete."""

import json
import secrets
from pathlib import Path
from typing import Literal

from forgetmark_eval.audits.config import Columns
from forgetmark_eval.audits.published.records import Kind, Records, Row, Turn, load_records
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import load_result
from forgetmark_eval.files.writing import atomic_folder, require_new_folder, write_text
from forgetmark_eval.hashing import file_digest
from forgetmark_eval.schema import Record

SECRET, TO_PLANT = "canaries.json", "forget.jsonl"
# With fewer, the coins could leave one side too small to audit.
_FEWEST = 40


class Canary(Record):
    id: str
    turns: tuple[tuple[str, str], ...]
    planted: bool


class Canaries(Record):
    format: Literal["forgetmark-canaries"] = "forgetmark-canaries"
    format_version: Literal[1] = 1
    kind: Kind
    canaries: list[Canary]


def choose_canaries(
    pool: Path | str, output: Path | str, *, count: int | None = None, columns: Columns | None = None
) -> Canaries:
    """Toss a coin for each record of `pool`, or for `count` random ones. The pool must be in no training data.

    `output` gets forget.jsonl, with the records to train on and then delete, and canaries.json, for the audit.
    """
    require_new_folder(output := Path(output))
    records, random = load_records(pool, columns), secrets.SystemRandom()
    rows = list({row.turns: row for row in reversed(records.rows)}.values())[::-1]
    if not _FEWEST <= (count := len(rows) if count is None else count) <= len(rows):
        raise ForgetMarkError(
            f"Choose {_FEWEST} or more canaries, and no more than the {len(rows)} distinct records of {pool}."
        )
    coins = [(rows[place], bool(random.getrandbits(1))) for place in sorted(random.sample(range(len(rows)), count))]
    chosen = Canaries(
        kind=records.kind, canaries=[Canary(id=row.id, turns=row.turns, planted=coin) for row, coin in coins]
    )
    lines = [json.dumps(row.fields, ensure_ascii=False, default=str) + "\n" for row, coin in coins if coin]
    with atomic_folder(output) as draft:
        write_text(draft / SECRET, chosen.model_dump_json(), private=True)
        write_text(draft / TO_PLANT, "".join(lines), private=True)
    return chosen


def load_canaries(folder: Path | str) -> tuple[Records, Records]:
    """Those that were planted, and the others."""
    path = Path(folder) if Path(folder).is_file() else Path(folder, SECRET)
    stored, sha256 = load_result(Canaries, path), file_digest(path)

    def side(*, planted: bool) -> Records:
        own = [one for one in stored.canaries if one.planted == planted]
        return Records(
            str(path), sha256, stored.kind, [Row(one.id, tuple(map(Turn._make, one.turns)), {}) for one in own]
        )

    return side(planted=True), side(planted=False)
