"""A shard's documents, each with its source, its line, and what each of its texts opens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cuelab.corpus.fields import TextFields
from cuelab.corpus.openings import DOCUMENT, PARAGRAPH, TRACE
from cuelab.corpus.records import Report, numbered_records
from cuelab.corpus.shards import Shard
from cuelab.io.chats import is_chat
from cuelab.traces.messages import model_replies
from cuelab.traces.responses import batched


@dataclass(slots=True, kw_only=True)
class Document:
    """One record. `kinds` tells what the first words of each of its `texts` open."""

    texts: list[str]
    kinds: list[int]
    source: str
    line: int  # in Parquet, the row


def _start_kinds(texts: list[str], values: Sequence[Any]) -> list[int]:
    replies: set[str] = set()
    for value in values:
        if is_chat(value):
            replies.update(model_replies(value))
    kinds = []
    for index, text in enumerate(texts):
        if replies and text in replies:
            kinds.append(TRACE)
        elif index == 0:
            kinds.append(DOCUMENT)
        else:
            kinds.append(PARAGRAPH)
    return kinds


def read_documents(shard: Shard, fields: TextFields, report: Report) -> Iterator[Document]:
    for line, values in numbered_records(shard, fields.keys, report):
        texts = fields.texts(values)
        kinds = _start_kinds(texts, values[: len(fields.paths)])
        yield Document(texts=texts, kinds=kinds, source=fields.source(values), line=line)


def batches_by_source(documents: Iterable[Document]) -> Iterator[dict[str, list[Document]]]:
    """A few megabytes of documents at a time, grouped by their source."""
    for batch in batched(documents, size=lambda document: sum(map(len, document.texts))):
        by_source: dict[str, list[Document]] = {}
        for document in batch:
            by_source.setdefault(document.source, []).append(document)
        yield by_source
