"""Budgets, longer thinking, bans and their costs, through `evaluate`."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import SMOL
from support.scripted import CHAT, PromptedEngine, ThinkingEngine, sums, truth_of
from transformers import AutoTokenizer

import cuelab
from cuelab import Condition, CuelabError
from cuelab.evaluation.cells import grid
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.scores import relative_change
from cuelab.text.thinking import FORMATS
from cuelab.text.tokenizer import Tokenizer

THINK = FORMATS[0]
THOUGHT = "one step at a time. " * 5


def thinker(form=THINK, opens=True):
    """After "Wait" it thinks a little more. It is right only if it has thought to the end."""

    def script(prompt, so_far, rng):
        first = (form.opens if opens else "") + THOUGHT + form.closes
        if "Wait" in so_far:
            first = so_far[: so_far.rindex("Wait")] + "Wait, so.\n" + form.closes
        if form.closes in so_far:
            first = so_far[: so_far.index(form.closes)] + form.closes
        answer = truth_of(prompt) + (THOUGHT not in first)
        whole = f"{first}{form.after_close}The answer is {answer}."
        assert whole.startswith(so_far)
        return whole.removeprefix(so_far)

    return script


def evaluated(engine, problems=2, **options):
    result = cuelab.evaluate(
        engine, sums(problems), **{"rollouts": 1, "template": "chat"} | options
    )
    rollouts = list(cuelab.Run(result.run).rollouts())
    return result, [[r for r in rollouts if r.condition == s.condition] for s in result.conditions]


def forced_texts(engine, rollout):
    return [engine.tokenizer.decode(rollout.token_ids[start:end]) for start, end in rollout.forced]


@pytest.mark.parametrize("form", FORMATS[:4], ids=lambda form: form.opens)
def test_a_budget_closes_the_thinking_in_the_format_that_opened_it(form):
    engine = ThinkingEngine(thinker(form), CHAT)
    result, (plain, cut, ample) = evaluated(engine, think_budget=[7, 500])
    opening = len(engine.tokenizer.encode(form.opens))
    for rollout in cut:
        assert rollout.forced[0][0] == opening + 7
        assert forced_texts(engine, rollout) == [form.before_close + form.closes + form.after_close]
        assert (rollout.finish, rollout.correct) == ("stop", False)
        assert rollout.answer is not None
    assert {r.text for r in ample} == {r.text for r in plain}
    assert [score.forced for score in result.conditions] == [None, 1, 0]
    assert "think budget 500 changed no rollout" in str(result)


def test_every_budget_gives_one_well_formed_close():
    """The prompt opens the thinking, and some budgets end inside the model's own delimiter."""
    engine = ThinkingEngine(thinker(opens=False), CHAT.replace("assistant\n", "assistant\n<think>"))
    length = len(engine.tokenizer.encode(THOUGHT + "</think>"))
    budgets = [0, 1, *range(length - 9, length + 2)]
    _, (_, *tables) = evaluated(engine, problems=1, think_budget=budgets)
    for budget, [rollout] in zip(budgets, tables, strict=True):
        assert re.fullmatch(r"[a-z.\s]*(<\n)?</think>\n\nThe answer is \d+\.", rollout.text), budget
        assert [start for start, _ in rollout.forced] == [budget] * (budget < length)


def test_longer_thinking_replaces_the_close_and_a_budget_still_ends_it():
    engine = ThinkingEngine(thinker(), CHAT)
    length = len(engine.tokenizer.encode(THOUGHT))
    both = Condition(think_longer=50, think_budget=length + 25)
    _, (_, twice, bounded) = evaluated(engine, think_longer=2, conditions=[both])
    for rollout in twice:
        assert rollout.text.startswith(f"<think>{THOUGHT}Wait, so.\nWait, so.\n</think>\n\nThe")
        assert forced_texts(engine, rollout) == ["Wait", "Wait"]
        assert rollout.correct
    for rollout in bounded:
        *waits, closing = forced_texts(engine, rollout)
        assert set(waits) == {"Wait"}
        assert closing.endswith(">\n\n")
        assert rollout.text.count("</think>") == 1


