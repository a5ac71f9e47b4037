"""Find the shards of a corpus, on a disk or at an fsspec URL.

A corpus is one JSONL or Parquet file, or a folder of them at any depth. A file of another format
is never passed over in silence: a count or an edit that missed part of the data would mislead.
"""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.wording import counted
from cuelab.io.files import PathLike, file_errors, suffix_of
from cuelab.io.stores import Place, files_below, locate, natural_order

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_ABOUT_THE_CORPUS = ("readme", "license", "licence", "notice", "_success")


@dataclass(frozen=True, slots=True)
class Shard:
    """One file of a corpus."""

    place: Place
    name: str  # below the corpus's folder
    size: int
    version: str  # changes when the file does


@dataclass(frozen=True, slots=True)
class Corpus:
    """The shards, and notes on the files in their folder that cannot be read."""

    shards: list[Shard]
    notes: list[str]


def format_of(place: Place) -> str | None:
    """The format that the file's name tells: parquet, jsonl or None."""
    return _FORMATS.get(suffix_of(place))


def _shard(place: Place, name: str, info: dict[str, Any]) -> Shard:
    """`info` is fsspec's description. Each kind of store has its own key for a file's version."""
    keys = ("size", "mtime", "ETag", "etag", "blob_id", "created")
    stamps = [str(info[key]) for key in keys if key in info]
    return Shard(place=place, name=name, size=info["size"], version=" ".join(stamps[:2]))


def _files(corpus: PathLike) -> list[Shard]:
    root = locate(corpus)
    if root.system.isfile(root.path):
        place = root
        # In a download cache, only the name of the link to a file tells its format.
        if root.is_local and not format_of(root):
            place = Place(root.system, os.path.abspath(corpus))  # noqa: PTH100
        return [_shard(place, place.name, root.system.info(root.path))]
    if not root.exists():
        raise CuelabError(f"{corpus} does not exist.")
    found = []
    for path, info in files_below(root).items():
        name = path.removeprefix(root.path + "/")
        is_hidden = "/." in f"/{name}"
        if not is_hidden and not name.endswith(MANIFEST):
            found.append(_shard(Place(root.system, path), name, info))
    return sorted(found, key=lambda shard: natural_order(shard.name))


def _unread_note(files: list[Shard]) -> str:
    suffixes = Counter(suffix_of(file.place) or "no suffix" for file in files)
    kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common(8))
    return (
        f"Left out {counted(len(files), 'file')} of a format other than JSONL or Parquet "
        f"({kinds}), such as {files[0].name}. Token ids must be decoded to text first."
    )


def find_corpus(corpus: PathLike) -> Corpus:
    with file_errors("read", corpus):
        files = _files(corpus)
    shards = []
    unread = []
    for file in files:
        if format_of(file.place):
            shards.append(file)
        elif not file.place.name.lower().startswith(_ABOUT_THE_CORPUS):
            unread.append(file)
    notes = []
    if unread:
        notes.append(_unread_note(unread))
    if not shards:
        message = f"{corpus} is no JSONL or Parquet file, and holds none."
        raise CuelabError(" ".join([message, *notes]))
    for note in notes:
        log.warning("%s", note)
    return Corpus(shards, notes)
