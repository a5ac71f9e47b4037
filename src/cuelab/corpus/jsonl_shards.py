"""Read a JSONL shard, and copy it with only its text changed.

Only the wanted fields of a record are decoded. An edited value is spliced into the original line,
so every other byte stays as it was: key order, spacing, number formats and line ends. A malformed
line is reported, and copied as it is.
"""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from operator import itemgetter
from typing import IO, Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from cuelab.core.errors import CuelabError, first_line
from cuelab.corpus.fields import Change, TextFields
from cuelab.corpus.shards import Shard
from cuelab.io.files import MAX_RECORD, open_bytes
from cuelab.io.json_files import BOM, parse_json

Report = Callable[[int, str], None]  # takes a malformed record's line number, and what is wrong

_CHUNK = 2**19  # bytes, which stay in the processor's cache
_SURVEYED_CHUNKS = 8
_SURVEYED_LINES = 1000


@dataclass(frozen=True, slots=True)
class _Chunk:
    """Some lines of a shard, and the records among them, by the index of their line."""

    lines: list[bytes]
    lines_before: int
    values: dict[int, Sequence[Any]]  # of the wanted fields
    lenient: dict[int, dict[str, Any]]  # whole records that only Python's parser could read
    byte_order_mark: bytes


def _line_chunks(file: IO[bytes], shard: Shard) -> Iterator[list[bytes]]:
    """The lines with their line ends, a chunk at a time."""
    while chunk := file.read(_CHUNK):
        rest_of_line = file.readline(MAX_RECORD)
        if len(rest_of_line) == MAX_RECORD:
            raise CuelabError(f"{shard.place} has a line over the limit of 128 MiB for a record.")
        yield io.BytesIO(chunk + rest_of_line).readlines()  # four times as fast as bytes.split


def column_names(shard: Shard) -> list[str]:
    """The keys of the shard's first records."""
    with open_bytes(shard.place) as file:
        lines = list(chain.from_iterable(islice(_line_chunks(file, shard), _SURVEYED_CHUNKS)))
    columns: dict[str, Any] = {}
    for line in lines[:_SURVEYED_LINES]:
        with suppress(CuelabError, ValueError):  # A malformed line is reported when it is read.
            record = parse_json(line.removeprefix(BOM), shard.place)
            if isinstance(record, dict):
                columns.update(record)
    if not columns and any(map(bytes.strip, lines)):
        raise CuelabError(f"{shard.place} is not JSONL: UTF-8, with one object on each line.")
    return list(columns)


@lru_cache(16)
def _decoder(keys: tuple[str, ...], value_type: Any) -> Callable[[bytes], Any]:
    """Decodes these keys of a line into a Struct, and skips the others."""
    # A key need not be a valid name for an attribute, so the attributes are numbered.
    key_of = {f"field{number}": key for number, key in enumerate(keys)}
    attributes = [(name, value_type, None) for name in key_of]
    return msgspec.json.Decoder(msgspec.defstruct("Record", attributes, rename=key_of)).decode


def _parse_leniently(line: bytes) -> dict[str, Any]:
    """Python writes NaN and lone surrogates into JSON, and only its own parser reads them."""
    record = json.loads(line.rstrip(b"\n").decode())
    if not isinstance(record, dict):
        raise ValueError("It is not an object")
    return record


def _parse_chunk(
    lines: list[bytes], keys: tuple[str, ...], report: Report, lines_before: int
) -> _Chunk:
    mark = b""
    if lines_before == 0 and lines[0].startswith(BOM):
        mark = BOM
        lines[0] = lines[0].removeprefix(BOM)
    decode = _decoder(keys, Any)
    values: dict[int, Sequence[Any]] = {}
    lenient = {}
    for index, line in enumerate(lines):
        try:
            if not line.isascii():
                line.decode()  # msgspec does not check that the fields it skips are UTF-8.
            try:
                values[index] = astuple(decode(line))
            except (msgspec.DecodeError, RecursionError):
                lenient[index] = _parse_leniently(line)
                values[index] = list(map(lenient[index].get, keys))
        except (ValueError, RecursionError) as error:
            if line.strip():
                reason = getattr(error, "msg", None) or first_line(error)
                report(lines_before + index + 1, reason)
    return _Chunk(
        lines=lines, lines_before=lines_before, values=values, lenient=lenient, byte_order_mark=mark
    )


def _chunks(shard: Shard, keys: tuple[str, ...], report: Report) -> Iterator[_Chunk]:
    lines_before = 0
    with open_bytes(shard.place) as file:
        for lines in _line_chunks(file, shard):
            yield _parse_chunk(lines, keys, report, lines_before)
            lines_before += len(lines)


def numbered_records(
    shard: Shard, keys: tuple[str, ...], report: Report
) -> Iterator[tuple[int, Sequence[Any]]]:
    for chunk in _chunks(shard, keys, report):
        for index, values in chunk.values.items():
            yield chunk.lines_before + index + 1, values


def _encoded(value: Any, *, as_ascii: bool) -> bytes:
    """msgspec is the faster encoder, but only Python's can escape what is not ASCII."""
    if as_ascii and type(value) is str and not value.isascii():
        return json.dumps(value).encode()
    encoded = msgspec.json.encode(value)
    if as_ascii and not encoded.isascii():
        return json.dumps(value).encode()
    return encoded


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]


def _spliced(line: bytes, keys: tuple[str, ...], old: Sequence[Any], new: Sequence[Any]) -> bytes:
    """The line with the changed values replaced. A line of ASCII stays one."""
    # A Raw is a view into the line, so its address tells where its value stands.
    raw_values = astuple(_decoder(keys, msgspec.Raw)(line))
    line_address = _address(line)
    edits = []
    for raw, old_value, new_value in zip(raw_values, old, new, strict=True):
        if old_value != new_value:
            start = _address(raw) - line_address
            edits.append((start, start + len(raw), new_value))
    # From the end backwards, so that the positions before stay valid.
    for start, end, value in sorted(edits, key=itemgetter(0), reverse=True):
        line = b"".join([line[:start], _encoded(value, as_ascii=line.isascii()), line[end:]])
    return line


def _encoded_anew(
    line: bytes, record: dict[str, Any], keys: tuple[str, ...], new: Sequence[Any]
) -> bytes:
    """A record that msgspec cannot read cannot be spliced either, so it is written whole."""
    for key, value in zip(keys, new, strict=True):
        if key in record:
            record[key] = value
    line_end = line[len(line.rstrip()) :]
    return json.dumps(record).encode() + line_end


def rewrite(
    shard: Shard, fields: TextFields, change: Change, report: Report, out: IO[bytes]
) -> None:
    for chunk in _chunks(shard, fields.keys, report):
        lines = chunk.lines
        for index, old in chunk.values.items():
            new = fields.changed(old, change)
            if new is None:
                continue
            if index in chunk.lenient:
                lines[index] = _encoded_anew(lines[index], chunk.lenient[index], fields.keys, new)
            else:
                lines[index] = _spliced(lines[index], fields.keys, old, new)
        out.write(b"".join([chunk.byte_order_mark, *lines]))
