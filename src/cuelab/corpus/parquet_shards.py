"""Read a Parquet shard, and copy it with only its text changed.

The copy keeps the schema, its metadata and the compression. Only the text columns are ever turned
into Python objects.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from cuelab.corpus.fields import Change, TextFields
from cuelab.corpus.shards import Shard
from cuelab.io.arrow_files import BATCH_ROWS, arrow_errors, open_parquet
from cuelab.io.files import open_bytes

_ROW_GROUP = 2**26  # bytes


@contextmanager
def _opened(shard: Shard) -> Iterator[Any]:
    with open_bytes(shard.place) as file:
        with arrow_errors(shard.place):
            source = open_parquet(file)
        yield source


def _batches(shard: Shard, source: Any, columns: Sequence[str] | None = None) -> Iterator[Any]:
    with arrow_errors(shard.place):
        yield from source.iter_batches(BATCH_ROWS, columns=columns)


def _rows(batch: Any, keys: Sequence[str]) -> Iterator[Sequence[Any]]:
    columns = [batch[key].to_pylist() for key in keys]
    return zip(*columns, strict=True)


def column_names(shard: Shard) -> list[str]:
    with _opened(shard) as source:
        return list(source.schema_arrow.names)


def read_records(shard: Shard, keys: tuple[str, ...]) -> Iterator[Sequence[Any]]:
    with _opened(shard) as source:
        for batch in _batches(shard, source, keys):
            yield from _rows(batch, keys)


def _compression(source: Any) -> str:
    """The file's codec, as the writer names it."""
    if not source.num_row_groups:
        return "NONE"
    return source.metadata.row_group(0).column(0).compression.replace("UNCOMPRESSED", "NONE")


def _changed_batch(batch: Any, fields: TextFields, change: Change) -> Any:
    import pyarrow

    rows = [fields.changed(values, change) or values for values in _rows(batch, fields.keys)]
    for index, key in enumerate(fields.keys[: len(fields.paths)]):
        field = batch.schema.field(key)
        column = pyarrow.array([row[index] for row in rows], field.type)
        batch = batch.set_column(batch.schema.get_field_index(key), field, column)
    return batch


def rewrite(shard: Shard, fields: TextFields, change: Change, out: IO[bytes]) -> None:
    from pyarrow import Table, parquet

    with _opened(shard) as source:
        schema = source.schema_arrow
        with parquet.ParquetWriter(out, schema, compression=_compression(source)) as writer:
            row_group = []
            size = 0
            for batch in _batches(shard, source):
                row_group.append(_changed_batch(batch, fields, change))
                size += row_group[-1].nbytes
                if size > _ROW_GROUP:
                    writer.write_table(Table.from_batches(row_group))
                    row_group = []
                    size = 0
            writer.write_table(Table.from_batches(row_group, schema))
