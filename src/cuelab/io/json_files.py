"""The records of JSONL files and JSON documents, one at a time, so that size does not matter."""

import json
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import msgspec

from cuelab.core.errors import CuelabError, first_line
from cuelab.io.files import MAX_RECORD, PathLike, suffix_of
from cuelab.io.rows import Row

BOM = b"\xef\xbb\xbf"
STREAM_ABOVE = 2**23  # bytes; a smaller document is parsed at once, which is faster
_PIECE = 2**18  # bytes
_EVENTS_PER_PIECE = 1000

# A member of a document's top-level object. A list's value may be an iterator over its items.
_Member = tuple[str, Any]
# ijson's events, each a name and a value. Only keys and scalars have a value other than None.
_Events = Iterator[tuple[str, Any]]


def parse_json(data: bytes, where: object) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, RecursionError):
        pass  # Python's own logs hold NaN and lone surrogates, which only its parser reads
    text = data.decode()
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if "\n" in text.strip():
            where = f"{where}, line {error.lineno}"
        raise CuelabError(f"{where} is not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise CuelabError(f"{where} nests too deeply or has a huge number.") from error


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    """Only \\n ends a record: U+2028 and its like may stand raw inside strings."""
    return iter(partial(file.readline, MAX_RECORD), b"")


def _holds_lines(file: IO[bytes], location: PathLike) -> bool:
    """Whether each line is a record. People save JSONL as .json, and JSON as .jsonl."""
    if file.read(64).removeprefix(BOM).lstrip().startswith(b"["):
        return False
    file.seek(0)
    filled = filter(None, (line.removeprefix(BOM).strip() for line in _lines(file)))
    first = next(filled, b"{}")
    if not (first.startswith(b"{") and first.endswith(b"}")) or len(first) >= MAX_RECORD - 8:
        return False
    return suffix_of(location) != ".json" or next(filled, None) is not None


def _line_rows(file: IO[bytes], location: PathLike) -> Iterator[Row]:
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(_lines(file), 1):
        if len(line) == MAX_RECORD:
            raise CuelabError(
                f"{location}, line {number} is over the limit of 128 MiB for a record."
            )
        try:
            cells = decode(line)
        except (msgspec.DecodeError, RecursionError):
            line = line.removeprefix(BOM)
            if not line.strip():
                continue
            cells = parse_json(line, f"{location}, line {number}")
        yield Row("line", number, cells)


def _list_rows(items: Iterator[Any]) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        yield Row("row", number, item)


def _object_rows(members: Iterator[_Member]) -> Iterator[Row]:
    """The records in an object's lists. An object with no such list is itself the one record."""
    other: dict[str, Any] = {}
    has_records = False
    for key, value in members:
        if not isinstance(value, list | Iterator):
            other[key] = value
            continue
        other[key] = []
        unit = f"{key!r}, row"
        for number, item in enumerate(value, 1):
            if key == "data" and isinstance(item, list) and other.get("columns"):  # a W&B table
                item = dict(zip(map(str, other["columns"]), item, strict=False))
            is_record = isinstance(item, dict) and "role" not in item and "from" not in item
            if is_record:
                has_records = True
                yield Row(unit, number, item)
            else:
                other[key].append(item)
    if not has_records:
        yield Row("row", 1, other)


def _parsed_rows(file: IO[bytes], location: PathLike) -> Iterator[Row]:
    file.seek(0)
    document = parse_json(file.read().removeprefix(BOM), location)
    if isinstance(document, dict):
        return _object_rows(iter(document.items()))
    if isinstance(document, list):
        return _list_rows(iter(document))
    return iter([Row("row", 1, document)])


def _built(events: _Events, event: str) -> Any:
    """The object, list or null that begins with this event. ijson's ObjectBuilder is far slower."""
    if event == "start_map":
        members = {}
        for event, key in events:
            if event == "end_map":
                break
            event, value = next(events)
            if value is None:
                value = _built(events, event)
            members[key] = value
        return members
    if event == "start_array":
        return list(_built_items(events))
    return None


def _built_items(events: _Events) -> Iterator[Any]:
    """The items of the list that has just begun."""
    for event, value in events:
        if value is not None:
            yield value
        elif event == "end_array":
            return
        else:
            yield _built(events, event)


def _event_lists(file: IO[bytes]) -> Iterator[list[tuple[str, Any]]]:
    """Parse the file in pieces whose size follows the density of its events.

    Many events at once keep the garbage collector busy. But the parser reads a string again with
    each piece that the string spans, so long texts need large pieces.
    """
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, use_float=True)
    size = _EVENTS_PER_PIECE
    while piece := file.read(size):
        try:
            parser.send(piece)
        finally:
            yield events  # Those before an error count too, so that its message tells the place.
        size = min(size * _EVENTS_PER_PIECE // (len(events) + 1), 2 * size, _PIECE)
        events.clear()
    parser.close()
    yield events


def _streamed_members(file: IO[bytes]) -> Iterator[_Member]:
    events = chain.from_iterable(_event_lists(file))
    for event, key in events:
        if event == "map_key":
            event, value = next(events)
            if event == "start_array":
                yield key, _built_items(events)
            elif value is None:
                yield key, _built(events, event)
            else:
                yield key, value


def _streamed_rows(file: IO[bytes], location: PathLike, head: bytes) -> Iterator[Row]:
    import ijson

    file.seek(len(head) - len(head.removeprefix(BOM)))
    if head.removeprefix(BOM).lstrip().startswith(b"["):
        rows = _list_rows(ijson.items(file, "item", use_float=True, buf_size=_PIECE))
    else:
        rows = _object_rows(_streamed_members(file))
    count = 0
    try:
        for row in rows:
            yield row
            count += 1
    except RecursionError as error:
        raise CuelabError(f"{location} nests too deeply.") from error
    except ijson.JSONError as error:
        # No streaming parser takes the NaN, Infinity and huge integers that Python writes.
        if not any(word in str(error) for word in ("NaN", "Infinity", "overflow")):
            reason = first_line(error).rstrip(".")
            raise CuelabError(
                f"{location} is not valid JSON after {count:,} records: {reason}."
            ) from error
        yield from islice(_parsed_rows(file, location), count, None)


def json_rows(file: IO[bytes], location: PathLike, expected: Collection[str]) -> Iterator[Row]:
    holds_lines = _holds_lines(file, location)
    file.seek(0)
    if holds_lines:
        return _line_rows(file, location)
    head = file.read(STREAM_ABOVE)
    if len(head) < STREAM_ABOVE:
        return _parsed_rows(file, location)
    return _streamed_rows(file, location, head)
