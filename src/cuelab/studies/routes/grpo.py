"""GRPO with true rewards, and with random ones by the recipe of arXiv 2506.10947, which clips."""

from dataclasses import replace
from typing import Any

from cuelab.core.wording import counted
from cuelab.engines.load import open_model
from cuelab.runs import Run
from cuelab.studies.routes.course import Course, Outcome, tokens_in
from cuelab.training.train import for_checkpoint, train

_LAPTOP = {"steps": 20, "problems": 8, "rollouts": 8}


def _trained(course: Course, name: str, preset: str, lr: float | None) -> Outcome:
    assert course.model
    options, chosen = course.options, {"steps": course.efforts.steps, "lr": lr}
    settings: dict[str, Any] = vars(options) | {
        "template": options.template or course.template.name,
        "join": options.join,
    }
    settings |= {
        "temperature": 1,
        "top_p": 1,
        "test_problems": 0,
        "out": course.folder(f"{name}-training"),
    }
    settings |= {} if course.engine.info.accelerated else _LAPTOP
    settings |= {key: value for key, value in chosen.items() if value is not None}
    task = replace(course.task, problems=tuple(course.rest), training=None)
    done = train(
        course.model, task, preset=preset, engine_options=course.engine_options, **settings
    )
    engine, steps = open_model(done.adapter, for_checkpoint(course.engine_options)), len(done.steps)
    with course.sampler(f"{name}-{steps}", engine) as sampler:
        return replace(
            course.answer(sampler),
            tuning_tokens=tokens_in(Run(done.run)),
            detail=counted(steps, "step"),
        )


def true_rewards(course: Course) -> Outcome:
    return _trained(course, "grpo", "cues", course.efforts.lr)


def random_rewards(course: Course) -> Outcome:
    return _trained(course, "random-rewards", "random-rewards", course.efforts.random_lr)
