"""All the rows of a file, held in memory, and how its columns are found."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.io.files import PathLike
from cuelab.io.records import stream_rows
from cuelab.io.rows import DecimalComma, Row, is_blank, lookup, plain_name

MAX_BYTES = 2**30


class UnusableRow(CuelabError):
    """A fault of one row. The message says what is wrong, and the catcher says where."""


def required_cell(cells: dict[str, Any], column: str) -> Any:
    cell = optional_cell(cells, column)
    if is_blank(cell):
        raise UnusableRow(f"it has nothing under {column!r}")
    return cell


def optional_cell(cells: dict[str, Any], column: str) -> Any:
    """A decimal comma is no fault of its row alone: to leave such rows out would skew the rest."""
    cell = lookup(cells, column)
    if isinstance(cell, DecimalComma):
        raise CuelabError(
            f"the comma in {cell!r} could mark decimals, thousands or a list. Write decimals "
            "with a point and lists with a space"
        )
    return cell


@dataclass(frozen=True)
class Table:
    """`name` is the file's, or the dataset's."""

    name: str
    rows: list[Row]

    def where(self, row: Row) -> str:
        return f"{self.name}, {row.place}"

    @property
    def records(self) -> list[dict[str, Any]]:
        """Each row's cells."""
        return [row.cells for row in self.rows]

    @cached_property
    def columns(self) -> list[str]:
        """The top-level ones, in the file's order."""
        return list(dict.fromkeys(name for row in self.rows for name in row.cells))

    @cached_property
    def _plain_columns(self) -> set[str]:
        return {plain_name(name) for name in self.columns}

    def find(self, *columns: str) -> str | None:
        """The first of these columns in which any row has a value."""
        for column in columns:
            tops = {plain_name(column), plain_name(column.partition(".")[0])}
            if tops.isdisjoint(self._plain_columns):
                continue
            if any(not is_blank(lookup(row.cells, column)) for row in self.rows):
                return column
        return None

    def require(self, what: str, usual: Sequence[str], named: str | None, option: str) -> str:
        """The column that the user `named` with `option`, or else one of the `usual` ones."""
        if named:
            found = self.find(named)
            wanted = f"column {named!r}"
        else:
            found = self.find(*usual)
            wanted = f"{what} column ({', '.join(usual[:3])})"
        if found:
            return found
        for column in [named] if named else usual:
            if plain_name(column) in self._plain_columns:  # though all its cells are empty
                return column
        message = f"{self.name} has no {wanted}. Its columns are: {', '.join(self.columns[:30])}."
        if option:
            message += f" Name it with {option}."
        raise CuelabError(message)

    def cells(self, column: str, *, optional: bool = False) -> list[Any]:
        read = optional_cell if optional else required_cell
        cells = []
        for row in self.rows:
            try:
                cells.append(read(row.cells, column))
            except CuelabError as error:
                raise CuelabError(f"{self.where(row)}: {error}.") from error
        return cells


def read_table(location: PathLike, expected: Collection[str] = ()) -> Table:
    """`expected` column names tell a sheet's header from a title above it."""
    path = Path(location).expanduser()
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise CuelabError(f"{location} is over the limit of 1 GiB for a table. Split it.")
    rows = []
    for row in stream_rows(location, expected):
        if any(value not in (None, "") for value in row.cells.values()):
            rows.append(row)
    if not rows:
        raise CuelabError(f"{location} is empty: it holds no rows.")
    if any(row.unit != rows[0].unit for row in rows):
        raise CuelabError(
            f"{location} holds several lists of rows. Save the one that you want alone."
        )
    return Table(os.fspath(location), rows)
