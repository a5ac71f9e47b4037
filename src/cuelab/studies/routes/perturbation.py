"""Random weight perturbation (RandOpt, arXiv 2603.12228): the best noisy models vote."""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from cuelab.core.hashing import seed_of
from cuelab.core.types import Problem
from cuelab.engines.protocol import require_inspectable
from cuelab.runs.log import Record
from cuelab.studies.routes.course import Course, Outcome, tokens_in, voted

SIGMAS = (0.0005, 0.001, 0.002)


def noise(seed: int, number: int) -> tuple[int, float]:
    """A noisy model is its seed and its spread, and nothing more is stored."""
    own = seed_of(seed, "perturbation", number)
    return own, random.Random(own).choice(SIGMAS)


def perturbation(course: Course) -> Outcome:
    engine, count = (
        require_inspectable(course.engine, "Weight perturbation"),
        course.efforts.perturbations,
    )
    with course.sampler("perturbation", temperature=0, top_p=1) as sampler:
        condition = sampler.prompter.condition("")
        sampler.register([condition])

        def answers(number: int, problems: Sequence[Problem]) -> list[Record]:
            """A model's number is the sample index of its rollouts."""
            stored = all((p.id, condition.id, number) in sampler.run.records for p in problems)
            with nullcontext() if stored else engine.perturbed(*noise(course.options.seed, number)):
                return sampler.collect([(problem, condition, number) for problem in problems])

        tried = [answers(number, course.tuning) for number in range(count)]
        ranked = sorted(range(count), key=lambda number: -sum(r.correct for r in tried[number]))
        ballots = list(
            zip(
                *(answers(number, course.test) for number in ranked[: course.rollouts]), strict=True
            )
        )
        detail = f"best {len(ballots[0])} of {count} vote"
        return replace(voted(sampler.run, ballots), tuning_tokens=tokens_in(tried), detail=detail)
