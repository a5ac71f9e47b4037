"""Files and folders on a disk or in a remote store, through fsspec: list them and write them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.io.files import PathLike, file_errors, through_codec


@dataclass(frozen=True, slots=True)
class Place:
    """A file or folder in an fsspec file system. As a string it is a path or a URL."""

    system: Any
    path: str

    def __truediv__(self, name: str) -> "Place":
        return Place(self.system, f"{self.path}/{name}")

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        return self.system.unstrip_protocol(self.path)

    def __fspath__(self) -> str:
        return str(self)

    @property
    def is_local(self) -> bool:
        return "file" in self.system.protocol

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Place":
        return Place(self.system, self.path.rpartition("/")[0])

    def exists(self) -> bool:
        self.system.invalidate_cache()  # another process may have written it since the last listing
        return bool(self.system.exists(self.path))


def locate(location: PathLike) -> Place:
    """A local path is resolved, so that two names of one folder compare equal."""
    from fsspec import url_to_fs

    try:
        system, path = url_to_fs(os.fspath(location))
    except (ValueError, ImportError) as error:
        raise CuelabError(f"Cannot open {location}: {first_line(error)}") from error
    system.invalidate_cache()
    place = Place(system, path.rstrip("/") or "/")
    if place.is_local:
        return Place(system, os.path.realpath(place.path))
    return place


def files_below(folder: Place) -> dict[str, dict[str, Any]]:
    """Each file's path, and fsspec's description of it."""
    if not folder.is_local:
        return folder.system.find(folder.path, detail=True)
    # A download cache holds links to files, which fsspec does not list.
    found = {}
    for parent, _, names in os.walk(folder.path, followlinks=True):
        for name in names:
            path = f"{parent}/{name}"
            found[path] = folder.system.info(os.path.realpath(path))
    return found


def natural_order(name: str) -> list[tuple[float, str]]:
    """A sort key that puts step 2 before step 10."""
    parts = re.findall(r"([0-9]+(?:\.[0-9]+)?)|([^0-9]+)", name)
    return [(float(number or "inf"), other) for number, other in parts]


@contextmanager
def _uploaded(place: Place) -> Iterator[IO[bytes]]:
    """S3 shows an object only once it is committed. It has no folders, and a bucket must exist."""
    raw = place.system.open(place.path, "wb", autocommit=False)
    try:
        with raw:
            yield raw
    except BaseException:
        raw.discard()
        raise
    raw.commit()


@contextmanager
def _renamed_when_whole(place: Place) -> Iterator[IO[bytes]]:
    system = place.system
    partial = place.parent / f".{place.name}.partial"
    system.makedirs(f"{place.parent.path}/", exist_ok=True)
    try:
        with system.open(partial.path, "wb") as raw:
            yield raw
            if place.is_local:
                raw.flush()
                os.fsync(raw.fileno())
        system.mv(partial.path, place.path)
    finally:
        if partial.exists():
            system.rm_file(partial.path)


@contextmanager
def create_file(place: Place) -> Iterator[IO[bytes]]:
    """Write a file, compressed as its name says. It appears only when it is whole."""
    create = _uploaded if "s3" in place.system.protocol else _renamed_when_whole
    with file_errors("write", place), create(place) as raw:
        file = through_codec(raw, place, "wb")
        yield file
        if file is not raw:
            file.close()
