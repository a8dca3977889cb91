"""Question a suspect, and keep what it said. Nothing here is given the split, so no request can depend on it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import compress
from typing import Any, Self

from pydantic import AwareDatetime

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.terms import Fingerprint, Score
from forgetmark_eval.schema import Record
from forgetmark_eval.suspects.protocol import MAX_SCORE, Samples, Sampling, Suspect, clean_reply

# What the paper's authors use with their pair files.
_PAIR_FILE_REPLY_TOKENS = 200


# Each kind of answer, and the field that has its times.
TIMES = {
    "scores": "score_times",
    "replies": "reply_times",
    "samples": "sample_times",
    "first_tokens": "first_token_times",
}


class Transcript(Record):
    """Each key with its answer, in the order asked. None is a request that failed."""

    scores: tuple[tuple[str, Score | None], ...] = ()
    replies: tuple[tuple[str, str | None], ...] = ()
    samples: tuple[tuple[str, Samples | None], ...] = ()
    first_tokens: tuple[tuple[str, tuple[tuple[str, Score], ...] | None], ...] = ()
    score_times: tuple[AwareDatetime, ...] = ()
    reply_times: tuple[AwareDatetime, ...] = ()
    sample_times: tuple[AwareDatetime, ...] = ()
    first_token_times: tuple[AwareDatetime, ...] = ()
    """When each answer came. Evidence of version 1 has no times."""

    @property
    def n_asked(self) -> int:
        return max(len(self.scores), len(self.replies))

    @property
    def n_failed(self) -> int:
        return sum(answer is None for kind in TIMES for _, answer in getattr(self, kind))

    def followed_by(self, later: Self) -> Self:
        return self.model_copy(update={name: entries + getattr(later, name) for name, entries in self})

    def only(self, kept: Sequence[bool]) -> Self:
        """`kept` has a flag for each key, in the order asked."""
        return self.model_copy(update={name: tuple(compress(entries, kept)) for name, entries in self})

    def replies_alone(self) -> Self:
        return self.model_copy(update={"scores": (), "score_times": ()})

    def without_samples(self) -> Self:
        """As a check with likelihoods would have asked."""
        return self.model_copy(
            update={name: () for kind in ("samples", "first_tokens") for name in (kind, TIMES[kind])}
        )

    def since(self, start: datetime) -> Self:
        """As if every earlier request had failed."""
        timed = {kind: zip(getattr(self, kind), getattr(self, times), strict=True) for kind, times in TIMES.items()}
        fresh = {
            kind: tuple((key, answer if time >= start else None) for (key, answer), time in entries)
            for kind, entries in timed.items()
        }
        return self.model_copy(update=fresh)


def ask(
    suspect: Suspect,
    fingerprint: Fingerprint,
    *,
    likelihoods: bool,
    replies: bool = True,
    samples: bool = False,
    places: Sequence[int] | None = None,
) -> Transcript:
    """Ask about the pairs at `places`, or about all. Likelihoods say more than samples, which then need `samples`."""
    pairs = fingerprint.pairs if places is None else [fingerprint.pairs[place] for place in places]
    if not fingerprint.method.has_controls:
        # Scoring would hand the suspect the secret replies, which it could then repeat.
        likelihoods, replies = False, True
    sampling = fingerprint.terms.sampling if fingerprint.terms and (samples or not likelihoods) else None
    reply_tokens = reply_limit(fingerprint) if replies else 0
    return ask_pairs(suspect, pairs, likelihoods=likelihoods, reply_tokens=reply_tokens, sampling=sampling)


def reply_limit(fingerprint: Fingerprint) -> int:
    return fingerprint.terms.reply_tokens if fingerprint.terms else _PAIR_FILE_REPLY_TOKENS


def ask_pairs(
    suspect: Suspect,
    pairs: Sequence[tuple[str, str]],
    *,
    likelihoods: bool,
    reply_tokens: int,
    sampling: Sampling | None = None,
) -> Transcript:
    """Every route to a suspect passes through here. With no `reply_tokens`, no reply is asked for."""
    keys, fields = [key for key, _ in pairs], dict[str, Any]()

    def keep(kind: str, answers: Sequence[Any]) -> None:
        if answers:
            fields.update({kind: tuple(zip(keys, answers, strict=True)), TIMES[kind]: [datetime.now(UTC)] * len(keys)})

    keep("scores", scores := suspect.score(pairs) if likelihoods else ())
    if not all(score is None or abs(score) <= MAX_SCORE for score in scores):
        raise ForgetMarkError("The suspect gave a NaN or infinite score. Try float32, or black-box access.")
    if reply_tokens:
        keep("replies", [reply and clean_reply(reply) for reply in suspect.reply(keys, reply_tokens)])
    if reply_tokens and sampling:
        keep("first_tokens", suspect.first_tokens(keys, sampling))
        keep("samples", [drawn and tuple(map(clean_reply, drawn)) for drawn in suspect.sample(keys, sampling)])
    return Transcript(**fields)
