"""Find the cue or prompt that helps a language model most, and prove the gain."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cuelab.api import *  # noqa: F403


def _public_names() -> dict[str, Any]:
    """Those of `cuelab.api`. Importing it only on first use keeps worker processes light."""
    names = vars(import_module("cuelab.api")).items()
    return {
        n: value for n, value in names if getattr(value, "__module__", "").startswith("cuelab.")
    }


def __getattr__(name: str) -> Any:
    if name == "TrlCallback":  # not in __all__, since it imports torch
        return import_module("cuelab.training.trl_callback").TrlCallback
    if name == "__all__":
        return __dir__()
    if not name.startswith("_") and name in _public_names():
        return _public_names()[name]
    raise AttributeError(f"module 'cuelab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [name for name in _public_names() if not name.startswith("_")]
