"""A corpus's files, on a disk or at an fsspec URL."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.core.zstd import zstd
from cuelab.traces.sources import PathLike, natural

MANIFEST = "manifest.json"
_KIND = re.compile(r"\.(?:(parquet)|(?:jsonl|ndjson|json)(\.gz|\.zstd?)?)$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Place:
    """A file or folder. `system` is an fsspec file system."""

    system: Any
    path: str

    def __truediv__(self, name: str) -> "Place":
        return Place(self.system, f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else self.system.unstrip_protocol(self.path)

    @property
    def is_local(self) -> bool:
        return "file" in self.system.protocol

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def beside(self, name: str) -> "Place":
        return Place(self.system, self.path.rpartition("/")[0]) / name

    def exists(self) -> bool:
        return bool(self.system.exists(self.path))

    @property
    def kind(self) -> str | None:
        """parquet or jsonl, by its name."""
        match = _KIND.search(self.path)
        return ("parquet" if match[1] else "jsonl") if match else None


@dataclass(frozen=True, slots=True)
class Shard:
    place: Place
    name: str  # below the corpus's folder
    size: int
    version: str  # changes when the file does


@contextmanager
def failures(action: str, place: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ImportError, zlib.error, zstd.ZstdError) as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise CuelabError(f"Cannot {action} {place}: {why}.") from error


def locate(typed: PathLike) -> Place:
    from fsspec import url_to_fs

    try:
        system, path = url_to_fs(os.fspath(typed))
    except (ValueError, ImportError) as error:
        raise CuelabError(f"Cannot open {typed}: {first_line(error)}") from error
    place = Place(system, path.rstrip("/") or "/")
    return Place(system, os.path.realpath(place.path)) if place.is_local else place


def _files(root: Place) -> dict[str, Any]:
    if not root.is_local:
        return root.system.find(root.path, detail=True)
    # A download cache holds links to files, which fsspec does not list.
    walked = (
        f"{folder}/{name}"
        for folder, _, names in os.walk(root.path, followlinks=True)
        for name in names
    )
    return {path: root.system.info(os.path.realpath(path)) for path in walked}


def _shard(place: Place, name: str, info: dict[str, Any]) -> Shard:
    stamps = [
        str(info[key])
        for key in ("size", "mtime", "ETag", "etag", "blob_id", "created")
        if key in info
    ]
    return Shard(place, name, info["size"], " ".join(stamps[:2]))


def find_shards(corpus: PathLike) -> list[Shard]:
    root = locate(corpus)
    with failures("read", corpus):
        if root.system.isfile(root.path):
            # A link's own name tells the format, and its target's may not.
            place = root if root.kind else Place(root.system, os.path.abspath(corpus))  # noqa: PTH100
            found = [_shard(place, place.name, root.system.info(root.path))]
        elif root.exists():
            found = [
                _shard(Place(root.system, path), name, info)
                for path, info in _files(root).items()
                if "/." not in "/" + (name := path.removeprefix(root.path + "/"))
                and not name.endswith(MANIFEST)
            ]
        else:
            raise CuelabError(f"{corpus} does not exist.")
    if not (shards := [shard for shard in found if shard.place.kind]):
        raise CuelabError(
            f"{corpus} is no .jsonl, .jsonl.gz, .jsonl.zst or .parquet file, and holds none."
        )
    return sorted(shards, key=lambda shard: natural(shard.name))


def _packed(file: IO[bytes], name: str, mode: Any) -> Any:
    if name.lower().endswith(".gz"):
        return gzip.GzipFile("", mode, 4, file, mtime=0)
    return zstd.open(file, mode) if name.lower().endswith((".zst", ".zstd")) else file


@contextmanager
def opened(place: Place) -> Iterator[IO[bytes]]:
    with failures("read", place), place.system.open(place.path, "rb") as raw:
        yield _packed(raw, place.name, "rb")


@contextmanager
def created(place: Place) -> Iterator[IO[bytes]]:
    """It appears when it is whole."""
    partial, system = place.beside(f".{place.name}.partial"), place.system
    with failures("write", place), ExitStack() as stack:
        system.makedirs(partial.beside("").path, exist_ok=True)
        stack.callback(lambda: partial.exists() and system.rm_file(partial.path))
        with system.open(partial.path, "wb") as raw:
            file = _packed(raw, place.name, "wb")
            yield file
            if file is not raw:
                file.close()
            if place.is_local:
                raw.flush()
                os.fsync(raw.fileno())
        system.mv(partial.path, place.path)
