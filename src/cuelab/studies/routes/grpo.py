"""GRPO with true rewards, and with random ones by the recipe of arXiv 2506.10947, which clips."""

from dataclasses import replace
from typing import Any

from cuelab.core.wording import counted
from cuelab.engines.load import model_folder, open_next_model
from cuelab.runs import Run
from cuelab.studies.routes.context import Outcome, RouteContext, tokens_of
from cuelab.tasks import Task
from cuelab.training.recipe import TrainSettings, make_recipe
from cuelab.training.train import checkpoint_model, run_training

PRESETS = {"random-rewards": "random-rewards", "grpo": "cues"}  # by route
_LAPTOP = {"steps": 20, "problems": 8, "rollouts": 8}


def _recipe(context: RouteContext, name: str) -> TrainSettings:
    study = context.study
    options: dict[str, Any] = {
        "template": None,  # in place of the preset's, the study's whole prompt
        "join": None,
        "conditions": context.baseline,
        "answers": study.settings.answers,
        "max_tokens": study.settings.max_tokens,
        "ignore_eos": study.settings.ignore_eos,
        "seed": study.settings.seed,
        "test_problems": 0,
        "out": study.inner_folder(name, "training"),
    }
    if not context.engine.info.accelerated:
        options |= _LAPTOP
    if context.efforts.steps is not None:
        options["steps"] = context.efforts.steps
    lr = context.efforts.lr if name == "grpo" else context.efforts.random_lr
    if lr is not None:
        options["lr"] = lr
    return make_recipe(PRESETS[name], options)


def _training_task(context: RouteContext) -> Task:
    return replace(context.task, problems=tuple(context.training), training=None)


def require_fit(context: RouteContext, name: str) -> None:
    """Raises `DoesNotFit` if this route's training cannot run here. It loads no weights."""
    from cuelab.training.job import TrainingJob  # torch takes seconds to import

    model, settings = model_folder(context.model, context.engine_settings)
    TrainingJob(
        model=model,
        task=_training_task(context),
        dataset=None,
        recipe=_recipe(context, name),
        engine_settings=settings,
    )


def _trained(context: RouteContext, name: str) -> Outcome:
    model = model_folder(context.model, context.engine_settings)
    done = run_training(model[0], _training_task(context), _recipe(context, name), model[1])

    engine = open_next_model(*checkpoint_model(*model, done.adapter))
    steps = len(done.steps)
    with context.open(f"{name}-{steps}", engine) as (experiment, sampler):
        outcome = context.answer(sampler, experiment.baseline)
    return replace(outcome, tuning_tokens=tokens_of(Run(done.run)), detail=counted(steps, "step"))


def true_rewards(context: RouteContext) -> Outcome:
    return _trained(context, "grpo")


def random_rewards(context: RouteContext) -> Outcome:
    return _trained(context, "random-rewards")
