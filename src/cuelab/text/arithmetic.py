"""Exact arithmetic on untrusted text: whole numbers, + - * / and brackets. Nothing is executed."""

import re
from dataclasses import dataclass
from fractions import Fraction

MAX_LENGTH = 300  # characters, which also bounds the nesting and the size of numbers
_TOKEN = re.compile(r"[0-9]+|\S")
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"\\(?:left|right)\b|\\[,;! ]|\\[()\[\]]|[$`]", " "),
        (r"\\(?:times|cdot)|[×·⋅]|(?<=[\d)]) ?x ?(?=[\d(])", "*"),
        (r"\\div|÷", "/"),
        ("–", "-"),
        (r"\[", "("),
        (r"\]", ")"),
    ]
]
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")


@dataclass(frozen=True, slots=True)
class Calculation:
    value: Fraction
    numbers: tuple[int, ...]  # as written, in order


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = ["", *reversed(_TOKEN.findall(text))]
        self.numbers: list[int] = []

    def sum(self) -> Fraction:
        value = self.product()
        while self.tokens[-1] in ("+", "-"):
            value += self.product() if self.tokens.pop() == "+" else -self.product()
        return value

    def product(self) -> Fraction:
        value = self.factor()
        while self.tokens[-1] in ("*", "/"):
            value *= self.factor() if self.tokens.pop() == "*" else 1 / self.factor()
        return value

    def factor(self) -> Fraction:
        token = self.tokens.pop()
        if token == "-":
            return -self.factor()
        if token == "(":
            value = self.sum()
            if self.tokens.pop() == ")":
                return value
        elif token.isascii() and token.isdecimal():
            self.numbers.append(int(token))
            return Fraction(self.numbers[-1])
        raise ValueError(token)


def calculate(text: str) -> Calculation | None:
    """None for anything but a well-formed expression with a value."""
    if len(text) > MAX_LENGTH or text.count("(") > MAX_LENGTH // 6:
        return None
    parser = _Parser(text)
    try:
        value = parser.sum()
    except (ValueError, ZeroDivisionError):
        return None
    return Calculation(value, tuple(parser.numbers)) if parser.tokens == [""] else None


def plain_signs(text: str) -> str:
    """With LaTeX and typographic signs written as + - * / and round brackets."""
    for _ in range(min(4, text.count("frac{"))):  # fractions may nest
        text = _FRACTION.sub(r"((\1)/(\2))", text)
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return text


def trim(formula: str) -> str:
    """Without the emphasis and the brackets of the prose around it."""
    formula = formula.lstrip(" \t*").rstrip(" \t*-(")
    while formula.endswith(")") and formula.count(")") > formula.count("("):
        formula = formula[:-1].rstrip()
    while formula.startswith("(") and formula.count("(") > formula.count(")"):
        formula = formula[1:].lstrip()
    return formula
