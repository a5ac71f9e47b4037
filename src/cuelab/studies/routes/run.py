"""`cuelab routes`: every way to elicit reasoning, on the same problems, with what each costs."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Unpack

import numpy as np

from cuelab.core import stats
from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_choice, require_count
from cuelab.core.identity import identity_of
from cuelab.core.settings import Option, public
from cuelab.core.types import Problem
from cuelab.core.wording import counted, in_points
from cuelab.engines.load import EngineSettings, Model, model_folder, open_model
from cuelab.engines.protocol import require_inspectable
from cuelab.engines.room import DoesNotFit
from cuelab.evaluation.scores import estimate, paired_change, passing, relative_change, sizes_of_k
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.studies.models import describe
from cuelab.studies.routes import cot_decoding, grpo, perturbation, power, prompting, steering
from cuelab.studies.routes.context import Efforts, Outcome, RouteContext, tokens_in
from cuelab.studies.routes.result import Ceiling, Likelier, Route, Routes
from cuelab.studies.study import Study, subject

log = logging.getLogger(__name__)

ROUTES: dict[str, Callable[[RouteContext], Outcome]] = {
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
_IN_PROCESS = {"power", "difference-of-means", "perturbation"}
_GPU_LIMIT, _LAPTOP_LIMIT = 3072, 256  # tokens
_OPENINGS = 3


class RouteOptions(RunOptions, total=False):
    """With the fields of `Efforts`."""

    tuning_problems: int
    branches: int
    power: float
    power_steps: int
    block: int
    perturbations: int
    steps: int | None
    lr: float | None
    random_lr: float | None


def _likelier(
    outcome: Outcome, plain: Outcome, decode: Callable[[Sequence[int]], str]
) -> list[Likelier]:
    found = []
    for ids, _ in Counter(ids for row in outcome.openings for ids in row).most_common(10):
        after = [row.count(ids) / len(row) for row in outcome.openings]
        before = [row.count(ids) / len(row) for row in plain.openings]
        interval = stats.gain_interval(after, before)
        if interval[0] > 0:
            found.append(Likelier(decode(ids), float(np.mean(after) - np.mean(before)), interval))
    return sorted(found, key=lambda likelier: -likelier.change)[:_OPENINGS]


def _route(name: str, outcome: Outcome, plain: Outcome, context: RouteContext) -> Route:
    accuracy = estimate(outcome.right)
    gain = paired_change(outcome.right, plain.right)
    cost = relative_change(outcome.spent / outcome.answers, plain.spent / plain.answers)
    return Route(
        name=name,
        detail=outcome.detail,
        accuracy=accuracy.mean,
        interval=accuracy.interval,
        gain=None if outcome is plain else gain.mean,
        gain_interval=None if outcome is plain else gain.interval,
        generated_tokens=outcome.tokens,
        tokens_per_answer=outcome.tokens / outcome.answers / len(outcome.right),
        tuning_tokens=outcome.tuning_tokens,
        openings=_likelier(outcome, plain, context.engine.tokenizer.decode_continuation),
        run=outcome.rollouts[0][0].run,
        votes=outcome.votes,
        tokens_change=None if outcome is plain else cost.mean,
        tokens_change_interval=None if outcome is plain else cost.interval,
    )


def _ceiling(plain: Outcome) -> list[Ceiling]:
    tokens = tokens_in(plain.rollouts) / plain.answers / len(plain.rollouts)
    found = []
    for k in sizes_of_k(plain.answers):
        share = estimate(passing(k, plain.rollouts))
        found.append(Ceiling(k, share.mean, share.interval, k * tokens))
    return found


def _message(routes: Sequence[Route], ceiling: Ceiling) -> str:
    helping = [route for route in routes if route.gain_interval and route.gain_interval[0] > 0]
    said = f"No route is shown to beat {routes[0].accuracy or 0:.1%}, the accuracy with no cue."
    if helping:
        best = max(helping, key=lambda route: route.accuracy or 0)
        said = (
            f"Of {counted(len(routes) - 1, 'route')}, {len(helping)} beat no cue. The most "
            f"accurate is {best.name}: {in_points(best.gain or 0, best.gain_interval)} for "
            f"{best.tokens_per_answer:,.0f} tokens an answer and {best.tuning_tokens:,} of tuning."
        )
    if ceiling.accuracy is None:
        return said
    return f"{said} With no cue, pass@{ceiling.k} is {ceiling.accuracy:.1%}."


def _analyse(context: RouteContext, outcomes: dict[str, Outcome]) -> Routes:
    plain = outcomes["no-cue"]
    routes = [_route(name, outcome, plain, context) for name, outcome in outcomes.items()]
    ceiling = _ceiling(plain)
    return Routes(
        model=describe(context.model),
        task=context.task.name,
        problems=len(context.test),
        routes=routes,
        ceiling=ceiling,
        message=_message(routes, ceiling[-1]),
        run=str(context.study.folder),
        notes=context.study.all_notes(),
    )


def _asked_routes(routes: str | Sequence[str]) -> list[str]:
    asked = set(listed(routes or list(ROUTES)))
    for name in asked:
        require_choice("--route", name, ROUTES)
    asked.add("no-cue")
    if "power" in asked:
        asked.add("low-temperature")
    return [name for name in ROUTES if name in asked]


def _routes_that_fit(context: RouteContext, asked: list[str], *, named: bool) -> list[str]:
    """A route whose training does not fit is skipped, or refused if the user `named` it."""
    fitting = []
    for name in asked:
        try:
            if name in grpo.PRESETS:
                grpo.require_fit(context, name)
        except DoesNotFit as error:
            reason = f"{error} `cuelab train --preset {grpo.PRESETS[name]}` takes those options."
            if named:
                raise DoesNotFit(f"The route {name} cannot run. {reason}") from error
            log.warning("The route %s will be skipped. %s", name, reason)
            context.study.notes.append(f"The route {name} was skipped. {reason}")
        else:
            fitting.append(name)
    return fitting


def _split(
    pool: list[Problem], problems: int, tuning: int, *, trains: bool
) -> tuple[list[Problem], list[Problem], list[Problem]]:
    """Problems to test, to tune and to train on.

    The last two come from the other end and do not depend on how many are tested, so more can be
    tested without tuning or training again.
    """
    tuning = min(tuning, len(pool) // 2)
    if tuning < 4:
        raise CuelabError("The task needs at least 8 problems, to tune on and to test on.")
    reserved = len(pool) // 2 if trains else tuning
    from_the_end = pool[::-1]
    return (
        pool[: min(problems, len(pool) - reserved)],
        from_the_end[:tuning],
        from_the_end[:reserved],
    )


@public(Efforts, RunSettings, EngineSettings)
def compare_routes(
    model: Model,
    task: TaskArgument,
    routes: Annotated[str | Sequence[str], Option("--route")] = (),
    *,
    cue: Annotated[str | None, Option(cue=True)] = None,
    problems: int = 100,
    rollouts: int = 8,
    efforts: Annotated[Efforts | None, Option(hidden=True)] = None,
    **options: Unpack[RouteOptions],
) -> Routes:
    """Compare cues with the other ways to elicit reasoning, by accuracy and by tokens spent.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: The problems: a file such as a CSV or JSONL, a benchmark such as gsm8k, word-problems,
            hf:OWNER/NAME, or file.py:Class.
        routes: A method to compare: cue, instruction, majority, cot-decoding, low-temperature,
            power, difference-of-means, perturbation, random-rewards or grpo. Repeatable. By default
            all are compared.
        cue: A cue to use, in place of searching for one.
        problems: Problems to test on. With a GRPO route, at most half of the task.
        rollouts: Rollouts of each problem, and the size of a vote.
        efforts: The settings of the routes, whole.
    """
    require_count("--problems", problems, 2)
    require_count("--rollouts", rollouts, most=1024)
    asked = _asked_routes(routes)
    efforts = efforts or Efforts.take(options)
    loaded = load_task(task)
    loaded.require_labels("Comparing routes")
    engine_settings = EngineSettings.take(options)
    trains = any(name in grpo.PRESETS for name in asked)
    if _IN_PROCESS.intersection(asked):
        engine_settings = engine_settings.in_process()
    if trains:
        model_folder(model, engine_settings)  # an engine with no files is refused before any work
    engine = open_model(model, engine_settings)
    for name in sorted(_IN_PROCESS.intersection(asked)):
        require_inspectable(engine, f"The route {name}")

    settings = RunSettings.take(options)
    info = engine.info
    usual = min(_GPU_LIMIT if info.accelerated else _LAPTOP_LIMIT, info.context // 2)
    settings = replace(settings, max_tokens=settings.max_tokens or usual)
    about = subject([engine], [loaded]) | identity_of(efforts)
    study = Study("routes", [Path(info.model).name, loaded.name], settings, about)
    experiment = study.experiment("prompts", engine, loaded)
    test, tuning, training = _split(
        experiment.unseen(), problems, efforts.tuning_problems, trains=trains
    )
    experiment.check_room([*test, *tuning], [experiment.condition(cue=cue or "")])
    study.notes += experiment.notes
    context = RouteContext(
        study=study,
        model=model,
        engine=engine,
        engine_settings=engine_settings,
        task=loaded,
        baseline=experiment.baseline,
        tuning=tuning,
        training=training,
        test=test,
        rollouts=rollouts,
        cue=cue,
        efforts=efforts,
    )

    asked = _routes_that_fit(context, asked, named=bool(routes))
    with study.open() as run:
        outcomes = {}
        for name in asked:
            log.info("\nThe route %s", name)
            outcomes[name] = ROUTES[name](context)
            study.cite(name, outcomes[name].rollouts)
        result = _analyse(context, outcomes)
        run.write_table("routes", map(asdict, result.routes))
        return study.finish(result)
