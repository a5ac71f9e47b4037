"""Sentences and markers in texts. Every measure of text starts here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from threading import Lock
from typing import Any

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array
from cuelab.text import scan_kernel as kernel
from cuelab.text.lexicon import Marker
from cuelab.text.thinking import blank_delimiters

_COMPILE_AFTER = 1_500_000  # characters; before that, loading Numba costs more than it saves
_POINTS = 0x110000
_SPACES = " \t\xa0\u2009\u202f\u3000"
_ALIKE = {" ": _SPACES, "'": "'’‘\u02bc", "-": "-\u2010\u2011", '"': '"“”'}


@cache
def _kinds() -> Array:
    chars = np.arange(_POINTS, dtype=np.uint32).view("U1")
    kinds = np.zeros(_POINTS, np.uint8)
    kinds[np.strings.isalnum(chars)] = kernel.LETTER
    kinds[np.strings.isupper(chars) & (kinds > 0)] = kernel.UPPER
    for first, last, kind in [
        ("a", "z", kernel.LOWER),
        ("0", "9", kernel.DIGIT),
        ("\u3400", "\u4dbf", kernel.HAN),
        ("\u4e00", "\u9fff", kernel.HAN),
    ]:
        kinds[ord(first) : ord(last) + 1] = kind
    for members, kind in [
        (_SPACES, kernel.SPACE),
        ("\n\r", kernel.NEWLINE),
        (".!?", kernel.STOP),
        ("\u3002\uff01\uff1f", kernel.HAN_STOP),
        ("\"'’”)]}*_\uff09\u300d", kernel.CLOSER),
        ("$", kernel.DOLLAR),
        ("\\", kernel.BACKSLASH),
    ]:
        kinds[list(map(ord, members))] = kind
    return kinds


def _sieve(markers: tuple[Marker, ...], symbols: Array) -> tuple[Array, Array]:
    """Each character's class, of 64, and the runs of three classes that deserve a look."""
    special = (_kinds() >= kernel.NEWLINE) & (_kinds() < kernel.LETTER)
    classes = np.where(symbols > 0, 2 + symbols % 62, special).astype(np.int8)
    trigrams = np.zeros((64, 64, 64), np.int8)
    trigrams[classes[special]] = 1
    for phrase in (phrase for marker in markers for phrase in marker.phrases):
        head = "".join(phrase.partition(" ")[:2])[:3]  # a space may be several
        trigrams[tuple(classes[ord(char)] for char in head)] = 1
    return classes, trigrams.ravel()


@lru_cache(16)
def _automaton(markers: tuple[Marker, ...]) -> tuple[Array, ...]:
    """The kernel's tables, from `classes` on."""
    alphabet = sorted({char for m in markers for phrase in m.phrases for char in phrase})
    symbols = np.zeros(_POINTS, np.uint16)
    for symbol, char in enumerate(alphabet, 1):
        spellings = {*_ALIKE.get(char, char), char.upper()}
        symbols[[ord(c) for c in spellings if len(c) == 1 and not symbols[ord(c)]]] = symbol
    edges: list[dict[int, int]] = [{}, {}]
    accepted: dict[int, int] = {}
    for index, marker in sorted(enumerate(markers), key=lambda pair: not pair[1].stretches):
        for phrase in marker.phrases:
            state = 1
            for position, char in enumerate(phrase, 1):
                state = edges[state].setdefault(symbol := int(symbols[ord(char)]), len(edges))
                edges += [{}] * (state == len(edges))
                if char == " " or (marker.stretches and position == len(phrase)):
                    edges[state][symbol] = state
            if (other := accepted.setdefault(state, index)) != index:
                names = f"{markers[other].name!r} and {marker.name!r}"
                raise CuelabError(f"{names} match the same text. Count them one at a time.")
    steps, accepts = np.zeros((len(edges), len(alphabet) + 1), np.int32), np.full(len(edges), -1)
    for state, leads in enumerate(edges):
        steps[state, list(leads)] = list(leads.values())
    accepts[list(accepted)] = list(accepted.values())
    rules = [m.opens * kernel.OPENS + m.before_stop * kernel.BEFORE_STOP for m in markers]
    return *_sieve(markers, symbols), symbols, steps, accepts, np.array(rules, np.int64)


