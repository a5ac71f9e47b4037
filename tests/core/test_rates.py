import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import jensenshannon
from sklearn.metrics import cohen_kappa_score

from cuelab.core import rates, strata


@pytest.mark.parametrize(
    ("count", "tokens", "expected"),
    [
        (0, 424_454, (0, 0.00869)),
        (1, 434_190, (0.00006, 0.01283)),
        (7, 1_500_001, (0.00188, 0.00962)),
        (4, 444_292, (0.00245, 0.02305)),
    ],
)
def test_published_poisson_intervals(count, tokens, expected):
    assert rates.poisson_interval(count, tokens) == pytest.approx(expected, abs=5e-6)


def test_published_tokens_to_show_absence():
    assert rates.tokens_needed(0, 1000, 0.05) == 73_778


@pytest.mark.parametrize(
    ("hit", "false_alarm", "expected"),
    [(0.471, 0.199, (0.772, 0.459)), (0.737, 0.254, (1.296, 0.014))],
)
def test_published_sensitivities(hit, false_alarm, expected):
    assert rates.sensitivity(hit, false_alarm) == pytest.approx(expected, abs=5e-4)


def test_published_divergence():
    assert rates.jensen_shannon(np.array([538, 462]), np.array([785, 215])) == pytest.approx(
        0.05, abs=5e-5
    )
    first, second = np.array([3, 0, 9]), np.array([1, 5, 0])
    assert rates.jensen_shannon(first, second) == pytest.approx(
        jensenshannon(first, second, 2) ** 2
    )


def test_the_exact_ratio_interval_is_the_binomial_one():
    share = stats.binomtest(30, 42).proportion_ci()
    expected = [p / (1 - p) * 1000 / 4000 for p in share]
    assert rates.ratio_interval((12, 1000), (30, 4000)) == pytest.approx(expected)
    assert rates.ratio_interval((0, 10), (0, 10)) == (0, np.inf)


def test_published_kappas():
    for cells, expected in [((16, 7, 3, 34), 0.6355), ((17, 6, 2, 35), 0.7084)]:
        judge, human = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], cells, 0).T
        assert strata.kappa(judge, human) == pytest.approx(expected, abs=5e-5)
        assert strata.kappa(judge, human) == pytest.approx(cohen_kappa_score(judge, human))


def interval(sizes, drawn, yes):
    return strata.bounded(strata.share_bounds(*map(np.array, (sizes, drawn, yes))))


def test_one_stratum_has_the_exact_interval_and_a_census_none():
    for yes in (0, 3):
        exact = stats.binomtest(yes, 7).proportion_ci()
        assert interval([10**6], [7], [yes]) == pytest.approx(tuple(exact), abs=0.01)
    assert interval([7, 3], [7, 3], [1, 1]) == (0.2, 0.2)


@pytest.mark.parametrize(
    "truth",
    [(0.4, 0.02, 0.5, 0.1), (0.4, 0, 0.5, 0), (0.4, 0.1, 0.5, 0.3), (0.5,) * 4, (1, 1, 1, 0.9)],
)
def test_intervals_cover_strata_with_no_yes_in_seven(truth):
    """The published design. In the first case, about half the samples see no yes where most is."""
    sizes, drawn = np.array([826, 22401, 2101, 95181]), np.array([8, 8, 7, 7])
    good = (sizes * truth).round().astype(int)
    samples = np.random.default_rng(1).hypergeometric(good, sizes - good, drawn, (400, 4))
    distinct, times = np.unique(samples, axis=0, return_counts=True)
    found = np.array([interval(sizes, drawn, yes) for yes in distinct])
    covered = (found[:, 0] <= good.sum() / sizes.sum()) & (good.sum() / sizes.sum() <= found[:, 1])
    assert np.average(covered, weights=times) >= 0.95


def test_a_sample_is_sized_for_its_precision():
    sizes = [826, 22401, 2101, 95181]
    total = strata.size_for(sizes, 0.1)
    drawn = strata.allocate(sizes, total)
    assert drawn.sum() == total
    assert drawn.min() >= 7
    assert 0.19 < np.ptp(interval(sizes, drawn, drawn // 2)) < 0.205
    assert strata.allocate([3, 2], 50).tolist() == [3, 2]
