"""`cuelab report`: where the page was written."""

from cuelab.report.blocks import Command, View
from cuelab.report.context import Context
from cuelab.report.page.build import Report
from cuelab.report.registry import view


@view()
def report(result: Report, context: Context) -> View:
    finding = "Wrote the report."
    if result.rollouts:
        finding = (
            f"Wrote the report, with {result.shown:,} of {result.rollouts:,} rollouts to read."
        )
    caveats = []
    if result.partial:
        caveats.append("A run is not finished, so its view is marked as partial.")
    return View(
        title="Report",
        finding=finding,
        caveats=caveats,
        blocks=[Command("Open it in a browser", result.file)],
    )
