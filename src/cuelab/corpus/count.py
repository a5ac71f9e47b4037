"""`cuelab corpus count`: which words open a corpus's texts, and whether reasoning follows them.

An opening's lift is the share of its occurrences that reasoning follows, divided by that share for
all openings. A word with a high lift is a candidate for a cue. The rates of the revision markers
are counted in the same pass, for the whole corpus and for each of its sources.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.corpus.openings import DOCUMENT, MOST_WORDS, PARAGRAPH, TRACE, as_opening
from cuelab.corpus.shards import find_corpus
from cuelab.corpus.spread import on_each
from cuelab.corpus.tally import MOST_NOTES, NO_COUNTS, CorpusTally, CountJob
from cuelab.io.files import PathLike
from cuelab.text.lexicon import LEXICON, row_names


@dataclass(frozen=True, slots=True)
class CorpusOpening:
    """How often some words open a document, a paragraph and a reasoning trace."""

    opening: str
    documents: int
    paragraphs: int
    traces: int
    reasoning: float  # the share of all these that reasoning follows
    lift: float | None  # that share, divided by the same share for all openings
    examples: list[str]


@dataclass(frozen=True, slots=True)
class CorpusSource:
    """The counts of one source, or of the whole corpus."""

    source: str
    documents: int
    words: int
    tokens: int | None
    reasoning: float  # the share of all openings that reasoning follows
    openings: list[CorpusOpening]
    markers: dict[str, dict[str, float | None]]  # count, per_1k tokens and per_1k_words


@dataclass(frozen=True)
class CorpusCount(Result):
    """A corpus's counts. `sources` is empty unless there are several."""

    whole: CorpusSource
    sources: list[CorpusSource]
    notes: list[str]


def _most_common(tally: CorpusTally, kinds: Sequence[int], top: int) -> list[str]:
    """The openings that are most common as these kinds. Ties are in alphabetical order."""
    totals = {}
    for opening, counts in tally.openings.items():
        if total := sum(map(counts.__getitem__, kinds)):
            totals[opening] = total
    return sorted(totals, key=lambda opening: (-totals[opening], opening))[:top]


def _describe_opening(opening: str, tally: CorpusTally, usual_share: float) -> CorpusOpening:
    documents, paragraphs, traces, reasoning = tally.openings.get(opening, NO_COUNTS)
    share = reasoning / max(documents + paragraphs + traces, 1)
    lift = None
    if usual_share and opening in tally.openings:
        lift = share / usual_share
    return CorpusOpening(
        opening=opening,
        documents=documents,
        paragraphs=paragraphs,
        traces=traces,
        reasoning=share,
        lift=lift,
        examples=tally.examples.get(opening, []),
    )


def _per_1k(count: int, size: int) -> float | None:
    if not size:
        return None
    return 1000 * count / size


def _marker_rates(tally: CorpusTally) -> dict[str, dict[str, float | None]]:
    markers = {}
    for name in row_names(LEXICON):
        count = tally.markers[name]
        markers[name] = {
            "count": count,
            "per_1k": _per_1k(count, tally.sizes["tokens"]),
            "per_1k_words": _per_1k(count, tally.sizes["words"]),
        }
    return markers


def _summary(name: str, tally: CorpusTally, top: int, watched: Sequence[str]) -> CorpusSource:
    sizes = tally.sizes
    usual_share = sizes["reasoning"] / max(sizes["openings"], 1)
    of_traces = _most_common(tally, [TRACE], top)
    of_prose = _most_common(tally, [DOCUMENT, PARAGRAPH], top)
    shown = dict.fromkeys([*watched, *of_traces, *of_prose])
    return CorpusSource(
        source=name,
        documents=sizes["documents"],
        words=sizes["words"],
        tokens=sizes["tokens"] or None,
        reasoning=usual_share,
        openings=[_describe_opening(opening, tally, usual_share) for opening in shown],
        markers=_marker_rates(tally),
    )


def _notes(whole: CorpusTally, malformed_notes: list[str]) -> list[str]:
    notes = list(malformed_notes)
    if whole.sizes["malformed"] > len(notes):
        notes.append(f"In all, {whole.sizes['malformed']:,} malformed records were left out.")
    if whole.sizes["pruned"]:
        notes.append("Rare openings were forgotten to save memory, so small counts may be too low.")
    return notes


@public()
def count_corpus(
    corpus: PathLike,
    openings: Annotated[str | Sequence[str], Option("--opening", cue=True)] = (),
    *,
    field: str | Sequence[str] = (),
    by: str | None = None,
    length: int = 1,
    top: int = 10,
    tokenizer: str | None = None,
    workers: int | None = None,
) -> CorpusCount:
    """Count the words that open documents, paragraphs and reasoning traces, and the markers.

    Args:
        corpus: JSONL (plain or compressed) or Parquet: a file, a folder or an fsspec URL.
        openings: One to show however rare it is, such as a cue that a search printed. Repeatable.
        field: The field of text or messages. Repeatable.
        by: The field that names a document's source. By default, source or the top folder.
        length: Words in an opening.
        top: How many of the commonest to show, of traces and of the rest.
        tokenizer: A Hub name or folder, for marker rates in tokens and not words.
        workers: The number of processes. By default, one for each core.
    """
    require_count("--length", length, most=MOST_WORDS)
    require_count("--top", top, most=10_000)
    watched = list(dict.fromkeys(as_opening(typed, length) for typed in listed(openings)))
    files = find_corpus(corpus)
    if tokenizer:
        tokenizer = os.fspath(tokenizer)
    job = CountJob(fields=listed(field), by=by, length=length, watched=watched, tokenizer=tokenizer)

    whole = CorpusTally()
    by_source: dict[str, CorpusTally] = defaultdict(CorpusTally)
    malformed_notes: list[str] = []
    for tallies, notes in on_each(job, files.shards, workers):
        malformed_notes = [*malformed_notes, *notes][:MOST_NOTES]
        for name, tally in tallies.items():
            whole.add(tally, watched)
            by_source[name].add(tally, watched)
    if not whole.sizes["words"]:
        raise CuelabError(f"{corpus} holds no text.")

    names = [name for name in sorted(by_source) if by_source[name].sizes["documents"]]
    sources = []
    if len(names) > 1:
        sources = [_summary(name, by_source[name], top, watched) for name in names]
    return CorpusCount(
        whole=_summary("all", whole, top, watched),
        sources=sources,
        notes=[*files.notes, *_notes(whole, malformed_notes)],
    )
