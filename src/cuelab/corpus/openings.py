"""Find where documents, paragraphs and reasoning traces begin, and with which words.

A cue may work because, in the training data, it opened texts in which reasoning followed. So
counting and editing share one definition of an opening. It is the first word of a document, of a
paragraph, or of a trace. A trace begins with a model's turn, a thinking delimiter or a label such
as "Answer:".
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cuelab.core.errors import CuelabError
from cuelab.text.thinking import FORMATS, OPENING_PATTERN

KINDS = 3
DOCUMENT, PARAGRAPH, TRACE = range(KINDS)
MOST_WORDS = 8  # in an opening

_LEAD = " \t*_#>\"'“‘"  # markup that may stand before an opening word
_LABELS = ("Answer", "Solution", "Response", "Assistant", "Reasoning", "A")
BLANK_LINE = r"\n[ \t\r]*\n"
# Each label's word boundary is tested after it, because `re` skips ahead only to literals.
_LABEL = "|".join(rf"{label}(?<!\w{label}):" for label in _LABELS)
_BEFORE_OPENING = re.compile(rf"(?:{BLANK_LINE}|{OPENING_PATTERN}|{_LABEL})[\s{_LEAD}]*\Z")
_LOOK_BACK = 48  # characters
# The colon of a label. `re` finds a literal far faster than one of several words.
_AFTER_LABEL = ":(?:{})".format("|".join(rf"(?<=\b{label}:)" for label in _LABELS))
# An opening's length is counted in these: a word, a LaTeX command, or a symbol such as $.
_UNIT = rf"(?:\w[\w'’]{{0,30}}|\\[A-Za-z]{{1,30}}|\\[(\[]|```|[^\w\s\0<.,;:!?)\]{_LEAD}])"


@dataclass(frozen=True, slots=True)
class Openings:
    """Lists with one entry an opening, in order of position."""

    positions: list[int]
    kinds: list[int]  # DOCUMENT, PARAGRAPH or TRACE
    words: list[str]


def _first_words(length: int) -> str:
    """A pattern that skips any markup, and captures up to `length` units."""
    return rf"[\s{_LEAD}]{{0,12}}({_UNIT}(?:(?:,? |(?<!\w)){_UNIT}){{0,{length - 1}}})"


def as_opening(typed: str, length: int) -> str:
    """The opening that a cue stands for: ".\\n\\nOkay" and " Okay," both count as "Okay"."""
    last_line = typed.rstrip().rpartition("\n")[2]
    text = last_line.strip().rstrip(",.:;!") or typed.strip()
    units = re.findall(_UNIT, text.replace(", ", " "))
    if not units:
        raise CuelabError(f"--opening {typed!r} has no word or symbol that could open a text.")
    if len(units) != length:
        raise CuelabError(f"--opening {typed!r} needs --length {len(units)}.")
    match = re.fullmatch(_first_words(length) + f"[{_LEAD}]*", text)
    if match is None:
        raise CuelabError(f"--opening {typed!r} cannot be counted: give words with single spaces.")
    return match[1]


def opening_in(cue: str) -> str | None:
    """The words with which a cue's last line begins, or None if it has none.

    They end at the first full stop or the like, and after eight words.
    """
    last_line = re.split(rf"\n|{OPENING_PATTERN}", cue.rstrip())[-1]
    match = re.search(_first_words(MOST_WORDS), last_line)
    if match is None:
        return None
    return match[1]


def length_of(opening: str) -> int:
    """The `length` with which `find_openings` finds exactly these words."""
    return len(re.findall(_UNIT, opening))


def has_answer_label(text: str) -> bool:
    """Whether a label such as "Answer:" stands in the text."""
    return bool(re.search(_AFTER_LABEL, text))


def is_opening(text: str, at: int) -> bool:
    """Whether the word at this position opens the text, a paragraph or a trace."""
    if at <= _LOOK_BACK and not text[:at].strip(_LEAD + "\r\n"):
        return True
    return bool(_BEFORE_OPENING.search(text, max(0, at - _LOOK_BACK), at))


def _trace_starts() -> list[str]:
    """Patterns for what comes before a trace, each of which begins with one literal character."""
    by_first_character: dict[str, list[str]] = {}
    for form in FORMATS:
        by_first_character.setdefault(form.opens[0], []).append(re.escape(form.opens))
    patterns = [_AFTER_LABEL]
    for delimiters in by_first_character.values():
        patterns.append(f"(?:{'|'.join(delimiters)})")
    return patterns


def find_openings(
    joined: str, starts: Sequence[int], start_kinds: Sequence[int], length: int
) -> Openings:
    """All openings in some texts, each with its first `length` words.

    `joined` holds the texts at `starts`, with a NUL between them. `start_kinds` tells what each
    text's own first words open. Where one position opens several kinds, a trace outranks the rest.
    """
    first_words = f"(?={_first_words(length)})"
    words_at: dict[int, str] = {}
    kind_at: dict[int, int] = {}

    for match in re.finditer(BLANK_LINE + first_words, joined):
        position = match.start(1)
        words_at[position] = match[1]
        kind_at[position] = PARAGRAPH

    at_start = re.compile(first_words)
    for start, kind in zip(starts, start_kinds, strict=True):
        if opening := at_start.match(joined, start):
            position = opening.start(1)
            words_at[position] = opening[1]
            if kind == TRACE or position not in kind_at:
                kind_at[position] = kind

    for before in _trace_starts():
        for match in re.finditer(before + first_words, joined):
            position = match.start(1)
            words_at[position] = match[1]
            kind_at[position] = TRACE

    positions = sorted(words_at)
    return Openings(
        positions=positions,
        kinds=list(map(kind_at.__getitem__, positions)),
        words=list(map(words_at.__getitem__, positions)),
    )
