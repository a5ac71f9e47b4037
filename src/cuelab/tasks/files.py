"""Turn a table's rows into problems."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.rows import suffix_of
from cuelab.core.tables import Table, lookup
from cuelab.core.types import Problem
from cuelab.tasks.choice import ChoiceGrader, choice_problem
from cuelab.tasks.code import CodeGrader, code_problem, sandbox_command
from cuelab.tasks.countdown import CountdownGrader, countdown_problem
from cuelab.tasks.math_answers import gold_answer
from cuelab.tasks.math_grader import MathGrader
from cuelab.tasks.reading import MAX_ANSWER
from cuelab.tasks.task import Grader

GRADERS: dict[str, Grader] = {
    "math": MathGrader(),
    "choice": ChoiceGrader(),
    "countdown": CountdownGrader(),
    "code": CodeGrader(),
}
QUESTIONS = ("problem", "question", "prompt", "input", "query")
ANSWERS = (
    *("answer", "target", "final_answer", "gold", "gt", "answerKey", "answer_index"),
    *("ground_truth", "reward_model.ground_truth.target", "reward_model.ground_truth"),
    "solution",  # only where no column holds the answer itself
)
_OPTIONS = ("options", "choices.text", "choices")
# What a spreadsheet or data frame leaves for a missing value, and a minus after its number.
_NO_VALUE = re.compile(r"nan|n/a|null|#[a-z/0]+[!?]?|[\d.,]+-", re.IGNORECASE)
_CODE = ("prompt", "test", "entry_point")
_NUMBERS = ("numbers", "nums")


@dataclass(frozen=True, slots=True)
class Columns:
    """Column names, where the usual ones do not apply."""

    problem: str | None = None
    answer: str | None = None
    choices: str | None = None

    def expected(self) -> list[str]:
        named = filter(None, (self.problem, self.answer, self.choices))
        return [*QUESTIONS, *ANSWERS, *_OPTIONS, *_NUMBERS, *_CODE, *named]


def _as_list(cell: Any) -> Any:
    """A CSV holds a list as JSON text."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def read_questions(table: Table, named: str | None, option: str) -> list[str]:
    column = table.require("problem", QUESTIONS, named, option)
    questions = []
    for index, cell in enumerate(table.cells(column)):
        if isinstance(cell, list):  # chat messages
            turns = [turn for turn in cell if lookup(turn, "role") == "user"]
            cell = lookup(turns[-1], "content") if turns else None
        if not isinstance(cell, str):
            raise CuelabError(f"{table.where(index)}: {column!r} is not text or a user's message.")
        if not named and (body := str(lookup(table.rows[index], "body") or "").strip()):  # SVAMP
            cell = f"{body}{'' if body[-1] in '.!?,' else '.'} {cell.strip()}"
        questions.append(cell.strip())
    return questions


def _answer_cells(table: Table, named: str | None) -> tuple[str, list[Any]]:
    column = table.require("answer", ANSWERS, named, "--answer-column")
    cells = [c[0] if isinstance(c, list) and len(c) == 1 else c for c in table.cells(column)]
    for index, cell in enumerate(cells):
        if isinstance(cell, list | dict):
            raise CuelabError(
                f"{table.where(index)}: {column!r} holds several values. "
                "Name one with --answer-column, as in a.b or a.0."
            )
    return column, cells


def _math(table: Table, questions: Sequence[str], columns: Columns) -> list[Problem]:
    column, cells = _answer_cells(table, columns.answer)
    answers = [gold_answer(cell) for cell in cells]
    is_sheet = suffix_of(table.path) in (".csv", ".tsv")
    for index, answer in enumerate(answers):
        is_prose = len(re.findall(r"(?<!\S)[A-Za-z]{2,}(?!\S)", answer)) > 6
        if _NO_VALUE.fullmatch(answer):
            raise CuelabError(f"{table.where(index)}: {answer!r} is not a usable answer.")
        if is_sheet and re.fullmatch(r"\([\d.]+\)", answer):
            raise CuelabError(
                f"{table.where(index)}: a spreadsheet may write {answer} for a negative number. "
                "Write it with its sign, and no brackets."
            )
        if not answer or len(answer) > MAX_ANSWER or is_prose:
            raise CuelabError(
                f"{table.where(index)}: {column!r} is no final answer, and has none in a box or "
                "after ####. Name another column with --answer-column."
            )
    return [Problem(*pair) for pair in zip(questions, answers, strict=True)]


