"""Countdown: an expression that reaches a target with + - * /, using every number exactly once."""

import re

from cuelab.core.types import Grade, Problem
from cuelab.grading.grader import VERSION
from cuelab.grading.response import Response
from cuelab.grading.statements import MAX_ANSWER, find_statements
from cuelab.text.arithmetic import calculate, plain_signs, trim

# Wider than the rules allow, so that 5**3+2 and abs(9-2) are taken whole, and then rejected.
_FORMULA = re.compile(
    r"(?:\b[A-Za-z]+(?=\(\d)|[\d(])(?:[\d()+\-*/^%= \t]|\.(?=\d)|[a-z]+(?=\(\d))*"
)
_OPERATION = re.compile(r"[\d)]\s*[-+*/^%]+\s*[\d(a-z-]")


def last_expression(text: str) -> str | None:
    """The last calculation in a text; of a chain of equalities, the first side that is one."""
    text = plain_signs(text[-20 * MAX_ANSWER :])
    for match in reversed(list(_FORMULA.finditer(text))):
        formula = match[0][:MAX_ANSWER]
        if text[: match.start()].endswith("-"):
            formula = "-" + formula
        for side in formula.split("="):
            if _OPERATION.search(side):
                return trim(side)
    return None


def _find_expression(response: Response) -> str | None:
    for statement in find_statements(response):
        if expression := last_expression(statement.text):
            return expression
        number = re.fullmatch(r"\W*(\d+)\W*", statement.text)
        if number and statement.form != "phrase" and not statement.below_label:
            return number[1]
    if response.unfinished:
        return None
    return last_expression(response.text)


class CountdownGrader:
    """Checks a response's last expression against the puzzle's numbers and target."""

    kind = "countdown"
    identity = f"countdown {VERSION}"
    waits = False

    def grade(self, problem: Problem, response: Response) -> Grade:
        answer = _find_expression(response)
        if answer is None:
            return Grade(answer=None, score=0.0)
        result = calculate(answer)
        if result is None:
            return Grade(answer=answer, score=0.0, key="".join(answer.split()), malformed=True)
        used = sorted(result.numbers)
        uses_each_once = used == sorted(problem.data["numbers"])
        is_right = uses_each_once and result.value == problem.data["target"]
        return Grade(answer=answer, score=float(is_right), key=f"{result.value} from {used}")
