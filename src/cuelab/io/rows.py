"""The row that every reader yields, and how its cells are found by name."""

import re
from functools import lru_cache
from typing import Any

import msgspec


class Row(msgspec.Struct, frozen=True, gc=False):
    """A record's cells, and its place in the file for messages: "line" and 3, for example.

    One is made for every record, and a Struct is made several times faster than a NamedTuple.
    """

    unit: str
    number: int
    cells: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"


class DecimalComma(str):
    """A cell like 1,250 in a file whose semicolons suggest that commas mark decimals."""


@lru_cache(4096, typed=True)  # it is asked of every key in every row
def plain_name(name: object) -> str:
    """A column's name, without the differences in case and spacing that people make."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def _child(value: Any, name: str) -> Any:
    if isinstance(value, list):
        if name.isdecimal() and int(name) < len(value):
            return value[int(name)]
        return None
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    wanted = plain_name(name)
    for key, item in value.items():
        if plain_name(key) == wanted:
            return item
    return None


def lookup(cells: Any, column: str) -> Any:
    """A cell by name in any letter case; `a.0.b` goes into objects and lists. None if absent."""
    value = _child(cells, column)
    if value is not None or "." not in column:
        return value
    for name in column.split("."):
        cells = _child(cells, name)
    return cells


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell  # NaN is the one value that differs from itself


def whole_number(cell: Any) -> int | None:
    """A count as people write it: 22401, 22401.0, 22,401, 22.401 or 22 401. None if unclear."""
    text = str(cell).strip()
    if re.fullmatch(r"[1-9]\d{0,2}([.,'\s]\d{3}){1,4}", text) and not text.endswith(".000"):
        return int(re.sub(r"\D", "", text))
    if plain := re.fullmatch(r"(\d{1,15})([.,]00?)?", text):
        return int(plain[1])
    return None