def test_a_forced_close_has_the_tokens_that_the_model_knows_before_a_reply():
    """To SmolLM2's tokenizer, a blank line is one token at a text's end and two before a word."""
    engine = ThinkingEngine(thinker(opens=False))
    engine.tokenizer = Tokenizer(AutoTokenizer.from_pretrained(SMOL))
    asked = Condition(cue="<think>", think_budget=3)
    _, (_, [rollout]) = evaluated(engine, problems=1, template="qa", conditions=[asked])
    [(start, end)] = rollout.forced
    assert rollout.token_ids[start:end] == engine.tokenizer.encode("\n</think>\n\nThe")[:-1]


def test_tokens_after_a_forced_wait_use_new_random_numbers():
    engine = ThinkingEngine(thinker(), CHAT)
    evaluated(engine, problems=1, think_longer=2)
    waits = {engine.tokenizer.decode(r.resumed).count("Wait"): r.seed for r in engine.requests}
    assert len(set(waits.values())) == 3


def collected(engine, out, caps, **fields):
    settings = cuelab.RunSettings(template="qa", max_tokens=110, temperature=1, out=out)
    experiment = Experiment("eval", engine, [sums(2)], settings, gpu_limit=1)
    condition = experiment.condition(**fields)
    cells = grid(experiment.task.problems, [condition], 2)
    with experiment.open() as sampler:
        for cap in caps:
            assert max(r.tokens for r in sampler.collect(cells, {condition.id: cap})) <= cap
        return [sampler.rollout(cell) for cell in cells]


def test_a_paused_rollout_goes_on_as_if_it_had_never_stopped(tiny_folder):
    scripted = ThinkingEngine(thinker())
    embedded = cuelab.load_engine(tiny_folder, engine="embedded", dtype="float32")
    cases = [
        (scripted, {"think_longer": 2}, range(1, 111)),
        (scripted, {"think_longer": 9, "think_budget": 50}, range(1, 111)),
        (embedded, {"cue": "<think>", "think_budget": 9, "ban": "a, is"}, [4, 9, 11, 30, 110]),
    ]
    for number, (engine, fields, caps) in enumerate(cases):
        whole = collected(engine, f"whole{number}", [110], **fields)
        assert all(rollout.forced for rollout in whole)
        assert collected(engine, f"paused{number}", caps, **fields) == whole


def test_forced_tokens_never_pass_the_length_limit():
    engine = ThinkingEngine(thinker(opens=False), CHAT.replace("assistant\n", "assistant\n<think>"))
    _, (_, rollouts) = evaluated(engine, think_budget=10, max_tokens=12)
    assert {(len(r.token_ids), r.finish, r.forced) for r in rollouts} == {
        (12, "length", ((10, 12),))
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ban": "wait"}, "cannot mask tokens"),
        ({"think_budget": -1}, "--think-budget must be"),
        ({"think_longer": 0}, "--think-longer must be"),
        ({"think_budget": 50, "max_tokens": 50}, "no room to answer"),
        ({"conditions": [{"ban": "markers", "think_longer": 1}]}, "same condition bans"),
        ({"sham": True}, "control for a ban"),
        ({"ban": "wait", "sham": True, "shard": "1/2"}, "Each shard"),
    ],
)
def test_what_cannot_be_done_is_refused_before_sampling(options, message):
    engine = ThinkingEngine(thinker(), CHAT)
    with pytest.raises(CuelabError, match=message):
        evaluated(engine, **options)
    assert not engine.requests


def test_a_sham_bans_other_words_that_are_as_frequent_and_keeps_them():
    def script(prompt, rng):
        words = "So so so so so so. Wait, wait, wait. Then then then. Hmm. Next. Sum sum."
        return f"{words} The the the the the answer is {truth_of(prompt)}. It is."

    engine = PromptedEngine(script, CHAT, bans=True)
    result, _ = evaluated(engine, ban=["markers", "absent"], sham=True, out="run")
    names = [score.name for score in result.conditions]
    assert names == ["baseline", "ban markers", "ban absent", "sham for ban markers"]
    assert {r.ban.words for r in engine.requests if r.ban} == {
        ("markers",),
        ("absent",),
        ("next", "then"),
    }
    assert any("8 uses in the baseline, against 8" in note for note in result.notes)
    assert any("no sham for ban absent" in note for note in result.notes)

    engine.script = lambda prompt, rng: script(prompt, rng) + " Then then then then."
    longer, _ = evaluated(engine, rollouts=5, ban="markers", sham=True, out="run")
    assert longer.conditions[-1].condition == result.conditions[-1].condition


