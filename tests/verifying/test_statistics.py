import itertools
import math

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.stats import mannwhitneyu, rankdata

from forgetmark_eval.fingerprint.statistics.fsr import success_rates
from forgetmark_eval.fingerprint.statistics.rank_test import (
    chernoff_bound,
    rank_sum_p_value,
    residuals,
    smallest_p_value,
)
from forgetmark_eval.fingerprint.verify.verdict import smallest_n

tied_samples = st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=2, max_size=12)


def enumerate_p_value(scores, marked):
    ranks = rankdata(scores)
    sums = [sum(subset) for subset in itertools.combinations(ranks, int(marked.sum()))]
    return np.mean(np.array(sums) <= ranks[marked].sum())


@given(tied_samples)
def test_p_value_equals_enumeration_of_all_splits(sample):
    scores, marked = np.array([s for s, _ in sample], float), np.array([m for _, m in sample])
    assert rank_sum_p_value(scores, marked) == pytest.approx(enumerate_p_value(scores, marked))


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=6), min_size=1, max_size=3))
def test_p_value_of_strata_equals_enumeration_of_each_ones_splits(strata):
    ranks = [rankdata([score for score, _ in stratum]) for stratum in strata]
    labels = [np.array([label for _, label in stratum]) for stratum in strata]
    each = [[*map(sum, itertools.combinations(own, marked.sum()))] for own, marked in zip(ranks, labels, strict=True)]
    seen = np.concatenate(ranks)[np.concatenate(labels)].sum()
    scores, numbers = np.array([(score, n) for n, stratum in enumerate(strata) for score, _ in stratum]).T
    expected = np.mean([sum(sums) <= seen for sums in itertools.product(*each)])
    assert rank_sum_p_value(scores.astype(float), np.concatenate(labels), numbers) == pytest.approx(expected)


@pytest.mark.parametrize("shift", [0.0, 0.5, 2.0, 10.0])
def test_chernoff_bound_of_strata_is_never_below_the_exact_value(shift):
    strata, marked = np.repeat([0, 1, 2], [30, 40, 50]), np.arange(120) % 3 == 0
    scores = (np.random.default_rng(0).normal(size=120) - shift * marked).round(1)
    ranks = [(2 * rankdata(scores[strata == n])).astype(np.int64) for n in range(3)]
    bound = chernoff_bound(ranks, np.bincount(strata[marked]).tolist(), int(np.concatenate(ranks)[marked].sum()))
    exact = rank_sum_p_value(scores, marked, strata)
    assert exact * (1 - 1e-9) <= bound <= 1e4 * exact


def test_p_value_equals_scipy_without_ties():
    random = np.random.default_rng(0)
    marked = np.arange(90) < 40
    scores = random.normal(size=90) - marked
    expected = mannwhitneyu(scores[marked], scores[~marked], alternative="less", method="exact").pvalue
    assert rank_sum_p_value(scores, marked) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("levels", [2, 5, 1000])
@pytest.mark.parametrize("shift", [0.0, 0.3, 1.0, 10.0])
def test_chernoff_bound_is_never_below_the_exact_value(levels, shift):
    random = np.random.default_rng(levels)
    marked = np.arange(120) < 50
    scores = np.floor((random.random(120) - shift * marked / 2) * levels)
    ranks = (2 * rankdata(scores)).astype(np.int64)
    exact, bound = rank_sum_p_value(scores, marked), chernoff_bound([ranks], [50], int(ranks[marked].sum()))
    assert exact * (1 - 1e-9) <= bound <= 1000 * exact


def test_large_samples_use_the_bound_and_keep_their_power():
    random = np.random.default_rng(1)
    marked = np.arange(2000) < 1000
    noise = random.normal(size=2000)
    assert rank_sum_p_value(noise, marked) > 0.01
    assert rank_sum_p_value(noise - 0.5 * marked, marked) < 1e-15
    assert rank_sum_p_value(noise + 0.5 * marked, marked) == 1
    assert rank_sum_p_value(np.zeros(2000), marked) == pytest.approx(1)
    assert 0 < rank_sum_p_value(noise - 100 * marked, marked) <= 1e-300


def test_random_splits_of_tied_scores_hold_the_error_rate():
    random = np.random.default_rng(2)
    scores = random.choice([0.0, 0.0, 0.0, 0.25, 1.0], 60)
    p_values = np.array([rank_sum_p_value(scores, random.permutation(60) < 30) for _ in range(4000)])
    assert 0.01 < (p_values <= 0.05).mean() <= 0.05 + 3 * math.sqrt(0.05 * 0.95 / 4000)


def test_regression_reveals_a_shift_hidden_by_difficulty():
    random = np.random.default_rng(3)
    difficulty, marked = random.normal(size=(100, 1)), np.arange(100) < 50
    scores = 2 * difficulty[:, 0] - 0.1 * marked
    assert rank_sum_p_value(scores, marked) > 0.01
    assert rank_sum_p_value(residuals(scores, difficulty), marked) < 1e-20


def test_rounding_noise_leaves_no_residual():
    stored = np.random.default_rng(4).normal(size=(40, 1))
    assert not residuals(stored[:, 0] + 1e-6 * np.arange(40) % 2e-6, stored).any()


def test_nan_is_refused():
    with pytest.raises(ValueError, match="finite"):
        rank_sum_p_value(np.array([0.0, np.nan]), np.array([True, False]))


def test_twelve_pairs_are_the_fewest_that_can_match():
    assert smallest_p_value(np.arange(24) < 12) == pytest.approx(1 / 2_704_156)
    assert smallest_n(1e-6) == 12


def test_fsr_follows_eq_3_and_skips_missing_measurements():
    log_probabilities = np.log([1e-4, 0.5, 0.5, np.nan, np.nan])
    assert success_rates(log_probabilities, np.array([0.5, 0.0, 0.5, 0.2, np.nan])) == (2 / 4, 1 / 3, 1 / 4)
    assert success_rates(np.array([np.nan]), np.array([np.nan])) == (None, None, None)
