"""Compile a set of markers into the lookup tables that the scanning kernel runs on.

The markers' phrases become a trie, stored as a finite automaton. Its alphabet has one symbol for
each character of the phrases, shared by that character's capital and its typographic variants. A
table of trigrams lets the kernel skip the positions where no phrase can begin.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array
from cuelab.text import scan_kernel as kernel
from cuelab.text.lexicon import Marker

_CODE_POINTS = 0x110000
_CLASSES = 2**kernel.CLASS_BITS
_SPACES = " \t\xa0\u2009\u202f\u3000"
_VARIANTS = {" ": _SPACES, "'": "'’‘\u02bc", "-": "-\u2010\u2011", '"': '"“”'}
_KIND_OF_RANGE = {
    ("a", "z"): kernel.LOWER,
    ("0", "9"): kernel.DIGIT,
    ("\u3400", "\u4dbf"): kernel.HAN,
    ("\u4e00", "\u9fff"): kernel.HAN,
}
_KIND_OF_CHARACTERS = {
    _SPACES: kernel.SPACE,
    "\n\r": kernel.NEWLINE,
    ".!?": kernel.STOP,
    "\u3002\uff01\uff1f": kernel.HAN_STOP,
    "\"'’”)]}*_\uff09\u300d": kernel.CLOSER,
    "$": kernel.DOLLAR,
    "\\": kernel.BACKSLASH,
}


class Tables(NamedTuple):
    """The kernel's last arguments, in order."""

    kinds: Array  # by code point: LETTER, SPACE and so on
    classes: Array  # by code point: its class in the sieve
    trigrams: Array  # by three classes: 1 if something may begin with them
    symbols: Array  # by code point: its symbol, or 0 if no phrase holds it
    steps: Array  # by state and symbol: the next state
    accepts: Array  # by state: the marker whose phrase ends there, or -1
    rules: Array  # by marker: its bits OPENS and BEFORE_STOP


@cache
def _kinds() -> Array:
    chars = np.arange(_CODE_POINTS, dtype=np.uint32).view("U1")
    is_letter = np.strings.isalnum(chars)
    kinds = np.zeros(_CODE_POINTS, np.uint8)
    kinds[is_letter] = kernel.LETTER
    kinds[is_letter & np.strings.isupper(chars)] = kernel.UPPER
    for (first, last), kind in _KIND_OF_RANGE.items():
        kinds[ord(first) : ord(last) + 1] = kind
    for members, kind in _KIND_OF_CHARACTERS.items():
        kinds[list(map(ord, members))] = kind
    return kinds


def _symbols(alphabet: list[str]) -> Array:
    symbols = np.zeros(_CODE_POINTS, np.uint16)
    for symbol, char in enumerate(alphabet, start=1):
        for spelling in {*_VARIANTS.get(char, char), char.upper()}:
            if len(spelling) == 1 and not symbols[ord(spelling)]:  # The capital of ß is SS.
                symbols[ord(spelling)] = symbol
    return symbols


def _sieve(phrases: list[str], symbols: Array) -> tuple[Array, Array]:
    """Each character's class, and the trigrams of classes that the kernel must look at.

    Class 0 is for characters of no interest, and class 1 for those that may end a sentence or
    begin maths. The symbols share the rest.
    """
    is_special = (_kinds() >= kernel.NEWLINE) & (_kinds() < kernel.LETTER)
    classes = np.where(symbols > 0, 2 + symbols % (_CLASSES - 2), is_special).astype(np.int8)
    trigrams = np.zeros((_CLASSES, _CLASSES, _CLASSES), np.int8)
    trigrams[classes[is_special]] = 1
    for phrase in phrases:
        # A space may stand for several, so nothing after it is at a known distance.
        first_word, space, _ = phrase.partition(" ")
        head = (first_word + space)[:3]
        trigrams[tuple(classes[ord(char)] for char in head)] = 1
    return classes, trigrams.ravel()


def _add_phrase(edges: list[dict[int, int]], phrase: str, symbols: Array, stretches: bool) -> int:
    """Add a phrase to the trie, and return the state at its end."""
    state = kernel.START
    for position, char in enumerate(phrase, start=1):
        symbol = int(symbols[ord(char)])
        if symbol not in edges[state]:
            edges[state][symbol] = len(edges)
            edges.append({})
        state = edges[state][symbol]
        may_repeat = char == " " or (stretches and position == len(phrase))
        if may_repeat:
            edges[state][symbol] = state
    return state


def _automaton(markers: tuple[Marker, ...], symbols: Array, width: int) -> tuple[Array, Array]:
    """The tables `steps` and `accepts`. `width` is the number of symbols."""
    edges: list[dict[int, int]] = [{}, {}]  # of the states FAILED and START
    accepted: dict[int, int] = {}
    # Stretching markers go first. Then "hmmm" runs into the loop of "hm", and the clash shows.
    for index, marker in sorted(enumerate(markers), key=lambda pair: not pair[1].stretches):
        for phrase in marker.phrases:
            state = _add_phrase(edges, phrase, symbols, marker.stretches)
            earlier = accepted.setdefault(state, index)
            if earlier != index:
                names = f"{markers[earlier].name!r} and {marker.name!r}"
                raise CuelabError(f"{names} match the same text. Count them one at a time.")

    steps = np.full((len(edges), width), kernel.FAILED, np.int32)
    for state, targets in enumerate(edges):
        steps[state, list(targets)] = list(targets.values())
    accepts = np.full(len(edges), -1)
    accepts[list(accepted)] = list(accepted.values())
    return steps, accepts


def _rule(marker: Marker) -> int:
    rule = 0
    if marker.opens:
        rule |= kernel.OPENS
    if marker.before_stop:
        rule |= kernel.BEFORE_STOP
    return rule


@lru_cache(16)
def tables_for(markers: tuple[Marker, ...]) -> Tables:
    """Raises CuelabError if two of the markers match the same text."""
    phrases: list[str] = []
    for marker in markers:
        phrases.extend(marker.phrases)
    alphabet = sorted(set("".join(phrases)))
    symbols = _symbols(alphabet)
    classes, trigrams = _sieve(phrases, symbols)
    steps, accepts = _automaton(markers, symbols, width=len(alphabet) + 1)
    return Tables(
        kinds=_kinds(),
        classes=classes,
        trigrams=trigrams,
        symbols=symbols,
        steps=steps,
        accepts=accepts,
        rules=np.array(list(map(_rule, markers)), np.int64),
    )
