"""The rows of a JSONL, JSON, CSV or Parquet file, one at a time."""

import csv
import gzip
import io
import logging
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.core.json_rows import MAX_RECORD, Document, holds_lines, line_rows

log = logging.getLogger(__name__)

Row = tuple[str, int, dict[str, Any]]  # "line" or "row" and its number, for messages; the cells
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_HEADER_WITHIN = 20  # rows
_HEAD = 2**20  # characters in which the header is sought
_UNIT = re.compile(r"[-–]?|[(\[][^\d]{2,20}[)\]]")
_TOTALS = re.compile(r"(?:grand |sub-?)?totals?:? [-\d.,% ]+", re.IGNORECASE)


class DecimalComma(str):
    """A cell like 1,250 in a file whose semicolons suggest that commas mark decimals."""


@lru_cache(4096, typed=True)  # it is asked of every key in every row
def plain_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    try:
        zipped = path.suffix.lower() == ".gz"
        with gzip.open(path) if zipped else path.open("rb", buffering=2**20) as file:
            yield file  # type: ignore[misc]
    except UnicodeDecodeError as error:
        raise CuelabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise CuelabError(f"Cannot read {path}: {why}.") from error


def as_text(file: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(file, encoding="utf-8-sig")


def _records(text: IO[str], separator: str, path: Path | None) -> Iterator[tuple[int, list[str]]]:
    """Strict if there is a path to blame."""
    reader = csv.reader(text, delimiter=separator, strict=bool(path), skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
    except csv.Error as error:
        raise CuelabError(f"{path}, line {reader.line_num} is not valid CSV: {error}.") from error


def _furniture(row: list[str], is_first: bool) -> str | None:
    """What a row holds, if it is one that a spreadsheet puts around its data."""
    if is_first and all(_UNIT.fullmatch(cell.strip()) for cell in row):
        return "units"
    is_short = sum(map(len, row)) < 200
    return "totals" if is_short and _TOTALS.fullmatch(" ".join(" ".join(row).split())) else None


def _csv_rows(text: IO[str], path: Path, expected: Collection[str]) -> Iterator[Row]:
    names, head = {plain_name(name) for name in expected}, text.read(_HEAD)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    # The header is the early row with the most expected names, under any separator.
    candidates = [
        (sum(plain_name(cell) in names for cell in row), -line, len(row), separator, row)
        for separator in ",;\t|"
        for line, row in islice(_records(io.StringIO(head), separator, None), _HEADER_WITHIN)
    ]
    if not candidates:
        return
    _, header_line, _, separator, header = max(candidates)
    header = [name.strip() for name in header]
    counts = Counter(plain_name(name) for name in header)
    if twice := [name for name in names if counts[name] > 1]:
        raise CuelabError(f"{path} has two columns called {twice[0]!r}.")
    text.seek(0)
    below = (record for record in _records(text, separator, path) if record[0] > -header_line)
    for number, (line, row) in enumerate(below):
        if [cell.strip() for cell in row] == header:
            continue
        if len(header) > 1 and (held := _furniture(row, not number)):
            log.warning("Left out %s, line %d, which holds %s.", path, line, held)
            continue
        if "".join(row[len(header) :]).strip():
            raise CuelabError(
                f"{path}, line {line} has {len(row)} cells for {len(header)} columns. "
                f"Put quotes around text that holds {separator!r}."
            )
        if separator == ";":
            row = [DecimalComma(c) if re.fullmatch(r"\s*-?[\d.]+,\d+\s*", c) else c for c in row]
        yield "line", line, dict(zip(header, row, strict=False))


def _parquet_rows(path: Path) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        # Unlike polars, pyarrow reads part of a row group, which may be the whole file.
        file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        yield from (("row", number, row) for number, row in enumerate(rows, 1))
    except ArrowException as error:
        raise CuelabError(f"{path} is not valid Parquet: {first_line(error)}") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        raise CuelabError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")


def stream_rows(path: Path, expected: Collection[str] = ()) -> Iterator[Row]:
    """`expected` column names tell a CSV's header from a title above it."""
    require_file(path)
    with reading(path) as file:
        match suffix := suffix_of(path):
            case ".jsonl" | ".ndjson" | ".json":
                lines = holds_lines(file, suffix != ".json")
                rows = line_rows(file, path) if lines else Document(as_text(file), path).rows()
            case ".csv" | ".tsv" | ".txt":
                rows = _csv_rows(as_text(file), path, expected)
            case ".parquet":
                rows = _parquet_rows(path)
            case _:
                raise CuelabError(f"{path} is not a .jsonl, .json, .csv, .tsv or .parquet file.")
        for row in rows:
            if not isinstance(row[2], dict):
                raise CuelabError(f"{path}, {row[0]} {row[1]} is not an object with named fields.")
            yield row
