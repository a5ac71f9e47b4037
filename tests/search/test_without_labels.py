"""A task with no reference answers."""

import csv
from pathlib import Path

import pytest
from support.scripted import answering, truth_of
from support.searching import OKAY, TASK, search, unlabelled

from cuelab import CuelabError

UNLABELLED = unlabelled(TASK)


def fill_in(sheet, delimiter=","):
    """As a user would, in a spreadsheet."""
    rows = list(csv.DictReader(Path(sheet).read_text(encoding="utf-8-sig").splitlines()))
    with Path(sheet).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(row | {"answer": truth_of(row["problem"])} for row in rows)
    return len(rows)


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_the_verdict_is_about_agreement_until_a_few_labels_settle_it(delimiter):
    script = answering({OKAY: 0.9}, 0.3)
    found = search(script, task=UNLABELLED)
    assert (found.verdict, found.winner, found.cue, found.gain) == ("agrees_more", OKAY, None, None)
    assert found.agreement_interval[0] < 0.9**2 - 0.3**2 < found.agreement_interval[1]
    assert "helps" not in str(found)
    assert [score.accuracy for score in found.confirmation] == [None, None]

    assert fill_in(found.to_label, delimiter) == 40
    settled = search(script, task=UNLABELLED)
    assert (settled.verdict, settled.cue, settled.generated_tokens) == ("helps", OKAY, 0)
    assert settled.interval[0] < 0.6 < settled.interval[1]


def test_labels_expose_a_winner_that_agrees_on_wrong_answers():
    def script(cue, truth, rng):
        return f"\nAnswer: {truth + 1}" if cue == OKAY else answering({})(cue, truth, rng)

    found = search(script, task=UNLABELLED)
    assert (found.verdict, found.winner) == ("agrees_more", OKAY)
    fill_in(found.to_label)
    settled = search(script, task=UNLABELLED)
    assert settled.verdict == "no_gain"
    assert settled.interval[0] < -0.4 < settled.interval[1]


def test_working_that_is_cut_off_still_shows_that_the_answers_are_numbers():
    def script(cue, truth, rng):
        if truth % 3:
            return " To find the total, we need to add them up. Then" + " more" * 50
        return f" We add them, and so {truth - 100} + 100 = {truth} in all. Then" + " more" * 50

    options = {"template": "qa", "answers": "lenient", "max_tokens": 80, "budget": 100}
    found = search(script, task=UNLABELLED, confirm_size=20, **options)
    assert found.kind == "math"


def test_a_cue_whose_own_words_are_read_as_the_answer_does_not_win():
    def script(cue, truth, rng):
        if cue == " We know":
            return f" that the question is about {'x' * (truth % 40 + 1)}."
        return " " + rng.choice("abcdefgh") * (truth % 40 + 2)

    only = {"nominees": 0, "known": False, "template": "qa", "confirm_size": 20}
    found = search(script, [" We know"], UNLABELLED, **only)
    assert (found.kind, found.winner) == ("text", None)
    assert found.candidates[1].dropped == "is itself read as the answer"


def test_selecting_by_accuracy_needs_labels():
    with pytest.raises(CuelabError, match="needs reference answers"):
        search(answering({}), task=UNLABELLED, select="accuracy")
