"""Read a shard's records, and write them again with only their text changed."""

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
from cuelab.corpus.shards import Shard, format_of
from cuelab.io.arrow_files import BATCH_ROWS, arrow_errors, open_parquet
from cuelab.io.files import MAX_RECORD, open_bytes
from cuelab.io.json_files import BOM, parse_json
from cuelab.io.rows import plain_name

Change = Callable[[list[str]], list[str] | None]  # a document's texts to new ones, or None
Report = Callable[[int, str], None]  # a malformed record's line, and what is wrong
_USUAL = ("text", "messages", "conversations", "conversation", "content")
_INSIDE = ("content", "value", "text", "reasoning_content", "reasoning", "thinking")  # a message
_CHUNK = 2**19  # bytes, which stay in the processor's cache
_ROW_GROUP = 2**26  # bytes


def texts_in(value: Any, path: Sequence[str] = ()) -> list[str]:
    """Of a string, or of chat messages. `path` leads into nested objects first."""
    if isinstance(value, str):
        return [] if path else [value]
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item, path)]
    keys = [key for key in value if key in (path[:1] or _INSIDE)] if isinstance(value, dict) else ()
    return [text for key in keys for text in texts_in(value[key], path[1:])]


def _with_texts(value: Any, path: Sequence[str], texts: Iterator[str]) -> Any:
    if isinstance(value, str):
        return value if path else next(texts)
    if isinstance(value, list):
        return [_with_texts(item, path, texts) for item in value]
    if not isinstance(value, dict):
        return value
    own = path[:1] or _INSIDE
    return {k: _with_texts(v, path[1:], texts) if k in own else v for k, v in value.items()}


@dataclass(frozen=True, slots=True)
class TextFields:
    """The top-level keys that hold text, and the path within each."""

    keys: tuple[str, ...]
    paths: tuple[tuple[str, ...], ...]

    def texts(self, values: Sequence[Any]) -> list[str]:
        if len(values) == 1 and type(values[0]) is str and not self.paths[0]:
            return [values[0]]
        return [
            t for value, path in zip(values, self.paths, strict=True) for t in texts_in(value, path)
        ]

    def changed(self, values: Sequence[Any], change: Change) -> list[Any] | None:
        if (texts := change(self.texts(values))) is None:
            return None
        rest = iter(texts)
        return [
            _with_texts(value, path, rest) for value, path in zip(values, self.paths, strict=True)
        ]


def _lines(file: IO[bytes], shard: Shard) -> Iterator[list[bytes]]:
    """With their line ends, a chunk at a time."""
    while chunk := file.read(_CHUNK):
        if len(rest := file.readline(MAX_RECORD)) == MAX_RECORD:
            raise CuelabError(f"{shard.place} has a line over the limit of 128 MiB for a record.")
        yield io.BytesIO(chunk + rest).readlines()  # four times as fast as bytes.split


def _parquet(file: IO[bytes], shard: Shard) -> Any:
    with arrow_errors(shard.place):
        return open_parquet(file)


def column_names(shard: Shard) -> list[str]:
    """Of its first records."""
    with open_bytes(shard.place) as file:
        if format_of(shard.place) == "parquet":
            return list(_parquet(file, shard).schema_arrow.names)
        names: dict[str, Any] = {}
        for line in (lines := [*chain(*islice(_lines(file, shard), 8))])[:1000]:
            with suppress(CuelabError, ValueError, TypeError):
                names |= {**parse_json(line.removeprefix(BOM), shard.place)}
        if not names and any(map(bytes.strip, lines)):
            raise CuelabError(f"{shard.place} is not JSONL: UTF-8, with one object on each line.")
        return list(names)


def find_fields(shard: Shard, typed: Sequence[str]) -> TextFields:
    columns = column_names(shard)
    names = {plain_name(name): name for name in columns}
    usual = [name for name in _USUAL if name in names]
    wanted = [name.split(".") for name in typed or usual]
    if columns and (
        any(plain_name(path[0]) not in names for path in wanted) or not (typed or len(usual) == 1)
    ):
        what = (
            f"no field called {' and '.join(typed)}"
            if typed
            else "no single text or messages field"
        )
        raise CuelabError(
            f"{shard.place} has {what}. Give --field from: {', '.join(columns[:30])}."
        )
    keys = [names.get(plain_name(path[0]), path[0]) for path in wanted]
    if len(set(keys)) < len(keys):
        raise CuelabError("Two --field options lie within the same top-level field.")
    return TextFields(tuple(keys), tuple(tuple(path[1:]) for path in wanted))


@lru_cache(16)
def _decoder(keys: tuple[str, ...], kind: Any) -> Callable[[bytes], Any]:
    fields = [(f"f{n}", kind, None) for n in range(len(keys))]
    names = {f"f{n}": key for n, key in enumerate(keys)}
    return msgspec.json.Decoder(msgspec.defstruct("Record", fields, rename=names)).decode


