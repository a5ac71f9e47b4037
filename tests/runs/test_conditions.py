"""Everything in a condition reaches the model, and nothing stale reaches a score."""

import inspect
import json
import shutil
import typing
from dataclasses import dataclass, fields
from datetime import date
from functools import partial
from pathlib import Path

import pytest
from support import models, stored, write_lines
from support.scripted import CHAT, PromptedEngine, ScriptedEngine, answering, sums, truth_of

import cuelab
from cuelab import Condition, CuelabError, Problem
from cuelab.api import COMMANDS
from cuelab.cli.main import run
from cuelab.core.identity import identity_of
from cuelab.core.settings import Settings, setting
from cuelab.evaluation import prompts


def careful(prompt, rng):
    """Right only when told to be."""
    return f" {truth_of(prompt) + ('Be careful.' not in prompt)}"


def test_an_instruction_is_sampled_and_gets_a_paired_difference():
    engine = PromptedEngine(careful)
    result = cuelab.evaluate(engine, sums(20), instruction="Be careful.", template="qa", rollouts=1)
    baseline, told = result.conditions
    assert (baseline.accuracy, told.accuracy, told.gain) == (0, 1, 1)
    assert told.gain_interval[0] > 0.5
    assert "Question: What is 0 + 100?\nBe careful.\nAnswer:" in engine.prompts()


@pytest.mark.parametrize(
    ("field", "shown"),
    [
        ({"system": "Be careful."}, "Be careful.\n\nQuestion:"),
        ({"template": "Be careful. {problem}"}, "Be careful. What is"),
        ({"examples": [{"problem": "Hm?", "solution": "Be careful."}]}, "Answer: Be careful.\n\n"),
        ({"cue": " Be careful."}, "Answer: Be careful."),
    ],
)
@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".yaml"])
def test_each_field_in_a_file_of_conditions_reaches_the_model(field, shown, suffix):
    path = write_lines(f"conditions{suffix}", [{"name": "mine"} | field])
    engine = PromptedEngine(careful)
    result = cuelab.evaluate(engine, sums(5), conditions=path, template="qa", rollouts=1)
    assert [(score.name, score.accuracy) for score in result.conditions[1:]] == [("mine", 1)]
    assert sum(shown in prompt for prompt in engine.prompts()) == 5


def test_a_misspelt_field_of_a_condition_is_named():
    path = write_lines("conditions.json", [{"name": "mine", "instuction": "Be careful."}])
    with pytest.raises(CuelabError, match="Did you mean instruction"):
        cuelab.evaluate(PromptedEngine(careful), sums(5), conditions=path)


def test_a_run_stores_its_conditions_whole():
    asked = Condition(name="mine", instruction="Be careful.", cue=" So", temperature=0.0)
    result = cuelab.evaluate(PromptedEngine(careful), sums(3), conditions=asked, template="qa")
    found = cuelab.Run(result.run).manifest.conditions[result.conditions[1].condition]
    assert (found.instruction, found.cue, found.temperature) == ("Be careful.", " So", 0)
    assert found.template.text == "Question: {problem}\nAnswer:"


def test_evaluating_a_winner_draws_other_rollouts_than_its_confirmation():
    engine = ScriptedEngine(answering({" good": 0.8}))
    cuelab.find_cue(engine, sums(200), [" good"], known=False, nominees=0, out="search")
    searched, engine.requests = {request.seed for request in engine.requests}, []
    cuelab.evaluate(engine, sums(200), cue_from="search", rollouts=2)
    assert engine.requests
    assert searched.isdisjoint(request.seed for request in engine.requests)


TASK = """
from cuelab import Problem

OFFSET = {offset}

def near(a, b):
    return a {operator} b

class Sums:
    def problems(self):
        return [Problem(f"What is {{n}} + 100?", "?", {{"sum": n + {added}}}) for n in range(6)]

    def extract(self, problem, text):
        return text.split()[-1]

    def check(self, problem, answer):
        return near(int(answer) + OFFSET, problem.data["sum"])
"""


@pytest.mark.parametrize("edit", [{"offset": 1}, {"operator": "!="}, {"added": 101}])
def test_editing_a_custom_task_grades_again_without_sampling(edit):
    engine, right = ScriptedEngine(answering({}, 1)), {"offset": 0, "operator": "==", "added": 100}
    accuracies = []
    for values in (right, right | edit):
        Path("mine.py").write_text(TASK.format(**values))
        result = cuelab.evaluate(engine, "mine.py:Sums", rollouts=1, out="run")
        accuracies.append(result.conditions[0].accuracy)
    assert (accuracies, len(engine.requests)) == ([1, 0], 6)


def say(word, prompt):
    return word


