"""`cuelab corpus count`: openings, their tie to reasoning, and marker rates, by source."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated

import numpy as np

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.settings import Option, public
from cuelab.core.stats import cumcount
from cuelab.core.types import Result
from cuelab.corpus.openings import DOCUMENT, PARAGRAPH, TRACE, as_opening, find_openings
from cuelab.corpus.records import column_names, find_fields, read_records
from cuelab.corpus.shards import Shard, find_corpus
from cuelab.corpus.spread import on_each
from cuelab.io.chats import is_chat
from cuelab.io.files import PathLike
from cuelab.io.rows import lookup, plain_name
from cuelab.text.counting import load_counter
from cuelab.text.lexicon import LEXICON, row_names
from cuelab.text.scan import Occurrences, scan
from cuelab.traces.messages import model_replies
from cuelab.traces.responses import batched, label

_STEP = re.compile(r"= ?-?\d")
_WITHIN, _SIGNS = 1000, 3  # characters after an opening, and the steps or markers in them
_KEPT = 100_000  # distinct openings of a source; beyond that, those seen once are forgotten
_MOST_SOURCES, _EXAMPLES = 1000, 2
REASONING = 3  # the place of its count, after those of the kinds of opening
_counter = lru_cache(1)(load_counter)


@dataclass(frozen=True, slots=True)
class CorpusOpening:
    opening: str
    documents: int
    paragraphs: int
    traces: int
    reasoning: float  # the share of all these that reasoning follows
    lift: float | None  # over the same share for all openings
    examples: list[str]


@dataclass(frozen=True, slots=True)
class CorpusSource:
    source: str
    documents: int
    words: int
    tokens: int | None
    reasoning: float  # the share of all openings that reasoning follows
    openings: list[CorpusOpening]
    markers: dict[str, dict[str, float | None]]  # count, per_1k tokens and per_1k_words


@dataclass(frozen=True)
class CorpusCount(Result):
    whole: CorpusSource
    sources: list[CorpusSource]  # where there are several
    notes: list[str]


@dataclass
class _Tally:
    sizes: Counter[str] = field(default_factory=Counter)  # documents, words, tokens, openings...
    markers: Counter[str] = field(default_factory=Counter)
    openings: dict[str, list[int]] = field(default_factory=dict)  # by DOCUMENT and the rest
    examples: dict[str, list[str]] = field(default_factory=dict)

    def absorb(self, other: "_Tally") -> None:
        self.sizes.update(other.sizes)
        self.markers.update(other.markers)
        for opening, counts in other.openings.items():
            self.openings[opening] = [
                a + b for a, b in zip(self.openings.get(opening, [0] * 4), counts, strict=True)
            ]
            self.examples[opening] = [*self.examples.get(opening, ()), *other.examples[opening]][
                :_EXAMPLES
            ]

    def prune(self, watched: Sequence[str]) -> None:
        if len(self.openings) > _KEPT:
            common = sorted(
                self.openings, key=lambda o: (o not in watched, -sum(self.openings[o][:3]))
            )[: _KEPT // 2]
            self.openings = {opening: self.openings[opening] for opening in common}
            self.examples = {opening: self.examples[opening] for opening in common}
            self.sizes["pruned"] += 1


Document = tuple[list[str], set[str]]  # its texts, and those of them that are a model's replies


def _openings(
    documents: list[Document], texts: list[str], found: Occurrences, length: int
) -> _Tally:
    """`texts` are all of the documents', and `found` the markers in them."""
    joined, bounds = "\0".join(texts), np.cumsum([0, *(len(text) + 1 for text in texts)])
    firsts = [
        TRACE if text in replies else PARAGRAPH if index else DOCUMENT
        for parts, replies in documents
        for index, text in enumerate(parts)
    ]
    places, kinds, openings = find_openings(joined, bounds[:-1].tolist(), firsts, length)
    at = np.array(places, int)
    owner = np.searchsorted(bounds, at, "right") - 1
    start, end = bounds[owner], bounds[owner + 1] - 1
    markers = (bounds[found.text] + found.start)[found.marker == len(LEXICON)]
    steps = np.fromiter(map(re.Match.start, _STEP.finditer(joined)), int)
    signs = np.sort(np.concatenate([markers, steps]))
    ahead = np.searchsorted(signs, np.minimum(at + _WITHIN, end))
    reasons = ahead - np.searchsorted(signs, at, "right") >= _SIGNS

    numbers = {opening: n for n, opening in enumerate(dict.fromkeys(openings))}
    number = np.array(list(map(numbers.get, openings)), int)
    table = np.zeros((len(numbers), 4), int)
    np.add.at(table, (number, np.array(kinds, int)), 1)
    np.add.at(table[:, REASONING], number, reasons)
    examples = defaultdict(list)
    for n in np.flatnonzero(cumcount(number) < _EXAMPLES).tolist():
        examples[openings[n]].append(joined[max(start[n], at[n] - 20) : min(end[n], at[n] + 70)])
    sizes = Counter(openings=len(at), reasoning=int(reasons.sum()))
    return _Tally(sizes, Counter(), dict(zip(numbers, table.tolist(), strict=True)), examples)