def _leniently(line: bytes) -> dict[str, Any]:
    """Python's own logs hold NaN and lone surrogates, which only its parser reads."""
    record = json.loads(line.decode())
    if not isinstance(record, dict):
        raise ValueError("It is not an object")
    return record


def _encoded(value: Any, as_ascii: bool) -> bytes:
    if as_ascii and type(value) is str and not value.isascii():
        return json.dumps(value).encode()
    data = msgspec.json.encode(value)
    return json.dumps(value).encode() if as_ascii and not data.isascii() else data


def _address(data: Any) -> int:
    return np.frombuffer(data, np.uint8).__array_interface__["data"][0]


def _spliced(line: bytes, keys: tuple[str, ...], old: Sequence[Any], new: Sequence[Any]) -> bytes:
    """Every byte outside the changed values stays. A line of ASCII stays one."""
    raws, first = astuple(_decoder(keys, msgspec.Raw)(line)), _address(line)
    pairs = zip(raws, old, new, strict=True)
    spans = [(_address(raw) - first, len(raw), b) for raw, a, b in pairs if a != b]
    for start, size, value in sorted(spans, key=itemgetter(0), reverse=True):
        line = b"".join([line[:start], _encoded(value, line.isascii()), line[start + size :]])
    return line


# A line's index in its chunk, the fields' values, and the whole record if it was read leniently.
Parsed = tuple[int, Sequence[Any], dict[str, Any] | None]


def _json_chunks(
    shard: Shard, keys: tuple[str, ...], report: Report
) -> Iterator[tuple[list[bytes], list[Parsed], bytes]]:
    """Each chunk's lines, its records, and any byte order mark before it."""
    before, decode = 0, _decoder(keys, Any)
    with open_bytes(shard.place) as file:
        for lines in _lines(file, shard):
            mark = BOM if not before and lines[0].startswith(BOM) else b""
            lines[0], records = lines[0].removeprefix(mark), list[Parsed]()
            for index, line in enumerate(lines):
                try:
                    line.isascii() or line.decode()  # msgspec does not check what it skips
                    try:
                        records.append((index, astuple(decode(line)), None))
                    except (msgspec.DecodeError, RecursionError):
                        whole = _leniently(line.rstrip(b"\n"))
                        records.append((index, list(map(whole.get, keys)), whole))
                except (ValueError, RecursionError) as error:
                    if line.strip():
                        report(before + index + 1, getattr(error, "msg", None) or first_line(error))
            yield lines, records, mark
            before += len(lines)


def _batches(shard: Shard, table: Any, columns: Sequence[str] | None = None) -> Iterator[Any]:
    with arrow_errors(shard.place):
        yield from table.iter_batches(BATCH_ROWS, columns=columns)


def read_records(shard: Shard, keys: tuple[str, ...], report: Report) -> Iterator[Sequence[Any]]:
    """These fields of every record."""
    if format_of(shard.place) == "jsonl":
        for _, records, _ in _json_chunks(shard, keys, report):
            yield from (values for _, values, _ in records)
        return
    with open_bytes(shard.place) as file:
        for batch in _batches(shard, _parquet(file, shard), keys):
            yield from zip(*(batch[key].to_pylist() for key in keys), strict=True)


def _rewrite_parquet(shard: Shard, fields: TextFields, change: Change, out: IO[bytes]) -> None:
    from pyarrow import Table, array, parquet

    with open_bytes(shard.place) as file:
        table = _parquet(file, shard)
        codec = (
            table.metadata.row_group(0).column(0).compression if table.num_row_groups else "NONE"
        )
        held: list[Any] = []
        with parquet.ParquetWriter(
            out, table.schema_arrow, compression=codec.replace("UNCOMPRESSED", "NONE")
        ) as writer:
            for batch in _batches(shard, table):
                old = list(zip(*(batch[key].to_pylist() for key in fields.keys), strict=True))
                new = [fields.changed(values, change) or values for values in old]
                for n, key in enumerate(fields.keys):
                    field = batch.schema.field(key)
                    values = array([row[n] for row in new], field.type)
                    batch = batch.set_column(batch.schema.get_field_index(key), field, values)
                held.append(batch)
                if sum(part.nbytes for part in held) > _ROW_GROUP:
                    writer.write_table(Table.from_batches(held))
                    held.clear()
            writer.write_table(Table.from_batches(held, table.schema_arrow))


def rewrite(
    shard: Shard, fields: TextFields, change: Change, report: Report, out: IO[bytes]
) -> None:
    """A malformed line is reported, and copied as it is."""
    if format_of(shard.place) == "parquet":
        _rewrite_parquet(shard, fields, change, out)
        return
    for lines, records, mark in _json_chunks(shard, fields.keys, report):
        for index, old, whole in records:
            if (new := fields.changed(old, change)) is None:
                continue
            if whole is None:
                lines[index] = _spliced(lines[index], fields.keys, old, new)
            else:
                whole |= {k: v for k, v in zip(fields.keys, new, strict=True) if k in whole}
                line = lines[index]
                lines[index] = json.dumps(whole).encode() + line[len(line.rstrip()) :]
        out.write(b"".join([mark, *lines]))
