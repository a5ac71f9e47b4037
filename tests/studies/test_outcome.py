import json

import numpy as np
import pytest
from report.pages import check_figures, report_data
from support.scripted import ScriptedEngine, sums

import cuelab
from cuelab import CuelabError
from cuelab.studies.outcome.refine import refine

LENGTH = 60  # tokens before the answer line


def decided_at(position, after_a=1.0, after_b=0.0):
    """The letter at `position` is A or B, and sets the chance of being right.

    The last token before the answer line tells whether it is. The others are noise.
    """

    def script(prefix, truth, rng):
        text = prefix
        while len(text) < LENGTH:
            if len(text) == position - 1:
                text += rng.choice("AB")
            elif len(text) == LENGTH - 1:
                chance = after_a if "A" in text else after_b
                text += "R" if rng.random() < chance else "W"
            else:
                text += rng.choice("xyz")
        whole = f"{text[:LENGTH]}\nAnswer: {truth + ('W' in text)}"
        return whole[len(prefix) :]

    return ScriptedEngine(script)


def outcome(engine, problems=40, **options):
    return cuelab.map_outcome(engine, sums(problems), template="qa", **options)


def test_a_jump_in_the_middle_is_found_and_flat_spans_are_left_alone():
    found = outcome(decided_at(23), continuations=6)
    assert (found.jump.start, found.jump.end) == (22, 23)
    assert found.jump.interval[0] > 0.75
    assert not [point for point in found.points if 2 < point.tokens < 10 or 35 < point.tokens < 60]
    assert found.message.startswith("Most of the outcome is decided after the opening.")
    assert "decided within 23 tokens. From 22 to 23 kept tokens" in found.message
    assert (found.points[0].gap, found.points[-1].gap, found.points[-1].ended) == (0, 1, 1)
    json.dumps(found.to_dict(), allow_nan=False)

    again = outcome(decided_at(23), continuations=6)
    assert (again.generated_tokens, again.points) == (0, found.points)


def test_an_opening_that_decides():
    found = outcome(decided_at(1))
    assert found.message.startswith("The opening decides most of the outcome.")
    assert [point.tokens for point in found.points[:3]] == [0, 1, 2]
    assert len(found.points) == 4


def test_hard_and_easy_problems_do_not_pass_for_an_opening_that_decides():
    """Each problem has its own opening and its own difficulty, and the opening does nothing."""

    def script(prefix, truth, rng):
        is_easy = truth % 2
        whole = " Easy. " if is_easy else " Hard. "
        is_wrong = rng.random() < (0.2 if is_easy else 0.8)
        if len(prefix) > len(whole):
            is_wrong = "W" in prefix
        whole += f"{'W' if is_wrong else 'R'}\nAnswer: {truth + is_wrong}"
        return whole[len(prefix) :]

    found = outcome(ScriptedEngine(script), points=3)
    assert found.opening.gap == 0
    assert found.points[0].after_right == pytest.approx(0.5, abs=0.2)


def test_intervals_cover_the_planted_gap():
    """With chances of 0.8 and 0.2, the opening explains 0.3² / 0.25 of the outcome's variance."""
    engine = decided_at(1, after_a=0.8, after_b=0.2)
    sizes = {"points": 3, "rollouts": 2, "continuations": 2}
    openings = [outcome(engine, 50, seed=seed, **sizes).opening for seed in range(6)]
    assert sum(low <= 0.36 <= high for low, high in (o.gap_interval for o in openings)) >= 5
    assert np.mean([opening.gap for opening in openings]) == pytest.approx(0.36, abs=0.15)


def test_the_problems_that_chose_the_lengths_are_not_scored():
    found = outcome(decided_at(23), 12, points=5)
    assert check_figures(report_data(found.run))["difference"] == len(found.points) == 5
    cited = {
        problem
        for row in cuelab.Run(found.run).table("evidence")
        for problems in row["samples"].values()
        for problem in problems
    }
    records = cuelab.Run(f"{found.run}/rollouts").records.values()
    resampled = {record.problem for record in records if record.sample >= 4}
    assert len(cited) == found.scored < found.mixed == len(resampled)


def test_bisection_stops_where_the_curve_is_smooth():
    assert len(refine(lambda length: length / 1000, [0, 2, 1000], most=100)) < 12
    assert len(refine(lambda length: length > 500, [0, 2, 1000], most=6)) == 6


def test_mistakes():
    with pytest.raises(CuelabError, match="Only 0 of 5 problems got both"):
        outcome(decided_at(1, after_b=1), 5)
    with pytest.raises(CuelabError, match="--temperature 0"):
        outcome(decided_at(1), temperature=0)