@pytest.mark.parametrize(
    "judges",
    [(lambda prompt: "yes", lambda prompt: "no"), (partial(say, "yes"), partial(say, "no"))],
)
def test_a_second_python_judge_gives_its_own_labels(judges):
    rows = [{"prompt": f"{n}", "completion": "It is 4. Wait, it is 5. Done."} for n in range(20)]
    audit = cuelab.draw_audit(write_lines("log.jsonl", rows), question="A sum?", size=12).run
    first, second = (cuelab.judge_audit(audit, judge) for judge in judges)
    assert (first.no, second.yes) == (0, 0)
    assert first.yes == second.no > 0


def test_spacing_tells_problems_apart_where_it_can_matter():
    rows = [{"question": f"Is {n} over 2?", "answer": "yes"} for n in ("1 1/2", "11/2", "11/2 ")]
    assert len(cuelab.load_task(write_lines("task.jsonl", rows)).problems) == 2


def test_editing_a_problem_s_spacing_does_not_reuse_its_rollouts():
    engine = PromptedEngine(lambda prompt, rng: " 1")
    for text in ("Half of 1 1/2?", "Half of 11/2?"):
        task = write_lines("task.jsonl", [{"question": text, "answer": "1"}])
        cuelab.evaluate(engine, task, rollouts=1)
    assert len(set(engine.prompts())) == 2


def test_a_run_keeps_the_date_that_its_chat_template_wrote(monkeypatch):
    class Tomorrow(date):
        @classmethod
        def today(cls):
            return date(2099, 1, 2)

    engine = PromptedEngine(careful, "{{ strftime_now('%d %b %Y') }}" + CHAT)
    cuelab.evaluate(engine, sums(1), template="chat", rollouts=1)
    monkeypatch.setattr(prompts, "date", Tomorrow)
    cuelab.evaluate(engine, sums(1), template="chat", rollouts=2)
    first, second = engine.prompts()
    assert first == second
    cuelab.evaluate(engine, sums(2), template="chat", rollouts=1)
    assert engine.prompts()[-1].startswith("02 Jan 2099")


@pytest.mark.parametrize(
    ("model", "chat_template", "ends", "answer", "template"),
    [
        ("org/small", None, (0,), "4", "rlzero"),
        ("org/small", None, (0,), "positive", "qa"),
        ("org/small-Instruct", CHAT, (0,), "4", "chat"),
        ("org/small-Base", CHAT, (1,), "4", "rlzero"),
        ("org/small", CHAT, (1,), "4", "chat"),  # it stops where a turn ends
        ("org/small", CHAT, (0,), "4", "rlzero"),
    ],
)
def test_the_default_template_follows_the_model_and_the_task(
    model, chat_template, ends, answer, template
):
    engine = PromptedEngine(careful, chat_template, model=model, model_end_ids=ends)
    task = write_lines("task.jsonl", [{"question": f"{n}?", "answer": answer} for n in range(9)])
    assert cuelab.show(engine, task).template == template


def test_a_run_that_moves_with_its_model_goes_on(tiny_folder):
    shutil.copytree(tiny_folder, "here/model")
    sizes = {"max_tokens": 4, "problems": 2, "rollouts": 1}
    cuelab.evaluate("here/model", "word-problems", out="here/run", **sizes)
    Path("here").rename("there")
    again = cuelab.evaluate("there/model", "word-problems", out="there/run", **sizes)
    assert again.generated_tokens == 0
    models.save(models.tiny("llama", seed=1), "there/model")
    with pytest.raises(CuelabError, match="was made with revision"):
        cuelab.evaluate("there/model", "word-problems", out="there/run", **sizes)


def test_a_study_goes_on_with_other_memory_and_more_problems(tiny_folder):
    routes = partial(
        cuelab.compare_routes, tiny_folder, "word-problems", "instruction", max_tokens=4, rollouts=1
    )
    first = routes(problems=3)
    before = stored(f"{first.run}/prompts")
    second = routes(problems=4, memory=0.5)
    after = stored(f"{second.run}/prompts")
    assert second.run == first.run
    assert len(after) == len(before) * 4 / 3
    assert all(row in after for row in before)


def test_a_setting_that_is_newer_than_a_run_does_not_refuse_it():
    @dataclass(frozen=True, kw_only=True)
    class Newer(cuelab.RunSettings):
        min_p: float = setting(0.0, "A new option.")

    old = identity_of(cuelab.RunSettings(seed=3))
    assert identity_of(Newer(seed=3)).digest == old.digest
    assert not identity_of(Newer(seed=3)).differences(old.values)
    assert identity_of(Newer(seed=3, min_p=0.1)).differences(old.values) == "min-p 0.0, not 0.1"


