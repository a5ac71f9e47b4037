"""Find the sentences and the markers in texts. Every measure of text starts here.

A batch of texts becomes one array of code points, which `scan_kernel` reads in a single pass. The
results are columns of NumPy arrays, so that no Python object is made for a sentence or a marker.
The delimiters of thinking are blanked first: they end a sentence, and are no part of one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np

from cuelab.core.stats import Array
from cuelab.text import scan_kernel as kernel
from cuelab.text.lexicon import Marker
from cuelab.text.scan_tables import tables_for
from cuelab.text.thinking import blank_delimiters

_COMPILE_AFTER = 1_500_000  # characters; before that, loading Numba costs more than it saves
_TEXTS_PER_COPY = 64
_LONGEST_OCCURRENCE = 2**24  # characters


@dataclass(frozen=True, slots=True)
class Sentences:
    """Arrays with one entry a sentence. Positions count the characters of its own text."""

    text: Array  # an index into the texts
    start: Array
    end: Array
    words: Array  # 0 unless a marker opens it

    def cut_from(self, texts: Sequence[str]) -> list[str]:
        spans = zip(self.text.tolist(), self.start.tolist(), self.end.tolist(), strict=True)
        return [texts[index][start:end] for index, start, end in spans]


@dataclass(frozen=True, slots=True)
class Occurrences:
    """Arrays with one entry an occurrence, sorted by marker and then by position."""

    text: Array  # an index into the texts
    sentence: Array  # an index into the sentences
    marker: Array
    start: Array
    end: Array
    initial: Array  # whether it opens its sentence
    canonical: Array  # whether it is capitalised and followed by a comma
    in_maths: Array
    passage: Array  # equal for occurrences that the same words follow

    def where(self, kept: Array) -> "Occurrences":
        return Occurrences(*(getattr(self, name)[kept] for name in self.__slots__))


class _LazyKernel:
    """Runs the kernel as plain Python, until this process has scanned enough to compile it."""

    def __init__(self) -> None:
        self._characters = 0
        self._lock = Lock()
        self._compiled: Any = None

    def __call__(self, chars: Array, *others: Array) -> tuple[Array, Array]:
        self._characters += len(chars)
        if self._characters < _COMPILE_AFTER:
            # Python indexes a memoryview faster than an array.
            return kernel.scan(chars.data, *(array.data for array in others))
        with self._lock:
            if self._compiled is None:
                self._compiled = _compile()
        return self._compiled(chars, *others)


def _compile() -> Any:
    from numba import extending, njit

    register = extending.register_jitable(_nrt=False, forceinline=True)
    for helper in kernel.HELPERS:
        register(helper)
    return njit(cache=True, nogil=True)(kernel.scan)


_run_kernel = _LazyKernel()


def _code_points(texts: Sequence[str], bounds: Array) -> Array:
    """The texts as the kernel takes them: a newline after each, and two more at the end."""
    chars = np.empty(bounds[-1] + 2, np.uint32)
    # A few texts at a time stay in the processor's cache between being blanked and being copied.
    for first in range(0, len(texts), _TEXTS_PER_COPY):
        joined = "\n".join([*map(blank_delimiters, texts[first : first + _TEXTS_PER_COPY]), ""])
        start = bounds[first]
        chars[start : start + len(joined)].view(f"U{len(joined)}")[0] = joined
    chars[-2:] = ord("\n")
    return chars


def _not_overlapping(start: Array, end: Array) -> Array:
    """Which spans to keep: each one that does not overlap the last one kept. `start` is sorted."""
    kept = np.ones(len(start), bool)
    overlaps_earlier = np.flatnonzero(start[1:] < np.maximum.accumulate(end)[:-1]) + 1
    last_end = 0
    for index in overlaps_earlier.tolist():
        if kept[index - 1]:
            last_end = end[index - 1]
        kept[index] = start[index] >= last_end
    return kept


def _occurrences(rows: Array, sentences: Sentences, bounds: Array, markers: int) -> Occurrences:
    """Sort the kernel's rows, add the pooled marker, and keep the longest of any that overlap."""
    sentence, marker, start, end, flags, passage = rows.T
    # One key sorts by start, and then the longest first.
    by_position = np.argsort(start * _LONGEST_OCCURRENCE - (end - start), kind="stable")
    # NumPy sorts 16-bit numbers by radix, in linear time.
    order = by_position[np.argsort(marker[by_position].astype(np.int16), kind="stable")]
    counted_as = marker[order]
    if markers > 1:
        order = np.concatenate([order, by_position])
        counted_as = np.concatenate([counted_as, np.full(len(by_position), markers)])

    # With each marker's spans moved to a range of their own, only the same marker's can overlap.
    shift = counted_as * bounds[-1]
    kept = _not_overlapping(start[order] + shift, end[order] + shift)
    order = order[kept]
    text = sentences.text[sentence[order]]
    flags = flags[order]
    return Occurrences(
        text=text,
        sentence=sentence[order],
        marker=counted_as[kept],
        start=start[order] - bounds[text],
        end=end[order] - bounds[text],
        initial=flags & kernel.INITIAL > 0,
        canonical=flags & kernel.CANONICAL > 0,
        in_maths=flags & kernel.IN_MATHS > 0,
        passage=passage[order],
    )


def scan(texts: Sequence[str], markers: tuple[Marker, ...] = ()) -> tuple[Sentences, Occurrences]:
    """The texts' sentences, and the occurrences of the markers.

    With several markers, the index len(markers) pools them all, and counts overlaps once.
    """
    sizes = np.fromiter(map(len, texts), np.int64, count=len(texts)) + 1
    bounds = np.concatenate([[0], sizes.cumsum()])
    scratch = np.empty(sizes.max(initial=0) + 1, np.int64)
    chars = _code_points(texts, bounds)
    sentence_rows, occurrence_rows = _run_kernel(chars, bounds, scratch, *tables_for(markers))

    text, start, end, words = sentence_rows.T
    offset = bounds[text]
    sentences = Sentences(text=text, start=start - offset, end=end - offset, words=words)
    return sentences, _occurrences(occurrence_rows, sentences, bounds, len(markers))


def sentence_spans(text: str) -> list[tuple[int, int]]:
    sentences, _ = scan([text])
    return list(zip(sentences.start.tolist(), sentences.end.tolist(), strict=True))