def rambling(prompt, rng):
    """It may answer early and change its mind. A cue makes it brief, and right more often."""
    truth = truth_of(prompt)
    if prompt.endswith("Be"):
        return f" brief. The answer is {truth + (rng.random() < 0.2)}."
    answers = [truth + rng.randrange(1, 99) * (rng.random() < 0.5) for _ in range(2)]
    return "".join(f"{'Go. ' * rng.randrange(12)}The answer is {answer}.\n" for answer in answers)


def test_accuracy_at_a_budget_is_that_of_a_run_with_that_limit():
    engine = PromptedEngine(rambling, CHAT)
    options = {"problems": 12, "cues": "Be", "rollouts": 2}
    result, _ = evaluated(engine, max_tokens=100, **options)
    curves = [score.accuracy_by_budget for score in result.conditions]
    assert list(curves[0]) == [16, 32, 64, 100]
    assert len(set(curves[0].values())) > 2
    for budget in curves[0]:
        limited, _ = evaluated(engine, max_tokens=budget, **options)
        accuracies = [score.accuracy for score in limited.conditions]
        assert [curve[budget] for curve in curves] == pytest.approx(accuracies)

    for shard in (1, 2):
        evaluated(engine, max_tokens=100, shard=f"{shard}/2", out=f"part{shard}", **options)
    merged = cuelab.merge(["part1", "part2"], "whole")
    assert merged.conditions[0].accuracy_by_budget == pytest.approx(curves[0])

    task = sums(12)
    task = replace(task, problems=tuple(replace(p, answer="-1") for p in task.problems))
    regraded = cuelab.evaluate(engine, task, "Be", rollouts=2, template="chat", max_tokens=100)
    assert regraded.run == result.run
    assert set(regraded.conditions[0].accuracy_by_budget.values()) == {0}


def test_a_comparison_gives_the_change_in_tokens_and_the_votes_that_match_it():
    result, tables = evaluated(PromptedEngine(rambling, CHAT), problems=40, cues="Be", rollouts=8)
    baseline, cued = result.conditions
    before, after = (np.mean([len(r.token_ids) for r in table]) for table in tables)
    assert cued.tokens_change == pytest.approx(after / before - 1)
    assert cued.tokens_change_interval[0] < cued.tokens_change < cued.tokens_change_interval[1] < 0
    assert baseline.majority_at[2] < cued.accuracy <= baseline.majority_at[8]
    assert 2 < cued.votes_to_match <= 8
    assert cued.voting_tokens == pytest.approx(cued.votes_to_match * before)
    printed = " ".join(str(result).split())
    assert f"a majority vote among {cued.votes_to_match} rollouts" in printed
    assert f"{1 - after / before:.0%} fewer tokens" in printed


def test_the_interval_of_a_change_in_tokens_covers_the_truth_on_long_tails():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(2000):
        difficulty = rng.lognormal(6, 0.6, 50)
        before, after = difficulty * rng.lognormal(0, 0.7, (2, 4, 50)).mean(1)
        low, high = relative_change(0.6 * after, before).interval
        covered.append(low <= -0.4 <= high)
    assert 0.93 < np.mean(covered) < 0.97


def test_problems_that_chose_a_condition_do_not_score_it():
    chosen_on = [problem.fingerprint for problem in sums(3).problems]
    winner = {"cue": "Be", "chosen_on": chosen_on}
    result, _ = evaluated(
        PromptedEngine(rambling, CHAT), problems=5, cues="Be", conditions=[winner]
    )
    assert [score.problems for score in result.conditions] == [2, 2]
