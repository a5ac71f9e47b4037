"""The command that writes a report."""

import webbrowser
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import cuelab
from cuelab.cli.shared import Json, show


def report(
    *runs: Path,
    out: Path | None = None,
    opens: Annotated[bool, Parameter(name="--open")] = False,
    as_json: Json = False,
) -> None:
    """Write the explorers for some runs, as one HTML file that works offline.

    Args:
        runs: The folders that other commands made.
        out: The file. The default is report.html in the first run.
        opens: Also open it in the browser.
    """

    def work() -> Any:
        written = cuelab.write_report(runs, out)
        if opens:
            webbrowser.open(Path(written.file).resolve().as_uri())
        return written

    show(work, as_json)
