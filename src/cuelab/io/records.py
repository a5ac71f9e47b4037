"""The rows of a file of any known format, one at a time. A new format is one entry in READERS."""

from collections.abc import Callable, Collection, Iterator
from typing import IO

from cuelab.core.errors import CuelabError
from cuelab.io.arrow_files import arrow_rows, parquet_rows
from cuelab.io.files import PathLike, open_bytes, suffix_of
from cuelab.io.json_files import json_rows
from cuelab.io.rows import Row, plain_name
from cuelab.io.sheets import delimited_rows, workbook_rows

# A reader gets the open file, its name for messages, and the column names that the caller expects.
Reader = Callable[[IO[bytes], PathLike, Collection[str]], Iterator[Row]]

READERS: dict[str, Reader] = {
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".json": json_rows,
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".txt": delimited_rows,
    ".parquet": parquet_rows,
    ".arrow": arrow_rows,
    ".feather": arrow_rows,
    ".xlsx": workbook_rows,
    ".xls": workbook_rows,
    ".ods": workbook_rows,
}


def is_sheet(location: PathLike) -> bool:
    """Whether a spreadsheet may have written the file, in which case every cell is text."""
    return READERS.get(suffix_of(location)) in (delimited_rows, workbook_rows)


def stream_rows(location: PathLike, expected: Collection[str] = ()) -> Iterator[Row]:
    """`expected` column names tell a sheet's header from a title above it."""
    with open_bytes(location) as file:
        reader = READERS.get(suffix_of(location))
        if reader is None:
            raise CuelabError(f"{location} is not of a format that is read: {', '.join(READERS)}.")
        for row in reader(file, location, {plain_name(name) for name in expected}):
            if not isinstance(row.cells, dict):
                raise CuelabError(f"{location}, {row.place} is not an object with named fields.")
            yield row
