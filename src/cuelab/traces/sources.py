"""Open a run, a log, a folder of logs or a pattern of them."""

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
    folder = folder / "completions" if (folder / "completions").is_dir() else folder  # TRL's
    files = [path for path in folder.glob("[!.]*") if path.is_file()]
    samples = [path for path in files if path.name.startswith("samples_")]  # lm-eval's
    texts = [path for path in files if suffix_of(path) in PLAIN_TEXT]
    tables = [path for path in files if suffix_of(path) in (*READERS, ".eval")]
    return samples or [path for path in tables if path not in texts] or texts


def find_logs(source: PathLike) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        files = _logs_in(path)
    else:
        files = [path] if path.exists() else list(map(Path, glob.glob(str(path))))  # noqa: PTH207
    return sorted(files, key=lambda file: natural_order(str(file)))


def open_source(source: PathLike, fields: Fields | None = None, by: Sequence[str] = ()) -> Source:
    path, by = Path(source).expanduser(), listed(by)
    if Run.exists(path):
        return RunSource(Run(path), by)
    if files := find_logs(path):
        return LogSource(os.fspath(source), files, fields or Fields(), by)
    raise CuelabError(
        f"{source} holds no run or logs." if path.exists() else f"{source} does not exist."
    )


def split_name(typed: str) -> tuple[str, str]:
    """NAME=SOURCE, or a SOURCE that is named after its last part."""
    name, equals, source = typed.partition("=")
    if not equals or "/" in name or Path(typed).exists():
        return Path(typed).stem if Path(typed).is_file() else Path(typed).name or typed, typed
    if not name.strip() or not source:
        raise CuelabError(f"{typed!r} must be NAME=SOURCE.")
    return name.strip(), source
