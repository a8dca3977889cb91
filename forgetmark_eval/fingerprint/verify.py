"""Ask whether a model whose weights we hold carries a fingerprint."""

from collections.abc import Sequence
from pathlib import Path

from forgetmark_eval.fingerprint.evidence import Procedure, Recording, require_evidence_possible
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import Access, uses_likelihoods
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verdict import Verification
from forgetmark_eval.models.loading import ModelSource, load_model
from forgetmark_eval.models.local import LocalSuspect
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import choose_frame


def verify(
    suspect: ModelSource,
    fingerprint: FingerprintSource,
    *,
    access: Access = "gray",
    system_prompt: str | None = None,
    evidence: Path | str | None = None,
    load: LoadOptions | None = None,
) -> Verification:
    """Gray-box access uses likelihoods and replies; black-box, replies alone."""
    likelihoods, fingerprint = uses_likelihoods(access), load_fingerprint(fingerprint)
    require_evidence_possible(fingerprint, evidence)
    model = load_model(suspect, load)
    (recording,) = record_local(model, [fingerprint], likelihoods, system_prompt, identify=bool(evidence))
    if evidence:
        recording.save(evidence)
    return recording.result


def record_local(
    model: LanguageModel,
    fingerprints: Sequence[Fingerprint],
    likelihoods: bool,
    system_prompt: str | None = None,
    *,
    identify: bool,
) -> list[Recording]:
    """`identify` hashes the weights, which only evidence needs."""
    weights, recordings = model.identity() if identify else None, []
    for fingerprint in fingerprints:
        frame = choose_frame(model.tokenizer, fingerprint.frame, system_prompt)
        procedure = Procedure(
            suspect=model.name,
            likelihoods=likelihoods,
            exploratory=bool(system_prompt),
            among=len(fingerprints),
            settings={"weights_sha256": weights, "dtype": str(model.network.dtype), "prompt": frame.prompt("{key}")},
        )
        recordings.append(Recording.of(procedure, LocalSuspect(model, frame), fingerprint))
    return recordings
