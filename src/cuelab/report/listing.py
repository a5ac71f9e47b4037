"""`cuelab runs`: past runs, each with its model, task, date and finding.

Only manifests and results are read, and no rollout, so large runs are listed as fast as small ones.
A run that cannot be read is listed with the reason.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, first_line, require_count
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.runs.run import MANIFEST, RESULT, Run

_DEEPEST = 3  # folders between the one that is given and a run


@dataclass(frozen=True, kw_only=True)
class ListedRun:
    """`date` is when it last got a result or, if it has none, when it was last written to."""

    run: str
    date: str
    state: Literal["finished", "unfinished", "damaged"]
    command: str | None = None
    models: Sequence[str] = ()
    tasks: Sequence[str] = ()
    finding: str = ""


@dataclass(frozen=True, kw_only=True)
class RunList(Result):
    """The latest runs, newest first. `total` counts all that were found."""

    runs: list[ListedRun]
    total: int
    folders: list[str]


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    """Runs inside a run are parts of it, and are not listed."""
    if os.path.isfile(folder / MANIFEST):  # noqa: PTH113  (false where access is denied)
        yield folder
    elif depth:
        for inner in folder.glob("[!.]*/"):
            yield from _run_folders(inner, depth - 1)


def _last_written(folder: Path) -> float:
    for names in ([RESULT], [MANIFEST, "rollouts.jsonl"]):
        times = [(folder / name).stat().st_mtime for name in names if (folder / name).exists()]
        if times:
            return max(times)
    return 0.0


def _subject(run: Run) -> tuple[list[str], list[str]]:
    """Its models and tasks. A study's are those of its inner runs."""
    runs = [run]
    if "model" not in run.settings:
        folders = [path.parent for path in sorted(run.path.glob(f"*/{MANIFEST}"))]
        runs = [Run(folder) for folder in folders if Run.exists(folder)]
    models = [own.settings["model"] for own in runs if "model" in own.settings]
    tasks = [task for own in runs for task in own.manifest.tasks]
    return list(dict.fromkeys(models)), list(dict.fromkeys(tasks))


def _describe(folder: Path) -> ListedRun:
    # These load every view, which `cuelab --help` has no need of.
    from cuelab.report.context import Context
    from cuelab.report.registry import stored_result, view_of

    date = datetime.fromtimestamp(_last_written(folder)).astimezone()
    entry = ListedRun(run=str(folder), date=date.isoformat(timespec="seconds"), state="damaged")
    try:
        run = Run(folder)
        models, tasks = _subject(run)
        entry = replace(entry, command=run.command, models=models, tasks=tasks)
        result = stored_result(run)
        if result is not None:
            if model := getattr(result, "model", None):  # and not the copies that it trained
                entry = replace(entry, models=[model])
            if task := getattr(result, "task", None):
                entry = replace(entry, tasks=[task])
            finding = view_of(result, Context(folder)).finding
            return replace(entry, state="finished", finding=finding)
    except (CuelabError, OSError, KeyError, ValueError) as error:
        return replace(entry, finding=first_line(error))
    if run.command == "audit":
        return replace(entry, state="unfinished", finding="It has not been scored yet.")
    return replace(entry, state="unfinished", finding="It is still running, or was stopped.")


@public()
def list_runs(
    folders: Annotated[PathLike | Sequence[PathLike], Option(several=True)] = (),
    *,
    last: int = 20,
) -> RunList:
    """List past runs, newest first, each with its model, task, date and finding.

    Args:
        folders: Where to look for runs. The default is ./runs.
        last: How many of the latest runs to list.
    """
    require_count("--last", last)
    given = [Path(folder).expanduser() for folder in listed(folders)]
    for folder in given:
        if not folder.is_dir():
            raise CuelabError(f"{folder} is not a folder.")
    searched = given or [Path("runs")]
    found = {run for folder in searched for run in _run_folders(folder, _DEEPEST)}
    newest_first = sorted(found, key=lambda run: (-_last_written(run), run))
    return RunList(
        runs=list(map(_describe, newest_first[:last])),
        total=len(found),
        folders=list(map(str, searched)),
    )
