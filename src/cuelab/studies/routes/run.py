"""`cuelab routes`."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cuelab.core import stats
from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.core.wording import counted, in_points
from cuelab.engines.load import Model, is_engine, open_model
from cuelab.engines.protocol import require_inspectable
from cuelab.evaluation.options import Options
from cuelab.evaluation.scores import passing, sizes_of_k
from cuelab.evaluation.setup import Setup
from cuelab.studies.checkpoints import describe, study_folder
from cuelab.studies.routes import cot_decoding, grpo, perturbation, power, prompting, steering
from cuelab.studies.routes.course import Course, Efforts, Outcome, tokens_in
from cuelab.tasks import Task

log = logging.getLogger(__name__)

ROUTES: dict[str, Callable[[Course], Outcome]] = {
    "no-cue": prompting.no_cue,
    "cue": prompting.best_cue,
    "instruction": prompting.instruction,
    "majority": prompting.majority,
    "cot-decoding": cot_decoding.cot_decoding,
    "low-temperature": power.low_temperature,
    "power": power.power_sampling,
    "difference-of-means": steering.steering,
    "perturbation": perturbation.perturbation,
    "random-rewards": grpo.random_rewards,
    "grpo": grpo.true_rewards,
}
_IN_PROCESS, _TRAINED = {"power", "difference-of-means", "perturbation"}, {"random-rewards", "grpo"}
_LIMIT, _LAPTOP_LIMIT, _OPENINGS = 3072, 256, 3


@dataclass(frozen=True, slots=True)
class Likelier:
    opening: str
    change: float  # in its share of the answers, from no cue
    interval: Interval


@dataclass(frozen=True, slots=True)
class Route:
    name: str
    detail: str
    accuracy: float
    interval: Interval
    gain: float | None  # over no cue, on the same problems
    gain_interval: Interval | None
    generated_tokens: int  # to answer the test problems
    tokens_per_answer: float
    tuning_tokens: int
    openings: list[Likelier]
    run: str


@dataclass(frozen=True, slots=True)
class Ceiling:
    """pass@k with no cue: what a perfect judge could pick from k rollouts."""

    k: int
    accuracy: float
    interval: Interval
    tokens_per_answer: float


@dataclass(frozen=True)
class Routes(Result):
    model: str
    task: str
    problems: int
    routes: list[Route]
    ceiling: list[Ceiling]
    message: str
    run: str


def _likelier(
    outcome: Outcome, plain: Outcome, decode: Callable[[Sequence[int]], str]
) -> list[Likelier]:
    found = []
    for ids, _ in Counter(ids for row in outcome.openings for ids in row).most_common(10):
        after, before = (
            [row.count(ids) / len(row) for row in o.openings] for o in (outcome, plain)
        )
        change = float(np.mean(after) - np.mean(before))
        found.append(Likelier(decode(ids), change, stats.gain_interval(after, before)))
    return sorted((f for f in found if f.interval[0] > 0), key=lambda f: -f.change)[:_OPENINGS]


def _route(name: str, outcome: Outcome, plain: Outcome, course: Course) -> Route:
    is_plain = name == "no-cue"
    return Route(
        name=name,
        detail=outcome.detail,
        accuracy=float(outcome.right.mean()),
        interval=stats.mean_interval(outcome.right),
        gain=None if is_plain else float((outcome.right - plain.right).mean()),
        gain_interval=None if is_plain else stats.gain_interval(outcome.right, plain.right),
        generated_tokens=outcome.tokens,
        tokens_per_answer=outcome.tokens / outcome.answers / len(outcome.right),
        tuning_tokens=outcome.tuning_tokens,
        openings=_likelier(outcome, plain, course.engine.tokenizer.decode_continuation),
        run=str(outcome.run),
    )


def _ceiling(course: Course) -> list[Ceiling]:
    rollouts, size = course.plain[1], course.rollouts
    each, found = tokens_in(rollouts) / size / len(rollouts), []
    for k in sizes_of_k(size):
        shares = passing(k, rollouts)
        found.append(Ceiling(k, float(shares.mean()), stats.mean_interval(shares), k * each))
    return found


def _message(routes: Sequence[Route], ceiling: Ceiling) -> str:
    helping = [route for route in routes if route.gain_interval and route.gain_interval[0] > 0]
    said = f"No route is shown to beat {routes[0].accuracy:.1%}, the accuracy with no cue."
    if helping:
        best = max(helping, key=lambda route: route.accuracy)
        said = (
            f"Of {counted(len(routes) - 1, 'route')}, {len(helping)} beat no cue. "
            "The most accurate "
            f"is {best.name}: {in_points(best.gain or 0, best.gain_interval)} for "
            f"{best.tokens_per_answer:,.0f} tokens an answer and {best.tuning_tokens:,} of tuning."
        )
    return f"{said} With no cue, pass@{ceiling.k} is {ceiling.accuracy:.1%}."


def _check(efforts: Efforts) -> None:
    for name in ("tuning_problems", "branches", "block", "perturbations", "steps"):
        require_count("--" + name.replace("_", "-"), getattr(efforts, name), most=100_000)
    require_count("--power-steps", efforts.power_steps, 0, 1000)
    require_between("--power", efforts.power, 1, 100)


def compare_routes(
    model: Model,
    task: Task,
    routes: str | Sequence[str] = (),
    *,
    cue: str | None = None,
    problems: int = 100,
    rollouts: int = 8,
    efforts: Efforts | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Routes:
    """Run the named routes, or all, on the same problems. No cue always runs, and power sampling
    brings its control. A given `cue` takes the search's place. `options` are `Options`' fields."""
    asked, efforts = (
        {*listed(routes or ROUTES)},
        efforts or Efforts(),
    )
    for name in asked:
        require_choice("--route", name, ROUTES)
    asked |= {"no-cue", *["low-temperature"] * ("power" in asked)}
    _check(efforts)
    require_count("--problems", problems, 2)
    require_count("--rollouts", rollouts, most=1024)
    placed = {**(engine_options or {})}
    if asked & _IN_PROCESS:
        placed["engine"] = placed.get("engine") or "embedded"
    if asked & _TRAINED and is_engine(model):
        raise CuelabError("The GRPO routes need the model's name or folder, not an engine.")
    settings, engine = Options(**options), open_model(model, placed)
    for name in sorted(asked & _IN_PROCESS):
        require_inspectable(engine, f"The route {name}")
    usual = min(_LIMIT if engine.info.accelerated else _LAPTOP_LIMIT, engine.info.context // 2)
    capped = replace(settings, max_tokens=settings.max_tokens or usual)
    setup = Setup(engine, [task], capped, usual)

    # The tuning problems come from the other end, so more can be tested without tuning again.
    pool = setup.unseen(task)
    spare = min(efforts.tuning_problems, len(pool) // 2)
    if spare < 4:
        raise CuelabError(f"{task.name} needs at least 8 problems, to tune on and to test on.")
    test = pool[: min(problems, len(pool) - spare)]
    rest = pool[len(test) :][::-1]
    setup.check_room([*test, *rest[:spare]], [setup.prompter.condition(cue or "")])

    identity = describe(model), task.name, repr(engine_options), repr(efforts), problems
    with study_folder(
        "routes", [Path(describe(model)).name, task.name], settings, *identity
    ) as run:
        name_of = None if is_engine(model) else describe(model)
        course = Course(
            engine,
            name_of,
            placed,
            task,
            rest[:spare],
            rest,
            test,
            rollouts,
            cue,
            efforts,
            replace(capped, out=run.path),
            setup.template,
        )
        outcomes = {}
        for name in (name for name in ROUTES if name in asked):
            log.info("\nThe route %s", name)
            outcomes[name] = ROUTES[name](course)
        found = [
            _route(name, outcome, outcomes["no-cue"], course) for name, outcome in outcomes.items()
        ]
        ceiling = _ceiling(course)
        result = Routes(
            describe(model),
            task.name,
            len(test),
            found,
            ceiling,
            _message(found, ceiling[-1]),
            str(run.path),
        )
        run.write_table("routes", map(asdict, found))
        run.write_result(result.to_dict())
        return result
