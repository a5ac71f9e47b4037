"""`cuelab grade`: grade a file of anyone's responses."""

from dataclasses import dataclass
from typing import Annotated, Any

from cuelab.core.conditions import AnswerExtraction
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.core.types import Grade, Result
from cuelab.evaluation.tasks import parse_grader
from cuelab.grading.grader import grade_all
from cuelab.grading.kinds import grader_of_kind, kind_of_responses
from cuelab.grading.response import Response
from cuelab.io.files import PathLike
from cuelab.io.rows import is_blank, lookup
from cuelab.io.table import read_table
from cuelab.tasks.from_table import Columns, read_table_problems

_RESPONSES = ("response", "responses", "completion", "output", "generation", "text")
_DECIDING = 500  # responses that decide the kind of answer, in a file with no references


@dataclass(frozen=True)
class Grading(Result):
    """One entry a row: a grade, a list for a list of responses, or None if it is unusable."""

    rows: list[Grade | list[Grade] | None]
    kind: str
    notes: list[str]

    @property
    def grades(self) -> list[Grade]:
        grades = []
        for row in self.rows:
            if isinstance(row, list):
                grades += row
            elif row is not None:
                grades.append(row)
        return grades

    def _by_row(self, name: str) -> list[Any]:
        values: list[Any] = []
        for row in self.rows:
            if isinstance(row, list):
                values.append([getattr(grade, name) for grade in row])
            else:
                values.append(row and getattr(row, name))
        return values

    @property
    def correct(self) -> list[Any]:
        return self._by_row("correct")

    @property
    def accuracy(self) -> float | None:
        """Of the responses that have a score."""
        scores = [grade.score for grade in self.grades if grade.score is not None]
        return sum(scores) / len(scores) if scores else None

    def to_dict(self) -> dict[str, Any]:
        grades = self.grades
        return {
            "kind": self.kind,
            "correct": self.correct,
            "answers": self._by_row("answer"),
            "responses": len(grades),
            "accuracy": self.accuracy,
            "unanswered": sum(grade.answer is None for grade in grades) / len(grades),
            "unscored": sum(grade.score is None for grade in grades),
            "timed_out": sum(grade.timed_out for grade in grades),
            "left_out": self.rows.count(None),
            "notes": self.notes,
        }


@public()
def grade_file(
    path: PathLike,
    grader: Annotated[Any, Option("--grader")] = None,
    *,
    response_column: str | None = None,
    answer_column: str | None = None,
    lenient: bool = False,
) -> Grading:
    """Grade a file of responses from any source.

    Args:
        path: A table with `response`, and the columns of a task.
        grader: number, math, choice, label, text, countdown, code or judge:MODEL_OR_URL. By
            default the references decide.
        response_column: The column of responses, or of lists of them.
        answer_column: The column of reference answers.
        lenient: Infer the answer of a response that does not state one.
    """
    kind, judge = parse_grader(grader)
    columns = Columns(answer=answer_column)
    table = read_table(path, [*columns.expected(), *_RESPONSES, response_column or "text"])
    column = table.require("response", _RESPONSES, response_column, "--response-column")
    found = read_table_problems(table, columns, kind, responses=column)

    extraction = AnswerExtraction(lenient=lenient)
    pairs = []
    shapes = {}
    for index, problem in found.problems.items():
        cell = lookup(table.rows[index].cells, column)
        texts = (cell or [None]) if isinstance(cell, list) else [cell]
        shapes[index] = len(texts) if isinstance(cell, list) else None
        for text in texts:
            if isinstance(text, list | dict):
                raise CuelabError(
                    f"{table.where(table.rows[index])}: {column!r} is not text or a list of "
                    "texts. Name the text with --response-column, as in a.b or a.0."
                )
            pairs.append((problem, Response("" if is_blank(text) else str(text), extraction)))
    chosen = judge or found.grader
    if chosen is None:
        chosen = grader_of_kind(*kind_of_responses([pair[1] for pair in pairs[:_DECIDING]]))

    grades = iter(grade_all(chosen, pairs))
    rows: list[Grade | list[Grade] | None] = [None] * len(table.rows)
    for index, count in shapes.items():
        rows[index] = next(grades) if count is None else [next(grades) for _ in range(count)]
    return Grading(rows, chosen.kind, found.notes)
