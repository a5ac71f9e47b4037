"""Read the fields of nested records as flat columns.

A path names the keys that lead to a field, such as ("choices", "message"). Lists on the way are
flattened, so one row may give several values: one for each sampled response, for example. A chat
is a list too, but it stays one value.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cuelab.io.chats import is_chat
from cuelab.io.rows import plain_name

FieldPath = tuple[str, ...]
_DEEPEST = 8
_SURVEYED_PER_LIST = 16
_KEPT_PER_FIELD = 64


def dotted(path: FieldPath) -> str:
    return ".".join(path)


def survey(rows: Iterable[Any]) -> dict[FieldPath, list[Any]]:
    """Every field that has a value in these rows, and some of its values."""
    found: dict[FieldPath, list[Any]] = {}

    def visit(value: Any, path: FieldPath, depth: int) -> None:
        if value is None or depth > _DEEPEST:
            return
        is_leaf = not isinstance(value, dict | list) or (depth > 0 and is_chat(value))
        if is_leaf:
            values = found.setdefault(path, [])
            if len(values) < _KEPT_PER_FIELD and value != "":
                values.append(value)
        elif isinstance(value, dict):
            for key, item in value.items():
                visit(item, (*path, key), depth + 1)
        else:
            for item in value[:_SURVEYED_PER_LIST]:
                visit(item, path, depth + 1)

    for row in rows:
        visit(row, path=(), depth=0)
    return found


def matching(paths: Iterable[FieldPath], typed: str) -> list[FieldPath]:
    """The paths that a typed name may mean.

    An exact match comes first. Without one, the name may be the end of a path. Failing that, a
    path may be the end of the name, as when the user also names the list that holds the rows.
    """
    wanted = "." + plain_name(typed.replace("[]", "")).strip(".")
    exact = []
    longer = []
    shorter = []
    for path in paths:
        name = "." + ".".join(map(plain_name, path))
        if name == wanted:
            exact.append(path)
        elif name.endswith(wanted):
            longer.append(path)
        elif wanted.endswith(name):
            shorter.append(path)
    return exact or longer or shorter


@dataclass(frozen=True, slots=True)
class Column:
    """A field's values in a batch of rows."""

    values: list[Any]
    owners: list[int] | None  # each value's row, or None if every row has exactly one value
    levels: int  # how many levels of lists were flattened

    def row_indices(self) -> Sequence[int]:
        if self.owners is None:
            return range(len(self.values))
        return self.owners

    def by_row(self, row_count: int) -> list[list[Any]]:
        grouped: list[list[Any]] = [[] for _ in range(row_count)]
        for row, value in zip(self.row_indices(), self.values, strict=True):
            grouped[row].append(value)
        return grouped


def _is_plain_list(value: Any) -> bool:
    return type(value) is list and not is_chat(value)


def _holds_lists(values: list[Any]) -> bool:
    # The first test runs in C, and settles the usual case.
    return list in map(type, values) and any(map(_is_plain_list, values))


def _flattened(nested: Column) -> Column:
    values = []
    owners = []
    for row, value in zip(nested.row_indices(), nested.values, strict=True):
        if _is_plain_list(value):
            values.extend(value)
            owners.extend([row] * len(value))
        else:
            values.append(value)
            owners.append(row)
    return Column(values, owners, nested.levels + 1)


def column(rows: Sequence[Any], path: FieldPath, most_levels: int = _DEEPEST) -> Column:
    """The values at a path. A row that lacks the field gives None."""
    found = Column(list(rows), owners=None, levels=0)
    for key in path:
        values = [value.get(key) if type(value) is dict else None for value in found.values]
        found = Column(values, found.owners, found.levels)
        while found.levels < most_levels and _holds_lists(found.values):
            found = _flattened(found)
    return found


def beside(rows: Sequence[Any], path: FieldPath, main: Column, *, shared: bool = True) -> list[Any]:
    """A field's value for each value of `main`, or None where the two do not pair up.

    If `shared`, one value may serve several of `main`'s, as a prompt serves all of its responses.
    """
    other = column(rows, path, most_levels=main.levels)
    if other.owners == main.owners:
        return other.values
    aligned: list[Any] = []
    for wanted, given in zip(main.by_row(len(rows)), other.by_row(len(rows)), strict=True):
        repeats, left_over = divmod(len(wanted), len(given) or 1)
        pairs_up = bool(given) and not left_over and (shared or repeats == 1)
        if pairs_up:
            for value in given:
                aligned.extend([value] * repeats)
        else:
            aligned.extend([None] * len(wanted))
    return aligned
