"""`cuelab show`: the prompt exactly as the model gets it, with no weights loaded."""

import os
from dataclasses import dataclass, replace
from typing import Any, Unpack

from cuelab.core.conditions import Condition
from cuelab.core.errors import require_count
from cuelab.core.settings import public
from cuelab.core.types import Result
from cuelab.core.wording import counted
from cuelab.engines.load import EngineSettings, Model, open_model, split_revision
from cuelab.engines.source import find_model
from cuelab.engines.thinking import WAIT
from cuelab.evaluation.condition_files import Conditions
from cuelab.evaluation.evaluate import (
    Bans,
    Cues,
    Instructions,
    ThinkBudgets,
    ThinkLongers,
    asked_conditions,
    experiment_after,
    plan_evaluation,
)
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.io.files import PathLike
from cuelab.tasks.templates import thinking_under
from cuelab.text.ban import BannedPhrases
from cuelab.text.escapes import pasteable
from cuelab.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ShownPrompt:
    """One problem under one condition. `prompt` is `token_ids` decoded, cue included.

    A service that takes only text gets no ids.
    """

    condition: str
    prompt: str
    token_ids: list[int]
    reference: str | None
    stop: list[str]
    answers: str  # stated or lenient
    controls: list[str]  # what happens while the response is sampled, in words


@dataclass(frozen=True, kw_only=True)
class Shown(Result):
    """What an evaluation with the same options would give the model."""

    model: str
    task: str
    problems: int
    grader: str
    labels: list[str]
    template: str
    prompts: list[ShownPrompt]
    notes: list[str]


def without_weights(model: Model, settings: EngineSettings) -> Any:
    """A stand-in for an engine, with its `info` and `tokenizer`. A server is asked for them."""
    if not isinstance(model, str | os.PathLike) or "://" in settings.names[0]:
        return open_model(model, settings)
    name, settings = split_revision(model, settings)
    adapter = os.fspath(settings.adapter) if settings.adapter else None
    source = find_model(name, adapter, settings.revision)
    return replace(source, info=replace(source.info, bans=True))  # it samples nothing


def _controls(condition: Condition, tokenizer: Tokenizer) -> list[str]:
    controls = []
    if condition.ban:
        phrases = BannedPhrases(condition.ban).phrases
        controls.append(f"The response never holds: {', '.join(phrases)}.")
    if condition.think_longer:
        times = counted(condition.think_longer, "time")
        controls.append(f'The end of the thinking is replaced with "{WAIT}", up to {times}.')
    if condition.think_budget is not None:
        tokens = counted(condition.think_budget, "token")
        closing = thinking_under(condition, tokenizer).closing
        how = f"with {pasteable(closing)}" if closing else "in the format that opened it"
        controls.append(f"After {tokens}, the thinking is closed {how}.")
    return controls


@public(RunSettings, EngineSettings)
def show(
    model: Model,
    task: TaskArgument,
    cues: Cues = (),
    *,
    instruction: Instructions = (),
    ban: Bans = (),
    think_budget: ThinkBudgets = (),
    think_longer: ThinkLongers = (),
    conditions: Conditions = (),
    cue_from: PathLike | None = None,
    problems: int = 1,
    **options: Unpack[RunOptions],
) -> Shown:
    r"""Print the prompt exactly as the model gets it, with the reference and the grader.

    Args:
        model: A Hub name, a model folder or an adapter folder. Its weights are not loaded.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        cues: An opening to force; \n is a newline. Repeatable.
        instruction: A line to add after the problem. Repeatable.
        ban: Words that may never appear, with commas between them, or `markers`. Repeatable.
        think_budget: Close the thinking after this many tokens, and let it answer. Repeatable.
        think_longer: Replace the end of the thinking with "Wait", up to this often. Repeatable.
        conditions: A JSON, YAML or TOML file of further conditions. Repeatable.
        cue_from: A search's folder, whose winner to show.
        problems: How many of the task's first problems to show.
    """
    require_count("--problems", problems)
    loaded = load_task(task)
    asked = asked_conditions(
        cues, instruction, conditions, ban=ban, think_budget=think_budget, think_longer=think_longer
    )
    engine = without_weights(model, EngineSettings.take(options))
    experiment, handed_on = experiment_after(cue_from, engine, loaded, RunSettings.take(options))
    plan = plan_evaluation(experiment, [*handed_on, *asked], rollouts=1)
    available = {problem.id for problem in plan.problems}
    prompts = []
    for problem in [p for p in experiment.task.problems if p.id in available][:problems]:
        reference = problem.data["test"] if loaded.kind == "code" else problem.answer
        for condition in plan.conditions:
            ids = experiment.prompter.ids(problem, condition)
            template = condition.loaded_template
            shown = ShownPrompt(
                condition=condition.name,
                prompt=engine.tokenizer.decode(ids),
                token_ids=[] if engine.tokenizer.is_text else list(ids),
                reference=reference or None,
                stop=list(template.stop),
                answers="lenient" if template.extraction.lenient else "stated",
                controls=_controls(condition, engine.tokenizer),
            )
            prompts.append(shown)
    return Shown(
        model=engine.info.model,
        task=loaded.name,
        problems=len(plan.problems),
        grader="decided by the responses" if loaded.kind_is_open else loaded.kind,
        labels=list(getattr(loaded.grader, "labels", ())),
        template=experiment.baseline.loaded_template.name,
        prompts=prompts,
        notes=plan.stored().notes,
    )
