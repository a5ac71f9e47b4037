"""Follow a cue through training: how likely each stage is to write it, and what forcing it adds.

If training mostly taught the model to open with the cue, then its probability rises while its gain
falls. Every stage answers the same problems, so both changes are paired by problem.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuelab.core import stats
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Problem
from cuelab.core.wording import in_points
from cuelab.engines.protocol import Ids
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.scores import (
    accuracies,
    cut_off_shares,
    estimate,
    lengths,
    paired_change,
    relative_change,
)
from cuelab.runs import Run
from cuelab.runs.log import Record
from cuelab.studies.lineage.result import CueAtStage, CueLineage
from cuelab.studies.remembered import remembered
from cuelab.studies.study import Study
from cuelab.text.escapes import pasteable
from cuelab.training.measures import cue_probabilities

_OFTEN_CUT_OFF = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class CueSample:
    """One stage's rollouts of one problem, with a cue and without, from one decoding seed."""

    stage: str
    cue: str
    problem: tuple[str, str]  # its task and its id
    plain: Sequence[Record]
    cued: Sequence[Record]
    probability: float  # NaN if the engine gives none


def _probabilities(
    experiment: Experiment, run: Run, problems: Sequence[Problem], condition: Condition
) -> list[float]:
    def compute(prompts: Sequence[Ids]) -> list[float]:
        found = cue_probabilities(experiment.engine, prompts, [condition.cue_ids or ()])
        return list(map(float, found[:, 0]))

    prompts = {}
    for problem in problems:
        prompts[f"{problem.id} {condition.id}"] = experiment.prompter.uncued_ids(problem, condition)
    try:
        return remembered(run, prompts, compute)
    except CuelabError as error:  # Servers refuse to score in many ways.
        experiment.notes.append(f"The cue's probability is left out. {error}")
        return [np.nan] * len(problems)


def sample_cues(
    study: Study,
    stage: str,
    experiment: Experiment,
    cues: Sequence[Condition],
    problems: Sequence[Problem],
    plain: Rollouts,
) -> list[CueSample]:
    """`experiment` is a run of its own, so that the stage's run holds only uncued responses."""
    conditions = list(map(experiment.condition, cues))
    experiment.check_room(problems, conditions)
    samples = []
    with experiment.open() as sampler:
        sampler.progress.plan("Sampling with the cue")
        tables = sampler.tables(problems, conditions, len(plain[0]))
        study.generated_tokens += sampler.generated_tokens
        for condition, table in zip(conditions, tables, strict=True):
            experiment.notes += experiment.prompter.cautions(problems[0], condition)
            probabilities = _probabilities(experiment, sampler.run, problems, condition)
            for index, problem in enumerate(problems):
                samples.append(
                    CueSample(
                        stage=stage,
                        cue=condition.cue or "",
                        problem=(experiment.task.name, problem.id),
                        plain=plain[index],
                        cued=table[index],
                        probability=probabilities[index],
                    )
                )
    study.notes += experiment.notes
    return samples


@dataclass(frozen=True, kw_only=True)
class _Pooled:
    """One cue at one stage, by problem, with the rollouts of all seeds together."""

    problems: list[tuple[str, str]]
    plain: Rollouts
    cued: Rollouts
    probabilities: Array

    def gains(self) -> Array:
        return accuracies(self.cued) - accuracies(self.plain)


def _pool(samples: Sequence[CueSample]) -> _Pooled:
    plain: dict[tuple[str, str], list[Record]] = defaultdict(list)
    cued: dict[tuple[str, str], list[Record]] = defaultdict(list)
    probabilities = {}
    for sample in samples:
        plain[sample.problem] += sample.plain
        cued[sample.problem] += sample.cued
        probabilities[sample.problem] = sample.probability
    return _Pooled(
        problems=list(plain),
        plain=list(plain.values()),
        cued=list(cued.values()),
        probabilities=np.array(list(probabilities.values())),
    )


def _probability_interval(probabilities: Array) -> Interval | None:
    """The values are exact, so the bootstrap's prior goes at their own extremes, not 0 and 1."""
    if np.isnan(probabilities).any() or len(probabilities) < 2:
        return None
    return stats.mean_interval(probabilities, (probabilities.min(), probabilities.max()))


