"""What many public functions need to know about how they were called."""

import os
from collections.abc import Iterable
from typing import Any


def listed(given: str | os.PathLike[str] | Iterable[Any]) -> list[Any]:
    """One name or path may stand for a list of them."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def is_follower() -> bool:
    """Whether this is one of the further processes of `accelerate launch` or torchrun."""
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"
