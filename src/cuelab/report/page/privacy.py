"""Keeps home folders, which name their owners, out of a page that people will pass on.

A run may have been made on another machine, so the usual places of homes count too.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

_USUAL_HOMES = (r"/home/[\w.@-]+", r"/Users/[\w.@-]+", r"/root", r"[A-Z]:\\Users\\[\w.@-]+")


@cache
def _homes(own: Path) -> re.Pattern[str]:
    patterns = list(_USUAL_HOMES)
    for home in (own, own.resolve()):
        if home.name:  # which "/" has not
            patterns.insert(0, re.escape(str(home)))
    return re.compile(rf"(?<![\w.~-])(?:{'|'.join(patterns)})(?![\w-])")


def without_home(text: str) -> str:
    return _homes(Path.home()).sub("~", text)


def all_without_home(data: Any) -> Any:
    """The same for every string in some JSON data."""
    homes = _homes(Path.home())

    def clean(value: Any) -> Any:
        if isinstance(value, str):
            return homes.sub("~", value)
        if isinstance(value, dict):
            return {clean(key): clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(clean, value))
        return value

    return clean(data)
