"""Random weight perturbation (RandOpt, arXiv 2603.12228): the best noisy models vote."""

import random
from collections.abc import Sequence
from dataclasses import replace

from cuelab.core.hashing import seed_of
from cuelab.core.types import Problem
from cuelab.engines.protocol import require_inspectable
from cuelab.evaluation.cells import Cell, key_of
from cuelab.runs.log import Record
from cuelab.studies.routes.context import Outcome, RouteContext, tokens_in, voted

SIGMAS = (0.0005, 0.001, 0.002)


def noise(seed: int, number: int) -> tuple[int, float]:
    """A noisy model is its seed and its spread, and nothing more is stored."""
    own = seed_of(seed, "perturbation", number)
    return own, random.Random(own).choice(SIGMAS)


def perturbation(context: RouteContext) -> Outcome:
    engine = require_inspectable(context.engine, "Weight perturbation")
    count = context.efforts.perturbations
    seed = context.study.settings.seed
    with context.open("perturbation", temperature=0, top_p=1) as (experiment, sampler):

        def answers(number: int, problems: Sequence[Problem]) -> list[Record]:
            """A noisy model's number is the sample index of its rollouts."""
            cells = [Cell(problem, experiment.baseline, number) for problem in problems]
            if all(key_of(cell) in sampler.run.records for cell in cells):
                return sampler.collect(cells)
            with engine.perturbed(*noise(seed, number)):
                return sampler.collect(cells)

        tried = [answers(number, context.tuning) for number in range(count)]
        scores = [sum(record.score or 0 for record in records) for records in tried]
        best = sorted(range(count), key=lambda number: -scores[number])[: context.rollouts]
        ballots = list(zip(*(answers(number, context.test) for number in best), strict=True))
        return replace(
            voted(sampler.run, ballots),
            tuning_tokens=tokens_in(tried),
            detail=f"best {len(best)} of {count} vote",
        )
