from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy

from cuelab.core import stats


@given(st.lists(st.integers(0, 3), max_size=12))
def test_cumcount_counts_the_earlier_entries_with_the_same_key(keys):
    expected = [keys[:index].count(key) for index, key in enumerate(keys)]
    assert stats.cumcount(np.array(keys)).tolist() == expected


def test_pass_at_published_values():
    """The estimator is 1 - C(n - c, k) / C(n, k). With k above n it is undefined, and never 1."""
    assert stats.pass_at(8, 16, 4) == pytest.approx(0.9615, abs=1e-4)
    assert stats.pass_at(2, samples=4, correct=1) == 0.5
    assert stats.pass_at(4, samples=4, correct=1) == 1
    assert stats.pass_at(8, samples=3, correct=0) is None


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_equals_enumeration(correct, k):
    subsets = [any(subset) for subset in combinations(correct, k)]
    expected = pytest.approx(np.mean(subsets)) if subsets else None
    assert stats.pass_at(k, len(correct), sum(correct)) == expected


def test_majority_splits_ties_and_ignores_missing_answers():
    assert stats.majority_at(4, ["1", "1", "2", None], [True, True, False, False]) == 1
    assert stats.majority_at(4, [None, None, None, "1"], [False, False, False, True]) == 1
    assert stats.majority_at(3, ["1", "2", "3"], [True, False, False]) == pytest.approx(1 / 3)
    assert stats.majority_at(2, ["1", "1", None, None], [True, True, False, False]) == 0.5
    assert stats.majority_at(3, ["1"], [True]) is None


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_entropy_equals_scipy(counts):
    symbols = [symbol for symbol, count in enumerate(counts) for _ in range(count)]
    assert stats.entropy(symbols) == pytest.approx(scipy.entropy(counts, base=2))


def test_entropy_published_value():
    assert stats.entropy("a" * 8 + "b" * 4 + "c" * 4) == 1.5


@pytest.mark.parametrize(("right", "count"), [(0, 30), (3, 30), (15, 40), (30, 30)])
def test_the_interval_of_single_rollouts_is_jeffreys(right, count):
    low, high = scipy.beta.interval(0.95, right + 0.5, count - right + 0.5)
    expected = (low * (right > 0), 1 if right == count else high)
    assert stats.mean_interval(np.arange(count) < right) == pytest.approx(expected, abs=0.004)


def test_with_many_problems_the_interval_is_the_percentile_bootstrap():
    rng = np.random.default_rng(0)
    chances = rng.beta(0.5, 0.7, 500)
    cued, uncued = rng.binomial(16, chances**0.7) / 16, rng.binomial(16, chances) / 16
    for ours, data in [
        (stats.mean_interval(cued), cued),
        (stats.gain_interval(cued, uncued), cued - uncued),
    ]:
        theirs = scipy.bootstrap((data,), np.mean, method="percentile", rng=rng).confidence_interval
        assert ours == pytest.approx(tuple(theirs), abs=0.003)


@pytest.mark.parametrize(
    ("problems", "rollouts", "shape"), [(10, 4, 0.5), (30, 16, 0.1), (60, 1, 1)]
)
def test_intervals_cover_the_truth(problems, rollouts, shape):
    rng = np.random.default_rng(1)
    samples = rng.binomial(rollouts, rng.beta(shape, 1, (300, problems))) / rollouts
    covered = [
        low <= shape / (shape + 1) <= high for low, high in map(stats.mean_interval, samples)
    ]
    assert np.mean(covered) >= 0.92


def test_identical_results_do_not_prove_no_gain():
    low, high = stats.gain_interval([0] * 10, [0] * 10)
    assert low < -0.1 < 0.1 < high


def test_a_gain_splits_into_answering_and_answering_better():
    assert stats.split_gain((0.5, 1.0), (0.25, 0.5)) == (0.25, 0)
    assert stats.split_gain((0.6, 0.8), (0.2, 0.8)) == pytest.approx((0, 0.4))
    assert stats.split_gain((0.3, 0.6), (0, 0)) == (0.3, 0)
