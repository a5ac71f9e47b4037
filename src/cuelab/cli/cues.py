"""The commands that find and score cues."""

from pathlib import Path
from typing import Any, Literal

import cuelab
from cuelab.cli.shared import Cues, EngineOptions, Json, SamplingOptions, TaskOptions, show
from cuelab.evaluation.options import Options
from cuelab.text.escapes import unescape


def search(
    model: str,
    /,
    *,
    source: TaskOptions,
    cue: Cues = (),
    problems: int | None = None,
    rollouts: int = 16,
    nominees: int = 20,
    no_known: bool = False,
    select: Literal["entropy", "accuracy"] = "entropy",
    thorough: bool = False,
    exhaustive: bool = False,
    confirm_task: str | None = None,
    confirm_size: int | None = None,
    min_gain: float = 0.1,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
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

    def work() -> Any:
        task, other = source.load(), cuelab.load_task(confirm_task) if confirm_task else None
        return cuelab.find_cue(
            (backend or EngineOptions()).load(model),
            task,
            [unescape(text) for text in cue],
            problems=problems,
            rollouts=rollouts,
            nominees=nominees,
            known=not no_known,
            select=select,
            thorough=thorough,
            exhaustive=exhaustive,
            confirm_task=other,
            confirm_size=confirm_size,
            min_gain=min_gain,
            **vars(options or Options()),
        )

    show(work, as_json)


def evaluate(
    model: str,
    /,
    *,
    source: TaskOptions,
    cue: Cues = (),
    cue_from: Path | None = None,
    problems: int | None = None,
    rollouts: int | None = None,
    shard: str | None = None,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
    r"""Score cues side by side with no cue.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        cue: An opening to force; \n is a newline. Repeatable.
        cue_from: A search's folder. Adds its winner and leaves out the problems that chose it.
        problems: Use a fixed random subset of this size, not the whole task.
        rollouts: Rollouts of each problem under each cue (4 on a CPU, else 16).
        shard: I/N does one of N parts, for `cuelab merge` to join.
    """

    def work() -> Any:
        task = source.load()
        return cuelab.evaluate(
            (backend or EngineOptions()).load(model),
            task,
            [unescape(text) for text in cue],
            problems=problems,
            rollouts=rollouts,
            cue_from=cue_from,
            shard=shard,
            **vars(options or Options()),
        )

    show(work, as_json)


def grade(
    file: Path,
    /,
    *,
    grader: str | None = None,
    response_column: str | None = None,
    answer_column: str | None = None,
    lenient: bool = False,
    as_json: Json = False,
) -> None:
    """Grade a file of responses from any source.

    Args:
        file: A table with `response` and `answer` (for Countdown, `numbers` and `target`).
        grader: math, choice, countdown or code. By default the columns decide.
        response_column: The column of responses, or of lists of them.
        answer_column: The column of reference answers.
        lenient: Grade a response that states no answer on its last number.
    """
    columns = {"response_column": response_column, "answer_column": answer_column}
    show(lambda: cuelab.grade_file(file, grader, lenient=lenient, **columns), as_json)


def merge(*shards: Path, out: Path, as_json: Json = False) -> None:
    """Join the shards of an evaluation into one run, and score it.

    Args:
        shards: The folders that `cuelab eval --shard` wrote.
        out: The folder of the joined run.
    """
    show(lambda: cuelab.merge(shards, out), as_json)
