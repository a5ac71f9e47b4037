"""Open whatever a user names as a source of responses.

That may be a run's folder, one log, a folder of logs or a glob pattern. In a folder, the layouts
of TRL and lm-evaluation-harness are recognised, so that their other files are not read as logs.
"""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError
from cuelab.io.files import PathLike, suffix_of
from cuelab.io.records import READERS
from cuelab.io.stores import natural_order
from cuelab.runs import Run
from cuelab.traces.formats import PLAIN_TEXT
from cuelab.traces.log_source import LogSource
from cuelab.traces.responses import Fields, Source
from cuelab.traces.run_source import RunSource


def _logs_in(folder: Path) -> list[Path]:
    trl_folder = folder / "completions"
    if trl_folder.is_dir():
        folder = trl_folder
    lm_eval_samples = []
    tables = []
    texts = []
    for path in folder.glob("[!.]*"):
        if not path.is_file():
            continue
        if path.name.startswith("samples_"):
            lm_eval_samples.append(path)
        elif suffix_of(path) in PLAIN_TEXT:
            texts.append(path)
        elif suffix_of(path) in (*READERS, ".eval"):
            tables.append(path)
    return lm_eval_samples or tables or texts


def find_logs(source: PathLike) -> list[Path]:
    """The files that a path or a pattern stands for, with step 2 before step 10."""
    path = Path(source).expanduser()
    if path.is_dir():
        files = _logs_in(path)
    elif path.exists():
        files = [path]
    else:
        files = list(map(Path, glob.glob(str(path))))  # noqa: PTH207
    return sorted(files, key=lambda file: natural_order(str(file)))


def open_source(
    source: PathLike,
    fields: Fields | None = None,
    by: Sequence[str] = (),
    *,
    conversations: bool = False,
) -> Source:
    """`by` names columns to group by. `conversations` makes a log fill that field of a batch."""
    path = Path(source).expanduser()
    by = listed(by)
    if Run.exists(path):
        return RunSource(Run(path), by)
    files = find_logs(path)
    if files:
        return LogSource(
            os.fspath(source), files, fields or Fields(), by, conversations=conversations
        )
    if path.exists():
        raise CuelabError(f"{source} holds no run or logs.")
    raise CuelabError(f"{source} does not exist.")


def open_sources(
    sources: PathLike | Sequence[PathLike], fields: Fields, by: Sequence[str]
) -> list[Source]:
    paths = listed(sources)
    if not paths:
        raise CuelabError("Give at least one run or log.")
    return [open_source(path, fields, by) for path in paths]


def split_name(typed: str) -> tuple[str, str]:
    """The name and the source in NAME=SOURCE. A bare SOURCE is named after its last part."""
    path = Path(typed)
    name, equals, source = typed.partition("=")
    if path.is_file():
        return path.stem, typed
    if not equals or "/" in name or path.exists():
        return path.name or typed, typed
    if not name.strip() or not source:
        raise CuelabError(f"{typed!r} must be NAME=SOURCE.")
    return name.strip(), source
