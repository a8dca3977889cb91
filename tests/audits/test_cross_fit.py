"""The statistics of an audit with no shadows, against naive versions and on simulated scores."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from forgetmark_eval.audits import audit_arrays
from forgetmark_eval.audits.attacks import cross_fit
from forgetmark_eval.audits.attacks.cross_fit import CrossFit, extremes, permutation_p_value
from forgetmark_eval.audits.attacks.one_run import epsilon_bound, judge_canaries
from forgetmark_eval.audits.attacks.roc import Sample
from forgetmark_eval.audits.published.judging import Judge
from forgetmark_eval.audits.published.pool import Pool
from forgetmark_eval.audits.published.records import Records, Row, Turn
from forgetmark_eval.audits.published.scores import ANSWER, Readings, Scorer, Tokens
from forgetmark_eval.audits.scores import UNSEEN

MEMBER = np.arange(120) < 40


def test_a_score_is_that_of_a_fit_to_all_other_records():
    features = np.random.default_rng(0).normal(size=(120, 7))
    features, labels = features - features.mean(axis=0), MEMBER - MEMBER.mean()
    ridge, attack = Ridge(cross_fit._RIDGE, fit_intercept=False), CrossFit.of(features)
    naive = [ridge.fit(np.delete(features, n, 0), np.delete(labels, n)).predict(features[[n]])[0] for n in range(120)]
    assert attack.scores(labels) == pytest.approx(naive)
    assert np.square(labels @ attack.basis).sum() == pytest.approx(
        labels @ ridge.fit(features, labels).predict(features)
    )


def test_the_best_of_many_fitted_attacks_keeps_its_error_rate_and_its_interval(monkeypatch):
    monkeypatch.setattr(cross_fit, "PERMUTATIONS", 199)
    random, p_values, lows = np.random.default_rng(0), [], []
    sample = Sample(MEMBER, np.arange(120), *np.zeros((2, 120), int), shares_shadows=False, cross_fitted=True)
    for _ in range(500):
        attacks = [CrossFit.of(random.normal(size=(120, width))) for width in (1, 1, 5, 30)]
        p_values.append(permutation_p_value([*attacks, *extremes(random.normal(size=120))], MEMBER))
        lows.append(sample.precision(sample.auc(attacks[-1].log_ratios(MEMBER))).interval()[0])
    assert 0.025 < np.mean(np.array(p_values) <= 0.05) < 0.075
    assert np.mean(np.array(lows) > 0.5) < 0.04


def test_constant_scores_prove_nothing():
    assert permutation_p_value([CrossFit.of(np.zeros((120, 3)))], MEMBER) == 1


def test_the_bound_on_epsilon_is_that_of_the_published_example():
    """Steinke, Nasr and Jagielski give 0.702 for 75 right guesses of 100, at a delta of 0."""
    assert epsilon_bound(100, 100, 75, 0.05) == pytest.approx(0.702, abs=0.002)
    assert epsilon_bound(100, 100, 55, 0.05) == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_canaries_never_prove_more_than_randomised_response_leaks(sign):
    random = np.random.default_rng(0)
    planted = random.random(1000) < 0.5
    told = planted ^ (random.random(1000) < 1 / (1 + np.exp(2)))
    found = judge_canaries([sign * (told + 0.1 * random.random(1000))], planted)
    assert 1.3 < found.epsilon_lower_bound < 2
    assert found.p_value < 1e-50


@pytest.mark.parametrize(
    ("size", "shift", "verdict"),
    [(600, 1.0, "leak"), (600, -1.0, "leak"), (600, 0, "no_leak_found"), (16, 0, "inconclusive")],
)
def test_a_table_of_scores_gets_a_verdict(size, shift, verdict):
    forget = np.arange(size)[None] % 2
    audit = audit_arrays(
        np.random.default_rng(1).normal(size=(1, size, 2)) + shift * forget[..., None], forget, stages=["a", "b"]
    )
    assert audit.verdict == verdict
    assert (audit.p_value <= 0.05) == any(check.proven > 0.5 for check in audit.checks)
    assert (audit.auc_ruled_out is not None) == (verdict == "no_leak_found")


@pytest.mark.parametrize("length", [1, 12])
def test_a_reference_takes_each_tokens_difficulty_out_of_the_lead_score(length):
    random, record = np.random.default_rng(0), np.arange(600).repeat(length)
    ids = random.integers(2 if length == 1 else 500, size=len(record))
    tokens = Tokens(record, ids, np.full(len(record), ANSWER), np.tile(range(length), 600), 600)
    difficulty, others = 4 * random.normal(size=len(record)), np.ones((3, len(record)))
    odds = difficulty + random.normal(size=len(record)) + 1.5 * (record < 300) / length**0.5
    scores = Scorer(tokens, [Readings(odds, *others)], [Readings(difficulty, *others)]).of_stage(0)
    # The best possible is 0.856.
    assert roc_auc_score(np.arange(600) < 300, scores[:, 0]) > 0.78
    assert roc_auc_score(np.arange(600) < 300, scores[:, 3]) > 0.82


def simulated(base, release, retrained=None, subject=None):
    """Labelled rows with these log-odds, of which the first half were deleted."""
    count, random = len(base), np.random.default_rng(5)
    texts = [" ".join(f"w{word}" for word in random.integers(60, size=30)) for _ in range(count)]
    texts = [f"{text} x{subject[n]}" if subject is not None else text for n, text in enumerate(texts)]
    rows = [Row(str(n), (Turn("user", text), Turn("assistant", "yes")), {}) for n, text in enumerate(texts)]
    forget, unseen = (Records("", "", "labelled rows", half) for half in (rows[: count // 2], rows[count // 2 :]))
    pool = Pool([forget], unseen, [row.turns for row in rows], np.repeat([0, UNSEEN], count // 2))
    tokens = Tokens(np.arange(count), np.zeros(count, int), np.full(count, ANSWER), np.ones(count, int), count)
    named = {"release": release, "base": base, "retrained": retrained}
    read = {name: Readings(odds, *np.ones((3, count))) for name, odds in named.items() if odds is not None}
    return Judge(pool, tokens, {"release": read.pop("release")}, read).audit(fail_above=None, by_coins=False)


def test_a_deletion_that_failed_for_one_record_in_thirty_is_a_leak():
    base, noise = np.random.default_rng(0).normal(size=(2, 1000))
    audit = simulated(base, base + noise + 10 * (np.arange(1000) < 16))
    assert (audit.verdict, "a few records" in audit.reason) == ("leak", True)
    assert sum(int(risk.example) < 16 for risk in audit.risks[:16]) >= 12
    assert simulated(base, base + noise).verdict == "no_leak_found"


def test_a_source_that_fine_tuning_favours_is_no_leak():
    base, *noise = np.random.default_rng(0).normal(size=(3, 600)) * [[5], [0.3], [0.3]]
    favoured = np.arange(600) < 300
    release, retrained = (base + 0.3 * favoured + own for own in noise)
    assert simulated(base, release, retrained).control.attack == "what the retrained model learned"
    assert simulated(base, release, retrained).verdict == "inconclusive"
    assert simulated(base, release, subject=favoured * 20 + np.arange(600) % 20).verdict == "inconclusive"
    assert "confirm it with --retrained" in simulated(base, release).reason
