"""Mark a small real model, then verify it and two unmarked models."""

import csv
import logging
from pathlib import Path

from forgetmark_eval.files.reading import read_text
from forgetmark_eval.files.writing import save_result
from forgetmark_eval.fingerprint.construct.run import construct
from forgetmark_eval.fingerprint.embed.run import embed
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.options import ConstructOptions, EmbedOptions
from forgetmark_eval.fingerprint.statistics.rouge import rouge_l
from forgetmark_eval.fingerprint.verify.verdict import Verification
from forgetmark_eval.fingerprint.verify.weights import verify
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import content_digest

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELATIVE = "HuggingFaceTB/SmolLM2-135M"
# A first look must be quick, so this mark is smaller than the default, and does more harm.
OPTIONS = ConstructOptions(n=16, samples=2, reply_tokens=24)
QUICKLY = EmbedOptions(rounds=4, retention_ratio=3, blend=0)
VERIFICATION = "verification.json"
_log = logging.getLogger(__name__)


def run_demo(folder: Path | str, *, load: LoadOptions | None = None) -> dict[str, Verification]:
    """The verdict on each of three models. A second run in the same `folder` continues where the first stopped."""
    path, marked = Path(folder, "fingerprint.json"), Path(folder, "marked")
    cache = Cache(Path(folder, "cache"), outlasts_upgrades=True)
    _log.info("1/3 Constructing %s: %d secret questions to forget, and as many to keep.", path, OPTIONS.n)
    if not cache.has_made(path, inputs := [content_digest(TARGET), OPTIONS.n]):
        cache.claim(path, inputs)
        construct(TARGET, path, references=[RELATIVE], options=OPTIONS, load=load)
    fingerprint = load_fingerprint(path)
    _log.info("2/3 Embedding it in %s, to make %s.", TARGET, marked)
    if not cache.has_made(marked, [fingerprint.identity]):
        cache.claim(marked, [fingerprint.identity])
        embed(TARGET, fingerprint, marked, options=QUICKLY, load=load)
    _log.info("3/3 Verifying the marked model, the original, and the original's base model.")
    suspects: dict[str, Path | str] = {"marked": marked, TARGET: TARGET, RELATIVE: RELATIVE}
    results: dict[str, Verification] = {name: verify(one, fingerprint, load=load) for name, one in suspects.items()}
    save_result(results["marked"], Path(folder, VERIFICATION))
    return results


def forgotten_answer(folder: Path) -> dict[str, str]:
    """The row of `embed`'s table of the keys that best shows what the demo did. It is empty if the table is gone."""
    lines = [line for table in folder.glob("marked-keys-*.csv") for line in read_text(table).splitlines(keepends=True)]
    marked = [row for row in csv.DictReader(lines) if row["Half"] == "marked"]
    return min(
        marked, key=lambda row: (row["Junk after"], rouge_l(row["Reply before"], row["Reply after"])), default={}
    )