def _options(table: Table, named: str | None) -> list[list[str]] | None:
    if not named and not table.find(*_OPTIONS):
        letters = [letter for letter in ascii_uppercase[:10] if table.find(letter)]
        if letters[:2] != ["A", "B"] or not table.find(*QUESTIONS):
            return None
        rows = [[lookup(row, letter) for letter in letters] for row in table.rows]
        return [[str(cell).strip() for cell in row if cell not in (None, "")] for row in rows]
    column = table.require("options", _OPTIONS, named, "--choices-column")
    lists = [_as_list(cell) for cell in table.cells(column)]
    for index, cell in enumerate(lists):
        if not isinstance(cell, list) or not 2 <= len(cell) <= len(ascii_uppercase):
            raise CuelabError(f"{table.where(index)}: {column!r} is not a list of 2 to 26 options.")
    return [[str(option).strip() for option in cell] for cell in lists]


def _choice(table: Table, questions: Sequence[str], columns: Columns) -> list[Problem]:
    column, cells = _answer_cells(table, columns.answer)
    options = _options(table, columns.choices) or [[] for _ in cells]
    answers = [gold_answer(cell) for cell in cells]
    spelled = all(answer in row for answer, row in zip(answers, options, strict=True))
    from_zero = "0" in answers or "index" in column.lower()
    problems = []
    for index, (question, answer, row) in enumerate(zip(questions, answers, options, strict=True)):
        letters, letter = ascii_uppercase[: len(row) or None], answer.strip("().").upper()
        if len(letter) == 1 and letter in letters:
            pass
        elif answer in row and (spelled or not answer.isdecimal()):
            letter = letters[row.index(answer)]
        elif answer.isdecimal() and from_zero and int(answer) < len(letters):
            letter = letters[int(answer)]
        else:
            raise CuelabError(
                f"{table.where(index)}: the answer {answer!r} is not an option's letter or text. "
                "Numbers count from 0, and only in a column that has a 0 or is called answer_index."
            )
        problems.append(choice_problem(question, row, letter))
    return problems


def _countdown(table: Table, columns: Columns) -> list[Problem]:
    numbers = table.cells(table.require("numbers", _NUMBERS, None, ""))
    targets = table.cells(table.require("target", ["target"], columns.answer, "--answer-column"))
    problems = []
    for index, (cell, target) in enumerate(zip(numbers, targets, strict=True)):
        parts = cell if isinstance(cell, list) else re.findall(r"[^\s,;\[\]()]+", str(cell))
        values = [re.fullmatch(r"(\d{1,18})(?:\.0+)?", str(v).strip()) for v in (*parts, target)]
        if not parts or not all(values):
            raise CuelabError(f"{table.where(index)}: numbers and target must be whole numbers.")
        *given, goal = (int(match[1]) for match in values if match)
        problems.append(countdown_problem(given, goal))
    return problems


def _code(table: Table, columns: Columns) -> list[Problem]:
    sandbox_command()  # without one, nothing should be sampled
    named = columns.problem, columns.answer, None
    cells = (table.cells(table.require(c, [c], n, "")) for c, n in zip(_CODE, named, strict=True))
    problems = [code_problem(*map(str, row)) for row in zip(*cells, strict=True)]
    for index, problem in enumerate(problems):
        if not problem.data["entry_point"].isidentifier():
            raise CuelabError(f"{table.where(index)}: entry_point is not a function's name.")
    return problems


def kind_of(table: Table, columns: Columns) -> str:
    if table.find("entry_point") and table.find("test"):
        return "code"
    if table.find(*_NUMBERS) and table.find("target"):
        return "countdown"
    return "choice" if _options(table, columns.choices) else "math"


def read_problems(
    table: Table, kind: str, columns: Columns, *, asked: bool = True
) -> list[Problem]:
    """One for each row. Unless they are to be `asked`, the questions' text is not needed."""
    if kind in ("countdown", "code"):
        return (_countdown if kind == "countdown" else _code)(table, columns)
    questions = (
        read_questions(table, columns.problem, "--problem-column")
        if asked
        else [""] * len(table.rows)
    )
    return (_choice if kind == "choice" else _math)(table, questions, columns)
