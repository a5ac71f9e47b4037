"""A random sample of excerpts from a corpus, with the same number from each source.

Every document has a priority, which is a hash of its text, and each source keeps the documents with
the lowest priorities. So the sample is drawn in one pass, in bounded memory, and the samples of
different shards merge into the sample of the whole. A repeated document counts once.

An excerpt begins at one of its document's openings, because that is where a cue would stand.
"""

import hashlib
import random
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter

from cuelab.corpus.documents import Document
from cuelab.corpus.openings import find_openings
from cuelab.text.escapes import valid_unicode

_BEFORE = 400  # characters
_AFTER = 600


@dataclass(frozen=True, slots=True, kw_only=True)
class Excerpt:
    """Some `text` from an opening onwards, and what stands `before` it in its document."""

    source: str
    file: str
    line: int  # in Parquet, the row
    before: str
    text: str
    priority: int = 0


def excerpt_at(
    document: Document, text: str, position: int, file: str, priority: int = 0
) -> Excerpt:
    return Excerpt(
        source=document.source,
        file=file,
        line=document.line,
        before=valid_unicode(text[max(0, position - _BEFORE) : position]),
        text=valid_unicode(text[position : position + _AFTER]),
        priority=priority,
    )


def priority_of(document: Document, seed: int) -> int:
    content = "\0".join([str(seed), *document.texts]).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())


def random_excerpt(document: Document, file: str, priority: int) -> Excerpt | None:
    """None if the document has no words.

    The kind of opening is drawn first, and then an opening of that kind. Otherwise the start of a
    trace would be lost among its hundreds of paragraphs.
    """
    # Training puts a blank line between a document's texts. The NULs take up the same room.
    starts = [0, *accumulate(len(text) + 2 for text in document.texts)][:-1]
    openings = find_openings("\0\0".join(document.texts), starts, document.kinds, length=1)
    by_kind: dict[int, list[int]] = {}
    for position, kind in zip(openings.positions, openings.kinds, strict=True):
        by_kind.setdefault(kind, []).append(position)
    if not by_kind:
        return None
    rng = random.Random(priority)
    position = rng.choice(rng.choice(list(by_kind.values())))
    return excerpt_at(document, "\n\n".join(document.texts), position, file, priority)


def quota(documents: Collection[int], size: int) -> int:
    """The most that one source may have in a sample of `size`, given each one's `documents`.

    What a small source cannot fill goes to the others. The quota only falls as more is read, so a
    document that was dropped is never wanted again.
    """
    left = size
    for filled, count in enumerate(sorted(documents)):
        share = left // (len(documents) - filled)
        if count > share:
            return max(share, 1)
        left -= count
    return size


def lowest(excerpts: Iterable[Excerpt], count: int) -> list[Excerpt]:
    """Those with the lowest priorities, in order. Of equal documents, the first is kept."""
    distinct: dict[int, Excerpt] = {}
    for excerpt in excerpts:
        distinct.setdefault(excerpt.priority, excerpt)
    return sorted(distinct.values(), key=attrgetter("priority"))[:count]
