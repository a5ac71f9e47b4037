"""A shard's records, whether it is JSONL or Parquet: find their text, read it, and rewrite it.

Unlike the readers in `io`, these decode only the fields that are asked for, go on past a malformed
record, and can write a copy in which nothing but the text differs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import IO, Any

from cuelab.core.errors import CuelabError
from cuelab.corpus import jsonl_shards, parquet_shards
from cuelab.corpus.fields import Change, TextFields
from cuelab.corpus.jsonl_shards import Report as Report
from cuelab.corpus.shards import Shard, format_of
from cuelab.io.rows import plain_name

_USUAL_FIELDS = ("text", "messages", "conversations", "conversation", "content")


def _is_parquet(shard: Shard) -> bool:
    return format_of(shard.place) == "parquet"


def column_names(shard: Shard) -> list[str]:
    """The shard's top-level fields. An empty shard may have none."""
    if _is_parquet(shard):
        return parquet_shards.column_names(shard)
    return jsonl_shards.column_names(shard)


def find_fields(shard: Shard, typed: Sequence[str]) -> TextFields:
    """The fields that the user named, or else the shard's one field with a usual name."""
    columns = column_names(shard)
    spelling_of = {plain_name(name): name for name in columns}
    advice = f"Give --field from: {', '.join(columns[:30])}."
    names = typed
    if not typed:
        names = [name for name in _USUAL_FIELDS if name in spelling_of]
        if columns and len(names) != 1:
            raise CuelabError(f"{shard.place} has no single text or messages field. {advice}")

    keys = []
    paths = []
    for name in names:
        key, *path = name.split(".")
        if columns and plain_name(key) not in spelling_of:
            raise CuelabError(f"{shard.place} has no field called {' and '.join(typed)}. {advice}")
        keys.append(spelling_of.get(plain_name(key), key))
        paths.append(tuple(path))
    if len(set(keys)) < len(keys):
        raise CuelabError("Two --field options lie within the same top-level field.")
    return TextFields(keys=tuple(keys), paths=tuple(paths))


def with_source(shard: Shard, fields: TextFields, by: str | None) -> TextFields:
    """The fields, and where the source is: in `by`, a field called source, or the top folder."""
    folder, slash, _ = shard.name.partition("/")
    if slash:
        fields = replace(fields, default_source=folder)
    columns = {plain_name(name): name for name in column_names(shard)}
    wanted, _, path = (by or "source").partition(".")
    key = columns.get(plain_name(wanted))
    if by and columns and key is None:
        raise CuelabError(
            f"{shard.place} has no field {wanted!r}. It has: {', '.join(columns.values())}."
        )
    is_the_text = key in fields.keys and not path
    if key is None or is_the_text:
        return fields
    keys = tuple(dict.fromkeys([*fields.keys, key]))
    return replace(fields, keys=keys, source_index=keys.index(key), source_path=path)


def numbered_records(
    shard: Shard, keys: tuple[str, ...], report: Report
) -> Iterator[tuple[int, Sequence[Any]]]:
    """Each record's line or row, counted from 1, and its values of these fields.

    A malformed record is reported and skipped.
    """
    if _is_parquet(shard):
        return enumerate(parquet_shards.read_records(shard, keys), start=1)
    return jsonl_shards.numbered_records(shard, keys, report)


def read_records(shard: Shard, keys: tuple[str, ...], report: Report) -> Iterator[Sequence[Any]]:
    return map(itemgetter(1), numbered_records(shard, keys, report))


def rewrite(
    shard: Shard, fields: TextFields, change: Change, report: Report, out: IO[bytes]
) -> None:
    """Write the shard with its texts changed. A malformed record is reported and copied."""
    if _is_parquet(shard):
        parquet_shards.rewrite(shard, fields, change, out)
    else:
        jsonl_shards.rewrite(shard, fields, change, report, out)
