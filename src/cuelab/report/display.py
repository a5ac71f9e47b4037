"""Any result, for a terminal or a notebook."""

import io
from collections.abc import Callable
from typing import Any

from rich.console import Console, RenderableType

from cuelab.core.types import Result
from cuelab.report import audits, changes, cues, markers, training

_RENDERERS: list[Callable[[Any], RenderableType]] = [
    cues.render_evaluation,
    cues.render_search,
    cues.render_grading,
    markers.render_markers,
    markers.render_lineage,
    markers.render_probe,
    audits.render_sample,
    audits.render_labelled,
    audits.render_judged,
    audits.render_audit,
    changes.render_comparison,
    changes.render_priming,
    training.render_training,
    training.render_export,
    training.render_behaviours,
]
_BY_TYPE = {renderer.__annotations__["result"]: renderer for renderer in _RENDERERS}


def render(result: Result) -> RenderableType:
    return _BY_TYPE[type(result)](result)


def _recorded(result: Result) -> Console:
    console = Console(file=io.StringIO(), record=True, width=100, force_jupyter=False)
    console.print(render(result))
    return console


def as_text(result: Result) -> str:
    return _recorded(result).export_text().rstrip()


def as_html(result: Result) -> str:
    return _recorded(result).export_html(inline_styles=True, code_format="<pre>{code}</pre>")
