"""Which rollouts each of a study's figures was computed from.

A study cites the rollouts behind a figure under a name, and its view asks for them by that name.
The `evidence` table holds one row for each name and each run that has some of them.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from cuelab.runs.log import Key, Record
from cuelab.runs.run import Run

TABLE = "evidence"


def _rows(name: str, records: Iterable[Record], folder: Path) -> Iterator[dict[str, Any]]:
    by_run: dict[str, dict[str, dict[str, list[int]]]] = {}
    for record in records:
        problems = by_run.setdefault(record.run, {}).setdefault(record.condition, {})
        problems.setdefault(record.problem, []).append(record.sample)
    for run, samples in by_run.items():
        yield {"name": name, "run": os.path.relpath(run, folder), "samples": samples}


def write_evidence(run: Run, cited: Mapping[str, Iterable[Iterable[Record]]]) -> None:
    """Each name has its rollouts grouped by problem."""
    rows: list[dict[str, Any]] = []
    for name, rollouts in cited.items():
        rows += _rows(name, chain.from_iterable(rollouts), run.path)
    run.write_table(TABLE, rows)


def read_evidence(run: Run) -> dict[str, dict[Path, list[Key]]]:
    """By name, each run's folder and the keys of its rollouts. Runs of format 1 have none."""
    found: dict[str, dict[Path, list[Key]]] = {}
    for row in run.stored_rows(TABLE):
        keys = found.setdefault(row["name"], {}).setdefault(run.path / row["run"], [])
        for condition, problems in row["samples"].items():
            for problem, samples in problems.items():
                keys += [(problem, condition, sample) for sample in samples]
    return found
