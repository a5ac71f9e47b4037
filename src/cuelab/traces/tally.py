"""One pass over a source, which keeps a few numbers for each response."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array
from cuelab.text.counting import TokenCounter
from cuelab.text.lexicon import Marker, row_names
from cuelab.text.scan import Occurrences, Sentences, scan
from cuelab.traces.responses import Responses, Source, problem_hashes

T = TypeVar("T")
U = TypeVar("U")
COUNT, INITIAL, CANONICAL, CHAINS, INITIAL_WORDS, LOOPING, IN_MATHS = range(7)
EXAMPLES = 3
MOST_GROUPS = 10_000
_CHAIN_GAP = 40  # characters
_LOOP = 10  # occurrences in one response, most of which repeat a passage
_AROUND = 60  # characters of an example
_THREADS = 2


@dataclass(frozen=True, slots=True)
class Example:
    before: str
    marker: str
    after: str


@dataclass(frozen=True, slots=True)
class Tally:
    """R responses, and K entries: one for each marker that a response holds."""

    names: list[str]  # of the markers
    problem: Array  # [R] hashes
    tokens: Array  # [R], -1 where unknown
    correct: Array  # [R], -1 where unknown
    group: Array  # [R], an index into `groups`
    response: Array  # [K]
    marker: Array  # [K]
    figures: Array  # [K, 7], by COUNT and the names after it
    groups: list[tuple[str, ...]]
    examples: dict[str, list[Example]]

    def where(self, responses: Array) -> "Tally":
        """Of the responses at these indices, in ascending order."""
        first, last = (
            np.searchsorted(self.response, responses, side) for side in ("left", "right")
        )
        sizes = last - first
        entries = np.arange(sizes.sum()) + np.repeat(first - np.cumsum(sizes) + sizes, sizes)
        return replace(
            self,
            **{n: getattr(self, n)[responses] for n in ("problem", "tokens", "correct", "group")},
            response=np.repeat(np.arange(len(responses)), sizes),
            marker=self.marker[entries],
            figures=self.figures[entries],
        )

    def by_group(self) -> dict[tuple[str, ...], "Tally"]:
        order = np.argsort(self.group, kind="stable")
        parts = np.split(order, np.cumsum(np.bincount(self.group))[:-1])
        return {name: self.where(part) for name, part in zip(self.groups, parts, strict=True)}


def joined(parts: list[Tally]) -> Tally:
    groups: dict[tuple[str, ...], int] = {}
    for name in (name for part in parts for name in part.groups):
        groups.setdefault(name, len(groups))
    offsets = np.cumsum([0, *(len(part.problem) for part in parts)])
    plain = ("problem", "tokens", "correct", "marker", "figures")
    return Tally(
        names=parts[0].names,
        **{name: np.concatenate([getattr(part, name) for part in parts]) for name in plain},
        group=np.concatenate(
            [np.array([groups[g] for g in p.groups], np.int32)[p.group] for p in parts]
        ),
        response=np.concatenate([p.response + n for p, n in zip(parts, offsets, strict=False)]),
        groups=list(groups),
        examples={
            name: [example for part in parts for example in part.examples[name]][:EXAMPLES]
            for name in parts[0].names
        },
    )


def own_occurrences(batch: Responses, markers: tuple[Marker, ...]) -> tuple[Sentences, Occurrences]:
    """A forced opening is context: it can begin a sentence, but holds no marker of the model's."""
    sentences, found = scan(batch.texts, markers)
    if any(batch.forced):
        found = found.where(found.start >= np.array(batch.forced)[found.text])
    return sentences, found


def _figures(sentences: Sentences, found: Occurrences, entry: Array, size: int) -> Array:
    figures = np.zeros((size, 7), np.int32)
    linked = np.zeros(len(entry), bool)
    linked[1:] = (entry[1:] == entry[:-1]) & (found.start[1:] - found.end[:-1] < _CHAIN_GAP)
    for figure, values in {
        COUNT: None,
        INITIAL: found.initial,
        CANONICAL: found.canonical,
        CHAINS: linked & ~np.roll(linked, 1),
        INITIAL_WORDS: found.initial * sentences.words[found.sentence],
    }.items():
        figures[:, figure] = np.bincount(entry, values, size)
    passages = np.sort(entry << 32 | found.passage)
    repeats = np.bincount(passages[1:] >> 32, passages[1:] == passages[:-1], size)
    figures[:, LOOPING] = (figures[:, COUNT] >= _LOOP) & (2 * repeats > figures[:, COUNT])
    return figures


def _examples(texts: list[str], found: Occurrences, marker: int) -> list[Example]:
    """From responses that lie far apart."""
    first, last = np.searchsorted(found.marker, [marker, marker + 1]).tolist()
    chosen = sorted({first + n * (last - first) // EXAMPLES for n in range(EXAMPLES)} - {last})
    places = zip(found.text[chosen], found.start[chosen], found.end[chosen], strict=True)
    return [
        Example(texts[n][max(0, a - _AROUND) : a], texts[n][a:b], texts[n][b : b + _AROUND])
        for n, a, b in places
    ]


def tally_batch(
    batch: Responses, markers: tuple[Marker, ...], counter: TokenCounter | None = None
) -> Tally:
    names = row_names(markers)
    sentences, found = own_occurrences(batch, markers)
    entries = found.text * len(names) + found.marker
    held = np.bincount(entries) > 0
    keys, entries = np.flatnonzero(held), (np.cumsum(held) - 1)[entries]
    masked = np.bincount(entries[found.in_maths], minlength=len(keys))
    if masked.any():
        entries, found = entries[~found.in_maths], found.where(~found.in_maths)
    figures = _figures(sentences, found, entries, len(keys))
    figures[:, IN_MATHS] = masked
    tokens: Iterable[int | None] = batch.tokens
    if counter:
        tokens = counter([text[n:] for text, n in zip(batch.texts, batch.forced, strict=True)])
    groups = {name: index for index, name in enumerate(dict.fromkeys(batch.groups))}
    counts = [
        -1 if text and not n else n or 0  # some servers report 0 for "not counted"
        for n, text in zip(tokens, batch.texts, strict=True)
    ]
    return Tally(
        names=names,
        problem=problem_hashes(batch.problems),
        tokens=np.array(counts, np.int32),
        correct=np.array([-1 if right is None else right for right in batch.correct], np.int8),
        group=np.array([groups[name] for name in batch.groups], np.int32),
        response=keys // len(names),
        marker=(keys % len(names)).astype(np.int16),
        figures=figures,
        groups=list(groups),
        examples={name: _examples(batch.texts, found, n) for n, name in enumerate(names)},
    )


def _ahead(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, on threads that work while the next items are read."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def tally(
    source: Source, markers: tuple[Marker, ...], counter: TokenCounter | None = None
) -> Tally:
    parts, groups = [], set()
    for part in _ahead(lambda batch: tally_batch(batch, markers, counter), source.batches()):
        parts.append(part)
        groups.update(part.groups)
        if len(groups) > MOST_GROUPS:
            raise CuelabError(f"--by makes over {MOST_GROUPS:,} groups of {source.name}.")
    if not groups:
        raise CuelabError(f"{source.name} is empty: it holds no responses.")
    return joined(parts)
