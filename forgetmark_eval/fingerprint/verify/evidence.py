"""A saved transcript, from which anyone can recompute the split, the commitment and the p-value. Imports no torch."""

import math
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import load_result
from forgetmark_eval.files.writing import require_new, write_text
from forgetmark_eval.fingerprint.file import StoredFingerprint, spell_public_value
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.finding import Finding, finding_of
from forgetmark_eval.fingerprint.verify.observation import Observation
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.spending import note_disclosure
from forgetmark_eval.fingerprint.verify.transcript import TIMES, Transcript
from forgetmark_eval.fingerprint.verify.verdict import Check, Verdict, Verification, judge, outcomes
from forgetmark_eval.schema import Record
from forgetmark_eval.suspects.options import is_url

_UNVOUCHED = (
    "suspect commit files_sha256 weights_sha256 time first_answer_time n_fingerprints n_suspects exploratory answers"
)
# Fixed here, and not taken from today's cleaning of replies, so that stored evidence always opens.
_NO_REPLY = re.compile(r"\A[\W_]+\Z|</?think>")
_REPEATED_SETTINGS = ("api_model", "endpoint", "reasoning_tokens")


class Evidence(Record):
    format: Literal["forgetmark-evidence"]
    format_version: Literal[1, 2, 3]
    time: AwareDatetime
    result: Verification
    procedure: Procedure
    transcript: Transcript
    fingerprint: StoredFingerprint


class CheckedEvidence(Finding):
    """What a file of evidence shows to an outsider. `verdict` follows today's rules for evidence."""

    stored_verdict: Verdict
    """What the claimant's own check said, under the rules of `evidence_version`."""
    evidence_version: int
    time: str
    first_answer_time: str | None
    weights_sha256: str | None
    not_vouched_for: tuple[str, ...] = tuple(_UNVOUCHED.split())
    """These rest on the claimant's word."""
    ask_again: str
    """A command that puts the same keys to the same suspect."""


def require_evidence_possible(fingerprint: Fingerprint, path: Path | str | None) -> None:
    if path is not None:
        if fingerprint.terms is None:
            raise ForgetMarkError("A pair file has no controls, so it gives no evidence. Use construct.")
        require_new(Path(path))


def save_evidence(check: Check, path: Path | str) -> None:
    whole, check = check.fingerprint, _with_fewest_tranches(check)
    note_disclosure(whole, set(check.fingerprint.tranches), "evidence", Path(path).name)
    evidence = Evidence(
        format="forgetmark-evidence",
        format_version=3,
        time=datetime.now(UTC),
        result=check.result,
        procedure=check.procedure,
        transcript=check.transcript,
        fingerprint=StoredFingerprint.of(check.fingerprint),
    )
    write_text(Path(path), evidence.model_dump_json(indent=1) + "\n", private=True, overwrite=False)


def _with_fewest_tranches(check: Check) -> Check:
    """The fewest, and then the earliest, that give a match which outsiders accept. With none, all that were asked."""
    fingerprint, procedure, transcript, result = check
    if not (fingerprint.terms and fingerprint.tranches):
        return check
    order = procedure.order(fingerprint)[: transcript.n_asked]
    asked, seen = [fingerprint.tranches[place] for place in order], Observation.of(fingerprint, transcript, order)
    tested = (outcomes(seen, procedure, worst_case=worst_case) for worst_case in (True, False))
    accepted, matching = ({one.tranches for one in each if one.product <= fingerprint.terms.alpha} for each in tested)
    enough = accepted & matching if result.verdict == "match" else set()
    kept = min(enough, key=lambda tranches: (len(tranches), tranches), default=asked)
    part = Fingerprint.from_terms(fingerprint.terms.revealing(kept), fingerprint.public_value)
    transcript = transcript.only([number in kept for number in asked])
    return Check(part, procedure, transcript, judge(part, transcript, procedure))


