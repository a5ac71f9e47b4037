"""Tally one shard of a corpus: its sizes, its markers and its openings, by source.

For each opening, the tally also counts how often reasoning follows it. That is a rule of thumb:
a few calculation steps or revision markers within the next thousand characters. Tallies of
different shards are made in parallel, and then added up.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array, cumcount
from cuelab.corpus.documents import Document, batches_by_source, read_documents
from cuelab.corpus.openings import find_openings
from cuelab.corpus.records import find_fields, with_source
from cuelab.corpus.shards import Shard
from cuelab.text.counting import load_counter
from cuelab.text.lexicon import LEXICON, row_names
from cuelab.text.scan import Occurrences, scan

# An opening has a count for each kind (DOCUMENT, PARAGRAPH and TRACE), and then this one.
REASONING = 3
NO_COUNTS = (0, 0, 0, 0)
MOST_NOTES = 10

_CALCULATION_STEP = re.compile(r"= ?-?\d")
_REASONING_WITHIN = 1000  # characters
_LEAST_SIGNS = 3  # steps or markers
_MOST_OPENINGS = 100_000  # of a source; beyond that, the rarer half is forgotten
_MOST_SOURCES = 1000
_EXAMPLES = 2
_BEFORE_EXAMPLE = 20  # characters
_AFTER_EXAMPLE = 70

_cached_counter = lru_cache(1)(load_counter)  # once for each worker process


@dataclass
class CorpusTally:
    """The counts of some documents.

    `sizes` counts documents, words, tokens, openings, openings that reasoning follows, malformed
    records, and the times that the tally was pruned.
    """

    sizes: Counter[str] = field(default_factory=Counter)
    markers: Counter[str] = field(default_factory=Counter)
    openings: dict[str, list[int]] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, other: "CorpusTally", watched: Sequence[str]) -> None:
        """The `watched` openings are never forgotten, however rare."""
        self.sizes.update(other.sizes)
        self.markers.update(other.markers)
        for opening, counts in other.openings.items():
            totals = self.openings.setdefault(opening, list(NO_COUNTS))
            for index, count in enumerate(counts):
                totals[index] += count
            examples = self.examples.setdefault(opening, [])
            examples.extend(other.examples[opening][: _EXAMPLES - len(examples)])
        if len(self.openings) > _MOST_OPENINGS:
            self._prune(watched)

    def _prune(self, watched: Sequence[str]) -> None:
        def rank(opening: str) -> tuple[bool, int]:
            return opening not in watched, -sum(self.openings[opening][:REASONING])

        kept = sorted(self.openings, key=rank)[: _MOST_OPENINGS // 2]
        self.openings = {opening: self.openings[opening] for opening in kept}
        self.examples = {opening: self.examples[opening] for opening in kept}
        self.sizes["pruned"] += 1


def _signs_of_reasoning(joined: str, bounds: Array, found: Occurrences) -> Array:
    """The positions of the calculation steps and the markers, in order."""
    is_pooled = found.marker == len(LEXICON)
    markers = (bounds[found.text] + found.start)[is_pooled]
    steps = np.fromiter(map(re.Match.start, _CALCULATION_STEP.finditer(joined)), int)
    return np.sort(np.concatenate([markers, steps]))


def _tally_openings(
    texts: list[str], kinds: list[int], found: Occurrences, length: int
) -> CorpusTally:
    """`kinds` tells what each text's first words open, and `found` holds the texts' markers."""
    joined = "\0".join(texts)
    bounds = np.cumsum([0, *(len(text) + 1 for text in texts)])
    openings = find_openings(joined, bounds[:-1].tolist(), kinds, length)
    positions = np.array(openings.positions, int)
    owner = np.searchsorted(bounds, positions, side="right") - 1
    text_start = bounds[owner]
    text_end = bounds[owner + 1] - 1

    signs = _signs_of_reasoning(joined, bounds, found)
    first_sign = np.searchsorted(signs, positions, side="right")
    last_sign = np.searchsorted(signs, np.minimum(positions + _REASONING_WITHIN, text_end))
    reasoning_follows = last_sign - first_sign >= _LEAST_SIGNS

    row_of = {words: row for row, words in enumerate(dict.fromkeys(openings.words))}
    rows = np.fromiter(map(row_of.get, openings.words), int)
    counts = np.zeros((len(row_of), len(NO_COUNTS)), int)
    np.add.at(counts, (rows, np.array(openings.kinds, int)), 1)
    np.add.at(counts[:, REASONING], rows, reasoning_follows)

    examples = defaultdict(list)
    example_start = np.maximum(text_start, positions - _BEFORE_EXAMPLE)
    example_end = np.minimum(text_end, positions + _AFTER_EXAMPLE)
    for index in np.flatnonzero(cumcount(rows) < _EXAMPLES).tolist():
        examples[openings.words[index]].append(joined[example_start[index] : example_end[index]])

    return CorpusTally(
        sizes=Counter(openings=len(positions), reasoning=int(reasoning_follows.sum())),
        openings=dict(zip(row_of, counts.tolist(), strict=True)),
        examples=examples,
    )


def tally_texts(texts: list[str], kinds: list[int], length: int) -> CorpusTally:
    """The openings and the markers of some texts. `kinds` tells what each one's first words
    open."""
    _, found = scan(texts, LEXICON)
    found = found.where(~found.in_maths)
    tally = _tally_openings(texts, kinds, found, length)
    for name, count in zip(row_names(LEXICON), np.bincount(found.marker), strict=False):
        tally.markers[name] = int(count)
    return tally


@dataclass(frozen=True, kw_only=True)
class CountJob:
    """The options of `count_corpus` that a worker process needs to tally a shard."""

    fields: Sequence[str]
    by: str | None
    length: int
    watched: Sequence[str]
    tokenizer: str | None

    def __call__(self, shard: Shard) -> tuple[dict[str, CorpusTally], list[str]]:
        """The shard's tally for each source, and notes on its first malformed records."""
        fields = with_source(shard, find_fields(shard, self.fields), self.by)
        tallies: dict[str, CorpusTally] = defaultdict(CorpusTally)
        notes: list[str] = []

        def report(line: int, reason: str) -> None:
            tallies[fields.default_source].sizes["malformed"] += 1
            if len(notes) < MOST_NOTES:
                notes.append(f"Left out {shard.place}, line {line}: {reason}.")

        for by_source in batches_by_source(read_documents(shard, fields, report)):
            if len(tallies.keys() | by_source.keys()) > _MOST_SOURCES:
                raise CuelabError(
                    f"{self.by or 'source'} has over {_MOST_SOURCES:,} values. Choose another --by."
                )
            for source, members in by_source.items():
                tallies[source].add(self._tally(members), self.watched)
        return dict(tallies), notes

    def _tally(self, documents: list[Document]) -> CorpusTally:
        texts = []
        kinds = []
        for document in documents:
            texts.extend(document.texts)
            kinds.extend(document.kinds)
        tally = tally_texts(texts, kinds, self.length)
        tally.sizes["documents"] = len(documents)
        tally.sizes["words"] = sum(map(len, map(str.split, texts)))
        if self.tokenizer:
            tally.sizes["tokens"] = sum(_cached_counter(self.tokenizer)(texts))
        return tally
