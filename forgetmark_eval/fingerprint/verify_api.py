"""Ask whether the model behind an OpenAI-compatible server carries a fingerprint. Imports no torch."""

import logging
from pathlib import Path

from forgetmark_eval.fingerprint.evidence import Procedure, require_evidence_possible, run_with_evidence
from forgetmark_eval.fingerprint.examination import looks_within
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import Access, uses_likelihoods
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verdict import Verification
from forgetmark_eval.hashing import digest
from forgetmark_eval.models.api import ApiSuspect, Server
from forgetmark_eval.models.frame import PLAIN
from forgetmark_eval.models.journal import Journal
from forgetmark_eval.models.options import ApiOptions

_log = logging.getLogger(__name__)


def verify_api(
    url: str,
    fingerprint: FingerprintSource,
    options: ApiOptions,
    *,
    access: Access = "gray",
    max_keys: int | None = None,
    evidence: Path | str | None = None,
    among: int = 1,
) -> Verification:
    """The server's operator sees every key that is sent, and with likelihoods its value too.

    If `fingerprint` is a file, answers are kept beside it until the check ends, so that the same call resumes.
    """
    source, fingerprint, likelihoods = fingerprint, load_fingerprint(fingerprint), uses_likelihoods(access)
    likelihoods &= not fingerprint.baseline
    looks_within(fingerprint, max_keys)
    require_evidence_possible(fingerprint, evidence)
    server, frame = Server(url, options), fingerprint.frame or PLAIN
    server.require_answers(frame)
    if likelihoods and not (likelihoods := server.has_likelihoods()):
        _log.warning("The server gives no real likelihoods, so this check is black-box.")
    settings = options.model_dump(include={"api_model", "endpoint", "reasoning_tokens"})
    run = digest(fingerprint.identity, server.address, settings)
    journal = Journal(None if isinstance(source, Fingerprint) else Path(f"{source}.{run[:12]}.partial"))
    procedure = Procedure(
        suspect=server.address,
        likelihoods=likelihoods,
        in_looks=True,
        max_keys=max_keys,
        among=among,
        settings=settings,
    )
    suspect = ApiSuspect(server, frame, journal)
    if journal.inherited:
        _log.warning(
            "Resuming with %d earlier answers. If the server's model has changed, run this again.", journal.inherited
        )
        # Another model may have stood at this address then, so a match must rest on fresh answers.
        if procedure.run(suspect, fingerprint).verdict == "match":
            journal.discard()
    result = run_with_evidence(procedure, suspect, fingerprint, evidence)
    # After an outage, the same call goes on from here.
    if result.verdict != "inconclusive" or not journal.has_gaps:
        journal.discard()
    return result