def check_evidence(
    path: Path | str, *, commitment: str | None = None, public_value: str | None = None
) -> CheckedEvidence:
    """Recompute the result without the model.

    Args:
        path: A file that `verify` wrote as `evidence`.
        commitment: The one that the claimant published.
        public_value: As its source published it, for a split that was drawn from one.
    """
    evidence = load_result(Evidence, Path(path))
    fingerprint, transcript, procedure = evidence.fingerprint.open(str(path)), evidence.transcript, evidence.procedure
    if commitment is not None and commitment.strip().lower() != fingerprint.commitment:
        raise ForgetMarkError(f"{path} is for another fingerprint than the one with that commitment.")
    if public_value is not None and spell_public_value(public_value) != fingerprint.public_value:
        raise ForgetMarkError(f"The split in {path} was not drawn from that public value.")
    if fingerprint.tranches and evidence.format_version < 3:
        raise ForgetMarkError(f"{path} has tranches, which evidence of its version cannot have. It proves nothing.")
    if problem := _irregularity(evidence, fingerprint):
        raise ForgetMarkError(f"{path} {problem}. It proves nothing.")
    stored, claimed = judge(fingerprint, transcript, procedure, version=evidence.format_version), evidence.result
    if stored.verdict != claimed.verdict or not math.isclose(stored.p_value or 0, claimed.p_value or 0, rel_tol=0.1):
        raise ForgetMarkError(f"{path} claims a result that its transcript does not give. It proves nothing.")

    check = Check(fingerprint, procedure, transcript, judge(fingerprint, transcript, procedure))
    result = finding_of(check).as_outsiders_see_it()
    if result.verdict == "match" and fingerprint.public_value and not (fingerprint.is_publicly_drawn or public_value):
        reason = "The public value is no whole hash, so it may have been altered. Give evidence --public-value."
        result = result.model_copy(update={"verdict": "inconclusive", "reason": reason})
    times, weights = (
        [time for name in TIMES.values() for time in getattr(transcript, name)],
        procedure.settings.get("weights_sha256"),
    )
    return CheckedEvidence(
        **result.model_dump(),
        stored_verdict=stored.verdict,
        evidence_version=evidence.format_version,
        time=evidence.time.isoformat(timespec="seconds"),
        first_answer_time=min(times).isoformat(timespec="seconds") if times else None,
        weights_sha256=str(weights) if weights else None,
        ask_again=_command(procedure, path),
    )


def _irregularity(evidence: Evidence, fingerprint: Fingerprint) -> str | None:
    transcript, procedure = evidence.transcript, evidence.procedure
    keys = [fingerprint.pairs[place][0] for place in procedure.order(fingerprint)[: transcript.n_asked]]
    scored = keys if procedure.likelihoods and fingerprint.method.has_controls else []
    asked = keys if procedure.replies or not fingerprint.method.has_controls else []
    listed = [key for key, _ in transcript.scores], [key for key, _ in transcript.replies]
    if listed != (scored, asked) or len(keys) not in procedure.looks(fingerprint):
        return "does not list exactly the committed keys, in their order"
    sampling = fingerprint.terms.sampling if fingerprint.terms else None
    drawn = [samples for _, samples in transcript.samples if samples is not None]
    for entries in filter(None, (transcript.samples, transcript.first_tokens)):
        if not sampling or [key for key, _ in entries] != asked or any(len(one) != sampling.count for one in drawn):
            return "does not list exactly the committed samples for each key"
    if procedure.in_looks != is_url(procedure.suspect):
        return "mixes the check of a server with that of weights"
    if transcript.n_failed and not procedure.in_looks:
        return "lists failed requests, which a check of weights never has"
    timed = all(len(getattr(transcript, kind)) == len(getattr(transcript, times)) for kind, times in TIMES.items())
    if evidence.format_version > 1 and not timed:
        return "does not give the time of each answer"
    texts = [*(reply or "" for _, reply in transcript.replies), *(sample for samples in drawn for sample in samples)]
    if evidence.format_version > 1 and any(map(_NO_REPLY.search, texts)):
        return "lists as a reply what verify would have counted as missing"
    return None


def _command(procedure: Procedure, path: Path | str) -> str:
    """The claimant wrote these words. They are quoted, and none can pass for an option."""
    access = "black" if not procedure.likelihoods else "gray" if procedure.replies else "likelihoods"
    # A branch or a tag can be moved.
    suspect = f"{procedure.suspect.partition('@')[0]}@{procedure.commit}" if procedure.commit else procedure.suspect
    settings = {name: procedure.settings.get(name) for name in _REPEATED_SETTINGS}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value]
    return shlex.join(["forgetmark", "verify", f"--fingerprint={path}", f"--access={access}", *options, "--", suspect])
