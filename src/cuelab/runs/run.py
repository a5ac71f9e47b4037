"""A run: a folder with a manifest, append-only rollouts, a study's tables, and a result."""

import json
import platform
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

import filelock
import msgspec

from cuelab.core.calls import current_call
from cuelab.core.errors import CuelabError, suggest
from cuelab.core.identity import Identity
from cuelab.core.secrets import hide_in_argument
from cuelab.core.types import Rollout
from cuelab.io.files import PathLike
from cuelab.io.stores import natural_order
from cuelab.runs.config import CONFIG, config_text
from cuelab.runs.files import replace_file, writing
from cuelab.runs.log import Key, Record, RolloutLog, RolloutText
from cuelab.runs.manifest import FORMAT, Manifest, encode_manifest, read_manifest

MANIFEST = "manifest.json"
RESULT = "result.json"

_open_for_writing: dict[Path, "Run"] = {}  # by this process


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("cuelab", "torch", "transformers", "peft", "vllm", "math-verify"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def write_json(path: Path, value: Any) -> None:
    replace_file(path, [json.dumps(value, indent=2).encode(), b"\n"])


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CuelabError(f"{path} is damaged: {error}.") from error


def folder_name(parts: Iterable[str]) -> str:
    return re.sub(r"[^\w.-]+", "_", "-".join(parts))[:100]


def default_folder(parts: Iterable[str], identity: Identity, suffix: str = "") -> Path:
    return Path("runs", f"{folder_name(parts)}-{identity.digest[:8]}{suffix}")


def invocation() -> list[str] | None:
    if Path(sys.argv[0]).parts[-1:] == ("cuelab",) or sys.argv[0].endswith("cuelab/__main__.py"):
        return list(map(hide_in_argument, sys.argv[1:]))
    return None


def _require_library(name: str) -> Any:
    if not find_spec(name):
        raise CuelabError(f"{name} is not installed. Run: pip install {name}")
    return import_module(name)


def _lock(path: Path) -> filelock.BaseFileLock:
    """Make the folder if it is free, and become its only writer."""
    lock = filelock.FileLock(path / ".lock", timeout=0)
    with writing(path):
        is_free = not path.is_file() and not any(path.glob("[!.]*"))
        if not is_free and not (path / MANIFEST).exists():
            raise CuelabError(f"{path} is in use for something else. Choose a new --out.")
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise CuelabError(
                f"Another process is writing to {path}. Wait for it, or choose a new --out."
            ) from error
    return lock


class Run:
    """`Run(path)` reads a run, even while it is written. `Run.open` is for adding to one."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / MANIFEST).is_file():
            raise CuelabError(f"{path} is not a cuelab run: it has no {MANIFEST}.")
        stored = _read_json(self.path / MANIFEST)
        version = stored.get("format") if isinstance(stored, dict) else None
        if not isinstance(version, int) or not {"settings", "conditions"} <= stored.keys():
            raise CuelabError(f"{path} is not a cuelab run: its {MANIFEST} is another tool's.")
        if version > FORMAT:
            raise CuelabError(f"{path} has format {version}. Upgrade cuelab to open it.")
        try:
            self.manifest: Manifest = read_manifest(stored)
        except (msgspec.ValidationError, KeyError, TypeError) as error:
            raise CuelabError(f"{self.path / MANIFEST} is damaged: {error}.") from error
        self._finished = RolloutLog(self.path / "rollouts.jsonl")
        self._paused = RolloutLog(self.path / "paused.jsonl")
        self._appending = Lock()
        self._has_changed = False
        self._unwritten_config: str | None = None

    @staticmethod
    def exists(path: Path) -> bool:
        with suppress(CuelabError):
            return bool(Run(path))
        return (path / MANIFEST).is_file() and (path / "rollouts.jsonl").is_file()

    @classmethod
    @contextmanager
    def open(cls, path: Path, identity: Identity, format: int = FORMAT) -> Iterator["Run"]:
        """Create or resume a run, as its only writer. One with another identity is refused."""
        lock = _lock(path)
        run = None
        try:
            if not (path / MANIFEST).exists():
                manifest = Manifest(
                    format=format,
                    fingerprint=identity.digest,
                    settings=identity.values,
                    versions=_versions(),
                    conditions={},
                    created=datetime.now().astimezone().isoformat(timespec="seconds"),
                )
                write_json(path / MANIFEST, encode_manifest(manifest))
            run = cls(path)
            if changed := identity.differences(run.settings):
                raise CuelabError(
                    f"{path} was made with {changed}. "
                    "Use its settings to go on with it, or choose a new --out."
                )
            _open_for_writing[path.resolve()] = run
            run._note_config()
            yield run
        finally:
            _open_for_writing.pop(path.resolve(), None)
            if run is not None:
                run._finished.close()
                run._paused.close()
            lock.release()

    def _note_config(self) -> None:
        """A call's config goes to the first run that it opens. Later ones are parts of that run.

        An earlier call's config stays for as long as its result does.
        """
        call = current_call()
        if call is None or call.run not in (None, self.path.resolve()):
            return
        call.run = self.path.resolve()
        version = _versions().get("cuelab", "")
        self._unwritten_config = config_text(call, self.path, command=self.command, version=version)
        if not self.is_finished:
            self._write_config()

    def _write_config(self) -> None:
        if self._unwritten_config is not None:
            replace_file(self.path / CONFIG, [self._unwritten_config.encode()])
            self._unwritten_config = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest.settings

    @property
    def command(self) -> str:
        return self.settings["command"]

    @property
    def is_graded(self) -> bool:
        """A probe's continuations stop before any answer, so their stored grades mean nothing."""
        return self.command != "probe"

    def inner_folders(self) -> list[Path]:
        """Of the runs inside this one, at any depth."""
        folders = [path.parent for path in self.path.glob(f"*/**/{MANIFEST}")]
        folders.sort(key=lambda folder: natural_order(str(folder)))
        return list(filter(Run.exists, folders))

    def to_arrow(self) -> Any:
        """One row for each rollout, those of inner runs too. docs/runs.md lists the columns."""
        from cuelab.runs.table import rollout_table

        return rollout_table(self)

    def to_pandas(self) -> Any:
        """The table of `to_arrow` as a pandas DataFrame."""
        _require_library("pandas")
        return self.to_arrow().to_pandas()

    def to_polars(self) -> Any:
        """The table of `to_arrow` as a polars DataFrame."""
        return _require_library("polars").from_arrow(self.to_arrow())

    def update(self, **entries: Any) -> None:
        """Change fields of the manifest."""
        before = encode_manifest(self.manifest)
        self.manifest = msgspec.structs.replace(self.manifest, **entries)
        if (after := encode_manifest(self.manifest)) != before:
            write_json(self.path / MANIFEST, after)

    def _log(self, *, paused: bool) -> RolloutLog:
        return self._paused if paused else self._finished

    @cached_property
    def records(self) -> dict[Key, Record]:
        """The latest state of every rollout: a later line replaces a paused one."""
        records = {}
        source = str(self.path)
        for paused in (True, False):
            for record in self._log(paused=paused).scan():
                record.paused = paused
                record.run = source
                records[record.id] = record
        return records

    def read(self, record: Record) -> Rollout:
        return self._log(paused=record.paused).read(record.offset)

    def rollouts(self) -> Iterator[Rollout]:
        return map(self.read, list(self.records.values()))

    def written(self) -> Iterator[RolloutText]:
        """The latest state of every rollout's text, without holding the run in memory."""
        paused = {(r.problem, r.condition, r.sample): r for r in self._paused.rows(RolloutText)}
        for row in self._finished.rows(RolloutText):
            paused.pop((row.problem, row.condition, row.sample), None)
            yield row
        yield from paused.values()

    def add(self, rollout: Rollout, *, paused: bool = False) -> None:
        """A paused rollout reached a search's working cap, and may be continued later."""
        record = Record.of(rollout)
        with self._appending:
            earlier = self.records.get(record.id)
            assert earlier is None or earlier.paused, "a rollout would be stored twice"
            self.clear_result()
            record.offset = self._log(paused=paused).append(rollout)
            record.paused = paused
            record.run = str(self.path)
            self.records[record.id] = record

    def roll_back(self, checkpoint: int) -> None:
        """Drop what training sampled from weights that were lost before they were saved."""
        lost = [r.offset for r in self.records.values() if (r.checkpoint or 0) >= checkpoint]
        if lost:
            self._finished.truncate(min(lost))
            del self.records

    def regrade(self, grade: Callable[[Sequence[Rollout]], list[Rollout]]) -> None:
        """Grade every stored rollout again. A file in which no grade changes is not touched."""
        assert self.records is not None  # reading them reports a damaged line
        for log in (self._finished, self._paused):
            log.regrade(grade, before_writing=self.clear_result)
        del self.records

    def _table_path(self, name: str) -> Path:
        return self.path / "tables" / f"{name}.jsonl"

    def write_table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        lines = (json.dumps(row, default=repr).encode() + b"\n" for row in rows)
        replace_file(self._table_path(name), lines)

    def add_row(self, name: str, row: Mapping[str, Any]) -> None:
        """To a table that has been written."""
        self.clear_result()
        path = self._table_path(name)
        with writing(path), path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    @property
    def tables(self) -> list[str]:
        return sorted(path.stem for path in self.path.glob("tables/*.jsonl"))

    def table(self, name: str) -> list[dict[str, Any]]:
        """One of the run's tables, by name."""
        if not self._table_path(name).exists():
            choices = suggest(name, self.tables) if self.tables else "It has none."
            raise CuelabError(f"{self.path} has no table {name!r}. {choices}")
        return self.stored_rows(name)

    def stored_rows(self, name: str) -> list[dict[str, Any]]:
        """A table that may not have been written yet."""
        path = self._table_path(name)
        if not path.exists():
            return []
        *lines, _torn = path.read_bytes().split(b"\n")
        return list(map(json.loads, lines))

    @property
    def is_finished(self) -> bool:
        return (self.path / RESULT).exists()

    def write_result(self, result: Mapping[str, Any]) -> None:
        self._write_config()
        write_json(self.path / RESULT, result)
        self._has_changed = False

    def result(self) -> dict[str, Any]:
        if not self.is_finished:
            raise CuelabError(f"{self.path} is not finished. Run its command again to finish it.")
        return _read_json(self.path / RESULT)

    def clear_result(self) -> None:
        """Once new work is stored, an earlier result no longer describes the folder.

        Nor does that of a study that is writing around it. Until then the results stay, so a
        command that is refused loses nothing.
        """
        if self._has_changed:
            return
        self._has_changed = True
        around = map(_open_for_writing.get, self.path.resolve().parents)
        with writing(self.path):
            for run in [self, *filter(None, around)]:
                (run.path / RESULT).unlink(missing_ok=True)
                run._write_config()
