"""`cuelab prime`: every trained model under every prompt, and how each training went."""

from collections.abc import Iterator, Sequence

from cuelab.core.wording import counted
from cuelab.report.blocks import Block, Cell, Chart, Finding, Note, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import Figure, count, number, points, share
from cuelab.report.parts import curves
from cuelab.report.parts.scores import TOKENS_CHANGE, tokens_change
from cuelab.report.registry import view
from cuelab.report.wording import short_name
from cuelab.runs import Run
from cuelab.studies.priming.result import (
    NEVER_SHOWN,
    REMOVED,
    UNTRAINED,
    Following,
    Priming,
    StyleShares,
)
from cuelab.studies.priming.styles import NONE, SEVERAL

_Sets = dict[tuple[str, str, str], RolloutSet]  # by task, trained and tested


def _cell_sets(result: Priming, context: Context) -> _Sets:
    sets = {}
    for cell in result.cells:
        model = UNTRAINED if cell.trained == UNTRAINED else f"trained under {cell.trained}"
        key = (cell.task, cell.trained, cell.tested)
        sets[key] = context.cited(" / ".join(key), f"{model}, tested under {cell.tested}")
    return sets


def _is_puzzle(result: Priming, task: str) -> bool:
    return curves.is_puzzle(task, result.kinds.get(task))


def _cells(result: Priming, task: str, sets: _Sets) -> Table:
    rows = []
    for cell in result.cells:
        if cell.task != task:
            continue
        rollouts = sets[task, cell.trained, cell.tested]
        row: dict[str, Cell] = {
            "trained under": cell.trained,
            "tested under": cell.tested,
            "accuracy": share(cell.accuracy, cell.interval, rollouts),
            "cut off": share(cell.capped, rollouts=rollouts),
            "sentences": number(cell.measures["sentences"], rollouts=rollouts, decimals=1),
        }
        if _is_puzzle(result, task):
            row["depth"] = number(cell.measures["depth"], rollouts=rollouts, decimals=1)
        row["copied"] = share(cell.measures["copied"], rollouts=rollouts)
        row["variety"] = number(cell.measures["variety"])
        rows.append(row)
    return Table(f"On {counted(result.problems[task], 'held-out problem')} of {task}", rows)


def _contrasts(result: Priming, task: str, sets: _Sets) -> Table:
    rows: list[dict[str, Cell]] = []
    for contrast in result.contrasts:
        if contrast.task != task:
            continue
        paired = sets[task, *contrast.first].next_to(sets[task, *contrast.second])
        rows.append(
            {
                "effect of": contrast.question,
                "difference": points(contrast.difference, contrast.interval, paired),
                "verdict": contrast.verdict,
                TOKENS_CHANGE: tokens_change(contrast, paired),
            }
        )
    note = "Training is set against no training, and each prompt against zero-shot."
    return Table(f"Paired differences on {task}, in points", rows, note=note)


def _cells_chart(result: Priming, task: str, sets: _Sets) -> Chart:
    series: dict[str, list[Point]] = {}
    for cell in result.cells:
        if cell.task == task:
            accuracy = share(cell.accuracy, cell.interval, sets[task, cell.trained, cell.tested])
            point = Point(cell.trained, accuracy)
            series.setdefault(f"tested under {cell.tested}", []).append(point)
    return Chart(
        title=f"Every model under every prompt, on {task}",
        style="bars",
        x="Trained under",
        y="Accuracy",
        series=series,
    )


def _trainings(seeds: Sequence[Sequence[curves.Step]], context: Context) -> list[Run]:
    """The runs that logged exactly these steps, or none unless every seed's is there."""
    runs = [run for run in context.inner_runs if run.stored_rows("steps") in seeds]
    if len(runs) != len(seeds):
        return []
    return runs


def _all_rollouts(label: str, runs: Sequence[Run]) -> RolloutSet:
    return RolloutSet(label=label, find=lambda: [r for run in runs for r in run.records.values()])


def _training_blocks(result: Priming, context: Context) -> Iterator[Block]:
    histories = []
    timelines: list[Block] = []
    for name, seeds in result.curves.items():
        runs = _trainings(seeds, context)
        histories.append(curves.History(name, seeds, _all_rollouts(name, runs)))
        if runs:
            title = f"One held-out problem while training under {name}"
            timelines += curves.followed(title, runs[0].table("steps"), runs[0], context)
    trained_on = next(iter(result.problems))
    yield from curves.curves(histories, puzzle=_is_puzzle(result, trained_on))
    yield from timelines


def _style_rows(
    prompt: str, column: str, groups: Sequence[StyleShares], context: Context
) -> list[dict[str, Cell]]:
    rows = []
    for group in groups:
        rollouts = context.cited(f"{prompt} / {group.label}", f"{prompt}, {group.label}")
        row: dict[str, Cell] = {column: group.label, "problems": count(group.problems)}
        for style, value in group.shares.items():
            interval = None
            if style not in (SEVERAL, NONE):  # With theirs too, the table would not fit a terminal.
                interval = group.intervals[style]
            row[style] = share(value, interval, rollouts)
        rows.append(row)
    return rows


def _styles(following: Following, context: Context) -> Iterator[Block]:
    prompt = following.prompt
    stages = _style_rows(prompt, "when", following.stages, context)
    note = (
        "A response follows a style if it has three or more word pairs that only that example has. "
        "The rows with steps are training's own rollouts, and the others are of held-out problems."
    )
    yield Finding(following.message)
    yield Table(f"The style that responses follow under {prompt}", stages, note=note)
    kinds = _style_rows(prompt, "kind of problem", following.kinds, context)
    yield Table("After training, by kind of problem", kinds)

    series: dict[str, list[Point]] = {}
    for group, row in zip(following.stages, stages, strict=True):
        for style in group.shares:
            figure = row[style]
            if isinstance(figure, Figure) and group.label not in (REMOVED, NEVER_SHOWN):
                series.setdefault(style, []).append(Point(group.label, figure))
    chart = Chart(
        title=f"The style that responses follow, over training under {prompt}",
        style="lines",
        x="When",
        y="Share of responses",
        series=series,
    )
    yield OnPage(lambda: [chart])


@view("prime")
def priming(result: Priming, context: Context) -> View:
    sets = _cell_sets(result, context)
    blocks: list[Block] = []
    for task in result.problems:
        blocks += [_contrasts(result, task, sets), _cells(result, task, sets)]
    if any(_is_puzzle(result, task) for task in result.problems):
        blocks.append(Note(curves.PROXIES))
    for following in result.styles:
        blocks += _styles(following, context)

    def on_page() -> Iterator[Block]:
        for task in result.problems:
            yield _cells_chart(result, task, sets)
        yield from _training_blocks(result, context)

    return View(
        title="Priming",
        finding=result.message,
        subject=f"{short_name(result.model)}, {counted(result.seeds, 'seed')}",
        caveats=result.notes,
        blocks=[*blocks, OnPage(on_page)],
    )
