"""Ask whether a model whose weights we hold carries a fingerprint."""

from pathlib import Path

from forgetmark_eval.fingerprint.evidence import Procedure, require_evidence_possible, run_with_evidence
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import Access, uses_likelihoods
from forgetmark_eval.fingerprint.verdict import Verification
from forgetmark_eval.models.loading import ModelSource, load_model
from forgetmark_eval.models.local import LocalSuspect
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import choose_frame


def verify(
    suspect: ModelSource,
    fingerprint: FingerprintSource,
    *,
    access: Access = "gray",
    system_prompt: str | None = None,
    evidence: Path | str | None = None,
    among: int = 1,
    load: LoadOptions | None = None,
) -> Verification:
    """Gray-box access uses likelihoods and replies; black-box, replies alone. `among` counts the fingerprints tried."""
    likelihoods, fingerprint = uses_likelihoods(access), load_fingerprint(fingerprint)
    require_evidence_possible(fingerprint, evidence)
    model = load_model(suspect, load)
    frame = choose_frame(model.tokenizer, fingerprint.frame, system_prompt)
    settings: dict[str, str | int | float | None] = {
        "weights_sha256": model.identity() if evidence else None,
        "dtype": str(model.network.dtype),
        "prompt": frame.prompt("{key}"),
    }
    procedure = Procedure(
        suspect=model.name, likelihoods=likelihoods, exploratory=bool(system_prompt), among=among, settings=settings
    )
    return run_with_evidence(procedure, LocalSuspect(model, frame), fingerprint, evidence)
