"""What every source of responses yields."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict, TypeVar

import numpy as np

from cuelab.core.arguments import listed
from cuelab.core.settings import Settings, setting
from cuelab.core.stats import Array

T = TypeVar("T")
BATCH = 2**22  # characters
_MOST_ITEMS = 8192


@dataclass(frozen=True, kw_only=True)
class Fields(Settings):
    """Fields of a log.

    They are needed only where the log's own names do not tell.
    """

    field: str | Sequence[str] = setting(
        (), "The field that holds the model's text; a.b goes into nested ones. Repeatable."
    )
    tokens_field: str | None = setting(
        None, "The field that holds each response's token count or token ids."
    )
    problem_field: str | None = setting(
        None, "The field that tells which responses answer the same problem."
    )
    correct_field: str | None = setting(None, "The field that tells whether a response is right.")

    def names(self) -> list[str]:
        return listed(self.field)


class FieldOptions(TypedDict, total=False):
    """The fields of `Fields`, as keyword arguments."""

    field: str | Sequence[str]
    tokens_field: str | None
    problem_field: str | None
    correct_field: str | None


@dataclass(frozen=True, slots=True)
class Responses:
    """A batch, as lists with one entry a response. None stands for what the source lacks."""

    texts: list[str]  # with any thinking, and with the forced opening
    forced: list[int]  # leading characters that the model did not choose
    prompts: list[str | None]
    problems: list[Any]
    tokens: list[int | None]
    correct: list[bool | None]
    finished: list[bool | None]
    groups: list[tuple[str, ...]]


class Source(Protocol):
    """`notes` and the last three names are complete once the batches have been read."""

    name: str
    notes: list[str]
    text_from: list[str]
    tokens_from: str | None
    correct_from: str | None

    def batches(self) -> Iterator[Responses]: ...


def batched(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch, held = list[T](), 0
    for item in items:
        batch.append(item)
        held += size(item)
        if held >= BATCH or len(batch) == _MOST_ITEMS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def problem_hashes(problems: Iterable[Any]) -> Array:
    """64 bits that are the same in every process and file."""
    names = list(map(str, problems))
    keys = ((name, name.encode(errors="replace")) for name in set(names))
    hashes = {name: zlib.crc32(key) << 32 | zlib.adler32(key) for name, key in keys}
    return np.fromiter(map(hashes.get, names), np.uint64, len(names))


def label(value: Any) -> str:
    """A group's name. Step 3 is one group whether a file holds 3, 3.0 or "3"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "none" if value is None else str(value)
