"""`cuelab eval`: conditions side by side, and how the model opens by itself."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from cuelab.core.wording import counted
from cuelab.evaluation.scores import Score
from cuelab.evaluation.summary import Evaluation
from cuelab.report.blocks import Block, Cell, Chart, Finding, InTerminal, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet, Split
from cuelab.report.figures import count, points, share
from cuelab.report.parts.scores import (
    budget_chart,
    name_of,
    score_bars,
    score_caveats,
    score_cells,
    score_note,
    subject_of,
    voting_sentence,
)
from cuelab.report.registry import view
from cuelab.report.wording import describe_condition
from cuelab.runs import Run
from cuelab.runs.log import Key
from cuelab.text.escapes import pasteable

_FEW = 3  # conditions, up to which the terminal has room for a second table
_OPENINGS_PRINTED = 5
_LEAST_SAVING = 0.01  # of the tokens, for a sentence about it


def _planned_keys(index: int, run: Run) -> list[Key]:
    plan = run.manifest.plan
    if plan is None:
        return []
    return list(product(plan.problems, [plan.conditions[index]], range(plan.rollouts)))


def _rollout_sets(scores: Sequence[Score], context: Context) -> list[RolloutSet]:
    baseline = context.stored(name_of(scores[0]), partial(_planned_keys, 0))
    sets = [baseline]
    for index, score in enumerate(scores[1:], start=1):
        sets.append(context.stored(name_of(score), partial(_planned_keys, index), beside=baseline))
    return sets


def _finding_without_scores(baseline: Score) -> str:
    finding = "No rollout has a reference or a verdict, so there is no accuracy."
    if baseline.agreement is None:
        return f"{finding} Agreement needs two or more --rollouts."
    return f"{finding} Agreement is {share(baseline.agreement)} ({name_of(baseline)})."


def _finding(scores: Sequence[Score]) -> str:
    baseline, *others = scores
    if baseline.accuracy is None:
        return _finding_without_scores(baseline)
    compared = [score for score in others if score.gain_interval]
    if not compared:
        accuracy = share(baseline.accuracy, baseline.interval)
        return f"Accuracy is {accuracy.in_words()}."

    helping = [score for score in compared if score.gain_interval and score.gain_interval[0] > 0]
    best = max(helping or compared, key=lambda score: score.gain or 0)
    gain = points(best.gain, best.gain_interval)
    figures = f"{gain.in_words()}, from {share(baseline.accuracy)} to {share(best.accuracy)}"
    if len(compared) > 1 and helping:
        return f"Of {len(compared)} conditions, {name_of(best)} helps most: {figures}."
    if len(compared) > 1:
        return (
            f"None of {len(compared)} conditions is shown to help. The best is {name_of(best)}: "
            f"{figures}."
        )
    verdict = "is not shown to help"
    if helping:
        verdict = "helps"
    elif _hurts(best):
        verdict = "hurts"
    return f"The condition {name_of(best)} {verdict}: {figures}."


def _hurts(score: Score) -> bool:
    return score.gain_interval is not None and score.gain_interval[1] < 0


def _costs(scores: Sequence[Score]) -> Iterator[Finding]:
    """What the best gain is worth in votes, and the largest saving, if possible one that is not
    shown to hurt."""
    baseline, *others = scores
    helping = [score for score in others if voting_sentence(score, baseline)]
    if helping:
        yield Finding(voting_sentence(max(helping, key=lambda score: score.gain or 0), baseline))
    savings = []
    for score in others:
        if score.tokens_change and score.tokens_change_interval:
            low, high = score.tokens_change_interval
            if high <= -_LEAST_SAVING:
                savings.append((-score.tokens_change, -high, -low, score))
    harmless = [saving for saving in savings if not _hurts(saving[-1])]
    if savings:
        saved, least, most, score = max(harmless or savings, key=lambda saving: saving[0])
        text = (
            f"{name_of(score)} uses {saved:.0%} fewer tokens [{100 * least:.0f}, {100 * most:.0f}]"
        )
        if score.gain_interval:
            text += (
                f", and changes accuracy by {points(score.gain, score.gain_interval).in_words()}"
            )
        yield Finding(f"The condition {text}.")


def _caveats(result: Evaluation) -> Iterator[str]:
    intervals = [score.gain_interval for score in result.conditions if score.gain_interval]
    if len(intervals) > 1 and any(low > 0 for low, _ in intervals):
        yield "The best of several is flattered by chance. `cuelab search` confirms a winner."
    yield from score_caveats(result.conditions)
    yield from result.notes


def _further_scores(scores: Sequence[Score], sets: Sequence[RolloutSet]) -> Table:
    """What all of a problem's rollouts give together, and where a gain comes from."""
    samples = scores[0].rollouts // scores[0].problems
    rows = []
    for score, rollouts in zip(scores, sets, strict=True):
        row: dict[str, Cell] = {"condition": rollouts.label}
        if samples > 1:
            row[f"pass@{samples}"] = share(score.pass_at.get(samples), rollouts=rollouts)
            majority = score.majority_at.get(samples)
            row[f"majority@{samples}"] = share(majority, rollouts=rollouts.voting())
        row["thinking forced"] = share(score.forced)
        row["gain from answering at all"] = points(score.gain_from_answering, rollouts=rollouts)
        row["from answering better"] = points(score.gain_from_better_answers, rollouts=rollouts)
        rows.append(row)
    if scores[0].accuracy is None or (samples == 1 and len(scores) == 1):
        rows = []
    return Table("In more detail", rows)


