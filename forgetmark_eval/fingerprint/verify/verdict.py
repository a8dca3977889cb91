"""From a transcript and the split to a p-value and a verdict."""

import math
from functools import partial
from itertools import compress, count
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from forgetmark_eval.fingerprint.scheme import PValues
from forgetmark_eval.fingerprint.statistics.rank_test import Labels
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.tranches import allowed_tests, tranche_sizes
from forgetmark_eval.fingerprint.verify.observation import Observation
from forgetmark_eval.fingerprint.verify.procedure import TESTS, Procedure
from forgetmark_eval.fingerprint.verify.transcript import Transcript
from forgetmark_eval.schema import Record
from forgetmark_eval.suspects.options import changing_replies

Verdict = Literal["match", "no_match", "inconclusive"]

_AT_ONCE = Procedure()
# A p-value from here down to the threshold neither accuses nor clears.
_SUGGESTIVE = 0.01
_ANSWERED = 0.5
_SELF_ATTESTED = "This is self-attested: it convinces others only as far as they trust that the secret was drawn once."
_PUBLICLY_DRAWN = "Check that the commitment was published first, and that the public value is its source's."
_REASONED = "The suspect reasons first, and this mark was made only for answers given at once."
_IN_PART = "Only some tranches were answered, and a suspect that has seen those could have been trained on them."
_SILENT = "A whole batch of keys got no usable answer, so no more were sent."


class Verification(Record):
    """The result of one check. It holds no key, value or label. A figure is None where it was not measured."""

    format_version: int = 1
    verdict: Verdict
    reason: str
    p_value: float | None
    p_gray: float | None
    p_black: float | None
    p_rouge: float | None = None
    p_samples: float | None = None
    p_first_tokens: float | None = None
    """The three tests that share `p_black`, each on all the keys that were asked, and uncorrected."""
    tranches: list[int] = Field(default_factory=list)
    """Those of the allowed test that gave `p_value`, `p_gray` and `p_black`."""
    n_tranches: int = 0
    alpha: float | None
    fsr: float | None = None
    fsr_prb: float | None = None
    fsr_rouge: float | None = None
    control_fsr: float | None = None
    control_fsr_prb: float | None = None
    control_fsr_rouge: float | None = None
    shift_gray: float | None = None
    """Marked minus control, in nats a token, after the stored scores are regressed out. With its 95% interval."""
    shift_gray_low: float | None = None
    shift_gray_high: float | None = None
    shift_black: float | None = None
    """The same in ROUGE-L."""
    shift_black_low: float | None = None
    shift_black_high: float | None = None
    n_marked: int
    n_control: int
    n_asked: int
    n_scored: int
    n_replied: int
    commitment: str | None
    public_source: str | None
    public_value: str | None
    exploratory: bool
    scheme: str = "forgetmark"
    licensee: str | None = None
    n_fingerprints: int = 1
    """How many were tried on the suspect. `p_value` is multiplied by it."""


class Check(NamedTuple):
    fingerprint: Fingerprint
    procedure: Procedure
    transcript: Transcript
    result: Verification


class TestOutcome(NamedTuple):
    """Of one test, on some tranches or else on all that was asked."""

    tranches: tuple[int, ...]
    p_values: PValues
    chances: float

    @property
    def product(self) -> float:
        """Bonferroni: the smaller p-value, times the chances that an innocent suspect had to match. It may exceed 1."""
        return min((self.chances * p_value for p_value in self.p_values if p_value is not None), default=math.inf)

    @property
    def p_value(self) -> float | None:
        return None if math.isinf(self.product) else min(1.0, self.product)