class _Kernel:
    def __init__(self) -> None:
        self._scanned, self._lock = 0, Lock()
        self._compiled: Any = None

    def __call__(self, *arrays: Array) -> tuple[Array, Array]:
        self._scanned += len(arrays[0])
        if self._scanned < _COMPILE_AFTER:
            return kernel.scan(*(array.data for array in arrays))
        with self._lock:
            if self._compiled is None:
                from numba import extending, njit

                for helper in kernel.HELPERS:
                    extending.register_jitable(_nrt=False, forceinline=True)(
                        helper
                    )  # none allocates
                self._compiled = njit(cache=True, nogil=True)(kernel.scan)
        return self._compiled(*arrays)


_run = _Kernel()


@dataclass(frozen=True, slots=True)
class Sentences:
    """Arrays with one entry a sentence. Positions count characters of its own text."""

    text: Array
    start: Array
    end: Array
    words: Array  # 0 unless a marker opens it

    def cut_from(self, texts: Sequence[str]) -> list[str]:
        places = zip(self.text.tolist(), self.start.tolist(), self.end.tolist(), strict=True)
        return [texts[n][start:end] for n, start, end in places]


@dataclass(frozen=True, slots=True)
class Occurrences:
    """Arrays with one entry an occurrence, by marker and then by position."""

    text: Array
    sentence: Array  # an index into the sentences
    marker: Array
    start: Array
    end: Array
    initial: Array
    canonical: Array
    in_maths: Array
    passage: Array  # equal for occurrences that the same words follow

    def where(self, kept: Array) -> "Occurrences":
        return Occurrences(*(getattr(self, name)[kept] for name in self.__slots__))


def _apart(start: Array, end: Array) -> Array:
    """Of spans by start, the longest first, those that do not overlap the last one kept."""
    kept, reach = np.ones(len(start), bool), 0
    for index in (np.flatnonzero(start[1:] < np.maximum.accumulate(end)[:-1]) + 1).tolist():
        reach = end[index - 1] if kept[index - 1] else reach
        kept[index] = start[index] >= reach
    return kept


def scan(texts: Sequence[str], markers: tuple[Marker, ...] = ()) -> tuple[Sentences, Occurrences]:
    """With several markers, index len(markers) stands for any of them, overlaps counted once."""
    joined = "\n".join([*map(blank_delimiters, texts), "\n\n"])
    chars = np.array([joined], f"U{len(joined)}").view(np.uint32)
    bounds = np.cumsum([0, *(len(text) + 1 for text in texts)])
    places = np.empty(np.diff(bounds).max(initial=0) + 1, np.int64)
    rows, found = _run(chars, bounds, places, _kinds(), *_automaton(markers))
    owner, start, end, words = rows.T
    sentences = Sentences(owner, start - bounds[owner], end - bounds[owner], words)

    order = np.argsort(found[:, 2] * 2**24 + found[:, 2] - found[:, 3], kind="stable")
    marker = found[order, 1].astype(np.int16)
    by_marker = np.argsort(marker, kind="stable")
    pooled = order if len(markers) > 1 else order[:0]
    order = np.concatenate([order[by_marker], pooled])
    marker = np.concatenate([marker[by_marker], np.full(len(pooled), len(markers))])
    kept = _apart(*(marker * len(chars) + found[order, column] for column in (2, 3)))
    order, marker = order[kept], marker[kept]
    sentence, start, end, flags, passage = (found[order, column] for column in (0, 2, 3, 4, 5))
    text = owner[sentence]
    flagged = (flags & flag > 0 for flag in (kernel.INITIAL, kernel.CANONICAL, kernel.IN_MATHS))
    initial, canonical, in_maths = flagged
    start, end = start - bounds[text], end - bounds[text]
    return sentences, Occurrences(
        text, sentence, marker, start, end, initial, canonical, in_maths, passage
    )


def sentence_spans(text: str) -> list[tuple[int, int]]:
    sentences, _ = scan([text])
    return list(zip(sentences.start.tolist(), sentences.end.tolist(), strict=True))
