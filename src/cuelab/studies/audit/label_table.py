"""Read an audit that was made elsewhere, from one table with a row an item and a column a rater.

Such a table is usually kept by hand in a spreadsheet. A slip in a group's name or a stratum's size
would change the weights, and so every rate. Each is therefore checked, and named with its row.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array
from cuelab.io.rows import lookup, plain_name, whole_number
from cuelab.io.table import Table, read_table
from cuelab.studies.audit.labels import MISSING, Labels, label_value
from cuelab.studies.audit.sheets import require_label, typed_label
from cuelab.traces.responses import label

_DESIGN = ("item", "group", "stratum", "stratum_size")
_NOT_RATERS = (*_DESIGN, "before", "sentence", "after", "text", "note", "notes", "weight", "id", "")
_PERSON = re.compile("human|person|people|consensus|annotator|expert")
_LEAST_READABLE = 0.2  # the share of a column's filled cells, for it to be a judge's

_Cell = tuple[str, str]  # a group and a stratum


def _names_in(table: Table, column: str) -> list[str]:
    """Each row's name, spelled as it first is: "Base" and "base " are one group."""
    if not table.find(column):
        return ["all"] * len(table.rows)
    first_spelling: dict[str, str] = {}
    names = []
    for name in map(label, table.cells(column)):
        names.append(first_spelling.setdefault(plain_name(name), name.strip()))
    return names


def _stratum_sizes(table: Table, cells: list[_Cell]) -> dict[_Cell, int]:
    sizes: dict[_Cell, int] = {}
    for row, cell in zip(table.rows, cells, strict=True):
        typed = lookup(row.cells, "stratum_size")
        size = whole_number(typed)
        if not size:
            raise CuelabError(f"{table.where(row)}: stratum_size {typed!r} is not clearly a count.")
        if sizes.setdefault(cell, size) != size:
            raise CuelabError(f"{table.where(row)}: this stratum's size was {sizes[cell]} before.")
    for cell, count in Counter(cells).items():
        if count > sizes[cell]:
            raise CuelabError(
                f"{table.name}: {' '.join(cell)} has more rows than its stratum_size."
            )
    return sizes


def _require_no_lone_group(table: Table, groups: list[str]) -> None:
    counts = Counter(groups)
    rarest, count = counts.most_common()[-1]
    if len(counts) > 2 and count == 1:
        where = table.where(table.rows[groups.index(rarest)])
        raise CuelabError(f"{where}: no other row is in the group {rarest!r}. Is it misspelled?")


def _item_names(table: Table, cells: list[_Cell]) -> list[str]:
    items = []
    for number, record in enumerate(table.records, start=1):
        items.append(label(lookup(record, "item") or number).strip().removesuffix(".0"))
    for (item, _), count in Counter(zip(items, cells, strict=True)).items():
        if count > 1:
            raise CuelabError(f"{table.name} has item {item} twice.")
    return items


def _people_columns(table: Table, humans: Sequence[str]) -> set[str]:
    """The plain names of the columns that the user named, or else of those named like people."""
    if humans:
        return {plain_name(table.require("", usual=(), named=name, option="")) for name in humans}
    return set(filter(_PERSON.match, map(plain_name, table.columns)))


def _raters(
    table: Table, humans: Sequence[str]
) -> tuple[dict[str, Array], dict[str, Array], list[str]]:
    """The people's labels, the judges' labels, and notes on the columns that hold neither."""
    people_columns = _people_columns(table, humans)
    people = {}
    judges = {}
    notes = []
    for column in table.columns:
        if plain_name(column) in _NOT_RATERS:
            continue
        typed = [typed_label(record.get(column)) for record in table.records]
        values = np.array(list(map(label_value, typed)))
        readable = (values != MISSING).sum()
        if plain_name(column) in people_columns:
            for row, text in zip(table.rows, typed, strict=True):
                require_label(text, where=table.where(row))
            if readable:
                people[column] = values
        elif readable > _LEAST_READABLE * sum(map(bool, typed)):
            judges[column] = values
        elif any(typed):
            notes.append(f"The column {column!r} does not hold labels, and was left out.")
    return people, judges, notes


def from_table(path: Path, humans: Sequence[str]) -> Labels:
    """The sample is the rows that a person labelled. Any others are the judges' further ones."""
    table = read_table(path, expected=[*_DESIGN, *humans, "human"])
    table.require("stratum_size", usual=["stratum_size"], named=None, option="")
    groups = _names_in(table, "group")
    cells = list(zip(groups, _names_in(table, "stratum"), strict=True))
    sizes = _stratum_sizes(table, cells)
    _require_no_lone_group(table, groups)
    people, judges, notes = _raters(table, humans)

    sampled = np.ones(len(cells), bool)
    if people:
        sampled = (np.array(list(people.values())) != MISSING).any(axis=0)
    distinct_cells = list(sizes)
    return Labels(
        items=_item_names(table, cells),
        sentences=[str(lookup(record, "sentence") or "") for record in table.records],
        cell=np.array(list(map(distinct_cells.index, cells))),
        cells=distinct_cells,
        sizes=np.array(list(sizes.values())),
        sampled=sampled,
        people=people,
        judges=judges,
        notes=notes,
    )
