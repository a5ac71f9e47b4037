"""The commands that measure markers."""

from dataclasses import asdict
from typing import Annotated, Any

from cyclopts import Parameter

import cuelab
from cuelab.cli.shared import Columns, EngineOptions, Json, LogOptions, SamplingOptions, show
from cuelab.evaluation.options import Options
from cuelab.traces.responses import Fields
from cuelab.traces.usage import THRESHOLD

Words = Annotated[tuple[str, ...], Parameter(name="--word", show_default=False)]


def markers(
    *sources: str,
    words: Words = (),
    tokenizer: str | None = None,
    by: tuple[str, ...] = (),
    threshold: float = THRESHOLD,
    fields: LogOptions = None,
    as_json: Json = False,
) -> None:
    """Count "wait" and the other revision markers, in runs and in other tools' logs.

    Args:
        sources: Runs, log files, or folders or quoted patterns of logs.
        words: A word or phrase to count, in place of the lexicon. Repeatable.
        tokenizer: The model's Hub name or folder, to count the tokens of a log.
        by: A column to group by, such as step. Repeatable.
        threshold: The rate per 1,000 tokens from which a marker is present.
    """

    def work() -> Any:
        named = asdict(fields or Fields())
        return cuelab.count_markers(
            sources, words, tokenizer=tokenizer, by=by, threshold=threshold, **named
        )

    show(work, as_json)


def lineage(
    *stages: str,
    task: tuple[str, ...] = (),
    words: Words = ("wait",),
    rl_from: str | None = None,
    seeds: int = 1,
    problems: int | None = None,
    rollouts: int | None = None,
    tokenizer: str | None = None,
    by: str | None = None,
    threshold: float = THRESHOLD,
    encoder: str | None = None,
    occurrences: int = 500,
    columns: Columns | None = None,
    fields: LogOptions = None,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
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

    def work() -> Any:
        return cuelab.trace_lineage(
            stages,
            [(columns or Columns()).load_task(name) for name in task],
            words=words,
            rl_from=rl_from,
            seeds=seeds,
            problems=problems,
            rollouts=rollouts,
            tokenizer=tokenizer,
            by=by,
            threshold=threshold,
            encoder=encoder,
            occurrences=occurrences,
            fields=fields,
            engine_options=(backend or EngineOptions()).keywords(),
            **vars(options or Options()),
        )

    show(work, as_json)


def probe(
    *models: str,
    task: str | None = None,
    traces: str | None = None,
    words: Words = (),
    problems: int = 300,
    attempts: int = 4,
    rollouts: int = 4,
    min_sentences: int = 6,
    continuation_tokens: int = 300,
    columns: Columns | None = None,
    fields: LogOptions = None,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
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

    def work() -> Any:
        return cuelab.probe(
            models,
            (columns or Columns()).load_task(task) if task else None,
            traces=traces,
            words=words,
            problems=problems,
            attempts=attempts,
            rollouts=rollouts,
            min_sentences=min_sentences,
            continuation_tokens=continuation_tokens,
            fields=fields,
            engine_options=(backend or EngineOptions()).keywords(),
            **vars(options or Options()),
        )

    show(work, as_json)
