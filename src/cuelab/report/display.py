"""Any result, for a terminal or a notebook.

`cuelab --help` imports this module, so the views and the renderers are imported only when a result
is shown.
"""

import html
import io
import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cuelab.core.types import Result
from cuelab.runs import Run

if TYPE_CHECKING:
    from rich.console import Console

_WIDTH = 100  # characters, where there is no terminal to ask
_IN_A_NOTEBOOK = 0.1  # of the rollouts that a report may hold
_EFFORT = ("generated_tokens", "sampling_seconds")  # of one call, and no part of what it found


def _work_done(result: Result) -> str | None:
    tokens = getattr(result, "generated_tokens", None)
    if tokens is None:
        return None
    if not tokens:
        return "Nothing new to sample."
    if seconds := getattr(result, "sampling_seconds", None):
        return f"Sampled {tokens:,} tokens in {seconds:.0f} s."
    return f"Sampled {tokens:,} tokens."


def _print(result: Result, console: "Console") -> None:
    from cuelab.report import registry, terminal
    from cuelab.report.blocks import Command, Note
    from cuelab.report.context import Context

    folder = registry.folder_of(result)
    view = registry.view_of(result, Context(folder))
    blocks = list(view.blocks)
    if work := _work_done(result):
        blocks.append(Note(work))
    if folder:
        blocks.append(Command("To explore it", f"cuelab report {shlex.quote(folder)} --open"))
    console.print(terminal.render(replace(view, blocks=blocks)), crop=False)


def print_result(result: Result) -> None:
    from rich.console import Console

    _print(result, Console(width=None if sys.stdout.isatty() else _WIDTH))


def as_text(result: Result) -> str:
    from rich.console import Console

    console = Console(file=io.StringIO(), record=True, width=_WIDTH, force_jupyter=False)
    _print(result, console)
    return console.export_text().rstrip()


def _findings(result: dict[str, Any]) -> str:
    return json.dumps({name: value for name, value in result.items() if name not in _EFFORT})


def _is_stored_in(folder: str, result: Result) -> bool:
    """A later call may have used the folder again. Its rollouts are then not this result's."""
    if not Run.exists(Path(folder)):
        return False
    run = Run(folder)
    return run.is_finished and _findings(run.result()) == _findings(result.to_dict())


def as_html(result: Result) -> str:
    """The printed text and, if the view has more for a page, that page in a frame of its own."""
    from cuelab.report import registry
    from cuelab.report.blocks import OnPage
    from cuelab.report.context import Context
    from cuelab.report.page.privacy import without_home
    from cuelab.report.page.render import Section, render_page

    text = f"<pre>{html.escape(without_home(as_text(result)))}</pre>"
    folder = registry.folder_of(result)
    if folder and not _is_stored_in(folder, result):
        folder = None
    context = Context(folder)
    view = registry.view_of(result, context)
    if not any(isinstance(block, OnPage) for block in view.blocks):
        return text
    page = render_page([Section(view=view, context=context)], context.runs, _IN_A_NOTEBOOK)
    frame = (
        '<iframe sandbox="allow-scripts allow-downloads" '
        f'style="width: 100%; height: 44rem; border: 0" srcdoc="{html.escape(page.html)}"></iframe>'
    )
    return f"<details><summary>As text</summary>{text}</details>{frame}"
