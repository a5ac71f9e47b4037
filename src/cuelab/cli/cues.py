"""The commands that find and score cues."""

from pathlib import Path
from typing import Any

import cuelab
from cuelab.cli.command import command
from cuelab.cli.shared import (
    ENGINE,
    SAMPLING,
    Cues,
    EngineOptions,
    SamplingOptions,
    TaskOptions,
    unescaped,
)
from cuelab.core.types import Result


@command(cuelab.find_cue)
def search(
    model: str,
    /,
    *,
    source: TaskOptions,
    cue: Cues = (),
    no_known: bool = False,
    confirm_task: str | None = None,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    r"""Find a model's cue, and confirm its gain on problems that the search never saw.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        cue: A candidate of your own; \n is a newline. Repeatable.
        problems: Problems to race the candidates on (30).
        rollouts: Most rollouts of each candidate on each problem.
        nominees: How many of the model's own likely openings to race.
        no_known: Leave out the published cues.
        select: By the agreement of answers, which needs no labels, or by accuracy.
        thorough: Keep close candidates in the race for longer, at about twice the cost.
        exhaustive: Run the published procedure: every candidate gets every rollout.
        confirm_task: Confirm on this task, not on the rest of --task.
        confirm_size: Most rollouts of the winner in the confirmation (problems times rollouts).
        min_gain: Stop confirming once a gain of this size is ruled out; 0.1 is ten points.
    """
    task, other = source.load(), cuelab.load_task(confirm_task) if confirm_task else None
    rest |= vars(options) | {"known": not no_known, "confirm_task": other}
    return cuelab.find_cue(backend.load(model), task, unescaped(cue), **rest)


@command(cuelab.evaluate)
def eval(
    model: str,
    /,
    *,
    source: TaskOptions,
    cue: Cues = (),
    cue_from: Path | None = None,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    r"""Score cues side by side with no cue.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        cue: An opening to force; \n is a newline. Repeatable.
        cue_from: A search's folder. Adds its winner and leaves out the problems that chose it.
        problems: Use a fixed random subset of this size, not the whole task.
        rollouts: Rollouts of each problem under each cue (4 on a CPU, else 16).
        shard: I/N does one of N parts, for `cuelab merge` to join.
    """
    task, engine = source.load(), backend.load(model)
    return cuelab.evaluate(engine, task, unescaped(cue), cue_from=cue_from, **rest, **vars(options))


@command(cuelab.grade_file)
def grade(file: Path, /, **rest: Any) -> Result:
    """Grade a file of responses from any source.

    Args:
        file: A table with `response` and `answer` (for Countdown, `numbers` and `target`).
        grader: math, choice, countdown or code. By default the columns decide.
        response_column: The column of responses, or of lists of them.
        answer_column: The column of reference answers.
        lenient: Grade a response that states no answer on its last number.
    """
    return cuelab.grade_file(file, **rest)


@command(cuelab.merge)
def merge(*shards: Path, out: Path) -> Result:
    """Join the shards of an evaluation into one run, and score it.

    Args:
        shards: The folders that `cuelab eval --shard` wrote.
        out: The folder of the joined run.
    """
    return cuelab.merge(shards, out)
