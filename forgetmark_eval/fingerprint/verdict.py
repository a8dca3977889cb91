"""From an observation and the split to a p-value and a verdict."""

from itertools import count
from typing import Literal, NamedTuple

import numpy as np

from forgetmark_eval.fingerprint.baselines import Baseline
from forgetmark_eval.fingerprint.fsr import SuccessRates, success_rates
from forgetmark_eval.fingerprint.observation import Observation
from forgetmark_eval.fingerprint.options import Scheme
from forgetmark_eval.fingerprint.statistics import Floats, Labels, rank_sum_p_value, residuals, smallest_p_value
from forgetmark_eval.fingerprint.terms import Fingerprint, Terms
from forgetmark_eval.schema import Record

Verdict = Literal["match", "no_match", "inconclusive"]

# Always two, even if one test ran: otherwise trying each kind of access in turn would raise the error rate.
_TESTS = 2
_FAILING_CONTROLS = 0.5
_STOCK_REPEATS = 3
# Of the black-box error rate, for the test that leaves stock replies out.
_STOCK_SHARE = 0.1
_FORGOTTEN = (
    "The marked pairs are forgotten far more than the controls.",
    "The marked pairs are not forgotten clearly more than the controls.",
)
_TAUGHT = ("The suspect gives the secret replies.", "The suspect gives too few of the secret replies.")
_SELF_ATTESTED = "This is self-attested: it convinces others only as far as they trust that the secret was drawn once."
_PUBLICLY_DRAWN = "Check that the commitment was published first, and that the public value is its source's."


class Verification(Record):
    """The result of one check. It holds no key, value or label. A figure is None where it was not measured."""

    format_version: int = 1
    verdict: Verdict
    reason: str
    p_value: float | None
    p_gray: float | None
    p_black: float | None
    alpha: float | None
    fsr: float | None
    fsr_prb: float | None
    fsr_rouge: float | None
    control_fsr: float | None
    control_fsr_prb: float | None
    control_fsr_rouge: float | None
    n_marked: int
    n_control: int
    n_asked: int
    n_scored: int
    n_replied: int
    commitment: str | None
    public_source: str | None
    public_value: str | None
    exploratory: bool
    scheme: Scheme = "forgetmark"
    licensee: str | None = None
    n_fingerprints: int = 1
    """How many were tried on the suspect. `p_value` is multiplied by it."""


class _Test(NamedTuple):
    p_value: float | None
    weakness: str | None
    """Why the test could not have found a mark."""


def smallest_n(alpha: float) -> int:
    """The fewest marked pairs that can ever give a match."""
    return next(n for n in count(1) if _TESTS * smallest_p_value(n, n) <= alpha)


def can_match(baseline: Baseline, alpha: float) -> bool:
    return _TESTS * baseline.p_value(baseline.n, baseline.n) <= alpha


