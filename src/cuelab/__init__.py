"""Find the opening tokens that make a language model reason, and prove the gain."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cuelab.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "CuelabError",
    "Edit",
    "Efforts",
    "Engine",
    "Evaluation",
    "Fields",
    "Problem",
    "Request",
    "Reward",
    "Run",
    "Sampling",
    "Search",
    "Task",
    "compare",
    "compare_routes",
    "count_corpus",
    "count_markers",
    "counterfactual",
    "draw_audit",
    "edit_corpus",
    "engine_from_model",
    "evaluate",
    "export",
    "find_cue",
    "grade_file",
    "implant_cue",
    "insert_cue",
    "judge_audit",
    "label_audit",
    "load_engine",
    "load_task",
    "measure_behaviours",
    "merge",
    "probe",
    "run_miniature",
    "score_audit",
    "study_priming",
    "trace_lineage",
    "train",
    "transfer_cue",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Importing on first use keeps the grader's worker processes light."""
    if name in __all__:
        return getattr(import_module("cuelab.api"), name)
    if name == "TrlCallback":  # not in __all__, since it imports torch
        return import_module("cuelab.training.trl_callback").TrlCallback
    raise AttributeError(f"module 'cuelab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
