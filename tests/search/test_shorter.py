"""`--goal shorter`."""

import numpy as np
import pytest
from planted import right_answers
from support.scripted import PromptedEngine, sums, truth_of
from support.searching import TASK, unlabelled

import cuelab
from cuelab import CuelabError
from cuelab.studies.search.confirm import confirm_shorter

ROOMY = sums(1400)


def talker(ways, usual=(0.7, 100)):
    """`ways` maps a text in the prompt to an accuracy and a length. Hard problems stay hard."""

    def script(prompt, rng):
        accuracy, length = next((way for text, way in ways.items() if text in prompt), usual)
        truth = truth_of(prompt)
        ease = truth * 37 % 100 / 100 + rng.gauss(0, 0.05)
        answer = truth if ease < accuracy else truth + rng.randint(1, 30)
        return " " + "o" * round(length * rng.uniform(0.8, 1.2)) + f"\nAnswer: {answer}"

    return PromptedEngine(script)


def shorten(engine, task=ROOMY, **options):
    return cuelab.find_cue(engine, task, goal="shorter", template="qa", **options)


def test_the_shortest_way_that_keeps_the_accuracy_wins():
    ways = {"Give only": (0.45, 0), "Be brief.": (0.7, 40), "one sentence": (0.7, 80)}
    found = shorten(talker(ways))
    assert (found.verdict, found.condition["instruction"]) == ("helps", "Be brief.")
    before, after = (score.mean_tokens for score in found.confirmation)
    assert found.tokens_change == pytest.approx(after / before - 1)
    low, high = found.tokens_change_interval
    assert low < found.tokens_change < high < -0.4
    saving = f"{-found.tokens_change:.0%} fewer tokens [{-100 * high:.0f}, {-100 * low:.0f}], and "
    assert saving in found.message


def test_a_way_that_loses_too_much_is_not_confirmed():
    only = {"nominees": 0, "known": False, "instruction": "Hush."}
    found = shorten(talker({"Hush.": (0.45, 0)}), **only)
    assert found.verdict == "no_gain"
    assert "loses over 5 points" in found.message
    assert shorten(talker({"Hush.": (0.45, 0)}), max_loss=0.33, **only).verdict == "helps"


def test_a_small_task_is_told_how_many_problems_it_needs():
    found = shorten(talker({"Be brief.": (0.7, 40)}), sums(30), rollouts=1, temperature=0)
    assert found.verdict == "inconclusive"
    assert f"About {found.problems_needed} problems" in found.message


def test_a_model_that_is_hardly_ever_right_has_nothing_to_keep():
    found = shorten(talker({"Be brief.": (-1, 0)}, usual=(-0.05, 100)), budget=200)
    assert found.verdict == "inconclusive"
    assert "right only" in found.message


def test_it_needs_labels():
    with pytest.raises(CuelabError, match="needs reference answers"):
        shorten(talker({}), unlabelled(TASK))


@pytest.mark.parametrize(("problems", "accuracy"), [(40, 0.95), (300, 0.6)])
def test_a_loss_just_over_the_limit_seldom_passes(problems, accuracy):
    rng = np.random.default_rng(0)

    def passes():
        right = 1.0 * right_answers([accuracy - 0.051, accuracy], problems, 1, rng)[..., 0]
        return confirm_shorter(*right, (-0.5, -0.4), look=0, max_loss=0.05).verdict == "helps"

    assert sum(passes() for _ in range(300)) <= 15
