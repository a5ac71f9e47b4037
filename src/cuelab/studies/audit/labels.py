"""All raters' labels side by side, and how they are gathered from an audit's folder.

People label the sample. A judge may also label further sentences, which then follow the sample's
items in the same arrays. A label of "unsure" counts as no, but a verdict that could not be read is
missing.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array
from cuelab.runs import Run
from cuelab.studies.audit.sheets import BLANK, LABELS, read_sheet
from cuelab.studies.audit.verdicts import read_verdicts

YES = 1
NO = 0
MISSING = -1
_VALUE_OF_LABEL = {"yes": YES, "no": NO, "unsure": NO}
_VALUE_OF_VERDICT = {True: YES, False: NO, None: MISSING}


@dataclass(frozen=True, slots=True, kw_only=True)
class Labels:
    """N sentences: the sample, and any more that only judges labelled."""

    items: list[str]  # the numbers of the sample's items
    sentences: list[str]
    cell: Array  # [N], an index into `cells`
    cells: list[tuple[str, str]]  # each a group and a stratum
    sizes: Array  # the number of sentences in each cell's population
    sampled: Array  # [N], whether it belongs to the sample
    people: dict[str, Array]  # by name, [N] of YES, NO or MISSING
    judges: dict[str, Array]
    notes: list[str]


def label_value(typed: str) -> int:
    """YES or NO for any spelling of a label, and MISSING for anything else."""
    if typed not in LABELS:
        return MISSING
    return _VALUE_OF_LABEL[LABELS[typed]]


class _SentenceIndex:
    """Gives each sentence a row: the sample's items first, and others as judges name them."""

    def __init__(self, cells: list[tuple[str, str]]) -> None:
        self.cell_of_row: list[int] = []
        self._cell_numbers = {cell: number for number, cell in enumerate(cells)}
        self._rows: dict[str, int] = {}

    def row(self, place: str, group: str, stratum: str) -> int:
        if place not in self._rows:
            self._rows[place] = len(self.cell_of_row)
            self.cell_of_row.append(self._cell_numbers[group, stratum])
        return self._rows[place]


def _read_judge(path: Path, index: _SentenceIndex) -> tuple[Array, Array]:
    """The rows that a judge labelled, and its labels."""
    _, verdicts = read_verdicts(path)
    rows = []
    values = []
    for verdict in verdicts:
        rows.append(index.row(verdict.place, verdict.group, verdict.stratum))
        values.append(_VALUE_OF_VERDICT[verdict.verdict])
    return np.array(rows, int), np.array(values, np.int8)


def _read_people(run: Run, items: list[str], rows: int) -> tuple[dict[str, Array], list[str]]:
    """The labels of each person who has given any, and notes on files that were not read."""
    people = {}
    notes = []
    for path in sorted(run.path.glob("people/*")):
        if path.suffix.lower() in (".csv", ".tsv"):
            entries = read_sheet(run, path)
            values = np.full(rows, MISSING)
            for row, item in enumerate(items):
                values[row] = label_value(entries.get(item, BLANK).label)
            if (values != MISSING).any():
                people[path.stem] = values
        elif not path.name.startswith((".", "~")):  # Those are a spreadsheet's lock files.
            notes.append(f"{path} was not read: save it as CSV.")
    return people, notes


def from_folder(run: Run) -> Labels:
    cells = []
    sizes = []
    for row in run.table("strata"):
        cells.append((row["group"], row["stratum"]))
        sizes.append(row["stratum_size"])
    index = _SentenceIndex(cells)
    items = []
    sentences = []
    for item in run.table("items"):
        index.row(item["place"], item["group"], item["stratum"])
        items.append(item["item"])
        sentences.append(item["text"])

    # The number of rows is known only once every judge has been read.
    judge_files = sorted(run.path.glob("judges/*.jsonl"))
    verdicts = {path.stem: _read_judge(path, index) for path in judge_files}
    rows = len(index.cell_of_row)
    judges = {}
    for name, (judged_rows, values) in verdicts.items():
        judges[name] = np.full(rows, MISSING)
        judges[name][judged_rows] = values

    people, notes = _read_people(run, items, rows)
    if both := people.keys() & judges.keys():
        raise CuelabError(f"{both.pop()} names both a person and a judge. Rename one of the files.")
    return Labels(
        items=items,
        sentences=sentences,
        cell=np.array(index.cell_of_row),
        cells=cells,
        sizes=np.array(sizes),
        sampled=np.arange(rows) < len(items),
        people=people,
        judges=judges,
        notes=notes,
    )
