"""Which example's style the responses follow. Scripted runs stand in for the trainings."""

from dataclasses import replace
from statistics import mean

import pytest
from report import pages
from support import write_lines
from support.scripted import PromptedEngine

import cuelab
from cuelab import CuelabError, Run, RunSettings
from cuelab.core.identity import identity_of
from cuelab.evaluation.summary import planned_rollouts
from cuelab.studies.priming.following import follow_styles, kinds_by
from cuelab.studies.priming.result import Priming
from cuelab.studies.priming.styles import Styles, solutions_by_style
from cuelab.studies.study import Study

GUESSING = "The goal is 20. First guess: 1 + 2 = 3, which is too small, so I drop it."
BACKWARDS = "I work backwards from 20. If 3 is added last, the rest must make 17."
PROMPT = "propose-verify+backwards"


def styles_of(*sources):
    return Styles(solutions_by_style(sources))


@pytest.mark.parametrize(
    ("response", "style"),
    [
        (GUESSING, "propose-verify"),
        (BACKWARDS, "backwards"),
        (f"{GUESSING} {BACKWARDS}", "several"),
        ("(3 + 7) * 2", "answer-only"),
        ("So I add them, which is easy: 3 + 17.", "none"),
        ("", "none"),
    ],
)
def test_a_response_is_known_by_the_words_of_one_example(response, style):
    styles = styles_of("propose-verify", "backwards", "answer-only")
    assert styles.followed_by(response, "Make 20.") == style


def test_words_from_the_problem_and_examples_that_are_worded_alike_tell_nothing():
    assert styles_of("propose-verify", "backwards").followed_by(BACKWARDS, BACKWARDS) == "none"
    assert styles_of("propose-verify", "flawed", "backwards").alike == ["propose-verify", "flawed"]
    rows = [{"problem": "1?", "solution": text} for text in (GUESSING, BACKWARDS)]
    assert styles_of(str(write_lines("mine.jsonl", rows))).followed_by(BACKWARDS, "") == "mine 2"


def sampled(task, out, backwards):
    """Responses that work backwards with a chance that depends on the count of numbers."""

    def script(prompt, rng):
        numbers = prompt.rpartition("Combine the numbers")[2].partition(" into")[0].count(",") + 1
        return BACKWARDS if rng.random() < backwards[numbers] else GUESSING

    options = {"template": "qa", "example": PROMPT.split("+"), "problems": 24, "rollouts": 2}
    return Run(cuelab.evaluate(PromptedEngine(script), task, out=out, **options).run)


def as_training(run):
    """The first rollout of each problem is from step 0, and the second from step 1."""
    for record in run.records.values():
        record.checkpoint = record.sample
    run.write_table("steps", [{"step": 0}, {"step": 1}])
    return run


def followed(*seeds):
    """`seeds` has the chances after each training."""
    task = cuelab.load_task("countdown")
    task = replace(task, problems=task.problems[:24])
    before = sampled(task, "before", {3: 0, 4: 0})
    after = [sampled(task, f"after{n}", chances) for n, chances in enumerate(seeds)]
    results = {
        (task.name, "untrained", PROMPT): [planned_rollouts(before)[0]],
        (task.name, PROMPT, PROMPT): [planned_rollouts(run)[0] for run in after],
    }
    study = Study("prime", ["styles"], RunSettings(), identity_of())
    with study.open():
        following = follow_styles(
            study,
            PROMPT,
            styles_of(*PROMPT.split("+")),
            tasks=[task],
            trainings=list(map(as_training, after)),
            results=results,
            kind_of=kinds_by(None, task),
        )
        empty = {"cells": [], "contrasts": [], "curves": {}, "message": "", "notes": []}
        sizes = {"seeds": len(seeds), "problems": {task.name: 24}}
        result = Priming(model="m", **sizes, **empty, run=str(study.folder), styles=[following])
        return study.finish(result)


def test_a_style_that_training_picks_for_one_kind_of_problem(monkeypatch):
    result = followed({3: 0, 4: 1})
    [following] = result.styles
    assert {kind.label: kind.shares["backwards"] for kind in following.kinds} == {
        "countdown, 3 numbers": 0,
        "countdown, 4 numbers": 1,
    }
    share = following.kinds[1].problems / 24
    assert [(stage.label, stage.shares["backwards"]) for stage in following.stages] == [
        ("before training", 0),
        ("step 0", share),
        ("step 1", share),
        ("after training", share),
    ]
    assert f"{share:.0%} follow backwards, a change of +{100 * share:.1f}" in following.message

    def rule(opened, names):
        wanted = {"propose-verify": GUESSING, "backwards": BACKWARDS}
        texts = [wanted[name] for name in names if name in wanted]
        return mean(pages.written(rollout["text"]) in texts for rollout in opened.rollouts)

    monkeypatch.setitem(pages.RULES, "share of responses", rule)
    for style in following.stages[0].shares:
        monkeypatch.setitem(pages.RULES, style, lambda opened, _, s=style: rule(opened, [s]))
    monkeypatch.setattr("cuelab.report.views.priming._training_blocks", lambda *_: [])
    checked = pages.check_figures(pages.report_data(result.run))
    assert (checked["backwards"], checked["share of responses"]) == (6, 16)


def test_seeds_that_settle_on_different_styles_leave_it_open():
    [following] = followed({3: 0, 4: 0}, {3: 1, 4: 1}).styles
    after = following.stages[-1]
    assert (after.shares["backwards"], after.intervals["backwards"]) == (0.5, (0, 1))


def test_kinds_from_a_column():
    rows = [{"problem": f"{n}?", "answer": n, "level": n % 2} for n in range(30)]
    task = cuelab.load_task(write_lines("task.jsonl", rows))
    assert set(map(kinds_by("level", task), task.problems)) == {"0", "1"}
    with pytest.raises(CuelabError, match="Did you mean level"):
        kinds_by("levle", task)
    with pytest.raises(CuelabError, match="30 kinds"):
        kinds_by("answer", task)
