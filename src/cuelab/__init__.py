"""Find the opening tokens that make a language model reason, and prove the gain."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cuelab.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "CuelabError",
    "Engine",
    "Evaluation",
    "Fields",
    "Problem",
    "Request",
    "Run",
    "Sampling",
    "Search",
    "Task",
    "count_markers",
    "draw_audit",
    "engine_from_model",
    "evaluate",
    "find_cue",
    "grade_file",
    "judge_audit",
    "label_audit",
    "load_engine",
    "load_task",
    "merge",
    "probe",
    "score_audit",
    "trace_lineage",
]


def __getattr__(name: str) -> Any:
    """Importing on first use keeps the grader's worker processes light."""
    if name in __all__:
        return getattr(import_module("cuelab.api"), name)
    raise AttributeError(f"module 'cuelab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