def _changes(run: Run | None) -> Table:
    """Every condition that changes more than the cue, in full."""
    rows: list[dict[str, Cell]] = []
    if run and run.manifest.plan:
        baseline, *others = (run.manifest.conditions[name] for name in run.manifest.plan.conditions)
        for condition in others:
            described = describe_condition(condition, baseline)
            if described.keys() - {"cue"}:
                rows.append({"condition": condition.name, **described})
    return Table("What each condition changes", rows)


def _openings(result: Evaluation, baseline: RolloutSet) -> tuple[Table, Chart]:
    by_opening = Split(baseline, lambda record: record.opening)
    rows: list[dict[str, Cell]] = []
    dots = []
    for opening in result.openings:
        name = pasteable(opening.opening)
        rollouts = by_opening.part(tuple(opening.token_ids), f"opens with {name}", baseline)
        accuracy = share(opening.accuracy, opening.interval, rollouts)
        rows.append(
            {
                "opening": name,
                "rollouts": count(opening.rollouts, rollouts),
                "frequency": share(opening.frequency),
                "accuracy": accuracy,
            }
        )
        dots.append(Point(share(opening.frequency), accuracy, label=name))
    score = result.conditions[0]
    table = Table("How the model opens by itself", rows, most_printed=_OPENINGS_PRINTED)
    chart = Chart(
        title="Accuracy after the model's own openings",
        style="points",
        x="Share of rollouts that open so",
        y="Accuracy",
        series={"opening": dots},
        levels={baseline.label: share(score.accuracy, score.interval, baseline)},
        log_x=True,
        note="The model chose where to use each opening, so only a forced cue shows a cause.",
    )
    return table, chart


@view("eval")
def evaluation(result: Evaluation, context: Context) -> View:
    scores = result.conditions
    sets = _rollout_sets(scores, context)
    rows = []
    for score, rollouts in zip(scores, sets, strict=True):
        rows.append({"condition": rollouts.label, **score_cells(score, rollouts)})
    title = (
        f"{counted(scores[0].problems, 'problem')}, "
        f"{counted(scores[0].rollouts // scores[0].problems, 'rollout')} each, "
        f"up to {result.max_tokens:,} tokens"
    )

    def on_page() -> Iterator[Block]:
        if len(scores) > 1:
            yield score_bars("Each condition, on the same problems", scores, sets)
        yield budget_chart(scores, sets)
        yield _changes(context.run)
        yield _further_scores(scores, sets)
        yield from reversed(_openings(result, sets[0]))

    blocks: list[Block] = [
        *_costs(scores),
        Table(title, rows, note=score_note(scores)),
        OnPage(on_page),
    ]
    if len(scores) <= _FEW:
        blocks.append(InTerminal(_further_scores(scores, sets)))
    if len(scores) == 1:
        blocks.append(InTerminal(_openings(result, sets[0])[0]))
    return View(
        title="Evaluation",
        finding=_finding(scores),
        subject=subject_of(result),
        caveats=list(_caveats(result)),
        blocks=blocks,
        held_out=sets,
    )
