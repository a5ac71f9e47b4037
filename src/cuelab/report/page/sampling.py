"""The order in which rollouts get onto a page that cannot hold them all.

A reader compares whole problems, so a set's rollouts of one problem come together, with those of
the set beside it. Problems come in the order of their hashes, whatever their outcome. The blocks
of a page take turns, and so do the sets of each block, so that a curve of 400 steps does not crowd
out a table of two rows.
"""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple, TypeVar

from cuelab.runs.log import Record

T = TypeVar("T")
ByProblem = Mapping[str, Sequence[Record]]

_AT_ONCE = 64  # rollouts of one problem, before any other problem has had its turn


class Sides(NamedTuple):
    """A set's rollouts by problem, and those of the set beside it."""

    own: ByProblem
    beside: ByProblem

    def batch(self, problem: str, number: int = 0) -> list[Record]:
        """The rollouts of a problem that go onto the page together."""
        part = slice(number * _AT_ONCE, (number + 1) * _AT_ONCE)
        return [*self.own[problem][part], *self.beside.get(problem, ())[part]]


def _taking_turns(sources: Iterable[Iterator[T]]) -> Iterator[T]:
    waiting = deque(sources)
    while waiting:
        source = waiting.popleft()
        for item in source:
            yield item
            waiting.append(source)
            break


def _batches(sides: Sides) -> Iterator[list[Record]]:
    problems = list(sides.own)
    for number in count():
        problems = [problem for problem in problems if sides.batch(problem, number)]
        if not problems:
            return
        for problem in problems:
            yield sides.batch(problem, number)


def in_order(blocks: Iterable[Sequence[Sides]]) -> Iterator[list[Record]]:
    """Batches that together hold all rollouts of each block's sets. A rollout may come again."""
    sources = []
    for block in blocks:
        # So that a curve which gets too few turns has rollouts all along it.
        shuffled = random.Random(0).sample(block, len(block))
        sources.append(_taking_turns(map(_batches, shuffled)))
    return _taking_turns(sources)
