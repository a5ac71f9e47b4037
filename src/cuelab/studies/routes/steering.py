"""Difference-of-means steering: add the direction from wrong responses to right ones.

This is simpler than the learned steering of arXiv 2510.07364, and needs no thinking model.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cuelab.core.hashing import digest
from cuelab.core.stats import Array
from cuelab.engines.protocol import Ids, Inspectable, require_inspectable
from cuelab.evaluation.scores import accuracies
from cuelab.studies.compare.arms import after_cue
from cuelab.studies.routes.course import Course, Outcome, each, tokens_in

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


def steering(course: Course) -> Outcome:
    engine, size = require_inspectable(course.engine, "Steering"), min(course.rollouts, 4)
    with course.sampler("steering-tuning") as sampler:
        tried = after_cue(sampler, course.tuning, size)
        read = [
            (
                sampler.prompter.ids(problem),
                [(sampler.run.read(r).token_ids, r.correct) for r in row],
            )
            for problem, row in zip(course.tuning, tried, strict=True)
        ]
    spent, scores = tokens_in(tried), {}
    if (vector := direction(engine, read)) is None:
        return replace(each(*course.plain), tuning_tokens=spent, detail="no direction: unsteered")
    made_from = digest([problem.id for problem in course.tuning], size)
    for strength in STRENGTHS:
        with (
            course.sampler(f"steering-{strength:g}", settings={"steering": made_from}) as sampler,
            engine.steered(strength * vector, DEPTH),
        ):
            tried = after_cue(sampler, course.tuning, size)
        spent, scores[strength] = spent + tokens_in(tried), accuracies(tried).mean()
    best = max(scores, key=scores.__getitem__)
    with (
        course.sampler(f"steering-{best:g}", settings={"steering": made_from}) as sampler,
        engine.steered(best * vector, DEPTH),
    ):
        return replace(course.answer(sampler), tuning_tokens=spent, detail=f"strength {best:g}")
