"""The pages of the KV cache, and who holds them.

A page stores the keys and values of 16 consecutive tokens. Sequences with a common prefix hold the
same pages, so a page is free only when its last holder has released it.
"""

from collections.abc import Iterable

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return (tokens + PAGE - 1) // PAGE


class PagePool:
    """Hands out freed pages before new ones, so memory that is not needed is never touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.ref_counts: list[int] = []  # for each page that was ever used
        self._freed: list[int] = []

    @property
    def free(self) -> int:
        never_used = self.capacity - len(self.ref_counts)
        return never_used + len(self._freed)

    def take(self) -> int:
        assert self.free > 0
        if self._freed:
            page = self._freed.pop()
            self.ref_counts[page] = 1
            return page
        self.ref_counts.append(1)
        return len(self.ref_counts) - 1

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.ref_counts[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.ref_counts[page] -= 1
            if self.ref_counts[page] == 0:
                self._freed.append(page)
