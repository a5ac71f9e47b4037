"""Model text as pieces for the page, with its formulae, markers and copied phrases picked out.

A piece is [style, text], and a formula's also has the number of its tree. A tree holds harmless
MathML only, which the page builds element by element, so no markup from a model is ever parsed.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from cuelab.report.wording import with_signs
from cuelab.text.behaviours import copied_spans, word_pairs
from cuelab.text.lexicon import LEXICON
from cuelab.text.scan import scan

Pieces = list[list[Any]]

LONGEST = 6000  # characters of a text, taken from its two ends
_LONGEST_SIGNED_CUE = 40  # characters, up to which a cue's spaces are shown as signs
_MOST_FORMULAE = 2_000_000  # characters of their trees
# Stricter than the scanner about dollars, since a price set as a formula would be unreadable.
_MATHS = re.compile(
    r"\$\$(?P<display>[^$]{1,600})\$\$"
    r"|\\\[(?P<brackets>.{1,600}?)\\\]"
    r"|\\\((?P<parentheses>.{1,300}?)\\\)"
    r"|(?<![\\\w])\$(?=\S)(?P<inline>[^$\n]{1,300})(?<=\S)\$(?!\d)"
    r"|(?P<box>\\boxed\{(?:[^{}]|\{[^{}]{0,99}\}){1,99}\})",
    re.DOTALL,
)
_MACRO = re.compile(r"\\(?:def|\w*command|\w*environment|Declare)")  # may expand without end
_ELEMENTS = frozenset(
    "math mrow mi mn mo mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover "
    "mtable mtr mtd mstyle mpadded mphantom".split()
)
_ATTRIBUTES = frozenset("mathvariant stretchy linethickness displaystyle accent form".split())
_ENTITY = re.compile(r"&#x([0-9A-Fa-f]{1,5});")


class _Span(NamedTuple):
    """A styled part of a text. `tree` is the number of a formula's."""

    start: int
    end: int
    style: str
    tree: int | None = None


def shortened(text: str) -> str:
    if len(text) <= LONGEST:
        return text
    gap = f"\n\n[{len(text) - LONGEST:,} characters are left out here]\n\n"
    return text[: LONGEST * 2 // 3] + gap + text[-LONGEST // 3 :]


def _tree(element: Element) -> list[Any]:
    """[name, attributes, children or text]."""
    name = element.tag if element.tag in _ELEMENTS else "mrow"
    attributes = {key: value for key, value in element.attrib.items() if key in _ATTRIBUTES}
    if element.tag == "menclose":  # Browsers draw it in different ways, so the style sheet does.
        attributes["class"] = "boxed"
    if len(element):
        return [name, attributes, [_tree(child) for child in element]]
    text = _ENTITY.sub(lambda match: chr(int(match[1], 16)), element.text or "")
    return [name, attributes, text]


def _typeset(latex: str) -> list[Any] | None:
    from latex2mathml.converter import convert_to_element

    if _MACRO.search(latex):
        return None
    try:
        return _tree(convert_to_element(latex))
    except Exception:  # It fails on malformed LaTeX in many ways.
        return None


@lru_cache(16)
def _solution_pairs(solutions: tuple[str, ...]) -> set[tuple[str, str]]:
    return set().union(*map(word_pairs, solutions))


def _marker_spans(text: str) -> list[_Span]:
    _, found = scan([text], LEXICON)
    pooled = found.where((found.marker == len(LEXICON)) & ~found.in_maths)
    ends = zip(pooled.start.tolist(), pooled.end.tolist(), strict=True)
    return [_Span(start, end, "marker") for start, end in ends]


def _copied_spans(text: str, solutions: Sequence[str]) -> list[_Span]:
    prose = _MATHS.sub(lambda match: "0" * len(match[0]), text)
    spans = copied_spans(prose, _solution_pairs(tuple(solutions)))
    return [_Span(start, end, "copied") for start, end in spans]


def _pieces(text: str, spans: Sequence[_Span], start: int, end: int) -> Pieces:
    """Of the text from `start` to `end`. Of two spans that overlap, the first is kept."""
    pieces: Pieces = []
    position = start
    for span in sorted(spans, key=lambda span: (span.start, span.end)):
        if span.start < position or span.end > end:
            continue
        pieces.append(["", text[position : span.start]])
        piece: list[Any] = [span.style, text[span.start : span.end]]
        if span.tree is not None:
            piece.append(span.tree)
        pieces.append(piece)
        position = span.end
    pieces.append(["", text[position:end]])
    return [piece for piece in pieces if piece[1]]


class Markup:
    """Gathers the `formulae` of all the texts on a page, each once."""

    def __init__(self) -> None:
        self.formulae: list[Any] = []
        self._numbers: dict[str, int | None] = {}  # by LaTeX; None if it is shown as it stands
        self._room = _MOST_FORMULAE

    def _number(self, latex: str) -> int | None:
        if latex not in self._numbers and self._room > 0:
            self._numbers[latex] = None
            if tree := _typeset(latex):
                self._numbers[latex] = len(self.formulae)
                self.formulae.append(tree)
                self._room -= len(json.dumps(tree))
        return self._numbers.get(latex)

    def _formula_spans(self, text: str) -> list[_Span]:
        spans = []
        for match in _MATHS.finditer(text):
            tree = self._number(match[match.lastgroup or 0])
            if tree is not None:
                spans.append(_Span(match.start(), match.end(), "maths", tree))
        return spans

    def problem(self, text: str) -> Pieces:
        text = shortened(text)
        return _pieces(text, self._formula_spans(text), 0, len(text))

    def response(self, cue: str, text: str, solutions: Sequence[str] = ()) -> dict[str, Pieces]:
        """The forced `cue` and the model's `text` after it.

        They are read as one, since a cue may open a formula that the model closes. Such a formula
        is set whole, after the cue. Markers and copied phrases count only in the model's own text.
        """
        cue = shortened(cue)
        whole = cue + shortened(text)
        formulae = []
        for span in self._formula_spans(whole):
            if span.start < len(cue) < span.end:
                span = span._replace(start=len(cue))
            formulae.append(span)
        spans = [*formulae, *_marker_spans(whole)]
        if solutions:
            spans += _copied_spans(whole, solutions)

        cue_pieces = _pieces(whole, formulae, 0, len(cue))
        if 0 < len(cue) <= _LONGEST_SIGNED_CUE:
            cue_pieces = [["signs", with_signs(cue)]]
        return {"cue": cue_pieces, "text": _pieces(whole, spans, len(cue), len(whole))}
