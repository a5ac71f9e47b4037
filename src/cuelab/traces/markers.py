"""`cuelab markers`: rates and forms in runs and logs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Unpack

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.io.stores import natural_order
from cuelab.text.counting import TokenCounter, load_counter
from cuelab.text.lexicon import ANY, Marker, choose_markers
from cuelab.traces.responses import FieldOptions, Fields, Source
from cuelab.traces.run_source import RunSource
from cuelab.traces.sources import open_source
from cuelab.traces.tally import Tally, tally
from cuelab.traces.usage import THRESHOLD, Usage, cautions, measure


@dataclass(frozen=True)
class GroupUsage(Usage):
    group: dict[str, str]  # by column


@dataclass(frozen=True)
class SourceUsage(Usage):
    source: str
    fields: list[str]
    tokens_from: str | None
    correct_from: str | None
    groups: list[GroupUsage]
    notes: list[str]


@dataclass(frozen=True)
class Markers(Result):
    threshold: float
    sources: list[SourceUsage]


def read_source(
    source: Source, markers: tuple[Marker, ...], counter: TokenCounter | None, tokenizer: str | None
) -> Tally:
    """A run's own token ids are always used; a log's stored counts where there is no tokenizer."""
    counter = None if isinstance(source, RunSource) else counter
    counted = tally(source, markers, counter)
    if counter:
        source.tokens_from = f"the tokenizer {tokenizer}"
    elif lacking := int((counted.tokens < 0).sum()):
        some = lacking < len(counted.tokens)
        source.tokens_from = None
        source.notes.append(
            f"No tokenizer is known, and {f'{lacking:,} responses' if some else 'the responses'} "
            "have no token count, so there are no rates. Name the model with --tokenizer."
        )
    if source.correct_from is None:
        counted = replace(counted, correct=counted.correct * 0 - 1)
    elif 0 < (graded := int((counted.correct >= 0).sum())) < len(counted.correct):
        source.notes.append(
            f"Only {graded:,} of {len(counted.correct):,} responses are graded, and the accuracy "
            "is theirs."
        )
    return counted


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
        words: A word or phrase to count, in place of the lexicon. Repeatable.
        tokenizer: The model's Hub name or folder, to count the tokens of a log.
        by: A column to group by, such as step. Repeatable.
        threshold: The rate per 1,000 tokens from which a marker is present.
    """
    require_between("--threshold", threshold, 0, 1000, above=True)
    paths = listed(sources)
    if not paths:
        raise CuelabError("Give at least one run or log.")
    columns, markers = listed(by), choose_markers(words)
    opened = [open_source(path, Fields(**fields), columns) for path in paths]
    counter = load_counter(os.fspath(tokenizer)) if tokenizer else None

    def usage(source: Source) -> SourceUsage:
        counted = read_source(source, markers, counter, tokenizer)
        whole, parts = measure(counted, threshold), counted.by_group() if columns else {}
        groups = [
            GroupUsage(
                **vars(measure(parts[name], threshold, examples=False)),
                group=dict(zip(columns, name, strict=True)),
            )
            for name in sorted(parts, key=lambda name: list(map(natural_order, name)))
        ]
        notes = list(source.notes)
        if whole.problems == 1 and whole.tokens:
            notes.append("With one problem there is only the Poisson interval, which is narrow.")
        notes += [
            n for name, use in whole.markers.items() if name != ANY for n in cautions(name, use)
        ]
        return SourceUsage(
            **vars(whole),
            source=source.name,
            fields=source.text_from,
            tokens_from=source.tokens_from,
            correct_from=source.correct_from,
            groups=groups,
            notes=notes,
        )

    return Markers(threshold, list(map(usage, opened)))
