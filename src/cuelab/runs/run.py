"""A run's folder."""

import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from threading import Lock
from typing import Any

import filelock

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Rollout
from cuelab.runs.files import replace_file, writing
from cuelab.runs.log import Key, Record, RolloutLog, Written

FORMAT = 1
_MANIFEST = "manifest.json"


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("cuelab", "torch", "transformers", "peft", "vllm", "math-verify"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _write_json(path: Path, value: Any) -> None:
    replace_file(path, [json.dumps(value, indent=2).encode(), b"\n"])


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CuelabError(f"{path} is damaged: {error}.") from error


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    def show(value: Any) -> str:
        text = json.dumps(value)
        return text if len(text) <= 60 else f"{text[:40]}... ({digest(value)[:6]})"

    changed = [name for name in {**stored, **wanted} if stored.get(name) != wanted.get(name)]
    return "; ".join(
        f"{name.replace('_', '-')} {show(stored.get(name))}, not {show(wanted.get(name))}"
        for name in changed
    )


def default_folder(parts: Iterable[str], identity: object, suffix: str = "") -> Path:
    return Path("runs", f"{folder_name(parts)}-{digest(identity)[:8]}{suffix}")


def invocation() -> list[str] | None:
    return sys.argv[1:] if Path(sys.argv[0]).name == "cuelab" else None


def folder_name(parts: Iterable[str]) -> str:
    return re.sub(r"[^\w.-]+", "_", "-".join(parts))[:100]


class Run:
    """`Run(path)` reads a run, even while it is written. `Run.open` is for adding to one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / _MANIFEST).is_file():
            raise CuelabError(f"{path} is not a cuelab run: it has no {_MANIFEST}.")
        self.manifest: dict[str, Any] = _read_json(self.path / _MANIFEST)
        version = self.manifest.get("format") if isinstance(self.manifest, dict) else None
        if not isinstance(version, int) or "settings" not in self.manifest:
            raise CuelabError(f"{path} is not a cuelab run: its {_MANIFEST} is another tool's.")
        if version > FORMAT:
            raise CuelabError(f"{path} has format {version}. Upgrade cuelab to open it.")
        self._logs = {
            False: RolloutLog(self.path / "rollouts.jsonl"),
            True: RolloutLog(self.path / "paused.jsonl"),
        }
        self._appending = Lock()

    @staticmethod
    def exists(path: Path) -> bool:
        with suppress(CuelabError):
            return bool(Run(path))
        return (path / _MANIFEST).is_file() and (path / "rollouts.jsonl").is_file()

    @classmethod
    @contextmanager
    def open(cls, path: Path, settings: Mapping[str, Any]) -> Iterator["Run"]:
        """Create or resume a run, as its only writer."""
        settings = json.loads(json.dumps(settings))
        lock = filelock.FileLock(path / ".lock", timeout=0)
        with writing(path):
            is_free = not path.is_file() and not any(path.glob("[!.]*"))
            if not is_free and not (path / _MANIFEST).exists():
                raise CuelabError(f"{path} is in use for something else. Choose a new --out.")
            path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout as error:
                raise CuelabError(
                    f"Another process is writing to {path}. Wait for it, or choose a new --out."
                ) from error
        run = None
        try:
            if not (path / _MANIFEST).exists():
                head = {"format": FORMAT, "fingerprint": digest(settings), "settings": settings}
                _write_json(path / _MANIFEST, head | {"versions": _versions(), "conditions": {}})
            run = cls(path)
            if changed := differences(run.settings, settings):
                raise CuelabError(
                    f"{path} was made with {changed}. "
                    "Use its settings to go on with it, or choose a new --out."
                )
            yield run
        finally:
            for log in run._logs.values() if run else ():
                log.close()
            lock.release()

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest["settings"]

    def update(self, **entries: Any) -> None:
        if any(self.manifest.get(name) != value for name, value in entries.items()):
            self.manifest |= entries
            _write_json(self.path / _MANIFEST, self.manifest)

    @cached_property
    def records(self) -> dict[Key, Record]:
        """The latest state of every rollout: a later line replaces a paused one."""
        records = {}
        for paused in (True, False):
            for record in self._logs[paused].scan():
                record.paused = paused
                records[record.id] = record
        return records

    def read(self, record: Record) -> Rollout:
        return self._logs[record.paused].read(record.offset)

    def rollouts(self) -> Iterator[Rollout]:
        return map(self.read, list(self.records.values()))

    def written(self) -> Iterator[Written]:
        """The latest state of every rollout's text, without holding the run in memory."""
        paused = {(r.problem, r.condition, r.sample): r for r in self._logs[True].rows(Written)}
        for row in self._logs[False].rows(Written):
            paused.pop((row.problem, row.condition, row.sample), None)
            yield row
        yield from paused.values()

    def add(self, rollout: Rollout, *, paused: bool = False) -> None:
        """A paused rollout reached a search's working cap, and may be continued later."""
        record = Record.of(rollout)
        with self._appending:
            earlier = self.records.get(record.id)
            assert earlier is None or earlier.paused, "a rollout would be stored twice"
            record.offset, record.paused = self._logs[paused].append(rollout), paused
            self.records[record.id] = record

    def roll_back(self, checkpoint: int) -> None:
        """Drop what training sampled from weights that were lost before they were saved."""
        if lost := [r.offset for r in self.records.values() if (r.checkpoint or 0) >= checkpoint]:
            self._logs[False].truncate(min(lost))
            del self.records

    def regrade(self, grade: Callable[[Rollout], Rollout]) -> None:
        assert self.records is not None  # reading them reports a damaged line
        for log in self._logs.values():
            log.rewrite(grade)
        del self.records

    def write_table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        lines = (json.dumps(row, default=repr).encode() + b"\n" for row in rows)
        replace_file(self.path / "tables" / f"{name}.jsonl", lines)

    def add_row(self, name: str, row: Mapping[str, Any]) -> None:
        """To a table that has been written."""
        path = self.path / "tables" / f"{name}.jsonl"
        with writing(path), path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def table(self, name: str) -> list[dict[str, Any]]:
        """A study's own results; empty if it stored none under this name."""
        path = self.path / "tables" / f"{name}.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # the last may be torn
        return list(map(json.loads, lines))

    def write_result(self, result: Mapping[str, Any]) -> None:
        _write_json(self.path / "result.json", result)

    def result(self) -> dict[str, Any]:
        if not (self.path / "result.json").exists():
            raise CuelabError(f"{self.path} is not finished. Run its command again to finish it.")
        return _read_json(self.path / "result.json")

    def clear_result(self) -> None:
        """While new work is under way, an earlier result no longer describes the folder."""
        with writing(self.path):
            (self.path / "result.json").unlink(missing_ok=True)
