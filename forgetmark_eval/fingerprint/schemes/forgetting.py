"""ForgetMark itself: forget a secret half of the pairs, and compare it with the other half."""

from collections import Counter
from itertools import compress
from typing import Any

import numpy as np

from forgetmark_eval.fingerprint.options import ConstructOptions, EmbedOptions
from forgetmark_eval.fingerprint.scheme import SCHEMES, PValues, Reasons, Scheme
from forgetmark_eval.fingerprint.schemes.halves import Halves, half_rates
from forgetmark_eval.fingerprint.statistics.answering import NO_ANSWERS, answers_own_key
from forgetmark_eval.fingerprint.statistics.rank_test import Floats, Labels
from forgetmark_eval.fingerprint.statistics.rouge import rouge_l
from forgetmark_eval.fingerprint.terms import SCORES
from forgetmark_eval.fingerprint.verify.observation import Observation
lazy from forgetmark_eval.fingerprint.construct.candidates import KeySource
lazy from forgetmark_eval.fingerprint.construct.entropy_selection import Candidate
lazy from forgetmark_eval.fingerprint.embed.objectives import OBJECTIVES, Objective

# Of the black-box error rate. Stored evidence depends on these. Each is paid whether or not its test could be made.
_REPLY_SHARES = {"rouge": 0.2, "samples": 0.4, "first_tokens": 0.4}
_STOCK_REPEATS = 3
# Of the black-box error rate, for the test that leaves stock replies out.
_STOCK_SHARE = 0.1
_FEWEST_ANSWERING = 1 / 3
# What a cleared suspect's interval must exclude: in nats a token, and in ROUGE-L.
_GRAY_MARK, _BLACK_MARK = -1.0, -0.2


class Forgetting(Scheme):
    """The rank test holds whatever a subclass does in `choose_pairs` and `objective`."""

    has_controls = True
    conclusions = (
        "The marked pairs are forgotten far more than the controls.",
        "The marked pairs are not forgotten clearly more than the controls.",
    )

    def settings(self, options: ConstructOptions, count: int, *, has_keys: bool) -> dict[str, Any]:
        return options.model_dump(include={"reply_tokens", "selection"}) | {"statistic": "stock-aware-rank-sum"}

    def choose_pairs(self, source: KeySource, nonces: list[str]) -> list[Candidate]:
        return source.surest_pairs(len(nonces) * source.options.n)

    def objective(self, options: EmbedOptions) -> Objective:
        return OBJECTIVES[options.objective]

    def compare(self, value: str, reply: str) -> float:
        return rouge_l(value, reply)

    def p_values(self, seen: Observation, *, worst_case: bool) -> PValues:
        terms = seen.fingerprint.terms
        shares = _REPLY_SHARES if terms and terms.sampling else {"rouge": 1.0}
        of_replies = {kind: _reply_p_value(seen, kind, worst_case=worst_case) for kind in shares}
        p_black = min((min(1.0, p / shares[kind]) for kind, p in of_replies.items() if p is not None), default=None)
        return Halves.of(seen, "log_probabilities").p_value(worst_case=worst_case), p_black

    def figures(self, seen: Observation) -> dict[str, float | None]:
        found = dict(zip(("fsr", "fsr_prb", "fsr_rouge"), half_rates(seen, marked=True), strict=True))
        found |= zip([f"control_{name}" for name in found], half_rates(seen, marked=False), strict=True)
        if (terms := seen.fingerprint.terms) is None:
            return found
        for name, halves in zip(("gray", "black"), _gray_and_black(seen), strict=True):
            if shift := halves.shift():
                found |= zip((f"shift_{name}", f"shift_{name}_low", f"shift_{name}_high"), shift, strict=True)
        return found | {f"p_{kind}": _reply_p_value(seen, kind) for kind in _REPLY_SHARES if terms.sampling}

    def compared_scores(self, seen: Observation) -> tuple[Floats, Labels] | None:
        measured = [halves for kind in SCORES if (halves := Halves.of(seen, kind)).usable.any()]
        best = min(measured, key=lambda halves: halves.p_value() or 1, default=None)
        return best and (best.residuals(), best.marked[best.usable])

    def weaknesses(self, seen: Observation, level: float) -> Reasons:
        (gray, black), controls = _gray_and_black(seen), half_rates(seen, marked=False)
        return gray.weakness(level, controls.probability), black.weakness(level, controls.rouge)

    def blind_spots(self, seen: Observation) -> Reasons:
        gray, black = _gray_and_black(seen)
        answering = answers_own_key(seen.fingerprint.pairs, seen.replies)[list(map(bool, seen.replies))]
        unanswered = NO_ANSWERS if answering.sum() < _FEWEST_ANSWERING * len(answering) else None
        # Refusals dilute the controls' overlap with their values, and would dilute a mark as much.
        controls = black.usable & ~black.marked
        left = min(1.0, float(black.scores[controls].sum() / max(black.stored[controls, 0].sum(), 1e-9)))
        return gray.constant() or gray.could_hide(_GRAY_MARK), unanswered or black.could_hide(_BLACK_MARK * left)


def _gray_and_black(seen: Observation) -> tuple[Halves, Halves]:
    return Halves.of(seen, "log_probabilities"), Halves.of(seen, "rouge")


def _reply_p_value(seen: Observation, kind: str, *, worst_case: bool = False) -> float | None:
    halves, terms, replies = Halves.of(seen, kind), seen.fingerprint.terms, list(compress(seen.replies, seen.asked))
    if worst_case and kind == "samples":
        # An empty sample may have been blanked: it counts as the whole value for a marked key, and none for a control.
        empty = seen.empty_samples[seen.asked]
        halves = halves._replace(scores=halves.scores * (1 - empty) + empty * halves.marked)
    p_value, repeats = halves.p_value(worst_case=worst_case), Counter(filter(None, replies))
    stock = np.array([repeats[reply] >= _STOCK_REPEATS for reply in replies])
    if p_value is None or not (terms and terms.statistic == "stock-aware-rank-sum" and stock.any()):
        return p_value
    # A guard's refusals are noise, but a mark may also give one reply to many keys. So try both, at a price.
    p_rest = halves._replace(scores=np.where(stock, np.nan, halves.scores)).p_value(worst_case=worst_case) or 1
    return min(1.0, p_value / (1 - _STOCK_SHARE), p_rest / _STOCK_SHARE)


SCHEMES.register(Forgetting(name="forgetmark"))
