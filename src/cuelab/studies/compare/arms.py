"""Accuracies of the two models, of each after the other's opening, and of the base after a cue."""

from collections.abc import Callable, Sequence

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.types import Cue, Problem, Rollout
from cuelab.evaluation.conditions import NO_CUE
from cuelab.evaluation.recorder import Cell
from cuelab.evaluation.sampler import Sampler, grid
from cuelab.evaluation.scores import Rollouts, passing, score
from cuelab.studies.compare.result import Arm, Recovery


def _collect(sampler: Sampler, cells: list[Cell], size: int) -> Rollouts:
    sampler.register(list({condition.id: condition for _, condition, _ in cells}.values()))
    records = sampler.collect(cells)
    return [records[start : start + size] for start in range(0, len(records), size)]


def after_cue(
    sampler: Sampler, problems: Sequence[Problem], size: int, cue: Cue = NO_CUE
) -> Rollouts:
    return _collect(sampler, grid(problems, [sampler.prompter.condition(cue)], size), size)


def branched(
    sampler: Sampler,
    other: Sampler,
    problems: Sequence[Problem],
    theirs: Rollouts,
    start: Callable[[Rollout], Cue | None],
) -> tuple[Rollouts, int]:
    """Go on from the `start` of each of the other's rollouts. One with none stands as it is.

    Also returns how many had one.
    """
    cells, going = [], []
    for row, (problem, records) in enumerate(zip(problems, theirs, strict=True)):
        for record in records:
            cue = start(other.run.read(record))
            if cue and len(sampler.prompter.ids(problem, cue)) < sampler.context:
                cells.append((problem, sampler.prompter.condition(cue), record.sample))
                going.append((row, record.sample))
    table = [list(records) for records in theirs]
    for (row, sample), [record] in zip(going, _collect(sampler, cells, 1), strict=True):
        table[row][sample] = record
    return table, len(going)


def after_openings(
    sampler: Sampler, other: Sampler, problems: Sequence[Problem], theirs: Rollouts, length: int
) -> Rollouts:
    def opening(rollout: Rollout) -> Cue | None:
        ids = rollout.token_ids[:length]
        return (
            Cue(sampler.engine.tokenizer.decode_continuation(ids), ids)
            if rollout.token_ids[length:]
            else None
        )

    return branched(sampler, other, problems, theirs, opening)[0]


def best_cue(sampler: Sampler, problems: Sequence[Problem], size: int, cues: Sequence[Cue]) -> Cue:
    """By accuracy, on problems that serve for nothing else."""
    if len(cues) == 1:
        return cues[0]
    conditions = list(map(sampler.prompter.condition, cues))
    rows = _collect(sampler, grid(problems, conditions, size), size)
    right = np.array([sum(record.correct for record in row) for row in rows]).reshape(-1, len(cues))
    return cues[int(right.sum(0).argmax())]


def arm(rollouts: Rollouts, base: Rollouts) -> Arm:
    found = score("", (), rollouts, None if rollouts is base else base)
    return Arm(found.accuracy, found.interval, found.gain, found.gain_interval, found.capped)


def recovery(k: int, base: Rollouts, cued: Rollouts, tuned: Rollouts) -> Recovery:
    before, with_cue, after = (passing(k, rollouts) for rollouts in (base, cued, tuned))
    share = interval = None
    if stats.gain_interval(after, before)[0] > 0:
        share = float((with_cue - before).sum() / (after - before).sum())
        draws = rates.resampled(with_cue - before) / rates.resampled(after - before).clip(1e-9)
        # Resampling shows no doubt where the cue matches either model on every problem.
        end, like = (1, after) if share > 0.5 else (0, before)
        gaps, gain = stats.gain_interval(with_cue, like), float((after - before).mean())
        if drawn := rates.percentiles(draws, len(before)):
            interval = min(drawn[0], end + gaps[0] / gain), max(drawn[1], end + gaps[1] / gain)
    return Recovery(
        k, float(before.mean()), float(with_cue.mean()), float(after.mean()), share, interval
    )
