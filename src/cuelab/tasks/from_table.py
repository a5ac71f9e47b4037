"""Turn a table's rows into problems, and choose their grader.

A few rows that cannot be used are left out and counted. If most cannot, the file is refused with
the first one's cause. If half of the rows or more have no answer, they are problems without a
reference.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from cuelab.core.errors import CuelabError, without_controls
from cuelab.core.types import Problem
from cuelab.grading.code.grader import sandbox_command
from cuelab.grading.grader import Grader
from cuelab.grading.kinds import grader_for_references, grader_of_kind
from cuelab.grading.labels import LabelGrader
from cuelab.grading.statements import MAX_ANSWER
from cuelab.io.rows import Row
from cuelab.io.table import Table, UnusableRow
from cuelab.tasks import countdown, options, programs, questions
from cuelab.tasks.options import AnswerKey, Options, choice_problem, find_option_reader
from cuelab.tasks.questions import Question, QuestionColumns
from cuelab.tasks.references import (
    ANSWERS,
    CLASSES,
    final_answer,
    find_answer_column,
    is_worked_solution,
    read_references,
)

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Columns:
    """Column names, where the usual ones do not apply."""

    problem: str | None = None
    answer: str | None = None
    choices: str | None = None

    def expected(self) -> list[str]:
        """Every name that marks a sheet's row as its header."""
        named = filter(None, (self.problem, self.answer, self.choices))
        usual = (*questions.EXPECTED, *options.EXPECTED, *programs.EXPECTED, *countdown.NUMBERS)
        return [*usual, *ANSWERS, *CLASSES, *named]


@dataclass(frozen=True, slots=True)
class TableProblems:
    """`problems` are by the row's index. `grader` is None if nothing tells the kind of answer."""

    problems: dict[int, Problem]
    grader: Grader | None
    notes: list[str]


class _Rows:
    """A table's usable rows, and why the others are not."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._causes: dict[int, str] = {}

    def leave_out(self, index: int, cause: str) -> None:
        self._causes.setdefault(index, cause)

    def usable(self) -> Iterable[tuple[int, Row]]:
        return [(i, row) for i, row in enumerate(self.table.rows) if i not in self._causes]

    def read(self, reader: Callable[[dict[str, Any]], T]) -> dict[int, T]:
        found = {}
        for index, row in self.usable():
            try:
                found[index] = reader(row.cells)
            except UnusableRow as error:
                self.leave_out(index, str(error))
            except CuelabError as error:
                raise CuelabError(f"{self.table.where(row)}: {error}.") from error
        return found

    def notes(self) -> list[str]:
        """Raises the first cause if most rows were left out."""
        if not self._causes:
            return []
        index = min(self._causes)
        total = len(self.table.rows)
        first = f"{self.table.where(self.table.rows[index])}: {self._causes[index]}."
        if 2 * len(self._causes) > total:
            raise CuelabError(first)
        note = f"Left out {len(self._causes):,} of {total:,} rows that cannot be used. {first}"
        log.warning("%s", note)
        return [note]


def _headerless_columns(table: Table) -> Columns:
    """One column is the problems. Of two, the one with the longer texts is."""
    if table.columns == ["1"]:
        return Columns(problem="1")
    if table.columns != ["1", "2"]:
        raise CuelabError(
            f"{table.name} has no header. Add one, or give --problem-column and --answer-column "
            f"as numbers from 1 to {len(table.columns)}."
        )
    answer, problem = sorted("12", key=lambda c: sum(len(r.cells.get(c, "")) for r in table.rows))
    return Columns(problem=problem, answer=answer)


def _read_questions(
    rows: _Rows, named: str | None, responses: str | None
) -> tuple[str | None, dict[int, Question]]:
    """In a file of `responses` the questions only give context, and may be absent."""
    if responses is None:
        columns = QuestionColumns(rows.table, named, "--problem-column")
        return columns.column, rows.read(columns.read)
    unknown = {index: Question("") for index, _ in rows.usable()}
    try:
        columns = QuestionColumns(rows.table, named, "", taken=[responses])
    except CuelabError:
        return None, unknown
    return columns.column, unknown | _Rows(rows.table).read(columns.read)


def _reply_as_reference(question: Question) -> list[str]:
    """A conversation's last reply is the reference if it is short, or states an answer."""
    answer = final_answer(question.reply or "")
    if not answer or len(answer) > MAX_ANSWER or is_worked_solution(answer):
        return []
    return [answer]


