"""A judge's file: its settings on the first line, and then a line for each verdict.

Verdicts cost time or money, so each is appended as it arrives, and a judge that was stopped goes on
from there. A last line with no newline was torn by a crash, and is ignored.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from cuelab.core.errors import CuelabError
from cuelab.io.json_files import parse_json
from cuelab.runs.files import writing


class Verdict(msgspec.Struct, gc=False):
    """A judge's answer for one sentence. `verdict` is None if its reply could not be read."""

    place: str  # source:response:sentence
    group: str
    stratum: str
    verdict: bool | None
    reply: str


_decode = msgspec.json.Decoder(Verdict).decode
_encode = msgspec.json.Encoder().encode_lines


def _whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    return (line for line in file if line.endswith(b"\n"))


def _parse_verdict(line: bytes, path: Path, number: int) -> Verdict:
    try:
        return _decode(line)
    except msgspec.ValidationError as error:
        raise CuelabError(f"{path}, line {number} is not a verdict: {error}.") from error
    except msgspec.DecodeError:  # A reply may hold a lone surrogate, which msgspec refuses.
        return Verdict(**parse_json(line, f"{path}, line {number}"))


def read_verdicts(path: Path) -> tuple[dict[str, Any], list[Verdict]]:
    """A judge's settings, and its verdicts."""
    with path.open("rb") as file:
        lines = _whole_lines(file)
        settings = parse_json(next(lines, b"{}"), f"{path}, line 1")
        verdicts = []
        for number, line in enumerate(lines, start=2):
            verdicts.append(_parse_verdict(line, path, number))
    return settings, verdicts


@contextmanager
def appending(
    path: Path, settings: Mapping[str, Any] | None
) -> Iterator[Callable[[Sequence[Verdict]], None]]:
    """A function that adds verdicts to the file. With `settings`, the file starts anew."""
    with writing(path), path.open("a+b") as file:
        file.seek(0)
        if settings:
            os.truncate(path, 0)
            file.write(json.dumps(settings).encode() + b"\n")
        else:
            os.truncate(path, sum(map(len, _whole_lines(file))))

        def add(verdicts: Sequence[Verdict]) -> None:
            file.write(_encode(verdicts))
            file.flush()

        yield add
