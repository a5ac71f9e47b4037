"""`cuelab runs`: a short entry for each run, since a finding is too long for a table's cell."""

from datetime import datetime

from cuelab.core.wording import counted
from cuelab.report.blocks import Block, Note, Passage, Passages, Span, View
from cuelab.report.context import Context
from cuelab.report.listing import ListedRun, RunList
from cuelab.report.registry import view
from cuelab.report.wording import short_name

_MOST_NAMES = 3


def _names(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text


def _entry(entry: ListedRun) -> Passages:
    about = f"{datetime.fromisoformat(entry.date):%Y-%m-%d %H:%M}"
    if entry.command:
        about += f", {entry.command}"
    if entry.models:
        about += f" of {_names(list(map(short_name, entry.models)))}"
    if entry.tasks:
        about += f" on {_names(list(entry.tasks))}"
    label = {"finished": "", "unfinished": "Not finished", "damaged": "Cannot be read"}[entry.state]
    return Passages(entry.run, [Passage("", [Span(about)]), Passage(label, [Span(entry.finding)])])


@view()
def runs(result: RunList, context: Context) -> View:
    where = ", ".join(result.folders)
    blocks: list[Block] = list(map(_entry, result.runs))
    finding = f"Found {counted(result.total, 'run')} in {where}/."
    if not result.total:
        finding = f"Found no run in {where}/. If you used --out, give the folder that holds it."
    if older := result.total - len(result.runs):
        blocks.append(Note(f"--last {result.total} also lists {counted(older, 'older run')}."))
    return View(title="Runs", finding=finding, blocks=blocks)
