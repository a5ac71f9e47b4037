import numpy as np
import pytest
from report.pages import check_figures, report_data
from support import SMOL, stored
from support.scripted import ScriptedEngine, sums
from transformers import AutoTokenizer

import cuelab
from cuelab import CuelabError, Rollout, Tokenizer
from cuelab.studies.cue_effects.insertions import revision_follows
from cuelab.studies.cue_effects.places import AtParagraph, forced_start


def insert(script, problems, *arguments, **options):
    engine = ScriptedEngine(script)
    return cuelab.insert_cue(engine, sums(problems), *arguments, template="qa", **options)


def rows_of(found):
    return {(row.place, row.cue): row for row in found.insertions}


def test_a_cue_that_helps_only_early():
    def script(cue, truth, rng):
        early = cue.endswith("Okay") and cue.count("Go.") < 2
        return " Go." * (3 - cue.count("Go.")) + f"\nAnswer: {truth + (not early)}"

    found = insert(script, 20, ".\n\nOkay", [1, 6, 99])
    assert [trial.accuracy for trial in found.trials] == [0, 1, 1, 0, 0]
    assert {row["cue"] for row in stored(found.trials[0].run)} == {
        *("", " Go.", " Go. Go."),
        *(".\n\nOkay", " Go.\n\nOkay", " Go. Go.\n\nOkay"),
    }
    assert found.trials[-1].detail.startswith("0%")
    assert found.message.startswith(r"'.\n\nOkay' helps at the start and after 1 token. ")
    assert "No response is long enough for a cue after 99 tokens." in found.notes


def test_a_cue_that_hurts_is_said_to():
    def script(cue, truth, rng):
        return f" Go. Go.\nAnswer: {truth + ('No' in cue)}"

    assert "' No' hurts at the start and after 1 token" in insert(script, 20, " No", [1]).message


def paragraphs(cue, truth, rng):
    """Three paragraphs. "Okay," helps in the first two, and "Wait," is followed by a revision."""
    done = cue.count("Step.")
    chance = 0.8 if cue.endswith("Okay,") and done < 2 else 0.3
    text = ""
    if cue.endswith("Wait,") and rng.random() < 0.6:
        text = " that was wrong. "
    text += "Step.\n\n" * (3 - done)
    return f"{text}Answer: {truth + (rng.random() > chance)}"


def test_several_words_after_the_same_prefixes():
    found = insert(paragraphs, 40, ["Okay,", "Wait,"], paragraphs=[2, 3])
    rows = rows_of(found)
    assert {key: row.verdict for key, row in rows.items() if row.verdict} == {
        ("at the start", "Okay,"): "helps",
        ("at paragraph 2", "Okay,"): "helps",
    }
    assert {cue for (_, cue), row in rows.items() if row.revision_verdict} == {"Wait,"}
    assert rows["at paragraph 2", "Okay,"].gain == pytest.approx(0.5, abs=0.15)
    waited = rows["at paragraph 3", "Wait,"]
    assert waited.revision == waited.revision_change == pytest.approx(0.6, abs=0.12)
    longer = len(ScriptedEngine(paragraphs).tokenizer.encode(" that was wrong. "))
    usual = rows["at paragraph 3", ""].mean_tokens
    assert waited.tokens_change == pytest.approx(longer * waited.revision / usual)
    assert "More revisions follow 'Wait,'" in found.message


def test_each_figure_opens_its_rollouts():
    found = insert(paragraphs, 5, ["Okay,", "Wait,"], paragraphs=[2, 9], max_tokens=45)
    checked = check_figures(report_data(found.run))
    assert (checked["gain"], checked["tokens ±%"], checked["revises"]) == (4, 4, 6)


