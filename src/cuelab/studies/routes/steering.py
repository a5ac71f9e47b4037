"""Difference-of-means steering: add the direction from wrong responses to right ones.

This is simpler than the learned steering of arXiv 2510.07364, and needs no thinking model.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cuelab.core.hashing import digest
from cuelab.core.stats import Array
from cuelab.core.types import Problem
from cuelab.engines.protocol import Ids, Inspectable, require_inspectable
from cuelab.evaluation.scores import estimate
from cuelab.studies.routes.context import Outcome, RouteContext, each, tokens_in

DEPTH = 0.37
STRENGTHS = (0.5, 1, 2, 4)
Responses = Sequence[tuple[Ids, bool]]  # to one problem, and whether each is right


def direction(engine: Inspectable, problems: Sequence[tuple[Ids, Responses]]) -> Array | None:
    """Within each problem that has both kinds, so that it is not the direction of easy problems."""
    gaps = []
    for prompt, responses in problems:
        right = np.array([correct for _, correct in responses])
        if right.any() and not right.all():
            states = (engine.hidden_states((*prompt, *ids), DEPTH) for ids, _ in responses)
            means = np.array([state[len(prompt) :].mean(0) for state in states])
            gaps.append(means[right].mean(0) - means[~right].mean(0))
    return np.mean(gaps, 0) if gaps else None


def steering(context: RouteContext) -> Outcome:
    engine = require_inspectable(context.engine, "Steering")
    size = min(context.rollouts, 4)
    with context.open("steering-tuning") as (experiment, sampler):
        tried = sampler.table(context.tuning, experiment.baseline, size)
        problems = []
        for problem, row in zip(context.tuning, tried, strict=True):
            scored = [record for record in row if record.score is not None]
            responses = [(sampler.run.read(r).token_ids, bool(r.correct)) for r in scored]
            problems.append((experiment.prompter.ids(problem, experiment.baseline), responses))
    spent = tokens_in(tried)
    vector = direction(engine, problems)
    if vector is None:
        return replace(each(*context.plain), tuning_tokens=spent, detail="no direction: unsteered")

    # The direction depends on which rollouts were right, so its runs are named after those.
    made_from = digest([[(record.id, record.correct) for record in row] for row in tried])[:6]

    def steered(strength: float, some: Sequence[Problem], count: int) -> Outcome:
        with (
            context.open(f"steering-{strength:g}-{made_from}") as (experiment, sampler),
            engine.steered(strength * vector, DEPTH),
        ):
            return each(sampler.run, sampler.table(some, experiment.baseline, count))

    tuned = {strength: steered(strength, context.tuning, size) for strength in STRENGTHS}
    best = max(tuned, key=lambda strength: estimate(tuned[strength].right).mean or 0)
    return replace(
        steered(best, context.test, context.rollouts),
        tuning_tokens=spent + sum(outcome.tokens for outcome in tuned.values()),
        detail=f"strength {best:g}",
    )