@dataclass(frozen=True)
class _Job:
    fields: Sequence[str]
    by: str | None
    length: int
    watched: Sequence[str]
    tokenizer: str | None

    def _add(self, tally: _Tally, documents: list[Document]) -> None:
        texts = [text for parts, _ in documents for text in parts]
        tally.sizes.update(documents=len(documents), words=sum(len(text.split()) for text in texts))
        tally.sizes["tokens"] += sum(_counter(self.tokenizer)(texts)) if self.tokenizer else 0
        _, found = scan(texts, LEXICON)
        found = found.where(~found.in_maths)
        counts = np.bincount(found.marker).tolist()
        tally.markers.update(dict(zip(row_names(LEXICON), counts, strict=False)))

        tally.absorb(_openings(documents, texts, found, self.length))
        tally.prune(self.watched)

    def __call__(self, shard: Shard) -> tuple[dict[str, _Tally], list[str]]:
        fields, problems = find_fields(shard, self.fields), list[str]()
        columns = {plain_name(name): name for name in column_names(shard)}
        top, _, inner = (self.by or "source").partition(".")
        if self.by and columns and plain_name(top) not in columns:
            raise CuelabError(
                f"{shard.place} has no field {top!r}. It has: {', '.join(columns.values())}."
            )
        by = (
            [columns[plain_name(top)]]
            if plain_name(top) in columns and top not in fields.keys
            else []
        )
        folder, size = shard.name.rpartition("/")[0].partition("/")[0] or "all", len(fields.keys)

        def report(line: int, why: str) -> None:
            problems.extend([f"Left out {shard.place}, line {line}: {why}."] * (len(problems) < 10))
            tallies[folder].sizes["malformed"] += 1

        tallies: dict[str, _Tally] = defaultdict(_Tally)
        records = (
            (fields.texts(v[:size]), v) for v in read_records(shard, (*fields.keys, *by), report)
        )
        for batch in batched(records, lambda record: sum(map(len, record[0]))):
            groups = defaultdict(list)
            for texts, values in batch:
                source = label(lookup(values[-1], inner) if inner else values[-1]) if by else folder
                replies = {
                    reply
                    for value in values[:size]
                    if is_chat(value)
                    for reply in model_replies(value)
                }
                groups[source].append((texts, replies))
            if len(tallies.keys() | groups.keys()) > _MOST_SOURCES:
                raise CuelabError(
                    f"{by[0]} has over {_MOST_SOURCES:,} values. Choose another --by."
                )
            for source, documents in groups.items():
                self._add(tallies[source], documents)
        return dict(tallies), problems


def _summary(name: str, tally: _Tally, top: int, watched: Sequence[str]) -> CorpusSource:
    sizes, counted = tally.sizes, tally.openings
    usual = sizes["reasoning"] / max(sizes["openings"], 1)

    def leading(*kinds: int) -> list[str]:
        ranked = sorted(
            counted, key=lambda opening: (-sum(counted[opening][k] for k in kinds), opening)
        )
        return [opening for opening in ranked[:top] if any(counted[opening][k] for k in kinds)]

    def described(opening: str) -> CorpusOpening:
        documents, paragraphs, traces, reasoning = counted.get(opening, [0] * 4)
        share = reasoning / max(documents + paragraphs + traces, 1)
        lift = share / usual if usual and opening in counted else None
        return CorpusOpening(
            opening, documents, paragraphs, traces, share, lift, tally.examples.get(opening, [])
        )

    def per_1k(count: int, unit: str) -> float | None:
        return 1000 * count / sizes[unit] if sizes[unit] else None

    shown = dict.fromkeys([*watched, *leading(TRACE), *leading(DOCUMENT, PARAGRAPH)])
    markers = {
        name: {
            "count": (n := tally.markers[name]),
            "per_1k": per_1k(n, "tokens"),
            "per_1k_words": per_1k(n, "words"),
        }
        for name in row_names(LEXICON)
    }
    return CorpusSource(
        name,
        sizes["documents"],
        sizes["words"],
        sizes["tokens"] or None,
        usual,
        list(map(described, shown)),
        markers,
    )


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
    require_count("--length", length, most=8)
    require_count("--top", top, most=10_000)
    fields = listed(field)
    watched = list(dict.fromkeys(as_opening(typed, length) for typed in listed(openings)))
    found = find_corpus(corpus)
    job = _Job(fields, by, length, watched, os.fspath(tokenizer) if tokenizer else None)
    whole, sources, notes = _Tally(), defaultdict[str, _Tally](_Tally), list[str]()
    for tallies, problems in on_each(job, found.shards, workers):
        notes += problems[: 10 - len(notes)]
        for name, tally in tallies.items():
            for total in (whole, sources[name]):
                total.absorb(tally)
                total.prune(watched)
    if not whole.sizes["words"]:
        raise CuelabError(f"{corpus} holds no text.")
    if (malformed := whole.sizes["malformed"]) > len(notes):
        notes.append(f"In all, {malformed:,} malformed records were left out.")
    if whole.sizes["pruned"]:
        notes.append("Rare openings were forgotten to save memory, so small counts may be too low.")
    parts = [
        _summary(n, t, top, watched) for n, t in sorted(sources.items()) if t.sizes["documents"]
    ]
    return CorpusCount(
        _summary("all", whole, top, watched), parts * (len(parts) > 1), [*found.notes, *notes]
    )
