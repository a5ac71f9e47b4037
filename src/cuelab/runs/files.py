"""Writes that survive being interrupted."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cuelab.core.errors import CuelabError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CuelabError(
            f"Cannot write {path}: {error.strerror or error}. What was stored is safe; "
            "fix that and run the same command again."
        ) from error


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """Readers see the old file or the whole new one."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives a place to write, which becomes `path` once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        yield partial
        partial.rename(path)
