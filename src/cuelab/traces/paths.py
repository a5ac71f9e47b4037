"""Fields of nested records. A path names the keys on the way; lists on the way are flattened."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cuelab.io.chats import is_chat
from cuelab.io.rows import plain_name

FieldPath = tuple[str, ...]
_DEEPEST = 8
_PER_LIST = 16  # entries looked at
_KEPT = 64  # values of each field


def dotted(path: FieldPath) -> str:
    return ".".join(path)


def survey(rows: Iterable[Any]) -> dict[FieldPath, list[Any]]:
    """Every field that has a value in these rows, and some of its values."""
    found: dict[FieldPath, list[Any]] = {}

    def visit(value: Any, path: FieldPath, depth: int) -> None:
        if value is None or depth > _DEEPEST:
            return
        if not isinstance(value, dict | list) or (depth and is_chat(value)):
            if len(values := found.setdefault(path, [])) < _KEPT and value != "":
                values.append(value)
        elif isinstance(value, dict):
            for key, item in value.items():
                visit(item, (*path, key), depth + 1)
        else:
            for item in value[:_PER_LIST]:
                visit(item, path, depth + 1)

    for row in rows:
        visit(row, (), 0)
    return found


def matching(paths: Iterable[FieldPath], typed: str) -> list[FieldPath]:
    """The paths that a name means: itself, else those that end with it, else those it ends with."""
    wanted = "." + plain_name(typed.replace("[]", "")).strip(".")
    names = {path: "." + ".".join(map(plain_name, path)) for path in paths}
    return (
        [path for path, name in names.items() if name == wanted]
        or [path for path, name in names.items() if name.endswith(wanted)]
        or [path for path, name in names.items() if wanted.endswith(name)]
    )


@dataclass(frozen=True, slots=True)
class Column:
    values: list[Any]
    owners: list[int] | None  # each value's row, unless there is one value a row
    levels: int  # of lists that were flattened

    def by_row(self, rows: int) -> list[list[Any]]:
        grouped: list[list[Any]] = [[] for _ in range(rows)]
        for owner, value in zip(self.owners or range(rows), self.values, strict=False):
            grouped[owner].append(value)
        return grouped


def column(rows: Sequence[Any], path: FieldPath, most_levels: int = _DEEPEST) -> Column:
    values, owners, levels = list(rows), None, 0
    for key in path:
        values = [value.get(key) if type(value) is dict else None for value in values]
        while levels < most_levels and list in set(map(type, values)):
            nested = [type(value) is list and not is_chat(value) for value in values]
            if not any(nested):
                break
            parts = [v if is_list else [v] for v, is_list in zip(values, nested, strict=True)]
            rows_of = zip(range(len(parts)) if owners is None else owners, parts, strict=True)
            owners = [owner for owner, part in rows_of for _ in part]
            values, levels = [item for part in parts for item in part], levels + 1
    return Column(values, owners, levels)


def beside(rows: Sequence[Any], path: FieldPath, main: Column, *, shared: bool = True) -> list[Any]:
    """A field's value for each of `main`'s. If `shared`, one value may serve a row's several."""
    other = column(rows, path, main.levels)
    if other.owners == main.owners:
        return other.values
    aligned: list[Any] = []
    for own, theirs in zip(main.by_row(len(rows)), other.by_row(len(rows)), strict=True):
        each, left = divmod(len(own), len(theirs) or 1)
        fits = theirs and not left and (shared or each == 1)
        aligned += [value for value in theirs for _ in range(each)] if fits else [None] * len(own)
    return aligned
