"""Ask whether the model behind an OpenAI-compatible server carries a fingerprint. Imports no torch."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from forgetmark_eval.fingerprint.evidence import Procedure, Recording, require_evidence_possible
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
) -> Verification:
    """The server's operator sees every key that is sent, and with likelihoods its value too.

    If `fingerprint` is a file, answers are kept beside it until the check ends, so that the same call resumes.
    """
    require_evidence_possible(load_fingerprint(fingerprint), evidence)
    with record_api(url, [fingerprint], options, uses_likelihoods(access), max_keys) as (recording,):
        if evidence:
            recording.save(evidence)
    return recording.result


@contextmanager
def record_api(
    url: str, sources: Sequence[FingerprintSource], options: ApiOptions, likelihoods: bool, max_keys: int | None
) -> Iterator[list[Recording]]:
    """The answers stay on disk until the caller has saved what it wants, and after an outage."""
    fingerprints = [load_fingerprint(source) for source in sources]
    for fingerprint in fingerprints:
        looks_within(fingerprint, max_keys)
    server = Server(url, options)
    server.require_answers(fingerprints[0].frame or PLAIN)
    likelihoods &= not all(fingerprint.baseline for fingerprint in fingerprints)
    if likelihoods and not (likelihoods := server.has_likelihoods()):
        _log.warning("The server gives no real likelihoods, so this check is black-box.")
    settings = options.model_dump(include={"api_model", "endpoint", "reasoning_tokens"})
    recordings, journals = [], []
    for source, fingerprint in zip(sources, fingerprints, strict=True):
        run = digest(fingerprint.identity, server.address, settings)
        journals.append(Journal(None if isinstance(source, Fingerprint) else Path(f"{source}.{run[:12]}.partial")))
        procedure = Procedure(
            suspect=server.address,
            likelihoods=likelihoods and not fingerprint.baseline,
            in_looks=True,
            max_keys=max_keys,
            among=len(sources),
            settings=settings,
        )
        recordings.append(_resume(procedure, ApiSuspect(server, fingerprint.frame or PLAIN, journals[-1]), fingerprint))
    yield recordings
    outcomes = zip(recordings, journals, strict=True)
    if not any(own.result.verdict == "inconclusive" and journal.has_gaps for own, journal in outcomes):
        for journal in journals:
            journal.discard()


def _resume(procedure: Procedure, suspect: ApiSuspect, fingerprint: Fingerprint) -> Recording:
    if count := suspect.journal.inherited:
        _log.warning("Resuming with %d earlier answers. If the server's model has changed, run this again.", count)
        # Another model may have stood at this address then, so a match must rest on fresh answers.
        if procedure.run(suspect, fingerprint).verdict == "match":
            suspect.journal.discard()
    return Recording.of(procedure, suspect, fingerprint)
