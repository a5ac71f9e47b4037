"""Compare a maths answer with its reference, part by part."""

import re
import sys
from collections.abc import Sequence
from functools import lru_cache

from cuelab.core.types import Problem
from cuelab.grading.dates import same_moment
from cuelab.grading.grader import ReferenceGrader
from cuelab.grading.maths.finding import all_values_in, find_value, value_in
from cuelab.grading.maths.notation import as_formula, tidy_latex
from cuelab.grading.maths.quantities import same_quantity
from cuelab.grading.maths.values import Part, parse_value, plain_value, value_key
from cuelab.grading.response import Response
from cuelab.grading.workers import Workers

TIME_LIMIT = 5.0  # seconds for one comparison
_MOST_PARTS = 64
_VERB = r"(?:will|is|was|has|can|wins|won|[a-z]{3,}ed) (?!not\b)"

_workers = Workers(
    "The maths grader did not start. `python -m cuelab.grading.maths.worker` shows why.",
    lambda: [sys.executable, "-P", "-m", "cuelab.grading.maths.worker"],
)


class _TimedOut(Exception):
    """SymPy ran out of time or memory."""


@lru_cache(maxsize=100_000)
def _ask_sympy(reference: str, answer: str) -> bool | None:
    return _workers.ask([reference, answer], TIME_LIMIT)


def _same_formula(reference: str, answer: str) -> bool:
    verdict = _ask_sympy(reference, answer)
    if verdict is None:
        raise _TimedOut
    return verdict


def _as_latex(part: Part, other: Part) -> str:
    """A name stays where it may belong to an equation: y = 2x is also 2x - y = 0."""
    if part.quantity is not None and part.quantity.is_degrees and "\\pi" in other.text:
        return rf"\frac{{({part.quantity.value}) \pi}}{{180}}"
    text = part.text
    if part.quantity is not None:
        exact = part.quantity.last_place is None or not re.fullmatch(r"-?[\d.]+", text)
        text = str(part.quantity.value) if exact else text
    if part.name and "=" in other.text:
        return f"{part.name} = {text}"
    return text


def _same_part(reference: Part, answer: Part) -> bool:
    if reference.quantity is not None and answer.quantity is not None:
        return same_quantity(reference.quantity, answer.quantity)
    if reference.sort == answer.sort == "moment":
        return same_moment(reference.text, answer.text)
    if reference.key == answer.key:
        return True
    if reference.sort == answer.sort == "words":
        # "Petya" gives the answer that "Petya will win" does.
        return re.match(rf"{re.escape(answer.text)} {_VERB}", reference.text) is not None
    if {reference.sort, answer.sort} & {"words", "moment"}:
        return False
    return _same_formula(_as_latex(reference, answer), _as_latex(answer, reference))


def _has_distinct_names(parts: Sequence[Part]) -> bool:
    names = {part.name for part in parts}
    return None not in names and len(names) == len(parts)


def _same_list(references: Sequence[Part], answers: Sequence[Part]) -> bool:
    """Lists of one length. Roots may come in any order, and named values go by their names."""
    named = _has_distinct_names(references), _has_distinct_names(answers)
    if all(named) and {part.name for part in references} == {part.name for part in answers}:
        by_name = {part.name: part for part in answers}
        return all(_same_part(part, by_name[part.name]) for part in references)
    if any(named):
        return all(map(_same_part, references, answers))
    unmatched = list(answers)
    for reference in references:
        unmatched.sort(key=lambda answer: answer.key != reference.key)  # which spares SymPy
        match = next((answer for answer in unmatched if _same_part(reference, answer)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _same_value(reference: str, answer: str) -> bool:
    references = parse_value(reference)
    answers = parse_value(answer)
    if len(answers) > _MOST_PARTS:
        return value_key(reference) == value_key(answer)
    if len(references) == len(answers):
        return _same_list(references, answers)
    if len(references) == 1 and all(_same_part(references[0], part) for part in answers):
        return True  # one value in several forms: "1/2 or 0.5"
    # One side may be a tuple or a union, and the other its members: (1, 2) and "x = 1, y = 2".
    single = min(references, answers, key=len)
    if len(single) == 1 and re.search(r"^[(\[].*,|\\cup|\\mid|[<>]|\\[lg]e", single[0].text):
        return _same_formula(as_formula(plain_value(reference)), as_formula(plain_value(answer)))
    return False


def _readings(text: str) -> list[str]:
    """The text, and other ways in which it gives its value."""
    readings = re.split(r"\\approx|≈", text)
    if len(readings) > 1:
        readings = [side.strip() for side in readings if re.search(r"\d|\\", side)]
    parts = parse_value(text)
    if any(part.sort == "words" for part in parts) or re.search(r"\\text\{ *[a-z]{2}", text):
        readings += filter(None, [value_in(tidy_latex(text))])
    return readings


def _reference_readings(reference: str) -> list[str]:
    """A sentence with several numbers asks for all of them."""
    if any(part.sort == "words" for part in parse_value(reference)):
        return [reference, *filter(None, [all_values_in(tidy_latex(reference))])]
    return _readings(reference)


def equivalent(reference: str, answer: str) -> bool | None:
    """None if SymPy ran out of time or memory."""
    if reference == answer:
        return True
    try:
        for expected in _reference_readings(reference):
            if any(_same_value(expected, given) for given in _readings(answer)):
                return True
    except _TimedOut:
        return None
    return False


class MathsGrader(ReferenceGrader):
    """`kind` is "number" or "math". Both are read alike, so that their keys agree."""

    waits = True

    def __init__(self, kind: str = "math") -> None:
        self.kind = kind

    def find(self, problem: Problem, response: Response) -> str | None:
        return find_value(response)

    def key(self, answer: str) -> str:
        return value_key(answer)

    def matches(self, problem: Problem, answer: str) -> bool | None:
        return equivalent(problem.answer, answer)
