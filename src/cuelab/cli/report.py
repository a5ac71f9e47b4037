"""The command that writes a report."""

import webbrowser
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import cuelab
from cuelab.cli.command import command
from cuelab.core.types import Result


@command(cuelab.write_report)
def report(
    *runs: Path, out: Path | None = None, opens: Annotated[bool, Parameter(name="--open")] = False
) -> Result:
    """Write the explorers for some runs, as one HTML file that works offline.

    Args:
        runs: The folders that other commands made.
        out: The file. The default is report.html in the first run.
        opens: Also open it in the browser.
    """
    written = cuelab.write_report(runs, out)
    if opens:
        webbrowser.open(Path(written.file).resolve().as_uri())
    return written
