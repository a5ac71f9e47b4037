"""The records of a JSON or JSONL file, one at a time, so that its size does not matter."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from cuelab.core.errors import CuelabError

MAX_RECORD = 2**27  # bytes
_CHUNK = 2**22
_SPACE = re.compile(r"\s*")
BOM = b"\xef\xbb\xbf"


def parse_json(data: bytes, where: object, line: int | None = None) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, RecursionError):
        pass  # Python's own logs hold NaN and lone surrogates, which only its parser reads
    place = f"{where}, line {line}" if line else where
    try:
        return json.loads(data.decode())
    except json.JSONDecodeError as error:
        raise CuelabError(f"{place} is not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        if isinstance(error, UnicodeDecodeError):
            raise
        raise CuelabError(f"{place} nests too deeply or has a huge number.") from error


def holds_lines(file: IO[bytes], named_so: bool) -> bool:
    """Whether each line is a record. People save JSONL as .json, and JSON as .jsonl."""
    is_list = file.read(64).removeprefix(BOM).lstrip()[:1] == b"["
    file.seek(0)
    if is_list:
        return False
    filled = filter(None, (line.removeprefix(BOM).strip() for line in _lines(file)))
    first = next(filled, b"{}")
    found = first[:1] == b"{" and first[-1:] == b"}" and (named_so or next(filled, None))
    file.seek(0)
    return bool(found) and len(first) < MAX_RECORD - 8


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    """Only \\n ends a record: U+2028 and its like may stand raw inside strings."""
    while line := file.readline(MAX_RECORD):
        yield line


def line_rows(file: IO[bytes], path: Path) -> Iterator[tuple[str, int, Any]]:
    for number, line in enumerate(_lines(file), 1):
        if len(line) == MAX_RECORD:
            raise CuelabError(f"{path}, line {number} is over the limit of 128 MiB for a record.")
        line = line.removeprefix(BOM)
        if line and not line.isspace():
            yield "line", number, parse_json(line, path, number)


class Document:
    """A JSON document, read through a window. No streaming parser accepts Python's NaN."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def _more(self) -> bool:
        if (held := len(self._text) - self._at) > MAX_RECORD:
            raise self._error("or a record there is over the limit of 128 MiB", self._at)
        if chunk := self._file.read(max(_CHUNK, held)):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + chunk, 0
        return bool(chunk)

    def _error(self, why: str, at: int) -> CuelabError:
        line = self._line + self._text.count("\n", 0, at)
        return CuelabError(f"{self._path}, line {line} is not valid JSON: {why}.")

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _take(self, allowed: str) -> str:
        if not (char := self._peek()) or char not in allowed:
            raise self._error(f"Expecting {' or '.join(allowed)}", self._at)
        self._at += 1
        return char

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._more():
                    raise self._error(error.msg, error.pos) from error
            except (RecursionError, ValueError) as error:
                raise CuelabError(f"{self._path} nests too deeply or has a huge number.") from error
            else:
                if end + 32 < len(self._text) or not self._more():  # a number may go on
                    self._at = end
                    return value

    def _members(self, brackets: str) -> Iterator[int]:
        """Stops before each member of a list or object, for the caller to read it."""
        self._take(brackets[0])
        if self._peek() == brackets[1]:
            self._take(brackets[1])
            return
        number = 1
        yield number
        while self._take("," + brackets[1]) == ",":
            yield (number := number + 1)

    def _object_rows(self) -> Iterator[tuple[str, int, Any]]:
        """The records in an object's lists; if it has no such list, the object itself."""
        rest: dict[str, Any] = {}
        listed = False
        for _ in self._members("{}"):
            key = str(self._value())
            self._take(":")
            if self._peek() != "[":
                rest[key] = self._value()
                continue
            rest[key] = []
            for number in self._members("[]"):
                item = self._value()
                if key == "data" and isinstance(item, list) and rest.get("columns"):
                    item = dict(zip(map(str, rest["columns"]), item, strict=False))  # a W&B table
                if isinstance(item, dict) and not item.keys() & {"role", "from"}:
                    listed = True
                    yield f"{key!r}, row", number, item
                else:
                    rest[key].append(item)
        if not listed:
            yield "row", 1, rest

    def rows(self) -> Iterator[tuple[str, int, Any]]:
        if self._peek() == "[":
            yield from (("row", number, self._value()) for number in self._members("[]"))
        elif self._peek() == "{":
            yield from self._object_rows()
        else:
            yield "row", 1, self._value()
        if self._peek():
            raise self._error("Extra data", self._at)
