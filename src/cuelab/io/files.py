"""Open a file on a disk or at an fsspec URL, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from cuelab.core.errors import CuelabError, first_line

if sys.version_info >= (3, 14):
    import zipfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import zipfile  # the standard one cannot read Zstandard members

__all__ = ["zipfile"]

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

MAX_RECORD = 2**27  # bytes
_ENCODING_SAMPLE = 2**24  # bytes
_PIECE = 2**16  # bytes, which stay in the processor's cache
# What Excel writes in Western locales, in order of preference. Among all code pages, a short file
# is often misjudged.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def _open_gzip(file: IO[bytes], mode: str) -> Any:
    """With no name or time in the header, the same content always gives the same bytes."""
    return gzip.GzipFile(filename="", mode=mode, compresslevel=4, fileobj=file, mtime=0)


CODECS: dict[str, Callable[[IO[bytes], Any], Any]] = {
    ".gz": _open_gzip,
    ".zst": zstd.open,
    ".zstd": zstd.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}


def is_url(location: PathLike) -> bool:
    return "://" in os.fspath(location)


def suffix_of(location: PathLike) -> str:
    """The suffix that names the format: ".jsonl" for "A.JSONL.gz"."""
    name = PurePosixPath(os.fspath(location).lower())
    if name.suffix in CODECS:
        name = name.with_suffix("")
    return name.suffix


def through_codec(file: IO[bytes], location: PathLike, mode: str) -> IO[bytes]:
    """The file, wrapped in the compression that its name calls for."""
    codec = CODECS.get(PurePosixPath(os.fspath(location).lower()).suffix)
    if codec is None:
        return file
    return codec(file, mode)


@contextmanager
def file_errors(action: str, location: object) -> Iterator[None]:
    """Report a failure of the disk, the store or a codec as "Cannot <action> <location>"."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise CuelabError(f"{location} is not UTF-8 text. Save it as UTF-8.") from error
    except FileNotFoundError as error:
        if action == "read":
            raise CuelabError(f"{location} does not exist.") from error
        reason = error.strerror or first_line(error)
        raise CuelabError(f"Cannot {action} {location}: {reason}.") from error
    except (OSError, EOFError, ImportError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise CuelabError(f"Cannot {action} {location}: {reason}.") from error
    except Exception as error:
        # s3fs lets through the errors of its client, such as that for a missing key.
        if not type(error).__module__.startswith("botocore."):
            raise
        raise CuelabError(f"Cannot {action} {location}: {first_line(error)}.") from error


def _open_raw(location: PathLike) -> IO[bytes]:
    if not is_url(location):
        return Path(location).expanduser().open("rb", buffering=2**20)
    from fsspec.spec import AbstractBufferedFile

    from cuelab.io.stores import locate

    place = locate(location)
    file = place.system.open(place.path, "rb")
    if isinstance(file, AbstractBufferedFile):  # whose `readline` takes no limit
        return io.BufferedReader(file, buffer_size=2**20)
    return file


@contextmanager
def open_bytes(location: PathLike) -> Iterator[IO[bytes]]:
    with file_errors("read", location), _open_raw(location) as raw:
        yield through_codec(raw, location, "rb")


def _begins_as_utf8(file: IO[bytes]) -> bool:
    """A quick test that spares most files the guess. UTF-16 fails it by its NUL bytes."""
    decoder = codecs.getincrementaldecoder("utf_8")()
    for _ in range(_ENCODING_SAMPLE // _PIECE):
        piece = file.read(_PIECE)
        try:
            decoder.decode(piece, final=not piece)
        except UnicodeDecodeError:
            return False
        if b"\0" in piece:
            return False
        if not piece:
            break
    return True


def _guess_encoding(sample: bytes, location: PathLike) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=_ENCODINGS)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None:
        raise CuelabError(f"{location} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if match.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252.", location)
    return match.encoding.replace("utf_8", "utf_8_sig")


def as_text(file: IO[bytes], location: PathLike) -> IO[str]:
    encoding = "utf_8_sig"
    if not _begins_as_utf8(file):
        file.seek(0)
        # The sample ends with a line and has an even length, so that no character is cut in two.
        sample = file.read(_ENCODING_SAMPLE)
        if rest := file.readline(_ENCODING_SAMPLE):
            sample = (sample + rest)[: (len(sample) + len(rest)) // 2 * 2]
        encoding = _guess_encoding(sample, location)
    file.seek(0)
    return io.TextIOWrapper(file, encoding=encoding)


def read_text(location: PathLike) -> str:
    with open_bytes(location) as file:
        return as_text(file, location).read()


def read_lines(location: PathLike) -> list[str]:
    """The lines that hold text, stripped."""
    lines = [line.strip() for line in read_text(location).split("\n") if line.strip()]
    if not lines:
        raise CuelabError(f"{location} is empty.")
    return lines
