"""The commands that train, and that show what training changed."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import ArgumentCollection, Parameter, Token

import cuelab
from cuelab.cli.shared import (
    Columns,
    Cues,
    EngineOptions,
    Json,
    LogOptions,
    SamplingOptions,
    TaskOptions,
    show,
)
from cuelab.core.arguments import is_follower
from cuelab.evaluation.options import Options
from cuelab.studies.priming.run import PROMPTS, SEARCH
from cuelab.text.escapes import unescape
from cuelab.traces.responses import Fields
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
    cues = {name: tuple(map(unescape, getattr(recipe, name))) for name in ("cue", "watch")}
    return vars(recipe) | cues


def train(
    model: str,
    /,
    *,
    task: str | None = None,
    preset: Preset = None,
    sft: Path | None = None,
    corpus: str | None = None,
    columns: Columns | None = None,
    recipe: RecipeOptions = None,
    fields: LogOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
    """Train with GRPO, under a primed prompt or a cue, or fine-tune on traces.

    Args:
        model: A Hub name, a model folder, or an adapter to train further.
        task: A benchmark, word-problems, countdown, gym:NAME, a file, or module:Class.
        preset: A published recipe. Options that you give override it.
        sft: A run or log of traces to fine-tune on, in place of GRPO. --task is then the test.
        corpus: Documents to train on, token by token, in place of GRPO.
    """

    def work() -> Any:
        result = cuelab.train(
            model,
            (columns or Columns()).load_task(task) if task else None,
            sft=sft,
            corpus=corpus,
            fields=fields,
            engine_options=(backend or EngineOptions()).keywords(),
            **_settings(recipe),
        )
        return None if is_follower() else result

    show(work, as_json)


def export(
    model: str,
    /,
    *,
    source: TaskOptions,
    out: Path,
    trainer: Literal["trl", "verl"] = "trl",
    preset: Preset = None,
    template: str | None = None,
    example: tuple[str, ...] = (),
    system: str | None = None,
    cue: Cues = (),
    cued_share: float = 1.0,
    primed_share: float = 1.0,
    wrong_reward: float = 0.0,
    cut_off: Literal["zero", "grade"] = "zero",
    test_problems: int | None = None,
    as_json: Json = False,
) -> None:
    """Write primed or cued prompts and their reward function, for your own trainer.

    The prompt's options are those of `cuelab train`.

    Args:
        model: The model whose tokenizer and chat template the prompts are for.
        out: The folder to write.
        trainer: Whose layout to write.
    """

    def work() -> Any:
        return cuelab.export(
            cuelab.load_engine(model, engine="embedded"),
            source.load(),
            out,
            trainer=trainer,
            template=template,
            example=example,
            system=system,
            cue=[unescape(text) for text in cue],
            cued_share=cued_share,
            primed_share=primed_share,
            wrong_reward=wrong_reward,
            cut_off=cut_off,
            test_problems=test_problems,
        )

    show(work, as_json)


def behaviours(
    *sources: str,
    example: tuple[str, ...] = (),
    by: tuple[str, ...] = (),
    fields: LogOptions = None,
    as_json: Json = False,
) -> None:
    """Measure length, search depth, behaviours and copying, in runs and other tools' logs.

    Args:
        sources: Runs, log files, or folders or quoted patterns of logs.
        example: The worked examples that the prompt showed. A run knows its own.
        by: A column to group by, such as step. Repeatable.
    """
    named = asdict(fields or Fields())
    show(lambda: cuelab.measure_behaviours(sources, example=example, by=by, **named), as_json)


def prime(
    model: str,
    /,
    *,
    source: TaskOptions,
    prompt: tuple[str, ...] = PROMPTS,
    transfer: tuple[str, ...] = (),
    seeds: int = 1,
    test_rollouts: int = 4,
    instruction: Annotated[str, Parameter(show_default=False)] = SEARCH,
    preset: Preset = None,
    recipe: RecipeOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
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

    def work() -> Any:
        return cuelab.study_priming(
            model,
            source.load(),
            prompt,
            transfer=list(map(cuelab.load_task, transfer)),
            seeds=seeds,
            test_rollouts=test_rollouts,
            instruction=instruction,
            engine_options=(backend or EngineOptions()).keywords(),
            **_settings(recipe),
        )

    show(work, as_json)


def compare(
    base: str,
    tuned: str,
    /,
    *,
    source: TaskOptions,
    cue: Cues = (),
    cue_from: Path | None = None,
    problems: int = 100,
    rollouts: int = 4,
    opening_tokens: int = 2,
    positions: int = 256,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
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

    def work() -> Any:
        return cuelab.compare(
            base,
            tuned,
            source.load(),
            [unescape(text) for text in cue],
            cue_from=cue_from,
            problems=problems,
            rollouts=rollouts,
            opening_tokens=opening_tokens,
            positions=positions,
            engine_options=(backend or EngineOptions()).keywords(),
            **vars(options or Options()),
        )

    show(work, as_json)
