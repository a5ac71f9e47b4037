"""Conditions' scores as rows and as bars. Where there is no accuracy, agreement stands in."""

from collections.abc import Iterator, Mapping, Sequence

from cuelab.core.wording import counted
from cuelab.evaluation.result import RunResult
from cuelab.evaluation.scores import Score
from cuelab.report.blocks import Cell, Chart, Point
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import Figure, count, points, share
from cuelab.report.wording import cue_name, short_name


def subject_of(result: RunResult) -> str:
    details = f"{short_name(result.template)} template"
    if result.kind:
        details += f", {result.kind} answers"
    return f"{short_name(result.model)} on {result.task} ({details})"


def name_of(score: Score) -> str:
    """A score of format 1 has only its cue."""
    return score.name or cue_name(score.cue)


def score_cells(score: Score, rollouts: RolloutSet) -> dict[str, Cell]:
    cells: dict[str, Cell] = {
        "accuracy": share(score.accuracy, score.interval, rollouts),
        "gain": points(score.gain, score.gain_interval, rollouts),
    }
    if score.accuracy is None:
        cells["agreement"] = share(score.agreement, rollouts=rollouts)
    cells["cut off"] = share(score.capped, rollouts=rollouts)
    cells["unanswered"] = share(score.unanswered, rollouts=rollouts)
    cells["tokens"] = count(score.mean_tokens, rollouts)
    return cells


def bars(title: str, *, x: str, y: str, figures: Mapping[str, Figure]) -> Chart:
    """One bar for each figure. The first is the baseline, which is also drawn across the rest."""
    baseline, *others = figures
    levels = {}
    if others:
        levels[baseline] = figures[baseline]
    series = {y.lower(): [Point(name, figure) for name, figure in figures.items()]}
    return Chart(title=title, style="bars", x=x, y=y, series=series, levels=levels)


def score_bars(title: str, scores: Sequence[Score], sets: Sequence[RolloutSet]) -> Chart:
    has_accuracy = any(score.accuracy is not None for score in scores)
    figures = {}
    for score, rollouts in zip(scores, sets, strict=True):
        if has_accuracy:
            figures[rollouts.label] = share(score.accuracy, score.interval, rollouts)
        else:
            figures[rollouts.label] = share(score.agreement, rollouts=rollouts)
    measure = "Accuracy" if has_accuracy else "Agreement"
    return bars(title, x="Condition", y=measure, figures=figures)


def _has_partial_scores(score: Score) -> bool:
    if score.accuracy is None or 1 not in score.pass_at:
        return False
    return score.accuracy - score.pass_at[1] > 1e-9


def score_caveats(scores: Sequence[Score]) -> Iterator[str]:
    """How to read the accuracies, where some rollouts were not simply right or wrong."""
    if all(score.accuracy is None for score in scores):
        return
    if any(map(_has_partial_scores, scores)):
        yield "Some answers have partial scores. Accuracy is the mean score."
    if unscored := sum(score.unscored for score in scores):
        yield f"Left out {counted(unscored, 'rollout')} with no reference or no readable verdict."
    if timed_out := sum(score.timed_out for score in scores):
        yield f"The grader gave up on {counted(timed_out, 'answer')}, counted as wrong."


def score_note(scores: Sequence[Score]) -> str:
    """To stand under a table of `score_cells`."""
    if all(score.accuracy is None for score in scores):
        return "Agreement is the chance that two rollouts of a problem give the same answer."
    if any(score.capped for score in scores):
        return "A rollout that was cut off counts as right only if it had stated its answer."
    return ""
