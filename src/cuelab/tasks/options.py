"""The options of a multiple-choice row, in any published layout, and which of them is right."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from cuelab.core.hashing import digest
from cuelab.core.types import Problem
from cuelab.io.rows import is_blank, lookup, plain_name
from cuelab.io.table import Table, UnusableRow, required_cell
from cuelab.tasks.questions import structured

LISTS = ("options", "choices", "question.choices", "endings", "answer_choices", "candidates")
_SCORED = "target_scores"  # BIG-bench: each option with 1 if it is right
_ONE_OPTION = re.compile(r"(option|choice|answer|op|sol|ending|mc_answer|)_?([a-z]|\d{1,2})")
_RIGHT = ("correct_answer", "right_answer", "answer")
_WRONG = re.compile(r"(?:(?:incorrect|wrong)(?:_answers?)?|distractors?)(?:_?\d+)?")
EXPECTED = (*LISTS, "correct_answer", "option_a", "option_1", "choice_a", "choice_1")


@dataclass(frozen=True, slots=True)
class Options:
    """`labels` are the row's own names for them. `right` is set where the layout tells it."""

    texts: list[str]
    labels: list[str] | None = None
    right: int | None = None


OptionReader = Callable[[dict[str, Any]], Options]


def choice_problem(question: str, options: Sequence[str], letter: str) -> Problem:
    lines = [f"({label}) {option}" for label, option in zip(ascii_uppercase, options, strict=False)]
    text = "\n".join([question, *lines, "Give the letter of the right option."])
    return Problem(text, letter, {"options": list(options)})


def _without_own_letters(texts: list[str]) -> list[str]:
    """Some files write "(A)" or "A." into every option."""
    starts = [
        re.match(rf"\(?{letter}(?:\) *|[.:] +)", text, re.IGNORECASE)
        for letter, text in zip(ascii_uppercase, texts, strict=False)
    ]
    if not all(starts):
        return texts
    return [text[start.end() :] for text, start in zip(texts, starts, strict=True) if start]


def _options(
    texts: Sequence[Any], labels: Sequence[Any] | None = None, right: int | None = None
) -> Options:
    if len(texts) == 1 or len(texts) > len(ascii_uppercase):
        raise UnusableRow("it does not have 2 to 26 options")
    own_labels = [str(label).strip().upper() for label in labels] if labels else None
    return Options(_without_own_letters([str(text).strip() for text in texts]), own_labels, right)


def _from_one_cell(cell: Any, column: str) -> Options:
    cell = structured(cell)
    if is_blank(cell):
        return Options([])
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        return _options(cell["text"], cell.get("label"))
    if isinstance(cell, dict):
        given = {label: text for label, text in cell.items() if not is_blank(text)}
        return _options(list(given.values()), list(given))
    if not isinstance(cell, list):
        raise UnusableRow(f"{column!r} is not a list of 2 to 26 options")
    if cell and all(isinstance(option, dict) for option in cell):
        texts = [option.get("text", option.get("value")) for option in cell]
        labels = [option.get("label", option.get("key")) for option in cell]
        if None in texts:
            raise UnusableRow(f"an option under {column!r} has no text")
        return _options(texts, None if None in labels else labels)
    return _options(cell)


def _from_scores(cells: dict[str, Any]) -> Options:
    scores = structured(required_cell(cells, _SCORED))
    right = [index for index, score in enumerate(scores.values()) if score == 1]
    if len(right) != 1:
        raise UnusableRow("it does not have exactly one right option")
    texts = list(scores)
    return _shuffled(texts[right[0]], texts[: right[0]] + texts[right[0] + 1 :])


def _shuffled(right: Any, wrong: Sequence[Any]) -> Options:
    """In an order that their content sets, so that the right one is not always first."""
    texts = [str(text).strip() for text in (right, *wrong)]
    order = sorted(range(len(texts)), key=lambda index: digest(sorted(texts), texts[index]))
    return _options([texts[index] for index in order], right=order.index(0))


