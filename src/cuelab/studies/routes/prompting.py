"""The routes that need only the prompt: no cue, the best cue, an instruction, and voting."""

from dataclasses import replace

from cuelab.core.types import Cue
from cuelab.runs import Run
from cuelab.studies.routes.course import Course, Outcome, each, tokens_in, voted
from cuelab.studies.search.find import find_cue
from cuelab.text.escapes import pasteable

INSTRUCTION = "Think step by step."


def no_cue(course: Course) -> Outcome:
    return each(*course.plain)


def majority(course: Course) -> Outcome:
    return replace(voted(*course.plain), detail=f"of {course.rollouts}")


def instruction(course: Course) -> Outcome:
    text = course.template.text.replace("{problem}", f"{{problem}}\n{INSTRUCTION}")
    if course.template.name == "code":
        text = f"# {INSTRUCTION}\n{{problem}}"
    with course.sampler("instruction", template=replace(course.template, text=text)) as sampler:
        return course.answer(sampler)


def best_cue(course: Course) -> Outcome:
    """The search's winner, confirmed or not, since the test problems now judge it."""
    spent, found = 0, None
    if course.cue is None:
        tuning = replace(course.task, problems=tuple(course.tuning))
        options = vars(replace(course.options, out=course.folder("cue-search")))
        found = find_cue(course.engine, tuning, **options)
        spent = tokens_in(Run(found.run))
    with course.sampler("cue") as sampler:
        cue = (
            Cue(found.winner or "", tuple(found.winner_ids or ()))
            if found
            else sampler.prompter.condition(course.cue or "").cue
        )
        detail = pasteable(cue.text) if cue.text else "none was found"
        return replace(course.answer(sampler, cue), tuning_tokens=spent, detail=detail)
