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


def test_selecting_by_accuracy_needs_labels():
    with pytest.raises(CuelabError, match="needs reference answers"):
        search(answering({}), task=UNLABELLED, select="accuracy")
