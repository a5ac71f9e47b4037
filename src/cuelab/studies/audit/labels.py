"""All raters' labels side by side, from an audit's folder or from one table."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array
from cuelab.io.rows import lookup, plain_name, whole_number
from cuelab.io.table import Table, read_table
from cuelab.runs import Run
from cuelab.studies.audit.sheets import LABELS, read_sheet, typed_label
from cuelab.studies.audit.verdicts import read_verdicts
from cuelab.traces.responses import label

YES, NO, MISSING = 1, 0, -1
_KEY = ("item", "group", "stratum", "stratum_size")
_NOT_RATERS = (*_KEY, "before", "sentence", "after", "text", "note", "notes", "weight", "id", "")
_PERSON = re.compile("human|person|people|consensus|annotator|expert")
_VALUES = {"yes": YES, "no": NO, "unsure": NO}


@dataclass(frozen=True, slots=True)
class Labels:
    """N sentences: the sample, and any more that only judges labelled."""

    items: list[str]
    sentences: list[str]
    cell: Array  # [N], an index into `cells`
    cells: list[tuple[str, str]]  # group and stratum
    sizes: Array  # of the cells
    sampled: Array  # [N]
    people: dict[str, Array]  # [N] of YES, NO or MISSING
    judges: dict[str, Array]
    notes: list[str]


def from_folder(run: Run) -> Labels:
    sample, table = run.table("items"), run.table("strata")
    cells = {(row["group"], row["stratum"]): n for n, row in enumerate(table)}
    numbers = {item["place"]: n for n, item in enumerate(sample)}
    cell, verdicts = [cells[item["group"], item["stratum"]] for item in sample], {}
    for path in sorted(run.path.glob("judges/*.jsonl")):
        at, said = [], []
        for row in read_verdicts(path)[1]:
            at.append(numbers.setdefault(row.place, len(cell)))
            said.append(MISSING if row.verdict is None else row.verdict)
            if at[-1] == len(cell):
                cell.append(cells[row.group, row.stratum])
        verdicts[path.stem] = np.array(at, int), np.array(said, np.int8)

    def spread(at: Array, values: Array) -> Array:
        whole = np.full(len(cell), MISSING)
        whole[at] = values
        return whole

    people, notes = dict[str, Array](), []
    for path in sorted(run.path.glob("people/*")):
        if path.suffix.lower() in (".csv", ".tsv"):
            given = {item: typed for item, (typed, _) in read_sheet(run, path).items()}
            values = np.array([_VALUES.get(given.get(i["item"], ""), MISSING) for i in sample])
            if values.max() > MISSING:
                people[path.stem] = spread(np.arange(len(sample)), values)
        elif path.name[0] not in ".~":
            notes.append(f"{path} was not read: save it as CSV.")
    if both := people.keys() & verdicts.keys():
        raise CuelabError(f"{both.pop()} names both a person and a judge. Rename one of the files.")
    return Labels(
        items=[item["item"] for item in sample],
        sentences=[item["text"] for item in sample],
        cell=np.array(cell),
        cells=list(cells),
        sizes=np.array([row["stratum_size"] for row in table]),
        sampled=np.arange(len(cell)) < len(sample),
        people=people,
        judges={name: spread(*own) for name, own in verdicts.items()},
        notes=notes,
    )


def _names(table: Table, column: str) -> list[str]:
    """Spelled as each first is: "Base" and "base " are one group."""
    first: dict[str, str] = {}
    return [first.setdefault(plain_name(label(c)), label(c).strip()) for c in table.cells(column)]


def _strata(table: Table) -> tuple[Array, dict[tuple[str, str], int]]:
    table.require("stratum_size", ["stratum_size"], None, "")
    groups, strata = (
        _names(table, c) if table.find(c) else ["all"] * len(table.rows) for c in _KEY[1:3]
    )
    sizes: dict[tuple[str, str], int] = {}
    cells = list(zip(groups, strata, strict=True))
    for index, (cell, row) in enumerate(zip(cells, table.records, strict=True)):
        typed = lookup(row, "stratum_size")
        if not (size := whole_number(typed)):
            raise CuelabError(
                f"{table.where(table.rows[index])}: stratum_size {typed!r} is not clearly a count."
            )
        if sizes.setdefault(cell, size) != size:
            raise CuelabError(
                f"{table.where(table.rows[index])}: this stratum's size was {sizes[cell]} before."
            )
    for cell, count in Counter(cells).items():
        if count > sizes[cell]:
            raise CuelabError(
                f"{table.name}: {' '.join(cell)} has more rows than its stratum_size."
            )
    if len(counts := Counter(groups)) > 2 and (rare := counts.most_common()[-1])[1] == 1:
        where = table.where(table.rows[groups.index(rare[0])])
        raise CuelabError(f"{where}: no other row is in the group {rare[0]!r}. Is it misspelled?")
    order = {cell: index for index, cell in enumerate(sizes)}
    return np.array([order[cell] for cell in cells]), sizes


def from_table(path: Path, humans: Sequence[str]) -> Labels:
    """One row an item and one column a rater. Rows that no person labelled are further ones."""
    table = read_table(path, [*_KEY, *humans, "human"])
    cell, sizes = _strata(table)
    columns = [
        c
        for c in dict.fromkeys(k for row in table.records for k in row)
        if plain_name(c) not in _NOT_RATERS
    ]
    wanted = {plain_name(table.require("", (), name, "")) for name in humans}
    people, judges, notes = dict[str, Array](), {}, []
    for column in columns:
        typed = [typed_label(row.get(column)) for row in table.records]
        values = np.array([_VALUES.get(LABELS.get(text, ""), MISSING) for text in typed])
        if plain_name(column) in wanted if humans else _PERSON.match(plain_name(column)):
            if bad := [n for n, text in enumerate(typed) if text and text not in LABELS]:
                raise CuelabError(
                    f"{table.where(table.rows[bad[0]])}: {typed[bad[0]][:40]!r} is not yes, no or unsure."
                )
            people |= {column: values} if values.max() > MISSING else {}
        elif (values > MISSING).sum() > 0.2 * sum(map(bool, typed)):
            judges[column] = values
        elif any(typed):
            notes.append(f"The column {column!r} does not hold labels, and was left out.")
    items = [
        label(lookup(row, "item") or n).strip().removesuffix(".0")
        for n, row in enumerate(table.records, 1)
    ]
    if twice := [
        key for key, n in Counter(zip(items, cell.tolist(), strict=True)).items() if n > 1
    ]:
        raise CuelabError(f"{path} has item {twice[0][0]} twice.")
    sampled = np.max([*people.values()], 0) > MISSING if people else np.ones(len(cell), bool)
    sentences = [str(lookup(row, "sentence") or "") for row in table.records]
    return Labels(
        items,
        sentences,
        cell,
        list(sizes),
        np.array([*sizes.values()]),
        sampled,
        people,
        judges,
        notes,
    )
