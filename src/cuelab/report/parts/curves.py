"""Training as it went: the measures of each step, and one held-out problem followed through."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cuelab.report.blocks import Chart, Moment, Point, Timeline
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet, Split
from cuelab.report.figures import Figure, count, number, rate, share
from cuelab.report.wording import cue_name
from cuelab.runs import Run
from cuelab.tasks.task import PUZZLE_KINDS
from cuelab.text.behaviours import BEHAVIOURS

Step = Mapping[str, Any]

PROXIES = (
    "Depth and the behaviours are rule-based proxies, which copied words can inflate. Check them "
    "with `cuelab audit draw --question verification`."
)
_MOST_POINTS = 400
_MOST_MOMENTS = 40


@dataclass(frozen=True, kw_only=True)
class Measure:
    """Something that training logs at each step, under these nested `keys`."""

    keys: tuple[str, ...]
    column: str
    title: str
    figure: Callable[..., Figure]
    from_rollouts: bool = True

    def of(self, seeds: Sequence[Step], rollouts: RolloutSet | None = None) -> Figure:
        """Its mean over these rows, which are one step of each seed."""
        values = []
        for step in seeds:
            value: Any = step
            for key in self.keys:
                value = (value or {}).get(key)
            if value is None:
                return self.figure(None)
            values.append(value)
        if not self.from_rollouts:
            rollouts = None
        return self.figure(sum(values) / len(values), rollouts=rollouts)


_to_1 = partial(number, decimals=1)
_to_3 = partial(number, decimals=3)

LOSS = Measure(keys=("loss",), column="loss", title="Loss", figure=_to_3, from_rollouts=False)
REWARD = Measure(keys=("reward",), column="reward", title="Mean reward", figure=_to_3)
CUT_OFF = Measure(keys=("capped",), column="cut off", title="Rollouts cut off", figure=share)
DEPTH = Measure(keys=("depth",), column="depth", title="Search depth (a proxy)", figure=_to_1)
_MAIN = (
    REWARD,
    Measure(keys=("accuracy",), column="accuracy", title="Accuracy in training", figure=share),
    CUT_OFF,
    Measure(keys=("tokens",), column="tokens", title="Tokens in a response", figure=count),
    Measure(keys=("no_signal",), column="no signal", title="Groups with no signal", figure=share),
    Measure(keys=("copied",), column="copied", title="Words copied from examples", figure=share),
)
_WAIT = Measure(
    keys=("markers", "wait"), column="wait per 1k", title='"Wait" per 1,000 tokens', figure=rate
)


def is_puzzle(task: str, kind: str | None) -> bool:
    """Whether depth and the behaviours mean anything. A run of format 1 stores no `kind`."""
    return (kind or task.partition(":")[0]) in PUZZLE_KINDS


def main_measures(first: Step) -> list[Measure]:
    """Those of a run with this first step. Supervised training has no rollouts."""
    if first["reward"] is None:
        return [LOSS]
    measures = list(_MAIN)
    for cue in first.get("cue_probability", ()):
        probability = Measure(
            keys=("cue_probability", cue),
            column=f"P({cue_name(cue)})",
            title=f"Probability of {cue_name(cue)}",
            figure=share,
            from_rollouts=False,
        )
        measures.append(probability)
    return measures


def puzzle_measures() -> list[Measure]:
    measures = [DEPTH]
    for name in BEHAVIOURS:
        title = f"{name.capitalize()} (a proxy)"
        measures.append(Measure(keys=(name,), column=name, title=title, figure=share))
    return measures


def spread(length: int, most: int) -> list[int]:
    """At most so many indices, evenly from the first to the last."""
    return sorted({n * (length - 1) // (most - 1) for n in range(most)})


class History:
    """The steps of one training, by seed. `rollouts` are all that those seeds sampled."""

    def __init__(self, name: str, seeds: Sequence[Sequence[Step]], rollouts: RolloutSet) -> None:
        self.name = name
        self.seeds = seeds
        self.length = len(seeds[0])
        self._by_step = Split(rollouts, lambda record: record.checkpoint)
        self._sets: dict[int, RolloutSet] = {}

    def figure(self, measure: Measure, step: int) -> Figure:
        if step not in self._sets:
            self._sets[step] = self._by_step.part(step, f"{self.name}, step {step}")
        return measure.of([steps[step] for steps in self.seeds], self._sets[step])


def curves(histories: Sequence[History], *, puzzle: bool) -> Iterator[Chart]:
    """A chart for each measure. After the first, those that never leave 0 are left out."""
    measures = [*main_measures(histories[0].seeds[0][0]), _WAIT]
    if puzzle:
        measures += puzzle_measures()
    for measure in measures:
        series = {}
        for history in histories:
            steps = spread(history.length, _MOST_POINTS)
            series[history.name] = [Point(count(n), history.figure(measure, n)) for n in steps]
        leaves_zero = any(point.y.value for line in series.values() for point in line)
        if leaves_zero or measure is measures[0]:
            yield Chart(
                title=measure.title,
                style="lines",
                x="Step",
                y=measure.column[0].upper() + measure.column[1:],
                series=series,
                half=True,
            )


def _reference(text: str, context: Context) -> str:
    """The followed problem is held out, so it is in the table of a run that tested on it."""
    for run in context.inner_runs:
        for problem in context.runs.problems(run).values():
            if problem.text == text:
                return problem.answer
    return ""


def followed(title: str, steps: Sequence[Step], run: Run, context: Context) -> Iterator[Timeline]:
    """One held-out problem, as the weights of each step answered it. `run` is the training."""
    answered = [step for step in steps if step.get("followed")]
    if not answered or not run.manifest.followed:
        return
    moments = []
    for index in spread(len(answered), _MOST_MOMENTS):
        step = answered[index]
        moments.append(Moment(label=f"after {step['step']} steps", **step["followed"]))
    examples = run.manifest.baseline.loaded_examples if run.manifest.baseline else ()
    yield Timeline(
        title=title,
        problem=run.manifest.followed,
        reference=_reference(run.manifest.followed, context),
        moments=moments,
        solutions=[example.solution for example in examples],
    )
