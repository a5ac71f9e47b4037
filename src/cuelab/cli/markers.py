"""The commands that measure markers."""

from typing import Annotated, Any

from cyclopts import Parameter

import cuelab
from cuelab.cli.command import command
from cuelab.cli.shared import (
    COLUMNS,
    ENGINE,
    FIELDS,
    SAMPLING,
    Columns,
    EngineOptions,
    LogOptions,
    SamplingOptions,
)
from cuelab.core.types import Result

Words = Annotated[tuple[str, ...], Parameter(name="--word")]


@command(cuelab.count_markers)
def markers(
    *sources: str,
    words: Words = (),
    by: tuple[str, ...] = (),
    fields: LogOptions = FIELDS,
    **rest: Any,
) -> Result:
    """Count "wait" and the other revision markers, in runs and in other tools' logs.

    Args:
        sources: Runs, log files, or folders or quoted patterns of logs.
        words: A word or phrase to count, in place of the lexicon. Repeatable.
        tokenizer: The model's Hub name or folder, to count the tokens of a log.
        by: A column to group by, such as step. Repeatable.
        threshold: The rate per 1,000 tokens from which a marker is present.
    """
    return cuelab.count_markers(sources, words, by=by, **rest, **vars(fields))


@command(cuelab.trace_lineage)
def lineage(
    *stages: str,
    task: tuple[str, ...] = (),
    words: Words = ("wait",),
    encoder: str | None = None,
    columns: Columns = COLUMNS,
    fields: LogOptions = FIELDS,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    """Find where along a model's stages a marker arrived, and what RL did to it.

    Args:
        stages: NAME=SOURCE, in order. A source is a run, a log, or MODEL[@REVISION] to sample.
            Repeat a name to give its stage several runs or logs.
        task: A benchmark or file to sample the models on. Repeatable.
        words: The marker (wait). Several are counted together, and "any" is the lexicon.
        rl_from: The stage at which RL began. By default it is the one before the first that is
            named like rl or grpo, or else the first.
        seeds: Decoding seeds for each model.
        problems: Use a fixed random subset of each task.
        rollouts: Rollouts of each problem (4 on a CPU, else 16).
        tokenizer: The model's Hub name or folder, to count the tokens of logs.
        by: The logs' column that names the benchmark.
        threshold: The rate per 1,000 tokens from which a marker is present.
        encoder: The model whose hidden states measure drift. By default, that of --rl-from.
        occurrences: Most occurrences of each stage to encode; 0 leaves drift out.
    """
    return cuelab.trace_lineage(
        stages,
        list(map(columns.load_task, task)),
        words=words,
        encoder=encoder,
        fields=fields,
        engine_options=backend.keywords(),
        **rest,
        **vars(options),
    )


@command(cuelab.probe)
def probe(
    *models: str,
    task: str | None = None,
    traces: str | None = None,
    words: Words = (),
    columns: Columns = COLUMNS,
    fields: LogOptions = FIELDS,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    """Test whether markers follow an arithmetic error put into a right trace.

    Args:
        models: One or more checkpoints in order, each [NAME=]MODEL[@REVISION].
        task: The benchmark or file whose problems each model solves.
        traces: A run or log of right traces, to use in place of the model's own.
        words: A marker to score, in place of the lexicon. Repeatable.
        problems: Most problems.
        attempts: Tries at each problem, to get a right trace.
        rollouts: Continuations of each copy.
        min_sentences: The shortest trace to use.
        continuation_tokens: Most tokens in a continuation, which stops after two sentences.
    """
    return cuelab.probe(
        models,
        columns.load_task(task) if task else None,
        traces=traces,
        words=words,
        fields=fields,
        engine_options=backend.keywords(),
        **rest,
        **vars(options),
    )
