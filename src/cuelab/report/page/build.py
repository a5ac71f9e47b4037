"""`cuelab report`: runs as one page."""

import webbrowser
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.runs import Run
from cuelab.runs.files import replace_file

_MARK = b'<meta name="generator" content="cuelab">'
_MARK_WITHIN = 1000  # bytes of a report's start


@dataclass(frozen=True, kw_only=True)
class Report(Result):
    """A page that was written. It holds `shown` of its runs' `rollouts`."""

    file: str
    views: list[str]  # their titles
    rollouts: int
    shown: int
    partial: bool  # a run is not finished


def _is_a_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(_MARK_WITHIN)


@public()
def write_report(
    runs: Annotated[PathLike | Sequence[PathLike], Option(several=True)],
    out: Annotated[PathLike | None, Option("--out")] = None,
    *,
    open_browser: Annotated[bool, Option("--open")] = False,
) -> Report:
    """Write an HTML report that works offline, in which each figure opens its rollouts.

    Args:
        runs: The folders of one or more runs. Runs that share problems are also compared, with
            paired differences.
        out: The file to write. The default is report.html in the first run's folder.
        open_browser: Also open it in the browser.
    """
    # These load every view, which `cuelab --help` has no need of.
    from cuelab.report.context import OpenRuns
    from cuelab.report.page.render import render_page
    from cuelab.report.page.sections import sections_for

    folders = [Run(folder).path for folder in listed(runs)]
    if not folders:
        raise CuelabError("Give at least one run.")
    path = Path(out).expanduser() if out else folders[0] / "report.html"
    if path.exists() and not _is_a_report(path):
        raise CuelabError(f"{path} is not an earlier report, so it stays. Choose another --out.")

    open_runs = OpenRuns()
    sections = sections_for(folders, open_runs)
    page = render_page(sections, open_runs)
    replace_file(path, [page.html.encode()])
    if open_browser:
        webbrowser.open(path.resolve().as_uri())
    return Report(
        file=str(path),
        views=page.titles,
        rollouts=page.rollouts,
        shown=page.shown,
        partial=any(section.partial for section in sections),
    )
