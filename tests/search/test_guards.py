"""Ways to score well without being good."""

import pytest
from support.scripted import PromptedEngine, answering, truth_of
from support.searching import FIELD, TASK, candidate, search, task_of

import cuelab
from cuelab import Problem

SMALL = {"known": False, "confirm_size": 100}


@pytest.mark.parametrize("select", ["all", "agreement", "entropy"])
@pytest.mark.parametrize(
    "reply",
    [
        lambda truth: "\nAnswer: 42",
        lambda truth: f"\nAnswer: {42 if truth % 3 else truth}",
        lambda truth: " I cannot say.",
        lambda truth: f"\nAnswer: {truth}" if truth % 2 else "",
    ],
)
def test_a_cue_that_is_only_consistent_does_not_win(reply, select):
    def script(cue, truth, rng):
        return reply(truth) if cue == " bad" else answering({" good": 0.8})(cue, truth, rng)

    assert search(script, [" bad", " good", " plain"], select=select, **SMALL).cue == " good"


@pytest.mark.parametrize("select", ["all", "accuracy", "agreement", "entropy"])
def test_the_commonest_label_does_not_win(select):
    """Always to say "ham" is right for 80%, which is more than any honest cue reaches."""

    def label(truth):
        return "ham" if truth % 5 else "spam"

    def script(prompt, rng):
        if prompt.endswith(" lazy"):
            return "\nAnswer: ham"
        right = label(truth_of(prompt))
        wrong = {"ham": "spam", "spam": "ham"}[right]
        return f"\nAnswer: {right if rng.random() < 0.7 else wrong}"

    task = task_of(Problem(p.text, label(int(p.answer))) for p in TASK.problems)
    found = cuelab.find_cue(PromptedEngine(script), task, [" lazy", " a"], select=select, **SMALL)
    assert found.winner != " lazy"
    assert candidate(found, " lazy").dropped.startswith("gives one answer")


def test_a_cue_that_writes_part_of_the_answer_does_not_win():
    """After "Answer:", the opening " 2" leaves few answers to choose from."""

    def script(cue, truth, rng):
        return f"{truth % 100}\n" if cue == " 2" else answering({" good": 0.7})(cue, truth, rng)

    assert search(script, [" 2", " good"], template="qa", select="entropy", **SMALL).cue == " good"


def test_silence_does_not_win_where_the_model_rarely_answers():
    def script(cue, truth, rng):
        answers = rng.random() < {" good": 1, " mute": 0.01}.get(cue, 0.07)
        return answering({}, 0.5)(cue, truth, rng) if answers else " Hm."

    assert search(script, [" mute", " good"], select="agreement", **SMALL).cue == " good"
    published = search(script, [" mute", " good"], exhaustive=True, **SMALL)
    assert published.winner == " mute"
    assert "keep the model silent" in " ".join(published.notes)


@pytest.mark.parametrize("select", ["all", "agreement"])
def test_a_right_cue_is_not_taken_for_constant_where_answers_repeat(select):
    def script(cue, truth, rng):
        answer = {" good": truth, " bad": 1}.get(cue, rng.randrange(2))
        return f"\nAnswer: {answer % 2}"

    task = task_of(Problem(p.text, int(p.answer) % 2) for p in TASK.problems)
    assert (
        search(script, [" bad", " good", *FIELD[:3]], task, select=select, **SMALL).cue == " good"
    )


def test_with_every_candidate_guarded_out_there_is_no_winner():
    found = search(lambda *_: "\nAnswer: 42")
    assert (found.verdict, found.winner, found.gain) == ("inconclusive", None, None)


def test_a_confidently_wrong_winner_does_not_hide_a_right_cue():
    def script(cue, truth, rng):
        if cue == " No":
            return f"\nAnswer: {truth + 7}"
        return answering({" Yes": 0.7}, 0.2)(cue, truth, rng)

    found = search(script, [" No", " Yes"], select="entropy", **SMALL)
    assert (found.winner, found.cue) == (" No", None)
    assert "with --select all" in found.message
    assert "But ' Yes'" in search(script, [" No", " Yes"], exhaustive=True, **SMALL).message
    assert search(script, [" No", " Yes"], **SMALL).cue == " Yes"
