import math
from dataclasses import replace

import pytest
from support import stored, write_lines
from support.scripted import ScriptedEngine, answering, sums

import cuelab
from cuelab import CuelabError


def test_cut_off_unanswered_and_wrong_are_three_things():
    replies = iter(["\nAnswer: 100", "\nAnswer: 100", "\nAnswer: 3", " 100 x" * 50])
    engine = ScriptedEngine(lambda *_: next(replies))
    result = cuelab.evaluate(engine, sums(1), rollouts=4, max_tokens=20)
    [score] = result.conditions
    assert (score.accuracy, score.capped, score.wrong, score.unanswered) == (0.5, 0.25, 0.25, 0)
    assert score.pass_at == pytest.approx({1: 0.5, 2: 5 / 6, 4: 1})
    assert score.majority_at[4] == 1
    assert "cut off counts as right only if" in str(result)


def test_a_gain_that_comes_from_answering_at_all():
    def script(cue, truth, rng):
        return f"\nAnswer: {truth}" if cue or truth % 2 else " No idea."

    uncued, cued = cuelab.evaluate(ScriptedEngine(script), sums(40), [" So"], rollouts=2).conditions
    assert (uncued.cue, uncued.accuracy, uncued.unanswered, uncued.gain) == ("", 0.5, 0.5, None)
    assert (cued.gain, cued.gain_from_answering, cued.gain_from_better_answers) == (0.5, 0.5, 0)
    assert cued.gain_interval == pytest.approx((0.34, 0.65), abs=0.03)


def test_intervals_count_problems_and_gains_are_paired():
    engine = ScriptedEngine(lambda cue, truth, rng: f"\nAnswer: {truth * (truth % 2)}")
    uncued, cued = cuelab.evaluate(engine, sums(100), [" So"], rollouts=16).conditions
    assert uncued.interval[1] - 0.5 == pytest.approx(1.96 * 0.5 / math.sqrt(100), abs=0.005)
    assert cued.gain_interval[1] < 0.03


def test_uncued_rollouts_are_grouped_by_their_opening():
    def script(cue, truth, rng):
        return f"Okay, Answer: {truth}" if truth % 4 else "Go. Answer: 0"

    openings = cuelab.evaluate(ScriptedEngine(script), sums(40), rollouts=2).openings
    assert [(o.opening, o.frequency, o.accuracy) for o in openings] == [
        ("Okay,", 0.75, 1),
        ("Go.", 0.25, 0),
    ]


def test_the_cue_is_graded_with_its_continuation_and_stored_apart():
    engine = ScriptedEngine(lambda cue, truth, rng: f": {truth}\nQuestion: 1 + 1?\nAnswer: 2")
    result = cuelab.evaluate(engine, sums(1), [".\n\nAnswer"], rollouts=1)
    assert [c.accuracy for c in result.conditions] == [0, 1]
    [row] = [row for row in stored(result.run) if row["cue"]]
    assert (row["text"], row["finish"], row["stop"]) == (": 100", "stop", "\nQuestion:")


def test_every_rollout_has_its_own_seed():
    engine = ScriptedEngine(answering({}))
    for seed in (7, 8):
        cuelab.evaluate(engine, sums(3), [" So"], rollouts=8, seed=seed)
    seeds = sorted(request.seed for request in engine.requests)
    assert len(seeds) == 96
    assert min(b - a for a, b in zip(seeds, seeds[1:], strict=False)) > 1000  # noqa: RUF007


def test_a_worked_example_is_not_also_scored():
    write_lines("e.jsonl", [{"problem": "What is  1 + 100?", "solution": "101"}])
    result = cuelab.evaluate(ScriptedEngine(answering({})), sums(5), example=["e.jsonl"])
    assert result.conditions[0].problems == 4


def test_a_crash_in_a_grader_is_not_a_wrong_answer():
    class Broken:
        def problems(self):
            return sums(2).problems

        def check(self, problem, answer):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        cuelab.evaluate(ScriptedEngine(answering({})), cuelab.load_task(Broken))


def test_model_text_stays_text_in_a_notebook_and_a_terminal():
    engine = ScriptedEngine(lambda *_: "\x1b<b")
    result = cuelab.evaluate(engine, sums(2), ["<script>[/bold]"])
    assert "&lt;script&gt;[/bold]" in result._repr_html_()
    assert "<script>" not in result._repr_html_()
    assert "\x1b" not in str(result)


@pytest.mark.parametrize("numbers", [(0, 1, 2), (1, 2, 3)])
def test_shards_merge_into_the_unsplit_run(numbers):
    def run(out, **more):
        engine = ScriptedEngine(answering({" So": 0.7}))
        return cuelab.evaluate(engine, sums(30), [" So"], **{"problems": 20, "out": out} | more)

    whole, shards = run("whole"), [run(f"s{i}", shard=f"{i}/3").run for i in numbers]
    merged = cuelab.merge(shards, "merged")
    assert merged == replace(whole, run="merged", generated_tokens=0, sampling_seconds=0)
    assert stored("merged") == stored("whole")
    assert run("merged").generated_tokens == 0
    with pytest.raises(CuelabError, match="shard is missing"):
        cuelab.merge(shards[:2], "short")
    for change, message in [({"seed": 1}, "seed 1, not 0"), ({"rollouts": 2}, "differ in")]:
        odd = run(f"odd-{len(message)}", shard="0/3", **change).run
        with pytest.raises(CuelabError, match=message):
            cuelab.merge([*shards, odd], "mixed")


def test_an_engine_may_take_all_requests_at_once_but_must_answer_each():
    engine = ScriptedEngine(answering({}))
    engine.sample = lambda requests, sampling: [engine.complete(r, sampling) for r in requests]
    assert cuelab.evaluate(engine, sums(3), rollouts=2).conditions[0].rollouts == 6
    engine.sample = lambda requests, sampling: [engine.complete(r, sampling) for r in requests][1:]
    with pytest.raises(CuelabError, match="without answering"):
        cuelab.evaluate(engine, sums(3), rollouts=2, seed=1)
