"""GRPO with true rewards, and with random ones by the recipe of arXiv 2506.10947, which clips."""

from dataclasses import replace
from typing import Any

from cuelab.core.wording import counted
from cuelab.engines.load import model_folder, open_next_model
from cuelab.runs import Run
from cuelab.studies.routes.context import Outcome, RouteContext, tokens_of
from cuelab.training.recipe import make_recipe
from cuelab.training.train import checkpoint_model, run_training

_LAPTOP = {"steps": 20, "problems": 8, "rollouts": 8}


def _trained(context: RouteContext, name: str, preset: str, lr: float | None) -> Outcome:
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
    if lr is not None:
        options["lr"] = lr
    model = model_folder(context.model, context.engine_settings)
    task = replace(context.task, problems=tuple(context.training), training=None)
    done = run_training(model[0], task, make_recipe(preset, options), model[1])

    engine = open_next_model(*checkpoint_model(*model, done.adapter))
    steps = len(done.steps)
    with context.open(f"{name}-{steps}", engine) as (experiment, sampler):
        outcome = context.answer(sampler, experiment.baseline)
    return replace(outcome, tuning_tokens=tokens_of(Run(done.run)), detail=counted(steps, "step"))


def true_rewards(context: RouteContext) -> Outcome:
    return _trained(context, "grpo", "cues", context.efforts.lr)


def random_rewards(context: RouteContext) -> Outcome:
    return _trained(context, "random-rewards", "random-rewards", context.efforts.random_lr)