FUNCTIONS = [function for commands in COMMANDS.values() for function in commands.values()]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_type_checker_and_help_see_the_same_options(function):
    written = inspect.signature(inspect.unwrap(function)).parameters.values()
    typed = {parameter.name for parameter in written if parameter.kind != parameter.VAR_KEYWORD}
    for parameter in written:
        if parameter.kind == parameter.VAR_KEYWORD:
            [options] = typing.get_args(parameter.annotation)
            typed |= set(typing.get_type_hints(options)) - {"settings"}
    assert typed == set(inspect.signature(function).parameters)
    with pytest.raises(CuelabError, match="has no option 'tempreature'"):
        function(tempreature=1)


def test_help_shows_the_settings_and_whole_objects_are_taken():
    assert "lr: AdamW's learning rate." in cuelab.train.__doc__
    settings = cuelab.RunSettings(template="qa", max_tokens=9)
    assert isinstance(settings, Settings)
    result = cuelab.evaluate(PromptedEngine(careful), sums(2), settings=settings, max_tokens=7)
    assert (result.template, result.max_tokens) == ("qa", 7)
    with pytest.raises(CuelabError, match="Did you mean problems"):
        cuelab.Run(result.run).table("problem")


def test_every_field_of_a_condition_that_shapes_a_rollout_changes_its_id():
    changes = {
        "template": "boxed",
        "system": "Hi.",
        "instruction": "Hi.",
        "examples": "math",
        "chat_settings": {"enable_thinking": False},
        "cue": " So",
        "cue_ids": (7,),
        "join": "text",
        "temperature": 0.1,
        "top_p": 0.5,
        "ban": "wait",
        "think_budget": 0,
        "think_longer": 1,
    }
    others = {"name", "id", "chosen_on", "thinking", "open_thinking"}  # see test_chat_thinking.py
    assert set(changes) == {entry.name for entry in fields(Condition)} - others
    asked = [Condition(**{name: value}) for name, value in changes.items()]
    engine = PromptedEngine(careful, CHAT, bans=True)
    result = cuelab.evaluate(engine, sums(1), conditions=asked, template="chat", rollouts=1)
    assert len({score.condition for score in result.conditions}) == len(changes) + 1


def test_show_prints_what_eval_sends(tiny_folder, capfd):
    write_lines("task.jsonl", [{"question": "What is 6 * 7?", "answer": "42"}])
    options = [str(tiny_folder), "--task", "task.jsonl", "--cue", "\\nSo"]
    assert run(["show", *options, "--json"]) == 0
    shown = json.loads(capfd.readouterr().out)
    assert not Path("runs").exists()
    engine = PromptedEngine(lambda prompt, rng: " 1")
    cuelab.evaluate(engine, "task.jsonl", ["\nSo"], rollouts=1)
    assert [prompt["prompt"] for prompt in shown["prompts"]] == engine.prompts()
    assert run(["show", *options]) == 0
    assert shown["prompts"][0]["reference"] in capfd.readouterr().out


def test_a_conversation_reaches_the_model_whole():
    turns = [("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), ("user", "2 + 2?")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "answer": "4"}
    engine = PromptedEngine(lambda prompt, rng: "4", CHAT)
    cuelab.evaluate(engine, write_lines("chats.jsonl", [row]), template="chat", rollouts=1)
    expected = engine.tokenizer.backend.apply_chat_template(
        row["messages"], tokenize=False, add_generation_prompt=True
    )
    assert engine.prompts() == [expected]


def test_without_references_there_is_agreement_and_no_accuracy():
    def script(prompt, rng):
        return f" It is {truth_of(prompt)}.0" if rng.random() < 0.5 else f" {truth_of(prompt)}"

    rows = [{"question": problem.text} for problem in sums(30).problems]
    result = cuelab.evaluate(PromptedEngine(script), write_lines("t.jsonl", rows), template="qa")
    [score] = result.conditions
    assert (result.kind, score.accuracy, score.agreement) == ("math", None, 1)
    assert "accuracy" not in str(result).lower().replace("no accuracy", "")


def test_a_partial_score_is_a_mean_and_not_a_right_answer():
    class Halves:
        def problems(self):
            return [Problem(f"What is {n} + 100?") for n in range(4)]

        def check(self, problem, answer):
            return 0.5

    [score] = cuelab.evaluate(PromptedEngine(careful), Halves, template="qa").conditions
    assert (score.accuracy, score.pass_at[1]) == (0.5, 0)


def test_a_judge_s_unreadable_verdict_is_not_counted_as_wrong():
    rows = [{"question": f"What is {n} + 100?", "answer": "a number"} for n in range(10)]
    task = cuelab.load_task(
        write_lines("t.jsonl", rows), grader=lambda prompt: "Hm." if " 3 + " in prompt else "yes"
    )
    [score] = cuelab.evaluate(PromptedEngine(careful), task, rollouts=2).conditions
    assert (score.accuracy, score.unscored) == (1, 2)
