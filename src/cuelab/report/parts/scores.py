"""Conditions' scores as rows and as bars. Where there is no accuracy, agreement stands in."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from cuelab.core.stats import Interval
from cuelab.core.wording import counted
from cuelab.evaluation.result import RunResult
from cuelab.evaluation.scores import Score
from cuelab.report.blocks import Cell, Chart, Point
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import Figure, change, count, points, share
from cuelab.report.wording import cue_name, short_name

TOKENS_CHANGE = "tokens ±%"


def subject_of(result: RunResult) -> str:
    details = f"{short_name(result.template)} template"
    if result.kind:
        details += f", {result.kind} answers"
    return f"{short_name(result.model)} on {result.task} ({details})"


def name_of(score: Score) -> str:
    """A score of format 1 has only its cue."""
    return score.name or cue_name(score.cue)


def in_percent(
    relative: float | None, interval: Interval | None, rollouts: RolloutSet | None
) -> Figure:
    """A relative change, where -0.4 is shown as -40."""
    if relative is None:
        return change(None)
    if interval:
        interval = (100 * interval[0], 100 * interval[1])
    return change(100 * relative, interval, rollouts, decimals=0)


class HasTokensChange(Protocol):
    """A score, or another result that has its relative change in length."""

    @property
    def tokens_change(self) -> float | None: ...

    @property
    def tokens_change_interval(self) -> Interval | None: ...


def tokens_change(score: HasTokensChange, rollouts: RolloutSet | None = None) -> Figure:
    """In percent of the baseline's tokens. Its column is called `TOKENS_CHANGE`."""
    return in_percent(score.tokens_change, score.tokens_change_interval, rollouts)


def budget_chart(scores: Sequence[Score], sets: Sequence[RolloutSet]) -> Chart:
    """The figures come from rollouts that were cut and graded again, so they link to none."""
    series = {}
    for score, rollouts in zip(scores, sets, strict=True):
        curve = score.accuracy_by_budget.items()
        series[rollouts.label] = [Point(count(tokens), share(right)) for tokens, right in curve]
    return Chart(
        title="Accuracy against the token budget",
        style="lines",
        x="Most tokens in a rollout",
        y="Accuracy",
        series=series,
        log_x=True,
        note="Each rollout is cut at the budget. It is right only if it had stated its answer.",
    )


def voting_sentence(score: Score, baseline: Score) -> str:
    """What the baseline must spend to do as well by voting. Empty unless a gain is shown."""
    samples = baseline.rollouts // baseline.problems
    if not score.gain_interval or score.gain_interval[0] <= 0 or samples < 2:
        return ""
    against = f"against {count(score.mean_tokens)} for one rollout of {name_of(score)}"
    if score.votes_to_match:
        return (
            f"To be as accurate, the baseline needs a majority vote among {score.votes_to_match} "
            f"rollouts: {count(score.voting_tokens)} tokens a problem, {against}."
        )
    return (
        f"The baseline stays less accurate even with a majority vote among {samples} rollouts: "
        f"{count(samples * baseline.mean_tokens)} tokens a problem, {against}."
    )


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
    cells[TOKENS_CHANGE] = tokens_change(score, rollouts)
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
    """How to read the accuracies, where a control did nothing or a grade was not plain."""
    for score in scores:
        if score.forced == 0:
            yield (
                f"The thinking control of {name_of(score)} changed no rollout: the model did not "
                "think, or its thinking never reached the point where the control acts."
            )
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
