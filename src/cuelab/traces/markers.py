"""`cuelab markers`: how often runs and logs use each revision marker, and in what form.

Each source is tallied in one pass, and then measured as a whole and in each group of `--by`. The
result also says which fields were read, so that the user can check that they are the right ones.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Unpack

import numpy as np

from cuelab.core.arguments import listed
from cuelab.core.errors import require_between
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.text.counting import TokenCounter, load_counter
from cuelab.text.lexicon import ANY, Marker, choose_markers
from cuelab.traces.responses import FieldOptions, Fields, Source, in_group_order
from cuelab.traces.run_source import RunSource
from cuelab.traces.sources import open_sources
from cuelab.traces.tally import UNKNOWN, Tally, tally
from cuelab.traces.usage import THRESHOLD, Usage, cautions, measure


@dataclass(frozen=True)
class GroupUsage(Usage):
    """The usage in one group. `group` has its value in each column of --by."""

    group: dict[str, str]


@dataclass(frozen=True)
class SourceUsage(Usage):
    """The usage in a whole run or log, and where its text, tokens and grades were read."""

    source: str
    fields: list[str]
    tokens_from: str | None
    correct_from: str | None
    groups: list[GroupUsage]
    notes: list[str]


@dataclass(frozen=True)
class Markers(Result):
    """The usage in each source. A marker is present above `threshold` per 1,000 tokens."""

    threshold: float
    sources: list[SourceUsage]


def _note_missing_tokens(source: Source, counts: Tally) -> None:
    missing = int((counts.tokens == UNKNOWN).sum())
    if not missing:
        return
    which = "the responses"
    if missing < len(counts.tokens):
        which = f"{missing:,} responses"
    source.tokens_from = None
    source.notes.append(
        f"No tokenizer is known, and {which} have no token count, so there are no rates. "
        "Name the model with --tokenizer."
    )


def _note_missing_grades(source: Source, counts: Tally) -> None:
    graded = int((counts.correct != UNKNOWN).sum())
    if 0 < graded < len(counts.correct):
        source.notes.append(
            f"Only {graded:,} of {len(counts.correct):,} responses are graded, and the accuracy "
            "is theirs."
        )


def read_source(
    source: Source, markers: tuple[Marker, ...], counter: TokenCounter | None, tokenizer: str | None
) -> Tally:
    """Tally a source, and add to its notes what it lacks. `tokenizer` names the `counter`.

    A run's own token ids are always used. A log's stored counts are used if there is no counter.
    """
    if isinstance(source, RunSource):
        counter = None
    counts = tally(source, markers, counter)
    if counter:
        source.tokens_from = f"the tokenizer {tokenizer}"
    else:
        _note_missing_tokens(source, counts)
    if source.correct_from is None:
        return replace(counts, correct=np.full_like(counts.correct, UNKNOWN))
    _note_missing_grades(source, counts)
    return counts


def _group_usages(counts: Tally, columns: list[str], threshold: float) -> list[GroupUsage]:
    if not columns:
        return []
    parts = counts.by_group()
    usages = []
    for name in in_group_order(parts):
        usage = measure(parts[name], threshold, examples=False)
        usages.append(GroupUsage(**vars(usage), group=dict(zip(columns, name, strict=True))))
    return usages


def _source_usage(
    source: Source, counts: Tally, columns: list[str], threshold: float
) -> SourceUsage:
    usage = measure(counts, threshold)
    notes = list(source.notes)
    if usage.problems == 1 and usage.tokens:
        notes.append("With one problem there is only the Poisson interval, which is narrow.")
    for name, use in usage.markers.items():
        if name != ANY:
            notes.extend(cautions(name, use))
    return SourceUsage(
        **vars(usage),
        source=source.name,
        fields=source.text_from,
        tokens_from=source.tokens_from,
        correct_from=source.correct_from,
        groups=_group_usages(counts, columns, threshold),
        notes=notes,
    )


@public(Fields)
def count_markers(
    sources: Annotated[PathLike | Sequence[PathLike], Option(several=True)],
    words: Annotated[str | Sequence[str], Option("--word")] = (),
    *,
    tokenizer: str | None = None,
    by: str | Sequence[str] = (),
    threshold: float = THRESHOLD,
    **fields: Unpack[FieldOptions],
) -> Markers:
    """Count "wait" and the other revision markers, in runs and in other tools' logs.

    Args:
        sources: Runs, log files, or folders or quoted patterns of logs.
        words: A word or phrase to count, in place of the built-in list of markers. Repeatable.
        tokenizer: The model's Hub name or folder, to count the tokens of a log.
        by: A column to group by, such as step. Repeatable.
        threshold: A marker counts as present from this rate per 1,000 tokens.
    """
    require_between("--threshold", threshold, 0, 1000, above=True)
    columns = listed(by)
    markers = choose_markers(words)
    opened = open_sources(sources, Fields(**fields), columns)
    counter = None
    if tokenizer:
        counter = load_counter(os.fspath(tokenizer))

    usages = []
    for source in opened:
        counts = read_source(source, markers, counter, tokenizer)
        usages.append(_source_usage(source, counts, columns, threshold))
    return Markers(threshold=threshold, sources=usages)
