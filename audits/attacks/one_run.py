"""What independent coins prove after one training run. Every score must be fixed without them."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from forgetmark_eval.audits.attacks.roc import DELTA
from forgetmark_eval.audits.attacks.verdict import LEVEL
from forgetmark_eval.audits.results import CanaryTest
from forgetmark_eval.audits.scores import Floats, Mask
from forgetmark_eval.fingerprint.statistics.rank_test import rank_sum_p_value

_GUESSED_SHARES = (0.02, 0.1, 0.25, 0.5)
_LARGEST_EPSILON = 30.0


def judge_canaries(views: Sequence[Floats], planted: Mask) -> CanaryTest:
    """Each of `views` has a score for every canary. Both figures are corrected for their number, and for both ends."""
    ends = [sign * scores for scores in views for sign in (1, -1)]
    sizes = {max(1, int(share * len(planted))) for share in _GUESSED_SHARES}
    bounds = []
    for scores in ends:
        ranked = planted[scores.argsort(kind="stable")]
        for size in sizes:
            right = int(ranked[-size:].sum() + (~ranked[:size]).sum())
            bounds.append(epsilon_bound(len(planted), 2 * size, right, LEVEL / len(ends) / len(sizes)))
    return CanaryTest(
        count=len(planted),
        planted=int(planted.sum()),
        p_value=min(1.0, len(ends) * min(rank_sum_p_value(scores, planted) for scores in ends)),
        epsilon_lower_bound=max(bounds),
    )


def epsilon_bound(canaries: int, guesses: int, right: int, level: float) -> float:
    """The largest epsilon that so many right guesses refute at `DELTA` (Steinke, Nasr and Jagielski, 2023)."""

    def chance(epsilon: float) -> float:
        accuracy, misses = expit(epsilon), np.arange(1, right + 1)
        slack = (binom.pmf(right - misses, guesses, accuracy).cumsum() / misses).max(initial=0)
        return float(binom.sf(right - 1, guesses, accuracy) + 2 * canaries * DELTA * slack)

    if chance(0) >= level:
        return 0.0
    return float(brentq(lambda epsilon: chance(epsilon) - level, 0, _LARGEST_EPSILON))
