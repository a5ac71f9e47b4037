"""A person's labels, as a CSV file that the terminal and a spreadsheet both fill in."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.io.rows import lookup, whole_number
from cuelab.io.table import read_table
from cuelab.runs import Run
from cuelab.runs.files import replace_file

COLUMNS = ("item", "before", "sentence", "after", "label", "note")
LABELS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), "yes"),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), "no"),
    **dict.fromkeys(("unsure", "u", "?", "maybe"), "unsure"),
}
# A spreadsheet that expects another separator starts new cells within the quotes.
_FORMULA = re.compile(r"(^|[;\t\n\r])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    return _FORMULA.sub(r"\1'", text)


def typed_label(cell: Any) -> str:
    return "" if cell is None or cell != cell else str(cell).strip().lower().rstrip(".")


def rater_file(run: Run, folder: str, name: str, suffix: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,60}", name):
        raise CuelabError(f"The name {name!r} must be letters, digits, dots and dashes.")
    return run.path / folder / f"{name}{suffix}"


def write_sheet(run: Run, path: Path, filled: Mapping[str, tuple[str, str]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(COLUMNS)
    for item in run.table("items"):
        label, note = filled.get(item["item"], ("", ""))
        writer.writerow(map(as_cell, [*(item[name] for name in COLUMNS[:4]), label, note]))
    replace_file(path, [text.getvalue().encode("utf-8-sig")])


def read_sheet(run: Run, path: Path) -> dict[str, tuple[str, str]]:
    """The label and the note of each item that has either."""
    table, items = read_table(path, COLUMNS), {item["item"]: item for item in run.table("items")}
    for column in ("item", "label"):
        table.require(column, [column], None, "")
    filled, moved = dict[str, tuple[str, str]](), 0
    for index, row in enumerate(table.records):
        item, label = str(whole_number(lookup(row, "item"))), typed_label(lookup(row, "label"))
        note = lookup(row, "note") or ""
        if not (label or note):
            continue
        if item not in items or item in filled:
            raise CuelabError(
                f"{table.where(table.rows[index])}: the item is not in this audit, or is there twice."
            )
        if label and label not in LABELS:
            raise CuelabError(
                f"{table.where(table.rows[index])}: {label[:40]!r} is not yes, no or unsure."
            )
        letters = (
            re.sub("[^A-Za-z]", "", s or "")
            for s in (lookup(row, "sentence"), items[item]["sentence"])
        )
        moved += bool(lookup(row, "sentence")) and len(set(letters)) > 1
        filled[item] = LABELS.get(label, ""), note
    if moved > len(filled) / 2:
        raise CuelabError(
            f"The sentences in {path} are not those of their item numbers. It is another audit's "
            "sheet, or one column was sorted alone."
        )
    return filled
