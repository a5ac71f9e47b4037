"""`cuelab miniature`: each finding with its figures, and the views that stand behind them."""

from cuelab.miniature import findings
from cuelab.miniature.run import Miniature
from cuelab.report.blocks import Block, Cell, Finding, Table, View
from cuelab.report.context import Context
from cuelab.report.figures import points, rate, share
from cuelab.report.registry import view

_INNER_VIEWS = {
    "search": "The search",
    "uncued": "The model's own openings",
    "grpo": "GRPO",
    "compare": "What GRPO changed",
    "counterfactual": "The data edit",
    "priming": "Priming",
    "lineage": 'With "Wait"',
    "lineage-without-wait": 'Without "Wait"',
    "probe": "After errors",
}
_BEHIND_EACH_FINDING = ("search", "compare", "compare", "counterfactual", "lineage", "priming")


def _row(name: str, figure: findings.Figure) -> dict[str, Cell]:
    value: Cell
    if figure.unit == "yes or no":
        value = "yes" if figure.value else "no"
    elif figure.unit == "share":
        value = share(figure.value, figure.interval)
    elif figure.unit == "points":
        value = points(figure.value, figure.interval)
    else:
        value = rate(figure.value, figure.interval)
    if figure.unit not in ("yes or no", "share", ""):
        name += f" ({figure.unit})"
    return {"measure": name, "value": value}


@view("miniature")
def miniature(result: Miniature, context: Context) -> View:
    blocks: list[Block] = []
    for index, finding in enumerate(result.findings):
        verdict = "holds" if finding.holds else "DOES NOT HOLD"
        text = f"{index + 1}. {finding.name}: {verdict}."
        rows = [_row(name, figure) for name, figure in finding.figures.items()]
        blocks.append(Finding(text, see=_BEHIND_EACH_FINDING[index]))
        blocks.append(Table("Measured", rows, note=f"Criterion: {finding.criterion}"))
    return View(
        title="The miniature",
        finding=result.message,
        subject=f"Seed {result.seed}",
        blocks=blocks,
        includes=_INNER_VIEWS,
    )
