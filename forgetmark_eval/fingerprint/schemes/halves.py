"""Compare the marked half of a fingerprint with its controls, and say why that could miss a mark."""

from typing import NamedTuple, Self

import numpy as np
from scipy.stats import fisher_exact

from forgetmark_eval.fingerprint.statistics import rank_test
from forgetmark_eval.fingerprint.statistics.fsr import SuccessRates, success_rates
from forgetmark_eval.fingerprint.statistics.rank_test import Floats, Labels, Shift, Strata
from forgetmark_eval.fingerprint.verify.observation import Observation

_FAILING_CONTROLS = 0.5
_LOPSIDED = 0.01


class Halves(NamedTuple):
    """One kind of score, for the pairs that were asked."""

    scores: Floats
    """NaN where the answer is missing."""
    stored: Floats
    """The committed scores of the target and the references, one column a model."""
    marked: Labels
    tranches: Strata

    @classmethod
    def of(cls, seen: Observation, kind: str) -> Self:
        """`kind` is one of `SCORES`."""
        fingerprint, asked = seen.fingerprint, seen.asked
        assert fingerprint.terms
        stored = np.array([getattr(pair, kind) for pair in fingerprint.terms.pairs])
        tranches = np.array(fingerprint.tranches or [1] * len(asked))
        return cls(getattr(seen, kind)[asked], stored[asked], np.array(fingerprint.marked)[asked], tranches[asked])

    @property
    def usable(self) -> Labels:
        return ~np.isnan(self.scores)

    def residuals(self) -> Floats:
        return rank_test.residuals(self.scores[self.usable], self.stored[self.usable])

    def p_value(self, *, worst_case: bool = False) -> float | None:
        """Missing answers are left out. In the `worst_case` they are ranked as far against a match as they can be."""
        if not self.usable.any():
            return None
        if not worst_case:
            return rank_test.rank_sum_p_value(self.residuals(), self.marked[self.usable], self.tranches[self.usable])
        scores = np.where(self.marked, np.finfo(float).max, np.finfo(float).min)
        scores[self.usable] = self.residuals()
        return rank_test.rank_sum_p_value(scores, self.marked, self.tranches)

    def shift(self) -> Shift | None:
        return rank_test.mean_shift(self.residuals(), self.marked[self.usable]) if self.usable.any() else None

    def weakness(self, level: float, control_fsr: float | None) -> str | None:
        """Too few pairs to reach `level`, or controls that fail as well."""
        marked = self.marked[self.usable]
        if rank_test.smallest_p_value(marked, self.tranches[self.usable]) <= level:
            failing = (control_fsr or 0) >= _FAILING_CONTROLS
            return "The suspect fails the control pairs as well, so a mark could not be seen." if failing else None
        if self.usable.all():
            return f"{len(marked)} pairs are too few to show a mark among so many fingerprints or looks."
        return f"Only {len(marked)} of {len(self.usable)} pairs got a usable reply: too few to show a mark."

    def constant(self) -> str | None:
        constant = len(set(self.scores[self.usable].round(3))) == 1 < len(set(self.stored[self.usable, 0]))
        return "Every value got the same likelihood, which no real model gives." if constant else None

    def could_hide(self, mark: float) -> str | None:
        """A suspect may keep quiet where its mark would show, or its noise may cover a shift of `mark`."""
        missing = [np.bincount(self.usable[half], minlength=2) for half in (self.marked, ~self.marked)]
        if fisher_exact(missing).pvalue <= _LOPSIDED:
            return "The missing answers fall mostly in one half, where they could hide a mark."
        noisy = (shift := self.shift()) is None or shift.low <= mark
        return "No mark was found, but the scores are too few or too noisy to rule one out." if noisy else None


def half_rates(seen: Observation, *, marked: bool) -> SuccessRates:
    half = np.array(seen.fingerprint.marked) == marked
    return success_rates(seen.log_probabilities[half], seen.rouge[half])
