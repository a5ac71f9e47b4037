"""A process that compares two formulas.

math-verify parses both. Expressions and equations are then compared by their values at a few
points, relative to their size, because math-verify rounds to six decimals and reads an equation
as its right side. It decides all the rest: sets, intervals, tuples and matrices.
"""

import random
import re
from dataclasses import replace
from typing import Any

from cuelab.grading.serve import serve

_DIGITS = 40
_EXACT, _ROUNDED = 1e-30, 1e-6  # relative tolerances, without and with a decimal in the formulas


def _parse(latex: str, *, drop_units: bool = False) -> list[Any]:
    """By default math-verify would read 2t as 2, and unknown LaTeX as a number in it."""
    from math_verify import LatexExtractionConfig, parse

    usual = LatexExtractionConfig().normalization_config
    config = LatexExtractionConfig(normalization_config=replace(usual, units=drop_units))
    boxed = f"$\\boxed{{{latex.replace(' or ', ', ')}}}$"  # it misreads bare LaTeX
    return parse(boxed, [config], parsing_timeout=None)


def _values(expressions: list[Any], sign: int, seed: int) -> list[Any] | None:
    """At one random point, whose coordinates all have this sign. None if any has no value there."""
    import sympy

    rng = random.Random(seed)
    symbols = set().union(*(expression.free_symbols for expression in expressions))
    names = sorted({str(symbol).lower() for symbol in symbols})
    point = {name: sympy.Rational(sign * rng.randint(1100, 2900), 1013) for name in names}
    if "e" in point:
        point["e"] = sympy.E
    if "i" in point:
        point["i"] = sympy.I
    at = {symbol: point[str(symbol).lower()] for symbol in symbols}
    try:
        values = [expression.subs(at).evalf(_DIGITS) for expression in expressions]
        if all(value.is_number and value.is_finite for value in values):
            return values
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        pass
    return None


def _is_close(first: Any, second: Any, tolerance: float) -> bool:
    return bool(abs(first - second) <= tolerance * max(abs(first), abs(second)))


def _rounding_tolerance(reference: Any, answer: Any, text: str) -> float:
    """A reference such as 3.14 accepts the exact value that rounds to it."""
    import sympy

    digits = text.lstrip("-0.").replace(".", "")
    if reference.is_Number and "." in text and digits.isdigit() and len(digits) >= 3:
        return 0.5 / int(digits)
    has_decimals = "." in text or answer.has(sympy.Float)
    return _ROUNDED if has_decimals else _EXACT


def _same_expression(reference: Any, answer: Any, tolerance: float) -> bool | None:
    """None if they agree at positive points alone, as |x| and x do, or have no value."""
    for sign, seed in ((1, 0), (1, 1), (-1, 2)):
        values = _values([reference, answer], sign, seed)
        if values is None:
            return None
        if not _is_close(values[0], values[1], tolerance):
            return False if sign > 0 else None
        if not (reference.free_symbols or answer.free_symbols):
            break
    return True


def _same_equation(reference: Any, answer: Any) -> bool:
    """Whether one is a multiple of the other, once all terms are on one side."""
    sides = [reference.lhs - reference.rhs, answer.lhs - answer.rhs]
    ratios = []
    for seed in range(3):
        values = _values(sides, 1, seed)
        if values is None or not all(values):
            return False
        ratios.append(values[0] / values[1])
    return all(_is_close(ratios[0], ratio, _ROUNDED) for ratio in ratios)


def _as_set(parsed: Any) -> Any:
    """The real numbers that an interval, a union or an inequality in one variable stands for."""
    import sympy

    if isinstance(parsed, sympy.Tuple) and len(parsed) == 2:
        return sympy.Interval.open(*parsed)
    if isinstance(parsed, sympy.Interval | sympy.Union | sympy.Complement):
        return parsed
    if isinstance(parsed, sympy.FiniteSet):  # as "x < 1 or x > 3" is parsed
        parts = [_as_set(part) for part in parsed.args if not isinstance(part, sympy.Tuple)]
        return sympy.Union(*parts) if len(parts) == len(parsed) and None not in parts else None
    is_inequality = isinstance(parsed, sympy.And | sympy.Or | sympy.Rel)
    if is_inequality and not parsed.has(sympy.Eq) and len(parsed.free_symbols) == 1:
        return parsed.as_set()
    return None


def _same_set(reference: Any, answer: Any) -> bool:
    import sympy

    if isinstance(reference, sympy.Tuple) and isinstance(answer, sympy.Tuple):
        return False  # two points
    try:
        sets = _as_set(reference), _as_set(answer)
        return sets[0] is not None and sets[0] != sympy.EmptySet and bool(sets[0] == sets[1])
    except (NotImplementedError, AttributeError, TypeError, ValueError):
        return False


def _with_counter_of(reference: Any, answer: Any) -> Any:
    """In a family of angles such as kπ, the name of the integer means nothing."""
    import sympy

    counters = [list(formula.free_symbols) for formula in (reference, answer)]
    names = {str(symbol) for symbols in counters for symbol in symbols}
    if reference.has(sympy.pi) and names <= {"k", "m", "n"} and list(map(len, counters)) == [1, 1]:
        return answer.subs(counters[1][0], counters[0][0])
    return answer


def _ends_in_a_unit(latex: str) -> bool:
    return re.search(r" [a-z]{2,}(?:\^\{?\d\}?)?$", latex) is not None


def _compare(reference_text: str, answer_text: str) -> bool:
    import sympy
    from math_verify import verify

    def is_expression(parsed: Any) -> bool:
        return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix

    def is_equation(parsed: Any) -> bool:
        return isinstance(parsed, sympy.Eq) and all(map(is_expression, parsed.args))

    references = _parse(reference_text, drop_units=_ends_in_a_unit(reference_text))
    if not references:
        return False
    is_constant = not getattr(references[0], "free_symbols", True)
    answers = _parse(answer_text, drop_units=is_constant)
    if not answers:
        return False
    reference = references[0]
    answer = answers[0]
    if is_equation(reference):
        return is_equation(answer) and _same_equation(reference, answer)
    if is_expression(reference) and is_expression(answer):
        tolerance = _rounding_tolerance(reference, answer, reference_text)
        if "." in answer_text:
            tolerance = max(tolerance, _ROUNDED)
        verdict = _same_expression(reference, _with_counter_of(reference, answer), tolerance)
        if verdict is not None:
            return verdict
    return _same_set(reference, answer) or verify(references, answers, timeout_seconds=None)


if __name__ == "__main__":
    serve(_compare, lambda: _compare("x+1", "1+x"))