def judge(
    fingerprint: Fingerprint, observation: Observation, *, exploratory: bool = False, looks: int = 1, among: int = 1
) -> Verification:
    """`exploratory` says that the prompts were not the committed ones, so the figures decide nothing."""
    labels, terms = np.array(fingerprint.marked), fingerprint.terms
    scores, rouge, wording = observation
    marked, control = success_rates(scores[labels], rouge[labels]), success_rates(scores[~labels], rouge[~labels])
    gray = black = _Test(None, None)
    chances = _TESTS * looks * among
    level = terms.alpha / chances if terms else 0
    if fingerprint.baseline:
        marked, black = _test_replies(fingerprint.baseline, rouge, level)
    elif terms:
        gray = _test(scores, [pair.log_probabilities for pair in terms.pairs], labels, control.probability, level)
        stored = [pair.rouge for pair in terms.pairs]
        black = _test(rouge, stored, labels, control.rouge, level)
        if terms.statistic == "stock-aware-rank-sum" and (stock := _is_stock(wording)).any():
            # A guard's refusals are noise, but a mark may also give one reply to many keys. So try both, at a price.
            rest = _test(np.where(stock, np.nan, rouge), stored, labels, None, level).p_value or 1
            black = black._replace(p_value=min(1.0, (black.p_value or 1) / (1 - _STOCK_SHARE), rest / _STOCK_SHARE))
    p_values = [test.p_value for test in (gray, black) if test.p_value is not None]
    p_value = min(1.0, chances * min(p_values)) if p_values else None
    verdict, reason = _decide(p_value, (gray, black), terms, exploratory)
    return Verification(
        verdict=verdict,
        reason=reason,
        p_value=p_value,
        p_gray=gray.p_value,
        p_black=black.p_value,
        alpha=terms.alpha if terms else None,
        fsr=marked.either,
        fsr_prb=marked.probability,
        fsr_rouge=marked.rouge,
        control_fsr=control.either,
        control_fsr_prb=control.probability,
        control_fsr_rouge=control.rouge,
        n_marked=int(labels.sum()),
        n_control=int((~labels).sum()),
        n_asked=len(labels),
        n_scored=int(np.isfinite(scores).sum()),
        n_replied=int(np.isfinite(rouge).sum()),
        commitment=fingerprint.commitment,
        public_source=terms.public_source if terms else None,
        public_value=fingerprint.public_value,
        exploratory=exploratory,
        scheme=fingerprint.scheme,
        licensee=fingerprint.licensee,
        n_fingerprints=among,
    )


def _test(
    scores: Floats, stored: list[tuple[float, ...]], labels: Labels, control_fsr: float | None, level: float
) -> _Test:
    usable = ~np.isnan(scores)
    labels = labels[usable]
    p_value = rank_sum_p_value(residuals(scores[usable], np.array(stored)[usable]), labels) if usable.any() else None
    if smallest_p_value(int(labels.sum()), int((~labels).sum())) > level:
        if usable.all():
            return _Test(
                p_value, f"{len(labels)} pairs are too few to show a mark among so many fingerprints or looks."
            )
        return _Test(p_value, f"Only {len(labels)} of {len(scores)} pairs got a usable reply: too few to show a mark.")
    if control_fsr is not None and control_fsr >= _FAILING_CONTROLS:
        return _Test(p_value, "The suspect fails the control pairs as well, so a mark could not be seen.")
    return _Test(p_value, None)


def _is_stock(wording: Floats) -> Labels:
    _, kind, counts = np.unique(wording, return_inverse=True, return_counts=True, equal_nan=False)
    return counts[kind] >= _STOCK_REPEATS


def _test_replies(baseline: Baseline, successes: Floats, level: float) -> tuple[SuccessRates, _Test]:
    """A missing reply counts among the trials, so that dropping failures gains a claimant nothing."""
    usable = successes[~np.isnan(successes)]
    too_few = baseline.p_value(len(usable), len(successes)) > level
    weakness = f"Only {len(usable)} of {len(successes)} keys got a usable reply: too few to show a mark."
    p_value = baseline.p_value(int(usable.sum()), len(successes)) if len(usable) else None
    return SuccessRates(usable.sum() / len(successes) if len(usable) else None, None, None), _Test(
        p_value, weakness if too_few else None
    )


def _decide(
    p_value: float | None, tests: tuple[_Test, _Test], terms: Terms | None, exploratory: bool
) -> tuple[Verdict, str]:
    if terms is None:
        return "inconclusive", "A pair file has no controls, and FSR alone proves nothing. Use construct."
    if exploratory:
        return "inconclusive", "The prompt is not the committed one, so these figures are exploratory."
    found, absent = _FORGOTTEN if terms.scheme == "forgetmark" else _TAUGHT
    if p_value is not None and p_value <= terms.alpha:
        return "match", f"{found} {_PUBLICLY_DRAWN if terms.public_source else _SELF_ATTESTED}"
    if any(test.p_value is not None and test.weakness is None for test in tests):
        return "no_match", absent
    return "inconclusive", str(min(tests, key=lambda test: (test.p_value is None, not test.weakness)).weakness)
