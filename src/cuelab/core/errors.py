"""The error that a user can fix, and checks that raise it."""

import math
import re
from collections.abc import Collection
from difflib import get_close_matches

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class CuelabError(Exception):
    """Bad input or a broken environment. The message names the cause and, if known, the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(without_controls(message))


def without_controls(text: str) -> str:
    """Messages quote users' files, whose control characters must not reach a terminal."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def require_count(name: str, value: int | None, least: int = 1, most: int = 10**7) -> None:
    if value is not None and not (isinstance(value, int) and least <= value <= most):
        raise CuelabError(f"{name} must be a whole number from {least} to {most:,}, not {value}.")


def require_between(
    name: str, value: float, low: float, high: float, *, above: bool = False
) -> None:
    if not math.isfinite(value) or not low <= value <= high or (above and value == low):
        start = f"above {low:g} and at most" if above else f"from {low:g} to"
        raise CuelabError(f"{name} must be {start} {high:g}, not {value:g}.")


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise CuelabError(f"Unknown {name} {value!r}. {suggest(value, choices)}")


def did_you_mean(value: str, choices: Collection[str]) -> str:
    """The start of a message, or "" if no choice is close."""
    close = get_close_matches(str(value).lower(), list(choices), n=1)
    if close:
        return f"Did you mean {close[0]}? "
    return ""


def suggest(value: str, choices: Collection[str]) -> str:
    return f"{did_you_mean(value, choices)}Choose from {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut to what fits in one message."""
    return (str(error).strip() or type(error).__name__).split("\n")[0][:300]