def test_only_the_responses_that_reach_a_place_are_compared():
    """Long responses are wrong. Against all uncued responses, any late cue would seem to hurt."""

    def script(cue, truth, rng):
        if "Long" in cue:
            return f" More.\nAnswer: {truth + 1}"
        return rng.choice([f" Answer: {truth}", f" Long.\n\nMore.\nAnswer: {truth + 1}"])

    found = insert(script, 20, "So", paragraphs=[2])
    late = rows_of(found)["at paragraph 2", "So"]
    assert (late.accuracy, late.gain, 25 < late.rollouts < 55) == (0, 0, True)
    assert found.message.startswith("No cue is shown to change accuracy")
    only_right = insert(script, 20, "So", paragraphs=[2], only_right=True)
    assert "No right response is long enough for a cue at paragraph 2." in only_right.notes


def test_a_right_response_is_not_its_own_control():
    found = insert(paragraphs, 40, "So", paragraphs=[1], only_right=True)
    assert rows_of(found)["at paragraph 1", ""].accuracy < 0.55


def test_a_kept_prefix_counts_toward_the_length_limit():
    """Otherwise a late cue would gain by giving responses that were cut off more room."""

    def script(cue, truth, rng):
        return " Xyzzy." * (6 - cue.count("Xyzzy.")) + f"\nAnswer: {truth}"

    found = insert(script, 4, " So", [20], max_tokens=40, answers="stated")
    assert {(row.accuracy, row.capped) for row in found.insertions} == {(0, 1)}


def test_words_with_no_effect_are_seldom_said_to_have_one():
    def script(cue, truth, rng):
        return f" Go. Go.\nAnswer: {truth + (rng.random() < truth % 5 / 4)}"

    cues = [" A", " B", " C", " D"]
    runs = [insert(script, 15, cues, [1], rollouts=1, seed=seed) for seed in range(4)]
    rows = [row for found in runs for row in found.insertions if row.cue]
    assert sum(row.verdict is not None for row in rows) == 0
    assert np.mean([row.gain_interval[0] <= 0 <= row.gain_interval[1] for row in rows]) > 0.85


def test_a_revision_is_within_three_sentences_and_may_change_an_earlier_value():
    assert revision_follows("Then x = 4.", " then x = 5.")
    assert not revision_follows("Then x = 4. That was wrong.", " then x = 4.")
    assert revision_follows("", ". One. Two. That is wrong.")
    assert not revision_follows("", " One. Two. Three. That is wrong.")


@pytest.mark.parametrize(
    ("text", "number", "expected"),
    [
        (" We add.\nThen more.\n\nSo it is 4.", 1, " Okay"),
        (" We add.\nThen more.\n\nSo it is 4.", 2, " We add.\nThen more.\n\nOkay"),
        (" We add.\nThen more.\n\nSo it is 4.", 3, None),
        (".\n\nWe add.\n \n  So it is 4.", 1, ".\n\nOkay"),
        (".\n\nWe add.\n \n  So it is 4.", 2, ".\n\nWe add.\n \n  Okay"),
        ("<think>\nWe add.\n\n---\n\n所以是四。", 1, "<think>\nOkay"),
        ("<think>\nWe add.\n\n---\n\n所以是四。", 2, "<think>\nWe add.\n\n---\n\nOkay"),
    ],
)
def test_paragraphs_with_a_real_tokenizer(text, number, expected):
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(SMOL))
    ids = tokenizer.encode_continuation(text)
    names = {"problem": "p", "condition": "c", "cue": "", "sample": 0}
    rollout = Rollout(**names, token_ids=ids, text=text, finish="length", stop=None)
    place = AtParagraph(number)
    cut = place.cut(rollout, tokenizer)
    if expected is None:
        assert cut is None
    else:
        forced = forced_start(cut, place.fitted(".\n\nOkay"), tokenizer)
        assert (forced.text, cut.kept) == (expected, ids[: len(cut.kept)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cue": [""]}, "Give the --cue"),
        ({"cue": ".\n\n", "paragraphs": [2]}, "adds nothing at paragraph 2"),
        ({"cue": "So", "paragraphs": [0]}, "--paragraph must be"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(CuelabError, match=message):
        insert(paragraphs, 2, **options)
