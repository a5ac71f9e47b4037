"""Compare what follows a cue with what follows the same prefixes when nothing is inserted.

Three things are compared: accuracy, the length of the rest, and whether the model goes on to
revise. Each problem gives one value, which is the mean over its responses that reach the place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cuelab.core.stats import Array, Interval
from cuelab.core.wording import counted, in_points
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
from cuelab.studies.cue_effects.places import worded_sentences
from cuelab.studies.cue_effects.result import Insertion
from cuelab.text.escapes import pasteable
from cuelab.text.revision import revisions

_WITHIN = 3  # sentences
_READ = 3000  # characters of a continuation, which hold those sentences
_OFTEN_CUT_OFF = 0.1
_MOST_NAMED = 3  # effects, in the message


@dataclass(frozen=True, kw_only=True)
class Arm:
    """The rollouts that follow one cue at one place, with the prefix that each was given."""

    place: str
    cue: str
    rollouts: Rollouts
    prefixes: Sequence[Sequence[str]]


def revision_follows(prefix: str, continuation: str) -> bool:
    """Whether the rule flags one of the first three sentences. It never sees the cue."""
    before = [prefix[start:end] for start, end in worded_sentences(prefix)]
    spans = worded_sentences(continuation[:_READ])[:_WITHIN]
    after = [continuation[start:end] for start, end in spans]
    return any(revisions([*before, *after])[len(before) :])


def _revision_shares(arm: Arm, run: Run) -> Array:
    values = []
    for records, prefixes in zip(arm.rollouts, arm.prefixes, strict=True):
        texts = [run.read(record).text for record in records]
        values.append(np.mean(list(map(revision_follows, prefixes, texts))))
    return np.array(values)


def _alone(arm: Arm, revised: Array) -> Insertion:
    accuracy = estimate(accuracies(arm.rollouts))
    revision = estimate(revised)
    return Insertion(
        place=arm.place,
        cue=arm.cue,
        problems=len(arm.rollouts),
        rollouts=sum(map(len, arm.rollouts)),
        accuracy=accuracy.mean,
        interval=accuracy.interval,
        mean_tokens=float(lengths(arm.rollouts).mean()),
        capped=float(cut_off_shares(arm.rollouts).mean()),
        revision=revision.mean,
        revision_interval=revision.interval,
    )


def _sign(interval: Interval | None) -> int:
    """1 or -1 if the interval lies above or below 0, and otherwise 0."""
    if interval is not None and interval[0] > 0:
        return 1
    if interval is not None and interval[1] < 0:
        return -1
    return 0


def compare_arms(control: Arm, arms: Sequence[Arm], run: Run, comparisons: int) -> list[Insertion]:
    """The control's figures, and then each arm's with its differences from the control.

    The verdicts have a Bonferroni correction for the study's number of `comparisons`.
    """
    level = 1 - 0.05 / comparisons
    control_right = accuracies(control.rollouts)
    control_revised = _revision_shares(control, run)
    insertions = [_alone(control, control_revised)]
    for arm in arms:
        right = accuracies(arm.rollouts)
        revised = _revision_shares(arm, run)
        gain = paired_change(right, control_right)
        more_revision = paired_change(revised, control_revised)
        more_tokens = relative_change(lengths(arm.rollouts), lengths(control.rollouts))
        gain_sign = _sign(paired_change(right, control_right, level).interval)
        revision_sign = _sign(paired_change(revised, control_revised, level).interval)
        insertions.append(
            replace(
                _alone(arm, revised),
                gain=gain.mean,
                gain_interval=gain.interval,
                tokens_change=more_tokens.mean,
                tokens_change_interval=more_tokens.interval,
                revision_change=more_revision.mean,
                revision_change_interval=more_revision.interval,
                verdict={1: "helps", -1: "hurts", 0: None}[gain_sign],
                revision_verdict={1: "more", -1: "less", 0: None}[revision_sign],
            )
        )
    return insertions


def cut_off_caution(insertions: Sequence[Insertion]) -> list[str]:
    most = max(insertion.capped for insertion in insertions)
    if most < _OFTEN_CUT_OFF:
        return []
    return [f"Up to {most:.0%} of a row's responses were cut off. Raise --max-tokens."]


def _places(insertions: Sequence[Insertion]) -> str:
    return " and ".join(insertion.place for insertion in insertions)


def _accuracy_sentences(cued: Sequence[Insertion]) -> list[str]:
    sentences = []
    for cue in dict.fromkeys(insertion.cue for insertion in cued):
        clauses = []
        for verdict in ("helps", "hurts"):
            if found := [i for i in cued if i.cue == cue and i.verdict == verdict]:
                clauses.append(f"{verdict} {_places(found)}")
        if clauses:
            sentences.append(f"{pasteable(cue)} {', and '.join(clauses)}.")
    return sentences


def describe_insertions(insertions: Sequence[Insertion]) -> str:
    cued = [insertion for insertion in insertions if insertion.cue]
    sentences = _accuracy_sentences(cued) or ["No cue is shown to change accuracy at any place."]
    revising = [insertion for insertion in cued if insertion.revision_verdict == "more"]
    revising.sort(key=lambda insertion: -(insertion.revision_change or 0))
    for insertion in revising[:_MOST_NAMED]:
        change = in_points(insertion.revision_change or 0, insertion.revision_change_interval)
        sentences.append(
            f"More revisions follow {pasteable(insertion.cue)} {insertion.place}: {change}."
        )
    if len(cued) > 1:
        sentences.append(f"This allows for making {counted(len(cued), 'comparison')}.")
    return " ".join(sentences)
