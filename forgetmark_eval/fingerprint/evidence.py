"""A transcript from which anyone can recompute the split, the commitment and the p-value. Imports no torch."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.examination import examine, examine_in_looks
from forgetmark_eval.fingerprint.file import StoredFingerprint
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verdict import Verification
from forgetmark_eval.models.suspect import Suspect
from forgetmark_eval.results import load_result
from forgetmark_eval.schema import Record
from forgetmark_eval.writing import require_new, write_text


class Procedure(Record):
    suspect: str
    likelihoods: bool
    in_looks: bool = False
    max_keys: int | None = None
    exploratory: bool = False
    among: int = Field(default=1, ge=1)
    """How many fingerprints were tried on the suspect."""
    settings: dict[str, str | int | float | None]
    """How the suspect was asked, for whoever wants to ask it again."""

    def run(self, suspect: Suspect, fingerprint: Fingerprint) -> Verification:
        if self.in_looks:
            return examine_in_looks(
                suspect, fingerprint, likelihoods=self.likelihoods, max_keys=self.max_keys, among=self.among
            )
        return examine(
            suspect, fingerprint, likelihoods=self.likelihoods, exploratory=self.exploratory, among=self.among
        )


class _Transcript(Record):
    """By key, in the order asked. Null is a failed request."""

    scores: list[tuple[str, float | None]]
    replies: list[tuple[str, str | None]]


class _Evidence(Record):
    format: Literal["forgetmark-evidence"]
    format_version: Literal[1]
    time: datetime
    result: Verification
    procedure: Procedure
    transcript: _Transcript
    fingerprint: StoredFingerprint


class _Recorder:
    def __init__(self, suspect: Suspect) -> None:
        self._suspect, self.transcript = suspect, _Transcript(scores=[], replies=[])

    def score(self, pairs: Sequence[tuple[str, str]]) -> Sequence[float | None]:
        scores = self._suspect.score(pairs)
        self.transcript.scores.extend(zip([key for key, _ in pairs], scores, strict=True))
        return scores

    def reply(self, questions: Sequence[str], max_tokens: int) -> Sequence[str | None]:
        replies = self._suspect.reply(questions, max_tokens)
        self.transcript.replies.extend(zip(questions, replies, strict=True))
        return replies


class _Replay:
    def __init__(self, transcript: _Transcript) -> None:
        self._scores, self._replies = dict(transcript.scores), dict(transcript.replies)

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[float | None]:
        return [self._scores.get(key) for key, _ in pairs]

    def reply(self, questions: Sequence[str], max_tokens: int) -> list[str | None]:
        return [self._replies.get(question) for question in questions]


def require_evidence_possible(fingerprint: Fingerprint, path: Path | str | None) -> None:
    if path is not None:
        if fingerprint.terms is None:
            raise ForgetMarkError("A pair file has no controls, so it gives no evidence. Use construct.")
        require_new(Path(path))


class Recording(NamedTuple):
    """A finished check, which can be saved as evidence."""

    result: Verification
    procedure: Procedure
    transcript: _Transcript
    fingerprint: Fingerprint
    time: datetime

    @classmethod
    def of(cls, procedure: Procedure, suspect: Suspect, fingerprint: Fingerprint) -> Self:
        result = procedure.run(recorder := _Recorder(suspect), fingerprint)
        return cls(result, procedure, recorder.transcript, fingerprint, datetime.now(UTC))

    def save(self, path: Path | str) -> None:
        parts: dict[str, Any] = self._asdict() | {"fingerprint": StoredFingerprint.of(self.fingerprint)}
        evidence = _Evidence(format="forgetmark-evidence", format_version=1, **parts)
        write_text(Path(path), evidence.model_dump_json(indent=1) + "\n", private=True, overwrite=False)


def check_evidence(path: Path | str, *, commitment: str | None = None) -> Verification:
    """Recompute the result without the model. `commitment` is the one that the claimant published."""
    evidence = load_result(_Evidence, Path(path))
    fingerprint = evidence.fingerprint.open(str(path))
    if commitment is not None and commitment.strip().lower() != fingerprint.commitment:
        raise ForgetMarkError(f"{path} is for another fingerprint than the one with that commitment.")
    replay = _Recorder(_Replay(evidence.transcript))
    result, claimed = evidence.procedure.run(replay, fingerprint), evidence.result
    if replay.transcript != evidence.transcript:
        raise ForgetMarkError(f"{path} does not list exactly the committed keys, in their order. It proves nothing.")
    if result.verdict != claimed.verdict or not math.isclose(result.p_value or 0, claimed.p_value or 0, rel_tol=0.1):
        raise ForgetMarkError(f"{path} claims a result that its transcript does not give. It proves nothing.")
    return result
