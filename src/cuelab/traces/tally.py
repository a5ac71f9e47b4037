"""Read a source once, and keep a few numbers for each response.

The texts are scanned a batch at a time and then dropped, so a log may be far larger than memory.
What remains is a sparse table with one entry for each marker that a response holds. Rates and
their intervals, for the whole source or for any group, are computed from that table.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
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

# The columns of Tally.figures. Each is about one marker in one response.
COUNT = 0  # occurrences outside maths
INITIAL = 1  # those that open a sentence
CANONICAL = 2  # those that are capitalised and followed by a comma
CHAINS = 3  # runs of occurrences in quick succession
INITIAL_WORDS = 4  # the words in the sentences that it opens
LOOPING = 5  # 1 if it occurs often, and mostly before a repeated passage
IN_MATHS = 6  # occurrences inside maths
_FIGURES = 7

UNKNOWN = -1
EXAMPLES = 3
MOST_GROUPS = 10_000
_CHAIN_GAP = 40  # characters
_LEAST_IN_A_LOOP = 10  # occurrences
_AROUND_EXAMPLE = 60  # characters
_THREADS = 2


@dataclass(frozen=True, slots=True)
class Example:
    """An occurrence as it was written, with the text around it."""

    before: str
    marker: str
    after: str


@dataclass(frozen=True, slots=True)
class Tally:
    """R responses, and K entries sorted by response: one for each marker that a response holds."""

    names: list[str]  # of the markers
    problem: Array  # [R] hashes
    tokens: Array  # [R], or UNKNOWN
    correct: Array  # [R] of 1, 0 or UNKNOWN
    group: Array  # [R], an index into `groups`
    response: Array  # [K]
    marker: Array  # [K], an index into `names`
    figures: Array  # [K, 7]
    groups: list[tuple[str, ...]]
    examples: dict[str, list[Example]]

    def where(self, responses: Array) -> "Tally":
        """The tally of the responses at these indices, which must ascend."""
        first = np.searchsorted(self.response, responses, side="left")
        sizes = np.searchsorted(self.response, responses, side="right") - first
        # Each response's run of entries moves from `first` to `new_first`.
        new_first = np.cumsum(sizes) - sizes
        entries = np.arange(sizes.sum()) + np.repeat(first - new_first, sizes)
        return replace(
            self,
            problem=self.problem[responses],
            tokens=self.tokens[responses],
            correct=self.correct[responses],
            group=self.group[responses],
            response=np.repeat(np.arange(len(responses)), sizes),
            marker=self.marker[entries],
            figures=self.figures[entries],
        )

    def by_group(self) -> dict[tuple[str, ...], "Tally"]:
        order = np.argsort(self.group, kind="stable")
        members = np.split(order, np.cumsum(np.bincount(self.group))[:-1])
        return dict(zip(self.groups, map(self.where, members), strict=True))


def joined(parts: list[Tally]) -> Tally:
    """One tally of all the parts' responses. Groups with the same name are merged."""
    group_numbers: dict[tuple[str, ...], int] = {}
    groups = []
    responses = []
    examples: dict[str, list[Example]] = {}
    offset = 0
    for part in parts:
        numbers = [group_numbers.setdefault(name, len(group_numbers)) for name in part.groups]
        groups.append(np.array(numbers, np.int32)[part.group])
        responses.append(part.response + offset)
        offset += len(part.problem)
        for name in part.names:
            examples[name] = [*examples.get(name, ()), *part.examples[name]][:EXAMPLES]

    def concatenated(field: str) -> Array:
        return np.concatenate([getattr(part, field) for part in parts])

    return Tally(
        names=parts[0].names,
        problem=concatenated("problem"),
        tokens=concatenated("tokens"),
        correct=concatenated("correct"),
        group=np.concatenate(groups),
        response=np.concatenate(responses),
        marker=concatenated("marker"),
        figures=concatenated("figures"),
        groups=list(group_numbers),
        examples=examples,
    )


def own_occurrences(batch: Responses, markers: tuple[Marker, ...]) -> tuple[Sentences, Occurrences]:
    """Scan a batch. A forced opening can begin a sentence, but its markers are not the model's."""
    sentences, found = scan(batch.texts, markers)
    if any(batch.forced):
        found = found.where(found.start >= np.array(batch.forced)[found.text])
    return sentences, found


def _chain_starts(found: Occurrences, entry: Array) -> Array:
    """True once for each run of occurrences that follow each other closely."""
    is_close = found.start[1:] - found.end[:-1] < _CHAIN_GAP
    follows_previous = np.zeros(len(entry), bool)
    follows_previous[1:] = (entry[1:] == entry[:-1]) & is_close
    return follows_previous & ~np.roll(follows_previous, 1)


