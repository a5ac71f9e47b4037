"""Countdown puzzles: reach a target with + - * /, using every number exactly once."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cuelab.core.types import Problem
from cuelab.io.table import Table, UnusableRow, required_cell

NUMBERS = ("numbers", "nums")


def countdown_problem(numbers: Sequence[int], target: int) -> Problem:
    listed = ", ".join(map(str, numbers))
    text = (
        f"Combine the numbers {listed} into an expression that equals {target}. Use each number "
        "exactly once, with only +, -, *, / and brackets. Give the expression as your answer."
    )
    return Problem(text, str(target), {"numbers": list(numbers), "target": target})


def generate_countdown(count: int) -> Iterator[Problem]:
    """Three or four numbers up to 100 and a target from 100 to 999, built from a solution."""
    rng = random.Random("countdown")
    seen = set[tuple[int, ...]]()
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


def has_puzzles(table: Table) -> bool:
    return bool(table.find(*NUMBERS) and table.find("target"))


def _whole_number(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,18})(?:\.0+)?", str(value).strip())
    if match is None:
        raise UnusableRow("numbers and target must be whole numbers")
    return int(match[1])


class PuzzleColumns:
    """Reads a Countdown puzzle from a row's numbers and target."""

    def __init__(self, table: Table, answer: str | None) -> None:
        self._numbers = table.require("numbers", NUMBERS, None, "")
        self._target = table.require("target", ["target"], answer, "--answer-column")

    def read(self, cells: dict[str, Any]) -> Problem:
        numbers = required_cell(cells, self._numbers)
        if not isinstance(numbers, list):
            numbers = re.findall(r"[^\s,;\[\]()]+", str(numbers))
        if not numbers:
            raise UnusableRow("it has no numbers")
        target = _whole_number(required_cell(cells, self._target))
        return countdown_problem(list(map(_whole_number, numbers)), target)
