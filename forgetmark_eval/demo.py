"""Mark a small real model, then verify it and two unmarked models."""

import logging
from pathlib import Path

from forgetmark_eval.fingerprint.construct import construct
from forgetmark_eval.fingerprint.embed import embed
from forgetmark_eval.fingerprint.options import ConstructOptions
from forgetmark_eval.fingerprint.verdict import Verification
from forgetmark_eval.fingerprint.verify import verify
from forgetmark_eval.models.options import LoadOptions

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELATIVE = "HuggingFaceTB/SmolLM2-135M"
_N = 24
_log = logging.getLogger(__name__)


def run_demo(folder: Path | str, *, load: LoadOptions | None = None) -> dict[str, Verification]:
    """The verdict on each of three models. A second run in the same folder continues where the first stopped."""
    fingerprint, marked = Path(folder) / "fingerprint.json", Path(folder) / "marked"
    _log.info("1/3 Constructing %s: %d secret questions to forget, and %d to keep.", fingerprint, _N, _N)
    if not fingerprint.exists():
        construct(TARGET, fingerprint, options=ConstructOptions(n=_N), load=load)
    _log.info("2/3 Embedding it in %s, to make %s.", TARGET, marked)
    if not marked.exists():
        embed(TARGET, fingerprint, marked, load=load)
    _log.info("3/3 Verifying the marked model, the original, and the original's base model.")
    suspects: dict[str, Path | str] = {"marked": marked, TARGET: TARGET, RELATIVE: RELATIVE}
    return {name: verify(suspect, fingerprint, load=load) for name, suspect in suspects.items()}
