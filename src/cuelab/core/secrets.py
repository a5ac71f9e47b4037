"""Keeps passwords and keys out of what a run stores about how it was started.

cuelab reads its own keys from the environment. A secret can still arrive inside an argument: in a
file's URL, or in a NAME=VALUE option that is passed on to another library.
"""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"

_SECRET_NAME = (
    r"(?:[\w.-]*[_.-])?(?:api[_-]?key|key|secret|password|passwd|authorization|credentials?|"
    r"signature|sig|(?<![be]os_)(?<!pad_)token)"
)
_IN_TEXT = (
    re.compile(r"(?<=://)[^/@\s:]*:[^/\s]*(?=@)"),  # user:password@host
    re.compile(r"(?:(?<=http://)|(?<=https://))[^/@\s]+(?=@)"),  # token@host
)
_IN_QUERY = re.compile(rf"([?&](?:{_SECRET_NAME})=)[^&\s]+", re.IGNORECASE)
_PAIR = re.compile(rf"((?:--[\w-]+=)?{_SECRET_NAME}=).+", re.IGNORECASE | re.DOTALL)
_IN_JSON = re.compile(rf'("{_SECRET_NAME}"\s*:\s*")[^"]+', re.IGNORECASE)


def hide_in_url(text: str) -> str:
    if "://" not in text:
        return text
    for pattern in _IN_TEXT:
        text = pattern.sub(HIDDEN, text)
    return _IN_QUERY.sub(rf"\1{HIDDEN}", text)


def hide_in_argument(typed: str) -> str:
    """One word of a command line, which may be NAME=VALUE with JSON for its value."""
    if pair := _PAIR.fullmatch(typed):
        return pair[1] + HIDDEN
    return _IN_JSON.sub(rf"\1{HIDDEN}", hide_in_url(typed))


def holds_secret(value: Any) -> bool:
    """Whether an option's value does, at any depth. A URL amid other words is a prompt's text."""
    if isinstance(value, str):
        return len(value.split()) == 1 and hide_in_url(value) != value
    if isinstance(value, Mapping):
        for name, item in value.items():
            if isinstance(item, str) and re.fullmatch(_SECRET_NAME, str(name), re.IGNORECASE):
                return True
        return holds_secret(list(value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_secret, value))
    return False