def _read_choices(
    rows: _Rows, columns: Columns, column: str | None, references: dict[int, list[str]]
) -> dict[int, tuple[Options, str]]:
    """The options and the right letter of each row that has options."""
    reader = find_option_reader(rows.table, columns.choices)
    if reader is None:
        return {}
    listed = {
        index: found for index, found in _Rows(rows.table).read(reader).items() if found.texts
    }
    answered = [(references[i][0], found) for i, found in listed.items() if references.get(i)]
    key = AnswerKey(column or "", answered)
    are_variables = rows.table.find("a") and not rows.table.find(*options.LISTS)
    if are_variables and key.rows_that_fit < len(answered) / 2:
        return {}  # as in a table of a, b, "What is a + b?" and the sum

    choices = {}
    for index, found in rows.read(reader).items():
        try:
            if found.right is not None:
                choices[index] = found, chr(ord("A") + found.right)
            elif found.texts and references[index]:
                choices[index] = found, key.letter(references[index][0], found)
            elif found.texts:
                choices[index] = found, ""
        except UnusableRow as error:
            rows.leave_out(index, str(error))
    return choices


def _read_problems(
    rows: _Rows, columns: Columns, kind: str | None, responses: str | None
) -> dict[int, Problem]:
    table = rows.table
    question_column, asked = _read_questions(rows, columns.problem, responses)
    column = find_answer_column(table, columns.answer, question_column)
    if column:
        references = rows.read(lambda cells: read_references(table, cells, column))
    else:
        references = {index: _reply_as_reference(question) for index, question in asked.items()}
    choices = _read_choices(rows, columns, column, references)

    problems = {}
    for index, row in rows.usable():
        question = asked[index]
        answer, *aliases = references[index] or [""]
        if index in choices:
            found, letter = choices[index]
            problem = choice_problem(question.text, found.texts, letter)
            if kind not in (None, "choice") and letter:  # the answer is then the option's text
                problem = Problem(problem.text, found.texts[ord(letter) - ord("A")])
        else:
            problem = Problem(question.text, answer, {"aliases": aliases} if aliases else {})
        problems[index] = replace(problem, history=question.history, row=row.cells)

    unanswered = [index for index, problem in problems.items() if not problem.answer]
    if 2 * len(unanswered) < len(problems):
        for index in unanswered:
            rows.leave_out(index, f"it has nothing under {column or 'the last turn'!r}")
    elif problems and not column and len(unanswered) == len(problems):
        log.warning(
            "%s has no column of answers, so it has no accuracy. Its columns are: %s. If one of "
            "them holds the answers, name it with --answer-column.",
            table.name,
            without_controls(", ".join(table.columns[:30])),
        )
    return {index: problems[index] for index, _ in rows.usable()}


def with_label_hint(problems: Collection[Problem], grader: Grader | None) -> list[Problem]:
    """The prompt lists the labels, unless the problems do so themselves.

    The references of a partly labelled task may not hold every label, so they are not listed.
    """
    if not isinstance(grader, LabelGrader) or not all(problem.answer for problem in problems):
        return list(problems)

    def lists_them(problem: Problem) -> bool:
        shown = "\n".join([*(turn.content for turn in problem.history), problem.text]).casefold()
        return all(label.casefold() in shown for label in grader.labels)

    if all(map(lists_them, problems)):
        return list(problems)
    hint = f"Answer with one of: {', '.join(grader.labels)}."
    return [replace(problem, hint=hint) for problem in problems]


def read_table_problems(
    table: Table, columns: Columns, kind: str | None, *, responses: str | None = None
) -> TableProblems:
    """`kind` overrides the kind of answer. `responses` names the column of a file to grade."""
    rows = _Rows(table)
    if kind == "code" or (kind is None and programs.has_programs(table)):
        sandbox_command()  # without a sandbox, nothing should be sampled
        problems = rows.read(programs.ProgramColumns(table, columns.problem, columns.answer).read)
        return TableProblems(problems, grader_of_kind("code"), rows.notes())
    if kind == "countdown" or (kind is None and countdown.has_puzzles(table)):
        problems = rows.read(countdown.PuzzleColumns(table, columns.answer).read)
        return TableProblems(problems, grader_of_kind("countdown"), rows.notes())

    if table.columns[0] == "1" and not columns.problem:
        columns = _headerless_columns(table)
    problems = _read_problems(rows, columns, kind, responses)
    grader = grader_for_references(list(problems.values()), kind) if problems else None
    if responses is None and grader and kind != "text":
        for index, problem in list(problems.items()):
            is_prose = is_worked_solution(problem.answer) and grader.kind in ("number", "math")
            if is_prose or len(problem.answer) > MAX_ANSWER:
                del problems[index]
                rows.leave_out(
                    index,
                    "its answer is a piece of prose, with no final answer in a box or after ####. "
                    "Name another column with --answer-column, or give --grader judge:MODEL",
                )
    hinted = with_label_hint(problems.values(), grader)
    return TableProblems(dict(zip(problems, hinted, strict=True)), grader, rows.notes())
