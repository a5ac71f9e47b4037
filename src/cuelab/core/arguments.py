"""What many public functions need to know about how they were called."""

import os
from collections.abc import Iterable, Mapping
from typing import Any


def listed(given: Any) -> list[Any]:
    """One name, path or object may stand for a list of them."""
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return list(given)
    return [given]


def is_follower() -> bool:
    """Whether this is one of the further processes of `accelerate launch` or torchrun."""
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"
