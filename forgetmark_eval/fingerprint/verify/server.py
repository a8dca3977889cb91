"""Ask whether the model behind an OpenAI-compatible server carries a fingerprint. Imports no torch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.writing import beside, in_own_state
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import Access, uses_likelihoods
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.evidence import require_evidence_possible, save_evidence
from forgetmark_eval.fingerprint.verify.finding import Finding, finding_of
from forgetmark_eval.fingerprint.verify.looks import ask_in_looks
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.transcript import TIMES, reply_limit
from forgetmark_eval.fingerprint.verify.verdict import Check, judge
from forgetmark_eval.hashing import digest
from forgetmark_eval.models.prompts import PLAIN
from forgetmark_eval.suspects.api import ApiSuspect
from forgetmark_eval.suspects.dialect import Dialect
from forgetmark_eval.suspects.journal import Journal
from forgetmark_eval.suspects.options import ApiOptions, changing_replies
from forgetmark_eval.suspects.server import Server

_log = logging.getLogger(__name__)


def verify_api(
    url: str,
    fingerprint: FingerprintSource,
    options: ApiOptions,
    *,
    access: Access = "black",
    max_keys: int | None = None,
    evidence: Path | str | None = None,
) -> Finding:
    """As `verify`, for the server at `url`. Its operator sees every key that is sent.

    Args:
        fingerprint: If it is a file, answers are kept until no request has failed, so the same call resumes.
        options: The model's name on the server, and how to ask it.
        access: gray also sends the values, to get their likelihoods.
        max_keys: Stop at the last look within this many keys.
    """
    fingerprint = load_fingerprint(fingerprint)
    require_evidence_possible(fingerprint, evidence)
    with check_server(url, [fingerprint], options, access, max_keys, for_evidence=bool(evidence)) as (check,):
        if evidence:
            save_evidence(check, evidence)
    return finding_of(check)


@contextmanager
def check_server(
    url: str, among: list[Fingerprint], options: ApiOptions, access: Access, max_keys: int | None, *, for_evidence: bool
) -> Iterator[list[Check]]:
    """The answers stay on disk until the caller has saved what it wants, and for as long as some are missing.

    Samples stay for good, so that checking the same model again draws no new ones.
    """
    if access == "likelihoods":
        raise ForgetMarkError("A server may give no likelihoods, so it is always asked for replies. Use --access gray.")
    server, settings = Server(url, options), options.model_dump(include={"api_model", "endpoint", "reasoning_tokens"})
    procedure = Procedure(
        suspect=server.address,
        likelihoods=uses_likelihoods(access) and any(fingerprint.method.has_controls for fingerprint in among),
        in_looks=True,
        max_keys=max_keys,
        among=len(among),
        extra_body=options.extra_body or {},
        extra_names=server.extra_names,
    )
    for fingerprint in among:
        procedure.looks_within_budget(fingerprint)
    if changing := changing_replies(procedure.extra_body, procedure.extra_names):
        _log.warning("%s can change a reply, so this check is exploratory.", ", ".join(changing))
    find = cache(partial(server.find_dialect, likelihoods=procedure.likelihoods))
    dialects = [find(fingerprint.template or PLAIN, reply_limit(fingerprint)) for fingerprint in among]
    if procedure.likelihoods and not server.has_likelihoods(dialects[0]):
        _log.warning("The server gives no real likelihoods, so this check is black-box.")
        procedure = procedure.model_copy(update={"likelihoods": False})
    checks, journals, with_sampling = [], [], cache(server.with_sampling)
    for fingerprint, found in zip(among, dialects, strict=True):
        sampling = fingerprint.terms.sampling if fingerprint.terms and not procedure.likelihoods else None
        dialect = with_sampling(found, sampling) if sampling else found
        as_asked = procedure.model_copy(update={"settings": settings | dialect.settings()})
        run = digest(fingerprint.identity, server.address, as_asked.settings, as_asked.extra_body, server.steering)
        journals.append(_journal(fingerprint, run, has_samples=bool(sampling)))
        checks.append(_check(server, dialect, fingerprint, as_asked, journals[-1], for_evidence=for_evidence))
    yield checks
    if failed := sum(check.transcript.n_failed for check in checks):
        _log.warning("%d requests failed. The same check, run again, repeats them.", failed)
    else:
        for journal in journals:
            if not journal.lasting:
                journal.discard()


def _journal(fingerprint: Fingerprint, run: str, *, has_samples: bool) -> Journal:
    """A folder beside the file may have come with it from a claimant, and samples cannot be confirmed."""
    folder = fingerprint.path and beside(fingerprint.path, run, "partial")
    if folder and (has_samples or fingerprint.is_from_evidence):
        folder = in_own_state(run, "answers")
    return Journal(folder, run, lasting=has_samples)


def _check(
    server: Server,
    dialect: Dialect,
    fingerprint: Fingerprint,
    procedure: Procedure,
    journal: Journal,
    *,
    for_evidence: bool,
) -> Check:
    def run() -> Check:
        suspect = ApiSuspect(server, dialect, journal)
        transcript = ask_in_looks(suspect, fingerprint, procedure, for_evidence=for_evidence)
        transcript = transcript.model_copy(update={name: tuple(suspect.times[kind]) for kind, name in TIMES.items()})
        return Check(fingerprint, procedure, transcript, judge(fingerprint, transcript, procedure))

    check = run()
    if journal.reused:
        _log.warning("Resumed with %d earlier answers.", len(journal.reused))
        # Another model may have stood at this address then.
        fresh = judge(fingerprint, check.transcript.since(journal.opened), procedure)
        decisive = for_evidence or journal.lasting or fresh.verdict != check.result.verdict
        if decisive and not journal.confirm(server.ask_all):
            _log.warning("The server does not repeat them, so they are asked again. That counts as another check.")
            check = run()
    if for_evidence and (outside := finding_of(check).as_outsiders_see_it()).verdict != check.result.verdict:
        _log.warning("To others, this evidence is %s. %s", outside.verdict, outside.reason)
    return check
