"""The routes that need only the prompt: no cue, the best cue, an instruction, and voting."""

from dataclasses import replace

from cuelab.runs import Run
from cuelab.studies.routes.context import Outcome, RouteContext, each, tokens_of, voted
from cuelab.studies.search.find import find_cue
from cuelab.text.escapes import pasteable

INSTRUCTION = "Think step by step."


def no_cue(context: RouteContext) -> Outcome:
    return each(*context.plain)


def majority(context: RouteContext) -> Outcome:
    return replace(voted(*context.plain), detail=f"of {context.rollouts}")


def instruction(context: RouteContext) -> Outcome:
    return replace(each(*context.answer_under(instruction=INSTRUCTION)), detail=INSTRUCTION)


def best_cue(context: RouteContext) -> Outcome:
    """The search's winner, confirmed or not, since the test problems now judge it."""
    if context.cue is not None:
        return replace(each(*context.answer_under(cue=context.cue)), detail=pasteable(context.cue))
    tuning = replace(context.task, problems=tuple(context.tuning))
    found = find_cue(context.engine, tuning, settings=context.study.inner_settings("cue-search"))
    cue = found.winner or ""
    return replace(
        each(*context.answer_under(cue=cue, cue_ids=tuple(found.winner_ids or ()))),
        tuning_tokens=tokens_of(Run(found.run)),
        detail=pasteable(cue) if cue else "none was found",
    )
