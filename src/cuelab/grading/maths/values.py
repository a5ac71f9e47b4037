"""Parse an answer or a reference into its parts: "x = 2 or x = ±3" has three."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Literal

from cuelab.grading.dates import parse_moment
from cuelab.grading.maths.notation import FUNCTIONS, as_formula, tidy_latex
from cuelab.grading.maths.quantities import Quantity, parse_quantity, spelled_as_digits
from cuelab.grading.words import text_key

# A word of a sentence, as opposed to a function or a product of variables such as xy.
_SHORT_WORDS = "is in of to it be we so at as by on no an if he or up do my me us ms mr"
PROSE_WORD = re.compile(
    rf"(?<![\w\\^{{/*])(?!(?:{'|'.join(FUNCTIONS)}|[xyz]+|abc)(?![A-Za-z]))"
    rf"(?:(?:[^\W\d_π²³¹¼-¾]|(?<=[a-z])['-](?=[a-z])){{3,}}|(?i:{_SHORT_WORDS.replace(' ', '|')})"
    r"|(?:I|[Aa])(?= [a-z]{2}))(?![\w^(\\=])"
    r"|[\u3040-\u9fff\uac00-\ud7af]+"
)
_SEPARATOR = re.compile(r" ?[,;] ?(?:(?:and|or) )?| (?:and|or) |\\[{}]|[(\[{}\])]")
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_NAME = re.compile(r"\\?[A-Za-z]+(?:_(?:\w|\{[^{}]*\}))?'*(?: ?\([a-z, ]+\))?|\\angle ?[A-Z]+")
_CAPTION = re.compile(r"[A-Za-z][A-Za-z ]{2,}[0-9]?: ")
# What follows a value without changing it: "for all n", "where k is an integer".
_QUALIFIER = re.compile(
    r",? \(?(?:for (?:all|any|every|some)\b|\\forall|where [a-z] is (?:an?|any) integer"
    r"|(?:for |where )?[kmn] ?\\in ?(?:\\mathbb ?)?\{?Z).*"
)
_SET_BUILDER = re.compile(
    r"\\\{ ?([a-z])(?: ?\\in ?\\mathbb\{R\})? ?(?:\||\\mid|:) ?((?:(?!\\\}).)+)\\\}"
)
_NAMED_TUPLE = re.compile(r"\((.+,.+)\) ?= ?\((.+,.+)\)")
_UNNEEDED_BRACES = re.compile(r"(^|= ?)\{((?:[^{}]|\{[^{}]*\})*)\}(?=$| [a-z])")
_EQUALS = re.compile(r"(?<![<>!])=(?![^{}]*(?<!\\)\})")


@dataclass(frozen=True, slots=True)
class Part:
    """One value of an answer. `name` is the x of "x = 2"."""

    sort: Literal["quantity", "moment", "words", "formula"]
    text: str
    quantity: Quantity | None = None
    name: str | None = None

    @property
    def key(self) -> str:
        if self.quantity is not None:
            return self.quantity.key
        if self.sort == "formula":
            return re.sub(r"[ {}]", "", self.text.replace("}{", "|"))
        return self.text


def split_list(text: str) -> list[str]:
    """At commas, "and" and "or" that stand outside all brackets and numbers."""
    masked = _THOUSANDS.sub(lambda number: "0" * len(number[0]), text)
    pieces = []
    start = 0
    depth = 0
    for match in _SEPARATOR.finditer(masked):
        if match[0][-1] in "([{":
            depth += 1
        elif match[0][-1] in ")]}":
            depth -= 1
        elif depth == 0:
            pieces.append(text[start : match.start()])
            start = match.end()
    return [piece.strip() for piece in [*pieces, text[start:]] if piece.strip()]


def _is_words(text: str) -> bool:
    """Letters are a product of variables only where something else in the text is maths."""
    if re.search(r"[\\^=+*/<>_]", text):
        return False
    return PROSE_WORD.search(text) is not None


def _named_value(text: str) -> tuple[str | None, str]:
    """The value that an equality gives. An equation, such as 2x + y = 7, is itself the value."""
    text = _CAPTION.sub("", text, count=1) if _CAPTION.match(text) else text
    sides = [side.strip() for side in _EQUALS.split(text)]
    if len(sides) == 1 or not sides[-1] or "\\begin" in sides[0]:
        return None, text
    if _NAME.fullmatch(sides[0]):
        return sides[0].replace(" ", ""), sides[-1]
    is_arithmetic = not re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", sides[0]))
    if is_arithmetic or len(sides) > 2:
        return None, sides[-1]
    return None, text


def _parse_part(text: str) -> Part:
    name, text = _named_value(_UNNEEDED_BRACES.sub(r"\1\2", text))
    if moment := parse_moment(text):
        return Part("moment", moment, name=name)
    if quantity := parse_quantity(text) or parse_quantity(spelled_as_digits(text)):
        return Part("quantity", text, quantity, name)
    if _is_words(text):
        return Part("words", text_key(text), name=name)
    return Part("formula", as_formula(text), name=name)


def _both_signs(text: str) -> list[str]:
    if "\\pm" not in text.replace("\\pmatrix", "").replace("\\pmod", ""):
        return [text]
    sign = re.compile(r"\\pm(?![a-z]) ?")
    return [sign.sub("+", text), sign.sub("-", text)]


def plain_value(answer: str) -> str:
    """Tidy LaTeX, without the ways of presenting a value that are not part of it."""
    text = _QUALIFIER.sub("", tidy_latex(answer))
    text = re.sub(r"^[a-z] ?\\in\b ?", "", text)
    if built := _SET_BUILDER.fullmatch(text):
        text = built[2].strip()
    if named := _NAMED_TUPLE.fullmatch(text):
        names = split_list(named[1])
        values = split_list(named[2])
        if len(names) == len(values) and all(map(_NAME.fullmatch, names)):
            return ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))
    return text


@lru_cache(maxsize=65_536)
def parse_value(answer: str) -> tuple[Part, ...]:
    if answer.isascii() and answer.isdigit() and len(answer) < 100:
        return (Part("quantity", answer, Quantity(Fraction(int(answer)))),)
    text = plain_value(answer)
    if moment := parse_moment(text):  # whose comma separates nothing
        return (Part("moment", moment),)
    if _is_words(text) and not re.search(r"\d", spelled_as_digits(text)):
        return (Part("words", text_key(text)),)
    inner = re.fullmatch(r"\\\{((?:(?!\\\}|\\mid)[^|:])+)\\\}", text)  # a set, by its members
    pieces = split_list(inner[1] if inner else text) or [text]
    return tuple(_parse_part(signed) for piece in pieces for signed in _both_signs(piece))


def value_key(answer: str) -> str:
    """The order of a list matters only where its parts have different names."""
    parts = parse_value(answer)
    if len({part.name for part in parts}) == len(parts) > 1:
        return ",".join(sorted(f"{part.name}={part.key}" for part in parts))
    return ",".join(sorted({part.key for part in parts}))
