"""Countdown: reach a target with + - * /, using every number exactly once."""

import random
import re
from collections.abc import Iterator, Sequence

from cuelab.core.types import Grade, Problem
from cuelab.tasks.reading import MAX_ANSWER, VERSION, Response
from cuelab.text.arithmetic import calculate, plain_signs, trim

# Wider than the rules allow, so that 5**3+2 and abs(9-2) are taken whole, and then rejected.
_FORMULA = re.compile(
    r"(?:\b[A-Za-z]+(?=\(\d)|[\d(])(?:[\d()+\-*/^%= \t]|\.(?=\d)|[a-z]+(?=\(\d))*"
)
_OPERATION = re.compile(r"[\d)]\s*[-+*/^%]+\s*[\d(a-z-]")


def countdown_problem(numbers: Sequence[int], target: int) -> Problem:
    listed = ", ".join(map(str, numbers))
    text = (
        f"Combine the numbers {listed} into an expression that equals {target}. Use each number "
        "exactly once, with only +, -, *, / and brackets. Give the expression as your answer."
    )
    return Problem(text, str(target), {"numbers": list(numbers), "target": target})


def generate_countdown(count: int) -> Iterator[Problem]:
    """Three or four numbers up to 100 and a target from 100 to 999, built from a solution."""
    rng, seen = random.Random("countdown"), set[tuple[int, ...]]()
    while len(seen) < count:
        numbers = [rng.randint(1, 100) for _ in range(rng.randint(3, 4))]
        values = list(numbers)
        while len(values) > 1:
            rng.shuffle(values)
            small, large = sorted([values.pop(), values.pop()])
            exact = [large // small] if small and large % small == 0 else []
            values.append(rng.choice([large + small, large - small, large * small, *exact]))
        content = (*sorted(numbers), values[0])
        if 100 <= values[0] <= 999 and content not in seen:
            seen.add(content)
            yield countdown_problem(numbers, values[0])


def last_expression(text: str) -> str | None:
    """The last calculation in a text; of a chain of equalities, the first side that is one."""
    text = plain_signs(text[-20 * MAX_ANSWER :])
    for match in reversed(list(_FORMULA.finditer(text))):
        sign = "-" if text[: match.start()].endswith("-") else ""
        for side in (sign + match[0][:MAX_ANSWER]).split("="):
            if _OPERATION.search(side):
                return trim(side)
    return None


class CountdownGrader:
    name = f"countdown {VERSION}"
    waits = False

    def grade(self, problem: Problem, response: Response) -> Grade:
        answer = None
        for statement in response.statements():
            answer = last_expression(statement.text)
            if answer is None and statement.form != "phrase" and not statement.below_label:
                answer = next(iter(re.findall(r"^\W*(\d+)\W*$", statement.text)), None)
            if answer:
                break
        if answer is None and not response.unfinished:
            answer = last_expression(response.text)
        if answer is None:
            return Grade(None, False)
        result = calculate(answer)
        if result is None:
            return Grade(answer, False, "".join(answer.split()), malformed=True)
        used = sorted(result.numbers)
        right = used == sorted(problem.data["numbers"]) and result.value == problem.data["target"]
        return Grade(answer, right, f"{result.value} from {used}")
