"""Training curves, and the priming study."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cuelab.core.wording import counted
from cuelab.report.changes import render_priming
from cuelab.report.page.blocks import Axis, Block, Link, Point, View, chart, printed, visible
from cuelab.report.page.context import Context
from cuelab.report.parts import gain_with, percent
from cuelab.report.training import render_training
from cuelab.runs.run import folder_name
from cuelab.studies.priming.result import UNTRAINED, Priming
from cuelab.text.behaviours import BEHAVIOURS
from cuelab.training.result import Training

Steps = Sequence[Mapping[str, Any]]
_MOST_POINTS, _MOST_TRACES = 400, 40
_CURVES = {
    "reward": Axis("Reward"),
    "tokens": Axis("Tokens in a response"),
    "depth": Axis("Search depth (a proxy)"),
    **{name: Axis(f"{name.capitalize()} (a proxy)", "share") for name in BEHAVIOURS},
    "copied": Axis("Words copied from the example", "share"),
    "no_signal": Axis("Groups with no signal", "share"),
}


def curves(runs: Mapping[str, tuple[Sequence[Steps], list[int]]]) -> Iterator[Block]:
    """By prompt, each seed's steps and their runs. Measures that never leave 0 are left out."""

    def line(name: str, read: Any) -> list[Point]:
        seeds, sources = runs[name]
        values = np.array([[read(step) for step in steps] for steps in seeds], float).mean(0)
        every = -(-len(values) // _MOST_POINTS) or 1
        return [
            Point(
                n,
                float(values[n]),
                link=Link(f"{name}, step {n}", sources, {"step": n}) if sources else None,
            )
            for n in range(0, len(values), every)
            if np.isfinite(values[n])
        ]

    first = next(iter(runs.values()))[0][0][0]
    measures = _CURVES if first["reward"] is not None else {"loss": Axis("Loss")}
    readers = {axis: (lambda step, key=key: step[key]) for key, axis in measures.items()}
    for cue in first.get("cue_probability", ()):
        readers[Axis(f"Probability of {visible(cue)}", "share")] = lambda step, key=cue: step[
            "cue_probability"
        ].get(key)
    if "markers" in first:
        readers[Axis('"Wait" per 1,000 tokens')] = lambda step, key="wait": step["markers"][key]
    for index, (axis, read) in enumerate(readers.items()):
        series = {name: line(name, read) for name in runs}
        if not index or any(point.y for points in series.values() for point in points):
            yield chart(axis.title, "lines", (Axis("Step"), Axis("", axis.kind)), series)


def followed(title: str, steps: Steps, sources: list[int], context: Context) -> list[Block]:
    """One held-out problem, answered by the weights of each step."""
    rows = [step for step in steps if step.get("followed")]
    if not (rows and sources):
        return []
    run = context.library.runs[sources[0]]
    solutions = [example["solution"] for example in run.settings["examples"]]
    shown = [
        rows[n]
        for n in sorted({n * (len(rows) - 1) // _MOST_TRACES for n in range(_MOST_TRACES + 1)})
    ]
    stages = [
        {
            "step": row["step"],
            **row["followed"],
            "text": context.markup.pieces(row["followed"]["text"][:6000], solutions),
        }
        for row in shown
    ]
    problem = context.markup.pieces(run.manifest.followed, markers=False)
    return [{"kind": "trace", "title": title, "problem": problem, "stages": stages}]


def training(result: Training, context: Context) -> View:
    steps, measure = result.steps, "loss" if result.steps[0]["reward"] is None else "reward"
    finding = (
        f"Over {counted(len(steps), 'step')} the {measure} went from {steps[0][measure]:.3f} to "
        f"{steps[-1][measure]:.3f}, on single batches; no held-out problems were scored."
    )
    if result.before and result.after:
        gain = gain_with(result.after.gain, result.after.gain_interval)
        finding = (
            f"On {result.after.problems} held-out problems, accuracy went from "
            f"{percent(result.before.accuracy)} to {percent(result.after.accuracy)}: {gain} "
            "points (95% interval)."
        )
    before = Link("before", context.inside("test-0"))
    links = [before, Link("after", context.inside(f"test-{len(steps)}"), beside=before)]
    links += [
        Link(str(step["step"]), context.own, {"step": step["step"]})
        for step in steps
        if measure == "reward"
    ]
    blocks = [
        *curves({"training": ([steps], context.own * (measure == "reward"))}),
        *followed("One held-out problem, step by step", steps, context.own, context),
        *printed(render_training(result), links),
    ]
    return View("Training", finding, blocks, f"{result.model} on {result.task}")


def priming(result: Priming, context: Context) -> View:
    def folder(*parts: str) -> str:
        return re.escape(folder_name(parts))

    trained = {name: context.inside(rf"{folder(name)}-seed\d+") for name in result.curves}
    blocks = list(curves({name: (seeds, trained[name]) for name, seeds in result.curves.items()}))
    links = []
    for task in result.problems:
        series: dict[str, list[Point]] = {}
        for cell in (cell for cell in result.cells if cell.task == task):
            start = folder(cell.trained) + ("" if cell.trained == UNTRAINED else r"-seed\d+-\d+")
            link = Link(
                f"{cell.trained} / {cell.tested}",
                context.inside(f"{start}-{folder('test', task, cell.tested)}"),
            )
            series.setdefault(f"tested under {cell.tested}", []).append(
                Point(cell.trained, cell.accuracy, cell.interval, link=link)
            )
            links += [link] * (len(result.problems) == 1)
        axes = Axis("Trained under", "names"), Axis("Accuracy", "share")
        blocks.append(
            chart(f"Every model under every prompt, on {task}", "bars", axes, series, wide=True)
        )
    for name, seeds in result.curves.items():
        blocks += followed(
            f"One held-out problem while training under {name}", seeds[0], trained[name], context
        )
    blocks += printed(render_priming(result), links, result.message)
    return View("Priming", result.message, blocks, result.model)
