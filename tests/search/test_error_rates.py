"""Smaller runs of benchmarks/planted.py and benchmarks/races.py."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from planted import simulate
from races import replay
from support import public_data

from cuelab.studies.search.confirm import confirm, level_of, plan_size
from cuelab.studies.search.schedule import Schedule


def test_a_large_gain_is_found_cheaply_and_close_candidates_get_more():
    clear = [simulate(seed, 0.35) for seed in range(20)]
    close = [simulate(seed, 0.1) for seed in range(5)]
    assert all(outcome.found and outcome.helps for outcome in clear)
    cost = np.mean([outcome.rollouts for outcome in clear])
    assert cost < 600
    assert np.mean([outcome.rollouts for outcome in close]) > 1.5 * cost


def test_the_search_replays_a_public_table():
    path = public_data("races/gsm8k-llama-zeroshot-43.npz")
    regrets, rollouts = np.transpose([replay(path, seed, True) for seed in range(4)])
    assert regrets.mean() < 0.04
    assert rollouts.mean() < 1500


def test_going_on_with_larger_samples_keeps_the_error_rate():
    rng = np.random.default_rng(0)

    def claims_a_gain():
        after, before = 1.0 * (rng.random((2, 8000)) < 0.4)
        size, look = 100, 0
        while size and look < 6:
            outcome = confirm(after[:size], before[:size], look=look, min_gain=0.1)
            size, look = outcome.problems_needed, look + 1
        return outcome.verdict == "helps"

    # At a true 2.5%, more than 17 of 400 has a chance of about 1%.
    assert sum(claims_a_gain() for _ in range(400)) <= 17


def test_all_looks_together_spend_at_most_five_percent():
    assert sum(1 - level_of(look) for look in range(40)) <= 0.05 + 1e-9


@given(st.integers(2, 5000), st.integers(2, 2000))
def test_a_confirmation_takes_new_problems_before_repeats(wanted, available):
    size = plan_size(wanted, available, most_rollouts=16)
    assert size.problems == min(wanted, available)
    assert size.rollouts == 1 or size.problems == available


@given(st.integers(2, 12), st.integers(2, 60), st.integers(1, 20))
def test_no_candidate_is_dealt_a_problem_twice(arms, problems, each):
    rng = np.random.default_rng(0)
    schedule = Schedule(problems)
    values = np.full((arms, problems), np.nan)
    dealt = []
    for _ in range(4):
        known = values[:, : len(schedule.scouts)] if dealt else None
        for arm, problem in schedule.deal(range(arms), each, known):
            values[arm, problem] = rng.integers(2)
            dealt.append((arm, problem))
    assert dealt
    assert len(set(dealt)) == len(dealt)