def _right_and_wrong_reader(table: Table) -> OptionReader | None:
    right = table.find(*_RIGHT)
    wrong = [name for name in table.columns if _WRONG.fullmatch(plain_name(name))]
    if not right or not wrong:
        return None

    def read(cells: dict[str, Any]) -> Options:
        others: list[Any] = []
        for name in wrong:
            cell = cells.get(name)
            if plain_name(name).endswith("s"):
                cell = structured(cell)
            others += cell if isinstance(cell, list) else [cell]
        return _shuffled(required_cell(cells, right), [o for o in others if not is_blank(o)])

    return read


def _columns_reader(table: Table) -> OptionReader | None:
    """For a column each: A, B, ..., or option_a, option_b, ..., or choice1, choice2, ..."""
    families: dict[str, dict[str, str]] = {}
    for name in table.columns:
        match = _ONE_OPTION.fullmatch(plain_name(name))
        if match and (match[1] or match[2].isalpha()):
            families.setdefault(match[1], {})[match[2].upper()] = name
    for _, columns in sorted(families.items(), reverse=True):
        for sequence in (ascii_uppercase, list(map(str, range(26))), list(map(str, range(1, 27)))):
            labels: list[str] = []
            while len(labels) < len(sequence) and sequence[len(labels)] in columns:
                labels.append(sequence[len(labels)])
            if len(labels) > 1:
                return _labelled_columns({label: columns[label] for label in labels})
    return None


def _labelled_columns(columns: dict[str, str]) -> OptionReader:
    def read(cells: dict[str, Any]) -> Options:
        labels = [label for label, name in columns.items() if not is_blank(cells.get(name))]
        return _options([cells[columns[label]] for label in labels], labels)

    return read


def find_option_reader(table: Table, named: str | None) -> OptionReader | None:
    """None if the table has no options."""
    if named or table.find(*LISTS):
        column = table.require("options", LISTS, named, "--choices-column")
        return lambda cells: _from_one_cell(lookup(cells, column), column)
    if table.find(_SCORED):
        return _from_scores
    return _right_and_wrong_reader(table) or _columns_reader(table)


def _by_text(answer: str, options: Options) -> int | None:
    folded = [text.casefold() for text in options.texts]
    for texts, wanted in ((options.texts, answer), (folded, answer.casefold())):
        if wanted in texts:
            return texts.index(wanted)
    return None


def _by_label(answer: str, options: Options) -> int | None:
    """The row's own labels, or letters. "(B) iron" counts as B."""
    label = re.match(r"\(?(\w{1,2})(?:\)|[.:](?!\d)|$)", answer.upper())
    for labels in (options.labels or [], list(ascii_uppercase[: len(options.texts)])):
        if label and label[1] in labels:
            return labels.index(label[1])
    return None


def _counted_from(first: int) -> Callable[[str, Options], int | None]:
    def index(answer: str, options: Options) -> int | None:
        if answer.isdecimal() and 0 <= int(answer) - first < len(options.texts):
            return int(answer) - first
        return None

    return index


class AnswerKey:
    """Reads a column of answers in the one way that fits the most rows.

    "C" may be an option's letter or its text, and 1 its text, its label or its place from 0 or 1.
    """

    def __init__(self, column: str, rows: Sequence[tuple[str, Options]]) -> None:
        ways: list[Callable[[str, Options], int | None]] = [_by_text, _by_label]
        is_index = re.search(r"index|idx", column.lower())
        if is_index or any(answer == "0" for answer, _ in rows):
            ways.insert(0 if is_index else 1, _counted_from(0))
        if any(answer == str(len(options.texts)) for answer, options in rows):
            ways.append(_counted_from(1))
        fits = [sum(way(*row) is not None for row in rows) for way in ways]
        self._way = ways[fits.index(max(fits))]
        self.rows_that_fit = max(fits)

    def letter(self, answer: str, options: Options) -> str:
        index = self._way(answer, options)
        if index is None and not answer.isdecimal():  # a file may mix letters and texts
            index = _by_label(answer, options)
            index = _by_text(answer, options) if index is None else index
        if index is None:
            raise UnusableRow(
                f"the answer {answer!r} is not an option's letter or text. Numbers count from 0 "
                "in a column that has a 0 or is called answer_index, and from 1 in one that has "
                "the last option's number"
            )
        return ascii_uppercase[index]
