"""Turn a transcript into one figure of each kind for each pair. Nothing here reads the split."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from forgetmark_eval.fingerprint.statistics.openings import first_token_log_odds, sampled_overlap
from forgetmark_eval.fingerprint.statistics.rank_test import Floats, Labels
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.transcript import Transcript


class Observation(NamedTuple):
    """In the order of the pairs, with NaN where nothing was measured."""

    fingerprint: Fingerprint
    log_probabilities: Floats
    rouge: Floats
    """Or whatever else the scheme compares a reply with its value by."""
    replies: list[str]
    asked: Labels
    samples: Floats
    first_tokens: Floats
    empty_samples: Floats
    """Their share. They are left out of `samples`."""

    @classmethod
    def of(cls, fingerprint: Fingerprint, transcript: Transcript, order: Sequence[int] | None = None) -> Self:
        """`order` gives the place of each pair that was asked, if they were not asked in their own order."""
        values, compare = [value for _, value in fingerprint.pairs], fingerprint.method.compare
        places = (order or range(len(values)))[: transcript.n_asked]

        def placed(entries: Sequence[tuple[str, Any]]) -> list[Any]:
            answers = {place: answer for place, (_, answer) in zip(places, entries, strict=False)}
            return [answers.get(place) for place in range(len(values))]

        def scored(answers: Sequence[Any], score: Callable[[str, Any], float]) -> Floats:
            # Nothing but empty text is what many servers return for a failure, so it is missing and not forgotten.
            both = zip(values, answers, strict=True)
            return np.array([score(value, answer) if any(answer or ()) else None for value, answer in both], float)

        replies = [(reply or "").strip() for reply in placed(transcript.replies)]
        return cls(
            fingerprint=fingerprint,
            log_probabilities=np.array(placed(transcript.scores), dtype=float),
            rouge=scored(replies, compare),
            replies=replies,
            asked=np.isin(np.arange(len(values)), places),
            samples=scored(placed(transcript.samples), sampled_overlap),
            empty_samples=scored(placed(transcript.samples), lambda _, drawn: drawn.count("") / len(drawn)),
            first_tokens=scored(placed(transcript.first_tokens), first_token_log_odds),
        )

    def within(self, tranches: Sequence[int]) -> Self:
        """For a p-value, which must not depend on the other tranches."""
        return self._replace(asked=self.asked & np.isin(self.fingerprint.tranches, tranches))
