"""The rows of Parquet and Arrow files, a batch at a time."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.io.files import PathLike
from cuelab.io.rows import Row

BATCH_ROWS = 256


@contextmanager
def arrow_errors(location: PathLike, format_name: str = "Parquet") -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except ArrowException as error:
        raise CuelabError(f"{location} is not valid {format_name}: {first_line(error)}") from error


def open_parquet(file: IO[bytes]) -> Any:
    """With these settings pyarrow reads part of a row group, which may be the whole file."""
    from pyarrow import parquet

    return parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The `datasets` library stores a class as a number, and the names in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = {}
    for column, feature in described.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names[column] = feature.get("names") or []
    return names


def _rows(schema: Any, batches: Iterable[Any]) -> Iterator[Row]:
    classes = _class_names(schema)
    number = 0
    for batch in batches:
        for cells in batch.to_pylist():
            for column, names in classes.items():
                index = cells.get(column)
                if index == -1:  # a label that is withheld
                    cells[column] = None
                elif isinstance(index, int) and index < len(names):
                    cells[column] = names[index]
            number += 1
            yield Row("row", number, cells)


def parquet_rows(file: IO[bytes], location: PathLike, expected: Collection[str]) -> Iterator[Row]:
    with arrow_errors(location):
        table = open_parquet(file)
        yield from _rows(table.schema_arrow, table.iter_batches(BATCH_ROWS))


def arrow_rows(file: IO[bytes], location: PathLike, expected: Collection[str]) -> Iterator[Row]:
    """Arrow has two layouts: Feather's, which begins with its name, and `datasets`' stream."""
    from pyarrow import ipc

    is_feather = file.read(6) == b"ARROW1"
    file.seek(0)
    with arrow_errors(location, "Arrow"):
        if is_feather:
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = batches = ipc.open_stream(file)
        yield from _rows(reader.schema, batches)