def smallest_n(alpha: float) -> int:
    """The fewest marked pairs that can ever give a match."""

    def least_p_value(n: int) -> float:
        sizes = tranche_sizes(n)
        weights = [test.weight for test in allowed_tests(len(sizes))]
        return TESTS * sum(weights) / max(weights) * math.prod(1 / math.comb(size, size // 2) for size in sizes)

    return next(n for n in count(1) if least_p_value(n) <= alpha)


def outcomes(seen: Observation, procedure: Procedure, *, worst_case: bool) -> list[TestOutcome]:
    """Of every allowed test that has all its keys asked, strongest first.

    `worst_case` ranks every missing answer against the claimant, who could have chosen which to lose.
    """
    fingerprint, terms, found = seen.fingerprint, seen.fingerprint.terms, []
    p_values, asked = (
        partial(fingerprint.method.p_values, worst_case=worst_case),
        set(compress(fingerprint.tranches, seen.asked)),
    )
    if terms and not terms.tests:
        found = [TestOutcome((), p_values(seen), procedure.chances(fingerprint))]
    for test in terms.tests if terms else ():
        if asked.issuperset(tranches := tuple(test.tranches)):
            found.append(TestOutcome(tranches, p_values(seen.within(tranches)), procedure.chances(fingerprint, test)))
    return sorted(found, key=lambda outcome: outcome.product) or [TestOutcome((), (None, None), 1)]


def judge(
    fingerprint: Fingerprint, transcript: Transcript, procedure: Procedure = _AT_ONCE, *, version: int = 2
) -> Verification:
    """`version` names the rules of that version of the evidence format. They differ only in what clears a suspect."""
    seen, terms = Observation.of(fingerprint, transcript, procedure.order(fingerprint)), fingerprint.terms
    tested, (found, absent) = outcomes(seen, procedure, worst_case=False), fingerprint.method.conclusions
    p_value, (p_gray, p_black) = tested[0].p_value, tested[0].p_values
    verdict: Verdict = "inconclusive"
    if terms is None:
        reason = "A pair file has no controls, and FSR alone proves nothing. Use construct."
    elif procedure.exploratory:
        reason = "The requests were not the committed ones, so these figures are exploratory."
        if added := changing_replies(procedure.extra_body, procedure.extra_names):
            reason += f" They had {', '.join(map(repr, added))}."
    elif p_value is not None and p_value <= terms.alpha:
        verdict, reason = "match", f"{found} {_PUBLICLY_DRAWN if fingerprint.is_publicly_drawn else _SELF_ATTESTED}"
    elif doubt := _doubt(seen, procedure, tested, version):
        reason = f"{doubt} {_remedy(fingerprint, transcript, procedure)}"
    else:
        verdict, reason = "no_match", absent
    return Verification(
        verdict=verdict,
        reason=reason,
        p_value=p_value,
        p_gray=p_gray,
        p_black=p_black,
        tranches=list(tested[0].tranches),
        n_tranches=len(terms.tranches) if terms else 0,
        alpha=terms.alpha if terms else None,
        n_marked=fingerprint.marked.count(True) + fingerprint.n_withheld // 2,
        n_control=fingerprint.marked.count(False) + fingerprint.n_withheld // 2,
        n_asked=transcript.n_asked,
        n_scored=int(np.isfinite(seen.log_probabilities).sum()),
        n_replied=int(np.isfinite(seen.rouge).sum()),
        commitment=fingerprint.commitment,
        public_source=terms.public_source if terms else None,
        public_value=fingerprint.public_value,
        exploratory=procedure.exploratory,
        scheme=fingerprint.scheme,
        licensee=fingerprint.licensee,
        n_fingerprints=procedure.among,
    ).model_copy(update=fingerprint.method.figures(seen))


def corrected_p_value(
    fingerprint: Fingerprint, transcript: Transcript, procedure: Procedure, *, worst_case: bool
) -> float | None:
    seen = Observation.of(fingerprint, transcript, procedure.order(fingerprint))
    return outcomes(seen, procedure, worst_case=worst_case)[0].p_value


def _doubt(seen: Observation, procedure: Procedure, tested: list[TestOutcome], version: int) -> str | None:
    """Why a suspect that does not match is not cleared either. One test that could have seen a mark is enough."""
    fingerprint = seen.fingerprint
    assert fingerprint.terms
    asked, measured = int(seen.asked.sum()), np.isfinite(np.stack([seen.log_probabilities, seen.rouge]))
    earlier = max((look for look in procedure.looks(fingerprint) if look < asked), default=0)
    if procedure.in_looks and not measured[:, list(fingerprint.query_order[earlier:asked])].any():
        return _SILENT
    level = fingerprint.terms.alpha / procedure.chances(fingerprint)
    weaknesses = fingerprint.method.weaknesses(seen, level)
    if all(weaknesses):
        return weaknesses[0 if measured[0].any() else 1]
    if version == 1:
        return None
    # Trying more fingerprints or suspects makes it harder to accuse, and must not make it easier to clear.
    tries = procedure.among * procedure.n_suspects
    # Nor must the allowed tests. What a thief has not seen is the last tranches, so a hint there counts in full.
    last = max(fingerprint.tranches, default=0)
    reserves = [outcome._replace(chances=TESTS).product for outcome in tested if last in outcome.tranches]
    alone = min([tested[0].product / tries, *reserves])
    if alone <= _SUGGESTIVE:
        return f"p = {alone:.2g} hints at the mark, but a match needs {fingerprint.terms.alpha / tries:.2g}."
    if fingerprint.tranches and (fingerprint.n_withheld or _least_answered(seen, measured) <= _ANSWERED):
        return _IN_PART
    gray_spot, black_spot = fingerprint.method.blind_spots(seen)
    if procedure.after_reasoning and fingerprint.terms.frame.hides_reasoning:
        black_spot = _REASONED
    spots = zip(weaknesses, (gray_spot, black_spot), strict=True)
    remaining = [spot for weakness, spot in spots if not weakness]
    return remaining[0] if all(remaining) else None


def _least_answered(seen: Observation, measured: Labels) -> float:
    """The share of usable answers in the tranche that has fewest, for the kind of answer that has most."""
    tranches = np.array(seen.fingerprint.tranches)
    return float(np.min([measured[:, tranches == number].mean(axis=1) for number in set(tranches)], axis=0).max())


def _remedy(fingerprint: Fingerprint, transcript: Transcript, procedure: Procedure) -> str:
    if transcript.n_failed:
        return f"{transcript.n_failed} requests failed: run the check again to repeat them."
    if not any(reply for _, reply in transcript.replies) and procedure.in_looks:
        return "If the server's model reasons first, raise --reasoning-tokens."
    if transcript.n_asked < len(fingerprint.pairs):
        return f"More keys may settle it: raise --max-keys to {len(fingerprint.pairs)}."
    if fingerprint.n_withheld:
        return "The owner's own fingerprint file may settle it."
    if not transcript.scores and fingerprint.method.has_controls:
        return "Likelihoods may settle it: verify the weights, or use --access gray, which sends a server the values."
    if not procedure.replies:
        return "Replies may settle it: use --access gray."
    return "Only a less altered copy of the suspect, or another mark that it may carry, can settle it."
