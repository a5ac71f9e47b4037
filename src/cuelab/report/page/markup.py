"""Model text as pieces of (style, text), with its maths, markers and copied phrases picked out."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from xml.etree.ElementTree import Element

from cuelab.text.behaviours import copied_spans, word_pairs
from cuelab.text.lexicon import LEXICON
from cuelab.text.scan import scan

Pieces = list[tuple[str, str]]
# Stricter than the scanner about dollars, since a price set as a formula would be unreadable.
_MATHS = re.compile(
    r"\$\$[^$]{1,600}\$\$|\\\[.{1,600}?\\\]|\\\(.{1,300}?\\\)|(?<![\\\w])\$(?=\S)[^$\n]{1,300}(?<=\S)\$(?!\d)"
    r"|\\boxed\{(?:[^{}]|\{[^{}]{0,99}\}){1,99}\}",
    re.DOTALL,
)
_MATHML = (
    "math mrow mi mn mo mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover "
    "mtable mtr mtd mstyle menclose mpadded mphantom"
)
_ELEMENTS = frozenset(_MATHML.split())
_ATTRIBUTES = frozenset(
    ("mathvariant", "stretchy", "linethickness", "displaystyle", "accent", "form")
)
_ENTITY = re.compile(r"&#x([0-9A-Fa-f]{1,5});")
_MOST_FORMULAE = 2_000_000  # characters of their trees


def _tree(element: Element) -> list[Any]:
    """[name, attributes, children or text], of harmless MathML only."""
    name = element.tag if element.tag in _ELEMENTS else "mrow"
    attributes = {key: value for key, value in element.attrib.items() if key in _ATTRIBUTES}
    text = _ENTITY.sub(lambda match: chr(int(match[1], 16)), element.text or "")
    return [name, attributes, [_tree(child) for child in element] or text]


@lru_cache(16)
def _pairs(solutions: tuple[str, ...]) -> set[tuple[str, str]]:
    return set().union(*map(word_pairs, solutions))


class Markup:
    def __init__(self) -> None:
        self.formulae: dict[str, Any] = {}  # by their source; one that is missing is shown as that
        self._room = _MOST_FORMULAE

    @staticmethod
    def size(value: Any) -> int:
        return len(json.dumps(value))

    def _typeset(self, source: str) -> None:
        from latex2mathml.converter import convert_to_element

        if source in self.formulae or self._room <= 0:
            return
        edge = 0 if source.startswith("\\b") else 1 + (source[:2] in ("$$", "\\[", "\\("))
        latex = source[edge : len(source) - edge]
        try:
            # A macro can expand without end.
            tree = (
                None
                if re.search(r"\\(?:def|\w*command|\w*environment|Declare)", latex)
                else _tree(convert_to_element(latex))
            )
        except Exception:  # it fails on malformed LaTeX in many ways
            tree = None
        self.formulae[source] = tree
        self._room -= self.size([source, tree])

    def pieces(self, text: str, solutions: Sequence[str] = (), *, markers: bool = True) -> Pieces:
        spans = [(*match.span(), "maths") for match in _MATHS.finditer(text)]
        if markers:
            _, found = scan([text], LEXICON)
            found = found.where((found.marker == len(LEXICON)) & ~found.in_maths)
            spans += [
                (a, b, "marker")
                for a, b in zip(found.start.tolist(), found.end.tolist(), strict=True)
            ]
        if solutions:
            prose = _MATHS.sub(lambda match: "0" * len(match[0]), text)
            spans += [(*span, "copied") for span in copied_spans(prose, _pairs(tuple(solutions)))]
        pieces, at = Pieces(), 0
        for start, end, style in sorted(spans):
            if start >= at:
                pieces += [("", text[at:start]), (style, text[start:end])]
                at = end
                if style == "maths":
                    self._typeset(text[start:end])
        return [piece for piece in [*pieces, ("", text[at:])] if piece[1]]