def _repeats(found: Occurrences, entry: Array, entries: int) -> Array:
    """For each entry, the occurrences that are followed by the same passage as another one."""
    keys = np.sort(entry << 32 | found.passage)
    return np.bincount(keys[1:] >> 32, weights=keys[1:] == keys[:-1], minlength=entries)


def _figures(sentences: Sentences, found: Occurrences, entry: Array, entries: int) -> Array:
    """All figures but IN_MATHS. `entry` gives each occurrence's row."""

    def total(weights: Array | None = None) -> Array:
        return np.bincount(entry, weights=weights, minlength=entries)

    counts = total()
    mostly_repeats = 2 * _repeats(found, entry, entries) > counts
    figures = np.zeros((entries, _FIGURES), np.int32)
    figures[:, COUNT] = counts
    figures[:, INITIAL] = total(found.initial)
    figures[:, CANONICAL] = total(found.canonical)
    figures[:, CHAINS] = total(_chain_starts(found, entry))
    figures[:, INITIAL_WORDS] = total(np.where(found.initial, sentences.words[found.sentence], 0))
    figures[:, LOOPING] = (counts >= _LEAST_IN_A_LOOP) & mostly_repeats
    return figures


def _examples(texts: list[str], found: Occurrences, marker: int) -> list[Example]:
    """A few occurrences of one marker, spread evenly over the batch."""
    first, last = np.searchsorted(found.marker, [marker, marker + 1]).tolist()
    if first == last:
        return []
    examples = []
    for index in sorted({first + n * (last - first) // EXAMPLES for n in range(EXAMPLES)}):
        text = texts[found.text[index]]
        start = found.start[index]
        end = found.end[index]
        before = text[max(0, start - _AROUND_EXAMPLE) : start]
        after = text[end : end + _AROUND_EXAMPLE]
        examples.append(Example(before=before, marker=text[start:end], after=after))
    return examples


def _with_unknowns(values: list[int | None] | list[bool | None]) -> Array:
    return np.nan_to_num(np.array(values, float), nan=UNKNOWN)  # NumPy reads None as NaN.


def _token_counts(batch: Responses, counter: TokenCounter | None) -> Array:
    if counter:
        pairs = zip(batch.texts, batch.forced, strict=True)
        counts = np.array(counter([text[forced:] for text, forced in pairs]), np.int32)
    else:
        counts = _with_unknowns(batch.tokens).astype(np.int32)
    # Some servers report 0 for "not counted". Only an empty text really has no tokens.
    for index in np.flatnonzero(counts <= 0).tolist():
        counts[index] = UNKNOWN if batch.texts[index] else 0
    return counts


def tally_batch(
    batch: Responses, markers: tuple[Marker, ...], counter: TokenCounter | None = None
) -> Tally:
    names = row_names(markers)
    sentences, found = own_occurrences(batch, markers)

    # Number the (response, marker) pairs that occur. This is np.unique, without its sort.
    pair = found.text * len(names) + found.marker
    occurs = np.bincount(pair) > 0
    pairs = np.flatnonzero(occurs)
    entry = (np.cumsum(occurs) - 1)[pair]

    in_maths = np.bincount(entry[found.in_maths], minlength=len(pairs))
    if in_maths.any():
        entry = entry[~found.in_maths]
        found = found.where(~found.in_maths)
    figures = _figures(sentences, found, entry, entries=len(pairs))
    figures[:, IN_MATHS] = in_maths

    group_numbers = {name: number for number, name in enumerate(dict.fromkeys(batch.groups))}
    return Tally(
        names=names,
        problem=problem_hashes(batch.problems),
        tokens=_token_counts(batch, counter),
        correct=_with_unknowns(batch.correct).astype(np.int8),
        group=np.fromiter(map(group_numbers.get, batch.groups), np.int32),
        response=pairs // len(names),
        marker=(pairs % len(names)).astype(np.int16),
        figures=figures,
        groups=list(group_numbers),
        examples={name: _examples(batch.texts, found, index) for index, name in enumerate(names)},
    )


def _threaded_map(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` on threads, which work while the next items are read. Few items are held at once."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def require_few_groups(count: int, source: Source) -> None:
    if count > MOST_GROUPS:
        raise CuelabError(f"--by makes over {MOST_GROUPS:,} groups of {source.name}.")


def tally(
    source: Source, markers: tuple[Marker, ...], counter: TokenCounter | None = None
) -> Tally:
    """Tally a whole source. With a `counter`, it counts the tokens in place of stored counts."""
    parts = []
    groups = set()
    count_batch = partial(tally_batch, markers=markers, counter=counter)
    for part in _threaded_map(count_batch, source.batches()):
        parts.append(part)
        groups.update(part.groups)
        require_few_groups(len(groups), source)
    if not groups:
        raise CuelabError(f"{source.name} is empty: it holds no responses.")
    return joined(parts)
