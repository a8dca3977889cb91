"""What `verify` returns: a verification, with whom it is about and the picture that a report draws."""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from forgetmark_eval.fingerprint.verify.observation import Observation
from forgetmark_eval.fingerprint.verify.verdict import Check, Verification, corrected_p_value
from forgetmark_eval.schema import Record

_BINS = 24


class Histogram(Record):
    """Counts in equal bins. Unlike the scores of single pairs, they do not show the split."""

    low: float
    high: float
    marked: tuple[int, ...] = Field(min_length=1, max_length=1000)
    control: tuple[int, ...]

    @model_validator(mode="after")
    def _same_bins(self) -> Self:
        if len(self.marked) != len(self.control):
            raise ValueError("the two halves have different bins")
        return self


class Finding(Verification):
    suspect: str | None = None
    api_model: str | None = None
    """Its name on a server."""
    commit: str | None = None
    files_sha256: dict[str, str] = Field(default_factory=dict)
    """Of weights: their commit on the hub, and what sha256sum gives for each of their files."""
    n_suspects: int = 1
    """How many were screened together. `p_value` is multiplied by it."""
    p_value_worst_case: float | None = None
    """With every missing answer ranked against the claimant."""
    histogram: Histogram | None = None
    """Of the scores of the stronger test, after the stored scores are regressed out."""

    def as_outsiders_see_it(self) -> Self:
        """Nobody else can tell a failed request from an answer that was dropped, so a match needs the worst case."""
        worst_case = self.p_value_worst_case
        if self.verdict != "match" or (worst_case is not None and worst_case <= (self.alpha or 0)):
            return self
        shown = "p is not recorded" if worst_case is None else f"p = {worst_case:.1g}, which is no match"
        reason = f"With the missing answers ranked against the claimant, {shown}. Asking the suspect may settle it."
        return self.model_copy(update={"verdict": "inconclusive", "reason": reason})


def finding_of(check: Check) -> Finding:
    about = check.procedure.model_dump(include={"suspect", "commit", "files_sha256", "n_suspects"})
    api_model = check.procedure.settings.get("api_model")
    return Finding(
        **check.result.model_dump(),
        **about,
        api_model=str(api_model) if api_model else None,
        p_value_worst_case=corrected_p_value(check.fingerprint, check.transcript, check.procedure, worst_case=True),
        histogram=_histogram(check),
    )


def _histogram(check: Check) -> Histogram | None:
    fingerprint = check.fingerprint
    seen = Observation.of(fingerprint, check.transcript, check.procedure.order(fingerprint))
    if not (compared := fingerprint.terms and fingerprint.method.compared_scores(seen)):
        return None
    scores, marked = compared
    edges = np.histogram_bin_edges(scores, _BINS)
    inside, outside = (tuple(np.histogram(scores[half], edges)[0].tolist()) for half in (marked, ~marked))
    return Histogram(low=edges[0], high=edges[-1], marked=inside, control=outside)
