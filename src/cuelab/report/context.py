"""What a view may draw on beside its result: the run that stores it, and that run's rollouts."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from cuelab.core.hashing import digest
from cuelab.core.types import Message, Problem
from cuelab.io.files import PathLike
from cuelab.report.evidence import Outcome, RolloutSet, by_score
from cuelab.runs.evidence import read_evidence
from cuelab.runs.log import Key, Record
from cuelab.runs.run import Run


def _problem(row: dict[str, Any]) -> Problem:
    return Problem(
        text=row["text"],
        answer=row["answer"],
        data=row["data"],
        history=tuple(Message(**turn) for turn in row.get("history", ())),
        hint=row.get("hint", ""),
    )


class OpenRuns:
    """Opens each run once, however many views read it."""

    def __init__(self) -> None:
        self._runs: dict[str, Run] = {}
        self._problems: dict[str, dict[str, Problem]] = {}
        self._problem_keys: dict[str, dict[str, str]] = {}

    def open(self, folder: PathLike) -> Run:
        path = Path(folder).expanduser().resolve()
        if str(path) not in self._runs:
            self._runs[str(path)] = Run(path)
        return self._runs[str(path)]

    def run_of(self, record: Record) -> Run:
        return self._runs[record.run]

    def problems(self, run: Run) -> dict[str, Problem]:
        """By the ids that this run gives them."""
        folder = str(run.path)
        if folder not in self._problems:
            rows = run.stored_rows("problems")
            self._problems[folder] = {row["id"]: _problem(row) for row in rows}
        return self._problems[folder]

    def problem_key(self, record: Record) -> str:
        """A hash that is the same in every run that has this problem with this reference."""
        keys = self._problem_keys.get(record.run)
        if keys is None:
            problems = self.problems(self.run_of(record))
            keys = {name: digest(problem.id, problem.answer) for name, problem in problems.items()}
            self._problem_keys[record.run] = keys
        return keys.get(record.problem, record.problem)

    def by_problem(self, records: Iterable[Record]) -> dict[str, list[Record]]:
        """Grouped by `problem_key`, in its order, which is blind to how the rollouts did."""
        groups: dict[str, list[Record]] = {}
        for record in records:
            groups.setdefault(self.problem_key(record), []).append(record)
        return dict(sorted(groups.items()))


def all_or_none(run: Run, keys: Iterable[Key]) -> list[Record]:
    """The records with these keys, or none if the run has lost any of them."""
    try:
        return [run.records[key] for key in keys]
    except KeyError:
        return []


class Context:
    """`folder` is None for a result that no run stores. Nothing is read until it is asked for."""

    def __init__(self, folder: PathLike | None, runs: OpenRuns | None = None) -> None:
        self._folder = folder
        self.runs = runs or OpenRuns()

    @cached_property
    def run(self) -> Run | None:
        if self._folder is None or not Run.exists(Path(self._folder)):
            return None
        return self.runs.open(self._folder)

    @cached_property
    def inner_runs(self) -> list[Run]:
        """The runs inside its folder, at any depth."""
        if self.run is None:
            return []
        return list(map(self.runs.open, self.run.inner_folders()))

    def table(self, name: str) -> list[dict[str, Any]]:
        if self.run is None:
            return []
        return self.run.stored_rows(name)

    @cached_property
    def _evidence(self) -> dict[str, dict[Path, list[Key]]]:
        if self.run is None:
            return {}
        return read_evidence(self.run)

    @property
    def cited_folders(self) -> list[Path]:
        """Of the runs that hold any cited rollouts. They need not be inside its own."""
        return [folder for by_run in self._evidence.values() for folder in by_run]

    def _cited_records(self, name: str) -> list[Record]:
        records = []
        for folder, keys in self._evidence.get(name, {}).items():
            if not Run.exists(folder):
                return []
            found = all_or_none(self.runs.open(folder), keys)
            if not found:
                return []
            records += found
        return records

    def cited(
        self,
        name: str,
        label: str | None = None,
        *,
        beside: RolloutSet | None = None,
        outcome: Callable[[Sequence[Record]], Outcome] = by_score,
        chosen: RolloutSet | None = None,
    ) -> RolloutSet:
        """The rollouts that the study cited under this name. A run of format 1 cites none."""
        return RolloutSet(
            label=label or name,
            find=lambda: self._cited_records(name),
            beside=beside,
            outcome=outcome,
            chosen=chosen,
        )

    def stored(
        self,
        label: str,
        keys: Callable[[Run], Iterable[Key]],
        *,
        beside: RolloutSet | None = None,
    ) -> RolloutSet:
        """The run's own rollouts with these keys."""

        def find() -> list[Record]:
            if self.run is None:
                return []
            return all_or_none(self.run, keys(self.run))

        return RolloutSet(label=label, find=find, beside=beside)
