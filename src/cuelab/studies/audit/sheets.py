"""A person's labels, as a CSV file that the terminal and a spreadsheet both fill in.

The sheet holds text that a model wrote, so no cell may begin like a formula. And a spreadsheet can
sort or re-save the file in any way, so reading it checks that each label is still on its sentence.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cuelab.core.errors import CuelabError
from cuelab.io.csv_writing import csv_bytes
from cuelab.io.rows import is_blank, lookup, whole_number
from cuelab.io.table import read_table
from cuelab.runs import Run
from cuelab.runs.files import replace_file

_ITEM_COLUMNS = ("item", "before", "sentence", "after")
COLUMNS = (*_ITEM_COLUMNS, "label", "note")
LABELS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), "yes"),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), "no"),
    **dict.fromkeys(("unsure", "u", "?", "maybe"), "unsure"),
}


class Entry(NamedTuple):
    """What a person wrote for one item. The label is yes, no, unsure or empty."""

    label: str
    note: str


BLANK = Entry(label="", note="")


def typed_label(cell: Any) -> str:
    """A cell's text, in the form in which LABELS has it."""
    if is_blank(cell):
        return ""
    return str(cell).strip().lower().rstrip(".")


def require_label(typed: str, where: str) -> None:
    if typed and typed not in LABELS:
        raise CuelabError(f"{where}: {typed[:40]!r} is not yes, no or unsure.")


def rater_file(run: Run, folder: str, name: str, suffix: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,60}", name):
        raise CuelabError(f"The name {name!r} must be letters, digits, dots and dashes.")
    return run.path / folder / f"{name}{suffix}"


def write_sheet(run: Run, path: Path, entries: Mapping[str, Entry]) -> None:
    rows = [list(COLUMNS)]
    for item in run.table("items"):
        entry = entries.get(item["item"], BLANK)
        rows.append([item[column] for column in _ITEM_COLUMNS] + [entry.label, entry.note])
    replace_file(path, [csv_bytes(rows)])


def _letters(text: str) -> str:
    """What survives a spreadsheet's changes to encoding, quotes and numbers."""
    return re.sub("[^A-Za-z]", "", text)


def read_sheet(run: Run, path: Path) -> dict[str, Entry]:
    """The entry of each item that has a label or a note."""
    table = read_table(path, expected=COLUMNS)
    for column in ("item", "label"):
        table.require(column, usual=[column], named=None, option="")
    sentences = {item["item"]: item["sentence"] for item in run.table("items")}

    entries: dict[str, Entry] = {}
    misplaced = 0
    for row in table.rows:
        item = str(whole_number(lookup(row.cells, "item")))
        label = typed_label(lookup(row.cells, "label"))
        note = lookup(row.cells, "note") or ""
        if not (label or note):
            continue
        if item not in sentences or item in entries:
            raise CuelabError(
                f"{table.where(row)}: the item is not in this audit, or is there twice."
            )
        require_label(label, where=table.where(row))
        sentence = lookup(row.cells, "sentence")
        if sentence and _letters(sentence) != _letters(sentences[item]):
            misplaced += 1
        entries[item] = Entry(label=LABELS.get(label, ""), note=note)

    if misplaced > len(entries) / 2:
        raise CuelabError(
            f"The sentences in {path} are not those of their item numbers. It is another audit's "
            "sheet, or one column was sorted alone."
        )
    return entries
