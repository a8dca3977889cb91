"""Ask whether a model whose weights we hold carries a fingerprint."""

import logging
from collections.abc import Sequence
from pathlib import Path

from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import Access, uses_likelihoods
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.evidence import require_evidence_possible, save_evidence
from forgetmark_eval.fingerprint.verify.finding import Finding, finding_of
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.transcript import ask
from forgetmark_eval.fingerprint.verify.verdict import Check, judge
from forgetmark_eval.models.loading import ModelSource, load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import identity_as_loaded, provenance
from forgetmark_eval.suspects.local import LocalSuspect

_log = logging.getLogger(__name__)


def verify(
    suspect: ModelSource,
    fingerprint: FingerprintSource,
    *,
    access: Access = "gray",
    system_prompt: str | None = None,
    evidence: Path | str | None = None,
    load: LoadOptions | None = None,
) -> Finding:
    """Ask a model whose weights we hold about a fingerprint's keys, and judge its answers.

    Args:
        suspect, fingerprint: A model, and a fingerprint or an evidence file.
        access: gray uses likelihoods and replies; black, replies alone; likelihoods, which is quickest, no reply.
        system_prompt: Makes the result exploratory.
        evidence: A new file for the transcript. It reveals the fewest tranches that give a match.
        load: The device and precision, and what the suspect may run.
    """
    fingerprint = load_fingerprint(fingerprint)
    require_evidence_possible(fingerprint, evidence)
    (check,) = check_weights(suspect, [fingerprint], access, load, system=system_prompt, for_evidence=bool(evidence))
    if evidence:
        save_evidence(check, evidence)
    return finding_of(check)


def check_weights(
    source: ModelSource,
    fingerprints: Sequence[Fingerprint],
    access: Access,
    load: LoadOptions | None,
    *,
    system: str | None = None,
    n_suspects: int = 1,
    for_evidence: bool,
) -> list[Check]:
    likelihoods, model = uses_likelihoods(access), load_model(source, load)
    commit, files = (None, {}) if isinstance(source, LanguageModel) else provenance(source, load)
    # This digest needs every weight in the host's memory in turn, so only evidence has it.
    claimed = {fingerprint.accused_weights for fingerprint in fingerprints} - {None}
    weights, checks = identity_as_loaded(source, model, load) if for_evidence or claimed else None, []
    if claimed - {weights}:
        _log.warning("The evidence names other weights than these, whose SHA-256 is %s.", weights)
    for fingerprint in fingerprints:
        suspect = LocalSuspect.of(model, fingerprint.template, system)
        prompt = suspect.template.prompt("{key}")
        procedure = Procedure(
            suspect=model.name,
            likelihoods=likelihoods,
            replies=access != "likelihoods",
            exploratory=bool(system),
            among=len(fingerprints),
            n_suspects=n_suspects,
            commit=commit,
            files_sha256=files,
            settings={"weights_sha256": weights, "dtype": str(model.network.dtype), "prompt": prompt},
        )
        transcript = ask(suspect, fingerprint, likelihoods=likelihoods, replies=procedure.replies)
        checks.append(Check(fingerprint, procedure, transcript, judge(fingerprint, transcript, procedure)))
    return checks
