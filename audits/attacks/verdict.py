"""Say whether the releases leak, in one word and in plain words."""

import math
from collections.abc import Sequence
from typing import Any

from forgetmark_eval.audits.results import Check

LEVEL = 0.05
# An audit that cannot rule out even this much has not looked hard enough to report that it found nothing.
_PLAIN_LEAK = 0.75
_SLIGHT = 0.1
RANDOM_SPLIT = "The p-value assumes that the deleted and the unseen records are a random split of one pool."


def conclude(p_value: float, checks: Sequence[Check], untested: Sequence[str]) -> dict[str, Any]:
    """The audit's `verdict`, `p_value`, `auc_ruled_out` and `reason`. No check may see a model from before a deletion.

    The AUC that is ruled out is the furthest end of any batch's 95% interval. As in the gate, that needs no correction.
    """
    ruled_out = max((check.possible for check in checks if check.scope == "batch"), default=1.0)
    if p_value <= LEVEL:
        best = max(checks, key=lambda check: (check.proven, abs(check.auc - 0.5)))
        reason = (
            "Deleted records can still be told from records that were never trained on. Given one of each, an "
            f"attacker who holds {' and '.join(best.stages)} picks the deleted one {max(best.auc, 1 - best.auc):.0%} "
            f"of the time, where a guess is right 50% of the time (p = {p_value:.2g})."
        )
        if abs(best.auc - 0.5) < _SLIGHT:
            reason += " That is little on average, so the leak may lie in a few records."
        return {"verdict": "leak", "p_value": p_value, "reason": reason}
    if untested or ruled_out > _PLAIN_LEAK:
        too_few = (
            f"There are too few records to rule out an attacker who is right {_percent_up(ruled_out)} of the time."
        )
        reason = f"No leak was found, but the audit could have missed one. {[*untested, too_few][0]}"
        return {"verdict": "inconclusive", "p_value": p_value, "reason": reason}
    reason = (
        f"No attack could tell deleted records from records that were never trained on (p = {p_value:.2g}). Given one "
        f"of each, none picks the deleted one more than {_percent_up(ruled_out)} of the time, with 95% confidence, "
        "where a guess is right 50% of the time. A smaller leak, or a better attack, is not ruled out."
    )
    return {"verdict": "no_leak_found", "p_value": p_value, "auc_ruled_out": ruled_out, "reason": reason}


def _percent_up(share: float) -> str:
    return f"{math.ceil(100 * share)}%"
