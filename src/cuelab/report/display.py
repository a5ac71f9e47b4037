"""Any result, for a terminal or a notebook."""

import html
import io
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType

from cuelab.core.types import Result
from cuelab.report import audits, changes, corpora, cues, markers, routes, training
from cuelab.report.page.build import VIEWS, Report, render_page
from cuelab.report.parts import unbroken
from cuelab.runs import Run

_IN_A_NOTEBOOK = 0.1  # of the rollouts that a report may hold


def render_report(result: Report) -> RenderableType:
    held = f", with {result.shown:,} of {result.rollouts:,} rollouts to read" * bool(
        result.rollouts
    )
    partial = " It is marked as partial." * result.partial
    return unbroken(f"Wrote {result.file}{held}.{partial} Open it in a browser.")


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
    render_report,
    routes.render_routes,
    routes.render_cue_effects,
    corpora.render_count,
    corpora.render_edited,
    corpora.render_counterfactual,
    corpora.render_miniature,
    changes.render_comparison,
    changes.render_priming,
    training.render_training,
    training.render_export,
    training.render_behaviours,
]
_BY_TYPE = {renderer.__annotations__["result"]: renderer for renderer in _RENDERERS}


def render(result: Result) -> RenderableType:
    return _BY_TYPE[type(result)](result)


def print_result(result: Result) -> None:
    Console(width=None if sys.stdout.isatty() else 100).print(render(result), crop=False)
    if type(result) in VIEWS and (folder := getattr(result, "run", None)):
        print(f"To explore it: cuelab report {shlex.quote(folder)} --open")


def _recorded(result: Result) -> Console:
    console = Console(file=io.StringIO(), record=True, width=100, force_jupyter=False)
    console.print(render(result), crop=False)
    return console


def as_text(result: Result) -> str:
    return _recorded(result).export_text().rstrip()


def as_html(result: Result) -> str:
    """The printed tables, and below them the report's views, in a frame of their own."""
    text = _recorded(result).export_html(inline_styles=True, code_format="<pre>{code}</pre>")
    if type(result) not in VIEWS:
        return text
    folder = getattr(result, "run", None)
    run = Run(folder) if folder and Run.exists(Path(folder)) else None
    page = html.escape(render_page([(result, run)], _IN_A_NOTEBOOK)[0])
    style = "width: 100%; height: 44rem; border: 0"
    frame = (
        f'<iframe sandbox="allow-scripts allow-downloads" style="{style}" srcdoc="{page}"></iframe>'
    )
    return f"<details><summary>As text</summary>{text}</details>{frame}"
