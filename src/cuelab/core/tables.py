"""A table held in memory, and how its columns are found."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.rows import DecimalComma, as_text, plain_name, reading, require_file, stream_rows

MAX_BYTES = 2**30


def read_text(path: Path) -> str:
    with reading(path) as file:
        return as_text(file).read()


def read_lines(path: Path) -> list[str]:
    """Those that hold text."""
    if not (lines := list(filter(None, map(str.strip, read_text(path).split("\n"))))):
        raise CuelabError(f"{path} is empty.")
    return lines


def whole_number(cell: Any) -> int | None:
    """A count as people write it: 22401, 22401.0, 22,401, 22.401 or 22 401. None if unclear."""
    text = str(cell).strip()
    if re.fullmatch(r"[1-9]\d{0,2}([.,'\s]\d{3}){1,4}", text) and text[-4:] != ".000":
        return int(re.sub(r"\D", "", text))
    plain = re.fullmatch(r"(\d{1,15})([.,]00?)?", text)
    return int(plain[1]) if plain else None


def _child(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return value[int(name)] if name.isdecimal() and int(name) < len(value) else None
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    wanted = plain_name(name)
    return next((item for key, item in value.items() if plain_name(key) == wanted), None)


def lookup(row: Any, column: str) -> Any:
    """A cell by name in any letter case; `a.0.b` goes into objects and lists. None if absent."""
    if (value := _child(row, column)) is not None or "." not in column:
        return value
    for name in column.split("."):
        row = _child(row, name)
    return row


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[dict[str, Any]]
    places: list[str]  # "line 3" or "row 3", for messages

    def where(self, index: int) -> str:
        return f"{self.path}, {self.places[index]}"

    def find(self, *columns: str) -> str | None:
        """The first of these columns that any row has."""
        present = (c for c in columns if any(lookup(row, c) is not None for row in self.rows))
        return next(present, None)

    def require(self, what: str, usual: Sequence[str], named: str | None, option: str) -> str:
        if found := self.find(*([named] if named else usual)):
            return found
        present = ", ".join(list(dict.fromkeys(key for row in self.rows for key in row))[:30])
        wanted = f"column {named!r}" if named else f"{what} column ({', '.join(usual[:3])})"
        fix = f" Name it with {option}." if option else ""
        raise CuelabError(f"{self.path} has no {wanted}. Its columns are: {present}.{fix}")

    def cells(self, column: str, *, optional: bool = False) -> list[Any]:
        cells = [lookup(row, column) for row in self.rows]
        for index, cell in enumerate(cells):
            blank = cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())
            if blank and not optional:
                raise CuelabError(f"{self.where(index)} has nothing under {column!r}.")
            if isinstance(cell, DecimalComma):
                raise CuelabError(
                    f"{self.where(index)}: the comma in {cell!r} could mark decimals, thousands "
                    "or a list. Write decimals with a point and lists with a space."
                )
        return cells


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """`expected` column names tell a CSV's header from a title above it."""
    require_file(path)
    if path.stat().st_size > MAX_BYTES:
        raise CuelabError(f"{path} is over the limit of 1 GiB for a table. Split it.")
    table, lists = Table(path, [], []), set()
    for unit, number, row in stream_rows(path, expected):
        lists.add(unit)
        if any(value not in (None, "") for value in row.values()):
            table.rows.append(row)
            table.places.append(f"{unit} {number}")
    if len(lists) > 1:
        raise CuelabError(f"{path} holds several lists of rows. Save the one that you want alone.")
    if not table.rows:
        raise CuelabError(f"{path} is empty: it holds no rows.")
    return table
