"""A judge's file: its settings on the first line, and then a line for each verdict."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from cuelab.core.errors import CuelabError
from cuelab.io.json_files import parse_json
from cuelab.runs.files import writing


class Verdict(msgspec.Struct, gc=False):
    place: str
    group: str
    stratum: str
    verdict: bool | None
    reply: str


_decode, _encode = msgspec.json.Decoder(Verdict).decode, msgspec.json.Encoder().encode_lines


def _verdict(line: bytes, path: Path, number: int) -> Verdict:
    try:
        return _decode(line)
    except msgspec.ValidationError as error:
        raise CuelabError(f"{path}, line {number} is not a verdict: {error}.") from error
    except msgspec.DecodeError:  # a reply may hold half a character
        return Verdict(**parse_json(line, f"{path}, line {number}"))


def read_verdicts(path: Path) -> tuple[dict[str, Any], list[Verdict]]:
    """A judge's settings, and its rows. A last line with no newline was torn by a crash."""
    with path.open("rb") as file:
        lines = (line for line in file if line[-1:] == b"\n")
        settings = parse_json(next(lines, b"{}"), f"{path}, line 1")
        return settings, [_verdict(line, path, n) for n, line in enumerate(lines, 2)]


@contextmanager
def appending(
    path: Path, settings: Mapping[str, Any] | None
) -> Iterator[Callable[[Sequence[Verdict]], None]]:
    """With `settings`, the file starts anew."""
    with writing(path), path.open("a+b") as file:
        file.seek(0)
        os.truncate(path, 0 if settings else sum(len(row) for row in file if row[-1:] == b"\n"))
        file.write(json.dumps(settings).encode() + b"\n" if settings else b"")

        def add(rows: Sequence[Verdict]) -> None:
            file.write(_encode(rows))
            file.flush()

        yield add
