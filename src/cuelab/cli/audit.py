"""The steps of `cuelab audit`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

import cuelab
from cuelab.cli.command import command
from cuelab.cli.shared import (
    ENGINE,
    FIELDS,
    EngineOptions,
    LogOptions,
)
from cuelab.core.types import Result
from cuelab.report.audits import render_item


@command(cuelab.draw_audit)
def draw(
    *sources: str, out: Path | None = None, fields: LogOptions = FIELDS, **rest: Any
) -> Result:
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
    return cuelab.draw_audit(sources, out=out, **rest, **vars(fields))


def _ask(question: str, progress: str, item: Mapping[str, str]) -> str:
    console = Console(stderr=True)
    console.print(render_item(question, progress, item))
    try:
        return console.input("y yes, n no, u unsure, s skip, b back, q quit: ")
    except EOFError:
        return "q"


@command(cuelab.label_audit)
def label(audit: Path, /, *, rater: str = "human", sheet: bool = False) -> Result:
    """Label the sample yourself. Each answer is saved at once.

    Args:
        audit: The folder that `draw` made.
        rater: Your name, where several people label.
        sheet: Only write your CSV file, to fill in with a spreadsheet.
    """
    return cuelab.label_audit(audit, rater, None if sheet else _ask)


@command(cuelab.judge_audit)
def judge(
    audit: Path,
    judge: str,
    /,
    *,
    everything: Annotated[bool, Parameter(name="--all")] = False,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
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
    return cuelab.judge_audit(
        audit, judge, everything=everything, engine_options=backend.keywords(), **rest
    )


@command(cuelab.score_audit)
def score(
    audit: Path, /, *, human: tuple[str, ...] = (), between: tuple[str, str] | None = None
) -> Result:
    """Compare each judge's rates and trend with the people's.

    Args:
        audit: The audit's folder, or a table of item, group, stratum, stratum_size and raters.
        human: A table's column of a person's labels, if it is not called human. Repeatable.
        between: The two groups whose trend matters. By default, the first and the last.
    """
    return cuelab.score_audit(audit, humans=human, between=between)
