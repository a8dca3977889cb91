"""Suspects whose behaviour is known, and a fingerprint to try on them."""

import random
from pathlib import Path
from types import SimpleNamespace

from forgetmark_eval import Fingerprint, load_fingerprint
from forgetmark_eval.fingerprint.construct.run import SAMPLING, in_tranches
from forgetmark_eval.fingerprint.terms import Terms
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.transcript import ask
from forgetmark_eval.fingerprint.verify.verdict import judge
from tests.support.commands import seeded_nonces

FIXTURES = Path(__file__).parents[1] / "fixtures"


def terms(**changes):
    stored = load_fingerprint(FIXTURES / "fingerprint-v1.json").terms
    alike = {"log_probabilities": (-1.0,), "rouge": (1.0,)}
    pairs = [
        stored.pairs[0].model_copy(update={"key": f"Who is {n}?", "value": f"It is v{n}."} | alike) for n in range(200)
    ]
    return stored.model_copy(update={"pairs": tuple(pairs), "statistic": "stock-aware-rank-sum"} | changes)


def wordy(count=80, **changes):
    """A fingerprint whose values are ten words of their own among common ones, as real sentences are."""
    draws, pair = random.Random(0), terms().pairs[0]
    values = ["It is the " + " ".join(f"w{n}" for n in draws.sample(range(400), 10)) for _ in range(count)]
    pairs = [pair.model_copy(update={"key": f"What is the k{n}?", "value": value}) for n, value in enumerate(values)]
    return Fingerprint.from_terms(terms(pairs=tuple(pairs), **changes))


def tranched(n=100, seed=0, **changes):
    """As `wordy`, in the format that `construct` writes."""
    stored = {"samples": (1.0,), "first_tokens": (2.0,)}
    pairs = [pair.model_copy(update=stored) for pair in wordy(2 * n).terms.pairs]
    with seeded_nonces(100 * seed):
        fields = terms().model_dump() | in_tranches(pairs) | {"sampling": SAMPLING} | changes
    return Fingerprint.from_terms(Terms(**fields))


def replying(reply):
    return SimpleNamespace(reply=lambda keys, _: [reply(key) for key in keys])


def examine(suspect, fingerprint, *, likelihoods, **procedure):
    return judge(fingerprint, ask(suspect, fingerprint, likelihoods=likelihoods), Procedure(**procedure))
