"""A row's reference answer: a value, a list of spellings, or a solution that ends in its answer."""

import re
from decimal import Decimal
from typing import Any

from cuelab.core.conditions import AnswerExtraction
from cuelab.core.errors import CuelabError
from cuelab.grading.normalise import plain_characters, trim
from cuelab.grading.response import Response
from cuelab.grading.statements import boxes, find_statements, first_sentence
from cuelab.io.records import is_sheet
from cuelab.io.rows import is_blank
from cuelab.io.table import Table, UnusableRow, optional_cell
from cuelab.tasks.questions import TEXTS, structured

ANSWERS = (
    *("answer.value", "answer", "target", "final_answer", "gold", "gt", "answerKey"),
    *("answer_index", "answer_idx", "ground_truth", "reward_model.ground_truth.target"),
    *("reward_model.ground_truth", "answers.text", "answers", "targets", "correct_answer"),
    *("answer_number", "expected_answer", "expected_output", "reference", "reference_answer"),
    *("label_text", "label", "gold_label", "correct_option", "correct_choice", "cop"),
    "solution",  # only where no column holds the answer itself
)
# Beside a question these describe it. Beside a text to classify, they are its label.
CLASSES = ("category", "class", "intent", "sentiment", "topic")

# What a spreadsheet or data frame leaves for a missing value, and a minus after its number.
_NO_VALUE = re.compile(r"nan|n/a|null|#[a-z/0]+[!?]?|[\d.,]+-", re.IGNORECASE)
_SOLUTION_WORDS = 12  # a longer reference is searched for the answer that it states


def find_answer_column(table: Table, named: str | None, question: str | None) -> str | None:
    if named:
        return table.require("answer", (), named, "--answer-column")
    if question is None or question.lower() in TEXTS:
        return table.find(*ANSWERS, *CLASSES)
    return table.find(*ANSWERS)


def final_answer(cell: Any) -> str:
    """From a number, plain text or LaTeX, or a solution that ends in a box, #### or a statement."""
    if isinstance(cell, float):
        if cell.is_integer():
            return str(int(Decimal(repr(cell))))
        return format(Decimal(repr(cell)), "f")
    text = plain_characters(str(cell)).strip()
    if "####" in text:
        return text.rpartition("####")[2].strip()
    if "\\" in text and (found := boxes(text)):
        return found[-1].text
    if "answer" in text.lower():
        for statement in find_statements(Response(text, AnswerExtraction(runs_on=False))):
            if statement.is_last:
                return trim(first_sentence(statement.text))
    return text


def is_worked_solution(reference: str) -> bool:
    return len(re.findall(r"(?<!\S)[A-Za-z]{2,}(?!\S)", reference)) > _SOLUTION_WORDS // 2


def read_references(table: Table, cells: dict[str, Any], column: str) -> list[str]:
    """The reference, then any other spellings of it. Empty if the row has none."""
    cell = optional_cell(cells, column)
    if isinstance(cell, str) and re.match(r"\[['\"]", cell):
        cell = structured(cell)
    values = cell if isinstance(cell, list) else [cell]
    if any(isinstance(value, list | dict) for value in values):
        raise UnusableRow(
            f"{column!r} holds several values. Name one with --answer-column, as in a.b or a.0"
        )
    references = list(dict.fromkeys(final_answer(v) for v in values if not is_blank(v)))
    for reference in references:
        if not reference or _NO_VALUE.fullmatch(reference):
            raise UnusableRow(f"{reference!r} is not a usable answer")
        if is_sheet(table.name) and re.fullmatch(r"\([\d.]+\)", reference):
            raise CuelabError(
                f"a spreadsheet may write {reference} for a negative number. Write it with its "
                "sign, and no brackets"
            )
        if column == "solution" and is_worked_solution(reference):
            raise UnusableRow(
                "'solution' is no final answer, and has none in a box or after ####. Name another "
                "column with --answer-column"
            )
    if len(references) > 1 and not any(re.search(r"[^\W\d]{2}", text) for text in references):
        raise UnusableRow(
            f"{column!r} holds several values, of which one or all could be needed. Name one with "
            "--answer-column, as in a.0, or join them with commas"
        )
    return references