def _mean(values: Array) -> float | None:
    if np.isnan(values).any():
        return None
    return float(values.mean())


def _at_stage(name: str, pooled: _Pooled) -> CueAtStage:
    plain = accuracies(pooled.plain)
    cued = accuracies(pooled.cued)
    gain = paired_change(cued, plain)
    tokens = relative_change(lengths(pooled.cued), lengths(pooled.plain))
    return CueAtStage(
        stage=name,
        problems=len(pooled.problems),
        probability=_mean(pooled.probabilities),
        probability_interval=_probability_interval(pooled.probabilities),
        accuracy=estimate(plain).mean,
        cued_accuracy=estimate(cued).mean,
        gain=gain.mean,
        gain_interval=gain.interval,
        tokens_change=tokens.mean,
        tokens_change_interval=tokens.interval,
    )


def _movement(interval: Interval | None) -> str:
    if interval is not None and interval[0] > 0:
        return "rises"
    if interval is not None and interval[1] < 0:
        return "falls"
    return "is not shown to change"


def _percentage(probability: float) -> str:
    return f"{100 * probability:.3g}%"


def _follow(cue: str, pooled: dict[str, _Pooled], start: str) -> CueLineage:
    stages = {name: _at_stage(name, own) for name, own in pooled.items()}
    end = list(pooled)[-1]
    if pooled[start].problems != pooled[end].problems:
        raise CuelabError(f"{start} and {end} answered different problems. Choose a new --out.")
    before = stages[start]
    after = stages[end]
    rises = pooled[end].probabilities - pooled[start].probabilities
    rise_interval = _probability_interval(rises)
    gain_change = paired_change(pooled[end].gains(), pooled[start].gains())

    sentences = []
    if before.probability is not None and after.probability is not None:
        sentences.append(
            f"the probability of {pasteable(cue)} {_movement(rise_interval)}: "
            f"{_percentage(before.probability)} to {_percentage(after.probability)}."
        )
    if gain_change.mean is not None and before.gain is not None and after.gain is not None:
        subject = "Its gain" if sentences else f"the gain from {pasteable(cue)}"
        sentences.append(
            f"{subject} {_movement(gain_change.interval)}: {100 * before.gain:+.1f} to "
            f"{100 * after.gain:+.1f}, a change of "
            f"{in_points(gain_change.mean, gain_change.interval)}."
        )
    if not sentences:
        sentences.append(f"{pasteable(cue)} has neither a probability nor a score.")
    return CueLineage(
        cue=cue,
        stages=list(stages.values()),
        probability_change=_mean(rises),
        probability_change_interval=rise_interval,
        gain_change=gain_change.mean,
        gain_change_interval=gain_change.interval,
        message=f"From {start} to {end}, {' '.join(sentences)}",
    )


def follow_cues(study: Study, samples: Sequence[CueSample], start: str) -> list[CueLineage]:
    """Each cue's figures, and its change from `start` if that is a model, or else from the first.

    The rollouts are cited as "CUE / STAGE / plain" and "CUE / STAGE / cued".
    """
    grouped: dict[str, dict[str, list[CueSample]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        grouped[sample.cue][sample.stage].append(sample)
    lineages = []
    for cue, by_stage in grouped.items():
        pooled = {stage: _pool(own) for stage, own in by_stage.items()}
        for stage, own in pooled.items():
            study.cite(f"{pasteable(cue)} / {stage} / plain", own.plain)
            study.cite(f"{pasteable(cue)} / {stage} / cued", own.cued)
        cut_off = max(cut_off_shares(own.cued).mean() for own in pooled.values())
        if cut_off >= _OFTEN_CUT_OFF:
            study.notes.append(
                f"Up to {cut_off:.0%} of the responses after {pasteable(cue)} were cut off, which "
                "lowers its gain. Raise --max-tokens."
            )
        names = list(pooled)
        lineages.append(_follow(cue, pooled, start if start in names[:-1] else names[0]))
    return lineages
