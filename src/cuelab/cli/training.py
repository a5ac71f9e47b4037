"""The commands that train, and that show what training changed."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import ArgumentCollection, Parameter, Token

import cuelab
from cuelab.cli.command import command
from cuelab.cli.shared import (
    COLUMNS,
    ENGINE,
    FIELDS,
    SAMPLING,
    Columns,
    Cues,
    EngineOptions,
    LogOptions,
    SamplingOptions,
    TaskOptions,
    unescaped,
)
from cuelab.core.arguments import is_follower
from cuelab.core.types import Result
from cuelab.studies.priming.run import PROMPTS, SEARCH
from cuelab.training.recipe import PRESETS, Recipe

RecipeOptions = Annotated[Recipe | None, Parameter(name="*", group="Prompt, sampling and training")]
Preset = Literal["cues", "priming", "random-rewards"] | None


def fill_preset(_: Any, __: Any, arguments: ArgumentCollection) -> None:
    """A preset gives its values to the options that were not typed."""
    by_name = {argument.name: argument for argument in arguments}
    chosen = by_name["--preset"].tokens if "--preset" in by_name else ()
    for name, value in PRESETS.get(chosen[-1].value, {}).items() if chosen else ():
        argument = by_name.get("--" + name.replace("_", "-"))
        if argument is not None and not argument.tokens:
            argument.append(Token(keyword=argument.name, value=str(value), source="--preset"))


def _settings(recipe: Recipe | None) -> dict[str, Any]:
    recipe = recipe or Recipe()
    cues = {name: unescaped(getattr(recipe, name)) for name in ("cue", "watch")}
    return vars(recipe) | cues


@command(cuelab.train)
def train(
    model: str,
    /,
    *,
    task: str | None = None,
    preset: Preset = None,
    sft: Path | None = None,
    corpus: str | None = None,
    columns: Columns = COLUMNS,
    recipe: RecipeOptions = None,
    fields: LogOptions = FIELDS,
    backend: EngineOptions = ENGINE,
) -> Result | None:
    """Train with GRPO, under a primed prompt or a cue, or fine-tune on traces.

    Args:
        model: A Hub name, a model folder, or an adapter to train further.
        task: A benchmark, word-problems, countdown, gym:NAME, a file, or module:Class.
        preset: A published recipe. Options that you give override it.
        sft: A run or log of traces to fine-tune on, in place of GRPO. --task is then the test.
        corpus: Documents to train on, token by token, in place of GRPO.
    """
    result = cuelab.train(
        model,
        columns.load_task(task) if task else None,
        sft=sft,
        corpus=corpus,
        fields=fields,
        engine_options=backend.keywords(),
        **_settings(recipe),
    )
    return None if is_follower() else result


@command(Recipe)
def export(
    model: str,
    /,
    *,
    source: TaskOptions,
    out: Path,
    trainer: Literal["trl", "verl"] = "trl",
    preset: Preset = None,
    example: tuple[str, ...] = (),
    cue: Cues = (),
    cut_off: Literal["zero", "grade"] = "zero",
    **rest: Any,
) -> Result:
    """Write primed or cued prompts and their reward function, for your own trainer.

    Args:
        model: The model whose tokenizer and chat template the prompts are for.
        out: The folder to write.
        trainer: Whose layout to write.
        preset: A published recipe. Options that you give override it.
        template: As for `cuelab train`: rlzero, boxed, qa, few-shot, chat, code, or a file.
        example: Worked examples to show first, by name or file. Repeatable.
        system: The system message, with --template chat.
        cue: An opening to force. With several, each problem gets one at random.
        cued_share: The share of problems that get a cue.
        primed_share: The share of problems whose prompt has the examples.
        wrong_reward: For an answer that is well formed but wrong.
        cut_off: A response at the cap scores 0, or is graded as if it had ended.
        test_problems: Problems held out (a tenth of the task, at most 100).
    """
    rest |= {"example": example, "cue": unescaped(cue), "cut_off": cut_off}
    return cuelab.export(model, source.load(), out, trainer=trainer, **rest)


@command(cuelab.measure_behaviours)
def behaviours(
    *sources: str,
    example: tuple[str, ...] = (),
    by: tuple[str, ...] = (),
    fields: LogOptions = FIELDS,
) -> Result:
    """Measure length, search depth, behaviours and copying, in runs and other tools' logs.

    Args:
        sources: Runs, log files, or folders or quoted patterns of logs.
        example: The worked examples that the prompt showed. A run knows its own.
        by: A column to group by, such as step. Repeatable.
    """
    return cuelab.measure_behaviours(sources, example=example, by=by, **vars(fields))


@command(cuelab.study_priming)
def prime(
    model: str,
    /,
    *,
    source: TaskOptions,
    prompt: tuple[str, ...] = PROMPTS,
    transfer: tuple[str, ...] = (),
    instruction: Annotated[str, Parameter(show_default=False)] = SEARCH,
    preset: Preset = None,
    recipe: RecipeOptions = None,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    """Train under several prompts, and test every result under every prompt.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        prompt: zero-shot, instruction, or examples joined by +: propose-verify, answer-only,
            backwards, flawed, or a file. Repeatable.
        transfer: Another task to test on. Repeatable.
        seeds: Times to repeat each training.
        test_rollouts: Rollouts of each test problem.
        instruction: What the instruction prompt adds to the system message.
        preset: A published recipe. Options that you give override it.
    """
    return cuelab.study_priming(
        model,
        source.load(),
        prompt,
        transfer=list(map(cuelab.load_task, transfer)),
        instruction=instruction,
        engine_options=backend.keywords(),
        **rest,
        **_settings(recipe),
    )


@command(cuelab.compare)
def compare(
    base: str,
    tuned: str,
    /,
    *,
    source: TaskOptions,
    cue: Cues = (),
    cue_from: Path | None = None,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    r"""Show what training changed, and how much of its gain a cue gets from the base model.

    Args:
        base: The model before training, as MODEL[@REVISION].
        tuned: The model or adapter after it.
        cue: A cue to try; \n is a newline. Repeatable. By default, the openings that gained most.
        cue_from: A search's folder, whose winner and prompt to use.
        problems: Problems to compare on.
        rollouts: Rollouts of each problem, which is also the k of pass@k.
        opening_tokens: The length of the opening that is swapped.
        positions: How far into each response the predictions are compared.
    """
    rest |= vars(options) | {"cue_from": cue_from, "engine_options": backend.keywords()}
    return cuelab.compare(base, tuned, source.load(), unescaped(cue), **rest)
