"""Search many texts for a pattern. On a list of phrases, RE2 is far faster than `re`."""

import re
from collections.abc import Sequence

import numpy as np

from cuelab.core.stats import Array


class Searchable:
    def __init__(self, texts: Sequence[str]) -> None:
        import pyarrow

        self._texts = texts
        encoded = [text.encode(errors="replace") for text in texts]
        self._ends = np.cumsum([0, *map(len, encoded)])
        # pyarrow.array would import pandas.
        buffers = map(pyarrow.py_buffer, (self._ends, b"".join(encoded)))
        self._column = pyarrow.LargeStringArray.from_buffers(len(texts), *buffers)

    def holds(self, pattern: re.Pattern[str]) -> Array:
        """Whether `pattern.search` succeeds on each text. It may have no lookaround.

        RE2 counts bytes and takes only ASCII for letters, so `re` checks each of its finds.
        """
        from pyarrow import compute

        wider, folds = pattern.pattern.replace(r"\d", r"\pN"), bool(pattern.flags & re.IGNORECASE)
        found = compute.find_substring_regex(self._column, wider, ignore_case=folds)
        starts, held = np.from_dlpack(found), np.zeros(len(self._texts), bool)
        rest = np.diff(self._ends) - starts  # bytes, which are no fewer than the characters
        for n in np.flatnonzero(starts >= 0).tolist():
            held[n] = bool(pattern.search(text := self._texts[n], len(text) - rest[n]))
        return held
