"""An append-only file of rollouts, and the small records that index it."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from cuelab.core.errors import CuelabError
from cuelab.core.types import Finish, Rollout, Spans
from cuelab.runs.files import replace_file, writing

T = TypeVar("T")
Key = tuple[str, str, int]  # problem, condition, sample


class Record(msgspec.Struct, gc=False):
    """All that scores need of a rollout. A million of these fit in memory; their tokens do not."""

    problem: str
    condition: str
    sample: int
    finish: Finish
    key: str | None
    correct: bool | None
    timed_out: bool
    tokens: int
    opening: tuple[int, ...]  # the first two generated tokens
    score: float | None = None
    checkpoint: int | None = None
    forced: Spans = ()
    # Where it is stored:
    run: str = ""
    offset: int = -1
    paused: bool = False

    @property
    def id(self) -> Key:
        return self.problem, self.condition, self.sample

    @classmethod
    def of(cls, rollout: Rollout) -> "Record":
        return cls(
            problem=rollout.problem,
            condition=rollout.condition,
            sample=rollout.sample,
            finish=rollout.finish,
            key=rollout.key,
            correct=rollout.correct,
            timed_out=rollout.timed_out,
            tokens=len(rollout.token_ids),
            opening=rollout.token_ids[:2],
            score=rollout.score,
            checkpoint=rollout.checkpoint,
            forced=rollout.forced,
        )


class RolloutText(msgspec.Struct, gc=False):
    """All that measures of text need of a rollout."""

    problem: str
    condition: str
    sample: int
    cue: str
    text: str
    finish: Finish
    answer: str | None
    correct: bool | None
    tokens: int
    checkpoint: int | None = None


# Not strict, because `_portable` writes some ids as strings.
_read_record = msgspec.json.Decoder(Record, strict=False).decode
_decode_rollout = msgspec.json.Decoder(Rollout, strict=False).decode
_GRADED = ("answer", "key", "correct", "score", "timed_out")
_REGRADED_AT_ONCE = 512


def _read_rollout(line: bytes) -> Rollout:
    rollout = _decode_rollout(line)
    if rollout.score is None and rollout.correct is not None:  # format 1 stores no score
        return replace(rollout, score=float(rollout.correct))
    return rollout


def _portable(ids: tuple[int, ...]) -> Sequence[int | str]:
    """The ids of a service's text can be too large a number for other readers of JSON."""
    if max(ids, default=0) < 2**53:
        return ids
    return list(map(str, ids))


def _line(rollout: Rollout) -> bytes:
    row = {name: getattr(rollout, name) for name in Rollout.__dataclass_fields__}
    if rollout.checkpoint is None:
        del row["checkpoint"], row["reward"]
    if not rollout.forced:
        del row["forced"]
    row["token_ids"] = _portable(rollout.token_ids)
    extra = {"tokens": len(rollout.token_ids), "opening": row["token_ids"][:2]}
    line = msgspec.json.encode(row | extra)
    # Some readers split lines at these, so they are escaped.
    for char in "\u2028\u2029\x85":
        line = line.replace(char.encode(), f"\\u{ord(char):04x}".encode())
    return line + b"\n"


class RolloutLog:
    """One rollout a line. A line is found again by its offset."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._end = 0  # of the last whole line
        self._file: FileIO | None = None

    def _lines(self) -> Iterator[bytes]:
        """A last line with no newline was torn by a crash, and does not count."""
        if self.path.exists():
            with self.path.open("rb", buffering=2**20) as file:
                yield from (line for line in file if line.endswith(b"\n"))

    def _parsed(self, parse: Callable[[bytes], T]) -> Iterator[tuple[T, int]]:
        """Each row, and its offset."""
        end = 0
        for number, line in enumerate(self._lines(), 1):
            offset = end
            end = end + len(line)
            try:
                if not line.isspace():
                    yield parse(line), offset
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise CuelabError(
                    f"{self.path}, line {number} is damaged ({error}). "
                    "Delete that line, and its rollout is sampled again."
                ) from error
        self._end = end

    def scan(self) -> Iterator[Record]:
        for record, offset in self._parsed(_read_record):
            record.problem, record.condition = map(sys.intern, (record.problem, record.condition))
            record.offset = offset
            if record.score is None and record.correct is not None:
                record.score = float(record.correct)
            yield record

    def rows(self, kind: type[T]) -> Iterator[T]:
        """Only the fields of `kind` are parsed."""
        return (row for row, _ in self._parsed(msgspec.json.Decoder(kind).decode))

    def read(self, offset: int) -> Rollout:
        with self.path.open("rb") as file:
            file.seek(offset)
            return _read_rollout(file.readline())

    def append(self, rollout: Rollout) -> int:
        """Call `scan` first. Returns the line's offset."""
        line = _line(rollout)
        offset = self._end
        with writing(self.path):
            try:
                if self._file is None:
                    self._file = FileIO(self.path, "ab")
                    self._file.truncate(offset)
                rest = memoryview(line)
                while rest:
                    rest = rest[self._file.write(rest) :]
            except BaseException:
                self.close()  # the next append cuts off what was written of this line
                raise
        self._end += len(line)
        return offset

    def _rollouts(self) -> Iterator[Rollout]:
        return (_read_rollout(line) for line in self._lines() if not line.isspace())

    def regrade(
        self,
        grade: Callable[[Sequence[Rollout]], list[Rollout]],
        before_writing: Callable[[], None],
    ) -> None:
        """Replace the file, all at once, if any grade changes."""
        changes: dict[int, dict[str, Any]] = {}  # by the rollout's place in the file
        rollouts = self._rollouts()
        place = 0
        while batch := list(islice(rollouts, _REGRADED_AT_ONCE)):
            for old, new in zip(batch, grade(batch), strict=True):
                if old != new:
                    changes[place] = {name: getattr(new, name) for name in _GRADED}
                place += 1
        if changes:
            before_writing()
            self.close()
            changed = (replace(r, **changes.get(n, {})) for n, r in enumerate(self._rollouts()))
            replace_file(self.path, map(_line, changed))

    def truncate(self, offset: int) -> None:
        self.close()
        with writing(self.path):
            os.truncate(self.path, offset)
        self._end = offset

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
