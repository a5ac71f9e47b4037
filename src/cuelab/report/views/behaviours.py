"""`cuelab behaviours`: length, search depth, behaviours and copying, for each source."""

from collections.abc import Sequence

from cuelab.core.wording import counted
from cuelab.report.blocks import Table, View
from cuelab.report.context import Context
from cuelab.report.figures import count, number, share
from cuelab.report.parts.curves import PROXIES
from cuelab.report.parts.markers import group_cells
from cuelab.report.registry import view
from cuelab.traces.behaviours import Behaviours, GroupHabits

_COLUMNS = {
    "verification": "verify",
    "backtracking": "backtrack",
    "subgoals": "subgoals",
    "backward chaining": "backwards",
    "copied": "copied",
}
_PHRASES = 4


def _table(source: str, groups: Sequence[GroupHabits]) -> Table:
    rows = []
    for group in groups:
        row = group_cells(group.group)
        row["texts"] = count(group.texts)
        row["sentences"] = number(group.measures["sentences"], decimals=1)
        row["depth"] = number(group.measures["depth"], group.intervals["depth"], decimals=1)
        for name, column in _COLUMNS.items():
            row[column] = share(group.measures[name])
        row["variety"] = number(group.measures["variety"])
        rows.append(row)
    phrases = [f"{phrase!r} {share(value)}" for phrase, value in groups[-1].phrases.items()]
    note = ""
    if phrases:
        note = f"Copied most, in the last row: {', '.join(phrases[:_PHRASES])}."
    return Table(source, rows, note=note)


@view()
def behaviours(result: Behaviours, context: Context) -> View:
    by_source: dict[str, list[GroupHabits]] = {}
    for group in result.groups:
        by_source.setdefault(group.source, []).append(group)
    texts = sum(group.texts for group in result.groups)
    return View(
        title="Behaviours",
        finding=f"Measured {counted(texts, 'response')} of {counted(len(by_source), 'source')}.",
        caveats=[PROXIES],
        blocks=[_table(source, groups) for source, groups in by_source.items()],
    )
