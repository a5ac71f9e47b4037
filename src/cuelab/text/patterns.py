"""Search many texts for a regular expression.

On a long list of alternative phrases, RE2 is far faster than Python's `re`, and pyarrow ships it.
But RE2 takes only ASCII for letters, so it finds a little too much. It is therefore used as a
filter, and `re` confirms each of its finds.
"""

import re
from collections.abc import Sequence

import numpy as np

from cuelab.core.stats import Array


class Searchable:
    """Texts that are encoded once, to be searched for several patterns."""

    def __init__(self, texts: Sequence[str]) -> None:
        import pyarrow

        self._texts = texts
        encoded = [text.encode(errors="replace") for text in texts]
        self._offsets = np.cumsum([0, *map(len, encoded)])
        # The simpler pyarrow.array would import pandas.
        self._column = pyarrow.LargeStringArray.from_buffers(
            len(texts), pyarrow.py_buffer(self._offsets), pyarrow.py_buffer(b"".join(encoded))
        )

    def holds(self, pattern: re.Pattern[str]) -> Array:
        """Whether `pattern.search` succeeds on each text. The pattern must have no lookaround."""
        from pyarrow import compute

        found = compute.find_substring_regex(
            self._column,
            pattern.pattern.replace(r"\d", r"\pN"),  # RE2's \d is ASCII only.
            ignore_case=bool(pattern.flags & re.IGNORECASE),
        )
        starts = np.from_dlpack(found)  # in bytes, and -1 where there is no match
        # A text has no more characters left than bytes, so `re` starts at the match or before it.
        bytes_left = np.diff(self._offsets) - starts
        matches = np.zeros(len(self._texts), bool)
        for index in np.flatnonzero(starts >= 0).tolist():
            text = self._texts[index]
            matches[index] = bool(pattern.search(text, len(text) - bytes_left[index]))
        return matches
