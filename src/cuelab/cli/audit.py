"""The steps of `cuelab audit`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

import cuelab
from cuelab.cli.shared import EngineOptions, Json, LogOptions, show
from cuelab.report.audits import render_item
from cuelab.traces.responses import Fields


def draw(
    *sources: str,
    question: str = "revision",
    precision: float | None = None,
    size: int | None = None,
    by: str | None = None,
    seed: int = 0,
    out: Path | None = None,
    fields: LogOptions = None,
    as_json: Json = False,
) -> None:
    """Draw a blind stratified sample of sentences.

    Args:
        sources: The groups to compare, in order, each [NAME=]RUN or [NAME=]LOG.
        question: revision, verification, backtracking, subgoals, backward-chaining, depth, or a
            yes-or-no question of your own about a sentence.
        precision: How far a group's 95% interval may reach either way (0.1).
        size: Items for each group, in place of --precision.
        by: A column whose values are the groups, such as step.
        seed: Sets the sample.
        out: The audit's folder. The default is under ./runs.
    """

    def work() -> Any:
        return cuelab.draw_audit(
            sources,
            question=question,
            precision=precision,
            size=size,
            by=by,
            seed=seed,
            out=out,
            **asdict(fields or Fields()),
        )

    show(work, as_json)


def _ask(question: str, progress: str, item: Mapping[str, str]) -> str:
    console = Console(stderr=True)
    console.print(render_item(question, progress, item))
    try:
        return console.input("y yes, n no, u unsure, s skip, b back, q quit: ")
    except EOFError:
        return "q"


def label(
    audit: Path, /, *, rater: str = "human", sheet: bool = False, as_json: Json = False
) -> None:
    """Label the sample yourself. Each answer is saved at once.

    Args:
        audit: The folder that `draw` made.
        rater: Your name, where several people label.
        sheet: Only write your CSV file, to fill in with a spreadsheet.
    """
    show(lambda: cuelab.label_audit(audit, rater, None if sheet else _ask), as_json)


def judge(
    audit: Path,
    judge: str,
    /,
    *,
    name: str | None = None,
    question: str | None = None,
    extra: int = 0,
    everything: Annotated[bool, Parameter(name="--all")] = False,
    max_tokens: int = 512,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
    """Have a model, a chat endpoint or a rule label the sample.

    Args:
        audit: The folder that `draw` made.
        judge: A model, a chat endpoint's URL, rule, markers, or regex:PATTERN.
        name: What to call this judge.
        question: Your own yes-or-no wording, in place of the audit's question.
        extra: Also label about this many random sentences of each group, for a corrected rate.
        everything: Also label every sentence of the sources.
        max_tokens: Most tokens in a reply.
    """

    def work() -> Any:
        return cuelab.judge_audit(
            audit,
            judge,
            name=name,
            question=question,
            extra=extra,
            everything=everything,
            max_tokens=max_tokens,
            engine_options=(backend or EngineOptions()).keywords(),
        )

    show(work, as_json)


def score(
    audit: Path,
    /,
    *,
    human: tuple[str, ...] = (),
    between: tuple[str, str] | None = None,
    as_json: Json = False,
) -> None:
    """Compare each judge's rates and trend with the people's.

    Args:
        audit: The audit's folder, or a table of item, group, stratum, stratum_size and raters.
        human: A table's column of a person's labels, if it is not called human. Repeatable.
        between: The two groups whose trend matters. By default, the first and the last.
    """
    show(lambda: cuelab.score_audit(audit, humans=human, between=between), as_json)
