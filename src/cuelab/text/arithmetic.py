"""Exact arithmetic on text that a model wrote: whole numbers, + - * / and brackets.

The text is untrusted, so nothing is executed. A recursive-descent parser evaluates it in fractions,
and limits on its length bound the time and memory that it can take.
"""

import re
from dataclasses import dataclass
from fractions import Fraction

MAX_LENGTH = 300  # characters, which also bounds the size of the numbers
_MOST_BRACKETS = MAX_LENGTH // 6
_DEEPEST_FRACTION = 4
_END = ""  # the token after the last
_TOKEN = re.compile(r"[0-9]+|\S")
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_PLAIN_SPELLINGS = {
    re.compile(r"\\(?:left|right)\b|\\[,;! ]|\\[()\[\]]|[$`]"): " ",
    re.compile(r"\\(?:times|cdot)|[×·⋅]|(?<=[\d)]) ?x ?(?=[\d(])"): "*",
    re.compile(r"\\div|÷"): "/",
    re.compile("–"): "-",
    re.compile(r"\["): "(",
    re.compile(r"\]"): ")",
}


@dataclass(frozen=True, slots=True)
class Calculation:
    """An expression's value, and the numbers in it in the order they were written."""

    value: Fraction
    numbers: tuple[int, ...]


class _Parser:
    """Evaluates as it parses, with one method for each level of precedence.

    A malformed expression raises ValueError.
    """

    def __init__(self, text: str) -> None:
        self._tokens = [_END, *reversed(_TOKEN.findall(text))]  # The next one is last.
        self.numbers: list[int] = []

    def expression(self) -> Fraction:
        value = self._sum()
        self._expect(_END)
        return value

    def _expect(self, wanted: str) -> None:
        token = self._tokens.pop()
        if token != wanted:
            raise ValueError(token)

    def _sum(self) -> Fraction:
        value = self._product()
        while self._tokens[-1] in ("+", "-"):
            if self._tokens.pop() == "+":
                value += self._product()
            else:
                value -= self._product()
        return value

    def _product(self) -> Fraction:
        value = self._factor()
        while self._tokens[-1] in ("*", "/"):
            if self._tokens.pop() == "*":
                value *= self._factor()
            else:
                value /= self._factor()
        return value

    def _factor(self) -> Fraction:
        token = self._tokens.pop()
        if token == "-":
            return -self._factor()
        if token == "(":
            value = self._sum()
            self._expect(")")
            return value
        if not (token.isascii() and token.isdecimal()):
            raise ValueError(token)
        number = int(token)
        self.numbers.append(number)
        return Fraction(number)


def calculate(text: str) -> Calculation | None:
    """None unless the text is a well-formed expression that has a value."""
    if len(text) > MAX_LENGTH or text.count("(") > _MOST_BRACKETS:
        return None
    parser = _Parser(text)
    try:
        value = parser.expression()
    except (ValueError, ZeroDivisionError):
        return None
    return Calculation(value, tuple(parser.numbers))


def plain_signs(text: str) -> str:
    """The text with LaTeX and typographic signs written as + - * / and round brackets."""
    # Each pass rewrites the innermost fractions.
    for _ in range(min(_DEEPEST_FRACTION, text.count("frac{"))):
        text = _FRACTION.sub(r"((\1)/(\2))", text)
    for pattern, plain in _PLAIN_SPELLINGS.items():
        text = pattern.sub(plain, text)
    return text


def trim(formula: str) -> str:
    """The formula without the emphasis and the brackets of the prose around it."""
    formula = formula.lstrip(" \t*").rstrip(" \t*-(")
    while formula.endswith(")") and formula.count(")") > formula.count("("):
        formula = formula[:-1].rstrip()
    while formula.startswith("(") and formula.count("(") > formula.count(")"):
        formula = formula[1:].lstrip()
    return formula
