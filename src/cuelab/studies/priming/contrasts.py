"""Paired differences between the cells of a priming study."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cuelab.core.stats import Array, interval_over_seeds, seeded_interval
from cuelab.core.wording import in_points
from cuelab.evaluation.scores import relative_change
from cuelab.studies.priming.result import UNTRAINED, ZERO_SHOT, Contrast, Verdict

Key = tuple[str, str, str]  # task, trained and tested
_FLOOR = 0.05


def _questions(prompts: Sequence[str]) -> Iterator[tuple[str, tuple[str, str], tuple[str, str]]]:
    plain = ZERO_SHOT, ZERO_SHOT
    for prompt in prompts:
        yield f"training under {prompt}", (prompt, prompt), (UNTRAINED, prompt)
    for prompt in prompts if ZERO_SHOT in prompts else ():
        if prompt != ZERO_SHOT:
            yield f"{prompt}, before training", (UNTRAINED, prompt), (UNTRAINED, ZERO_SHOT)
            yield f"{prompt}, kept for the test", (prompt, prompt), plain
            yield f"{prompt}, removed for the test", (prompt, ZERO_SHOT), plain


def contrasts(
    right: Mapping[Key, Array], tasks: Sequence[str], prompts: Sequence[str]
) -> list[Contrast]:
    """From accuracies [seeds, P]; the untrained model has one seed."""
    found = []
    for task in tasks:
        for question, first, second in _questions(prompts):
            a = right[task, *first]
            b = right[task, *second]
            low, high = seeded_interval(a - b, (-1.0, 1.0))
            verdict: Verdict = "no detectable difference"
            if low > 0:
                verdict = "higher"
            elif high < 0:
                verdict = "lower"
            elif max(a.mean(), b.mean()) < _FLOOR:
                verdict = "floor"
            contrast = Contrast(
                question=question,
                task=task,
                first=first,
                second=second,
                difference=float((a - b).mean()),
                interval=(low, high),
                verdict=verdict,
            )
            found.append(contrast)
    return found


def with_tokens(contrast: Contrast, tokens: Mapping[Key, Array]) -> Contrast:
    """With its relative change in length, from each cell's mean tokens [seeds, P]."""
    after = tokens[contrast.task, *contrast.first]
    before = tokens[contrast.task, *contrast.second]
    change = relative_change(after.mean(axis=0), before.mean(axis=0))
    interval = change.interval
    if interval is not None and len(after) > 1:
        low, high = interval_over_seeds(np.log(after.mean(axis=1) / before.mean(axis=1)))
        interval = (min(interval[0], math.expm1(low)), max(interval[1], math.expm1(high)))
    return replace(contrast, tokens_change=change.mean, tokens_change_interval=interval)


def summary(found: Sequence[Contrast], seeds: int) -> str:
    own = [c for c in found if c.task == found[0].task]
    primed = [c for c in own if c.second == (ZERO_SHOT, ZERO_SHOT) and c.first[0] == c.first[1]]
    lines = []
    for contrast in primed or own:
        figures = in_points(contrast.difference, contrast.interval)
        against = "training zero-shot" if primed else "no training"
        said = f"Training under {contrast.first[0]}, against {against}"
        if contrast.verdict == "floor":
            lines.append(
                f"{said}: both are under {_FLOOR:.0%}, a floor that says nothing about priming."
            )
        else:
            lines.append(f"{said}: {contrast.verdict}, {figures}.")
    if seeds == 1:
        lines.append(
            "This is a one-seed result: the intervals leave out how training varies between runs."
        )
    return " ".join(lines)
