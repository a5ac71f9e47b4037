"""Grade a file of anyone's responses."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, require_choice
from cuelab.core.tables import read_table
from cuelab.core.types import Grade, Result
from cuelab.tasks.files import GRADERS, Columns, kind_of, read_problems
from cuelab.tasks.math_grader import THREADS
from cuelab.tasks.reading import Reading, Response

_RESPONSES = ("response", "responses", "completion", "output", "generation", "text")


@dataclass(frozen=True)
class Grading(Result):
    """One entry a row: a grade, or a list of them where the row holds a list of responses."""

    rows: list[Grade | list[Grade]]

    @property
    def grades(self) -> list[Grade]:
        return [grade for row in self.rows for grade in (row if isinstance(row, list) else [row])]

    def _each(self, name: str) -> list[Any]:
        return [
            [getattr(grade, name) for grade in row] if isinstance(row, list) else getattr(row, name)
            for row in self.rows
        ]

    @property
    def correct(self) -> list[Any]:
        return self._each("correct")

    def to_dict(self) -> dict[str, Any]:
        grades = self.grades
        return {
            "correct": self.correct,
            "answers": self._each("answer"),
            "responses": len(grades),
            "accuracy": sum(grade.correct for grade in grades) / len(grades),
            "unanswered": sum(grade.answer is None for grade in grades) / len(grades),
            "timed_out": sum(grade.timed_out for grade in grades),
        }


def grade_file(
    path: str | os.PathLike[str],
    grader: str | None = None,
    *,
    response_column: str | None = None,
    answer_column: str | None = None,
    lenient: bool = False,
) -> Grading:
    """With `lenient`, a response that states no answer is graded on its last number."""
    if grader:
        require_choice("--grader", grader, GRADERS)
    columns = Columns(answer=answer_column)
    table = read_table(Path(path), [*columns.expected(), *_RESPONSES, response_column or "text"])
    column = table.require("response", _RESPONSES, response_column, "--response-column")
    kind = grader or kind_of(table, columns)
    problems, reading = read_problems(table, kind, columns, asked=False), Reading(lenient=lenient)

    def grade(index: int, cell: Any) -> Grade:
        if isinstance(cell, list | dict):
            raise CuelabError(
                f"{table.where(index)}: {column!r} is not text or a list of texts. "
                "Name the text with --response-column, as in a.b or a.0."
            )
        text = "" if cell is None else str(cell)
        return GRADERS[kind].grade(problems[index], Response(text, reading))

    def grade_row(index: int, cell: Any) -> Grade | list[Grade]:
        if isinstance(cell, list):
            return [grade(index, item) for item in cell or [None]]
        return grade(index, cell)

    cells = table.cells(column, optional=True)
    with ThreadPoolExecutor(THREADS) as pool:
        return Grading(list(pool.map(grade_row, range(len(cells)), cells)))
