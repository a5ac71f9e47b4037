"""What every source of responses yields.

A source is a cuelab run or another tool's log. Both yield batches of `Responses`, so that every
measure works on either, and so that memory does not grow with the size of the source.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict, TypeVar

import numpy as np

from cuelab.core.arguments import listed
from cuelab.core.settings import Settings, setting
from cuelab.core.stats import Array
from cuelab.core.types import Message
from cuelab.io.stores import natural_order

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
    """A batch, as lists with one entry a response. None stands for what the source lacks.

    `conversations` is filled only by a log that was opened with `conversations=True`. An entry
    holds every turn up to the model's last one, and is None for a row of plain text.
    """

    texts: list[str]  # with any thinking, and with the forced opening
    forced: list[int]  # the number of leading characters that the model did not choose
    prompts: list[str | None]
    problems: list[Any]  # equal for responses to the same problem
    tokens: list[int | None]
    correct: list[bool | None]
    finished: list[bool | None]  # False if it was cut off at the length limit
    groups: list[tuple[str, ...]]  # its value in each column of --by
    conversations: list[list[Message] | None] | None = None


class Source(Protocol):
    """A run or a log.

    The names that end in `_from` tell the user where each figure was read. They and `notes` are
    complete only once the batches have been read.
    """

    name: str
    notes: list[str]
    text_from: list[str]
    tokens_from: str | None
    correct_from: str | None

    def batches(self) -> Iterator[Responses]: ...


def batched(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Lists of about BATCH characters. `size` gives the characters of one item."""
    batch: list[T] = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += size(item)
        if characters >= BATCH or len(batch) == _MOST_ITEMS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def problem_hashes(problems: Iterable[Any]) -> Array:
    """A 64-bit hash of each problem, which is the same in every process and file."""
    names = list(map(str, problems))
    hashes = {}
    for name in set(names):
        encoded = name.encode(errors="replace")
        hashes[name] = zlib.crc32(encoded) << 32 | zlib.adler32(encoded)
    return np.fromiter(map(hashes.get, names), np.uint64, count=len(names))


def in_group_order(groups: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The groups' names as a person would sort them, with step 2 before step 10."""
    return sorted(groups, key=lambda group: list(map(natural_order, group)))


def label(value: Any) -> str:
    """A group's name. Step 3 is one group whether a file holds 3, 3.0 or "3"."""
    if value is None:
        return "none"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
