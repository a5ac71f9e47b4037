"""Evaluations, searches and grades as tables."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from cuelab.core.wording import counted
from cuelab.evaluation.grade_file import Grading
from cuelab.evaluation.scores import Score
from cuelab.evaluation.summary import Evaluation
from cuelab.report.parts import cue_name, gain_with, line, percent, span, table, work_done
from cuelab.studies.search.result import Search
from cuelab.text.escapes import pasteable

_ROWS = 8


def _accuracies(title: str, scores: Sequence[Score]) -> list[RenderableType]:
    rows = [
        (
            cue_name(s.cue),
            f"{percent(s.accuracy)} {span(s.interval)}",
            gain_with(s.gain, s.gain_interval),
            *(f"{share:.0%}" for share in (s.capped, s.unanswered)),
        )
        for s in scores
    ]
    return [table(title, ("cue", "accuracy [95%]", "gain [95%]", "cut off", "unanswered"), rows)]


def _remarks(scores: Sequence[Score], notes: Sequence[str]) -> list[RenderableType]:
    lines = [
        f"Of the gain of {cue_name(s.cue)}, {100 * s.gain_from_answering:+.1f} comes from "
        "answering at "
        f"all and {100 * s.gain_from_better_answers:+.1f} from answering better."
        for s in scores
        if s.gain_from_answering is not None and s.gain_from_better_answers is not None
    ]
    if any(score.capped for score in scores):
        lines.append("A rollout that was cut off counts as right only if it had stated its answer.")
    if timed_out := sum(score.timed_out for score in scores):
        lines.append(f"The grader gave up on {counted(timed_out, 'answer')}, counted as wrong.")
    return [Text(line) for line in (*lines, *notes)]


def render_evaluation(result: Evaluation) -> RenderableType:
    scores = result.conditions
    samples = scores[0].rollouts // scores[0].problems
    title = (
        f"{result.model} on {result.task} ({result.template}): "
        f"{counted(scores[0].problems, 'problem')}, "
        f"{counted(samples, 'rollout')} each, up to {result.max_tokens} tokens"
    )
    votes = [
        (
            cue_name(s.cue),
            percent(s.pass_at[samples]),
            percent(s.majority_at[samples]),
            f"{s.mean_tokens:.0f}",
        )
        for s in scores
    ]
    openings = [
        (pasteable(o.opening), percent(o.frequency), f"{percent(o.accuracy)} {span(o.interval)}")
        for o in result.openings[:_ROWS]
    ]
    return Group(
        *_accuracies(title, scores),
        table(
            "With all rollouts",
            ("cue", f"pass@{samples}", f"majority@{samples}", "mean tokens"),
            votes,
        ),
        table(
            "How the model opens with no cue", ("opening", "frequency", "accuracy [95%]"), openings
        ),
        *_remarks(scores, result.notes),
        work_done(result.generated_tokens, result.run, result.sampling_seconds),
    )


def render_search(result: Search) -> RenderableType:
    rows = [
        (
            cue_name(c.cue),
            str(c.rollouts),
            f"{c.entropy:.2f}",
            f"{c.answered:.0%}",
            f"{c.accuracy:.0%}",
            c.dropped or ("winner" if c.cue else ""),
        )
        for c in result.candidates[:_ROWS]
    ]
    title = (
        f"{result.model} on {result.task} ({result.template}): the best of "
        f"{len(result.candidates) - 1} candidates, by {result.select}"
    )
    parts: list[RenderableType] = [
        table(title, ("cue", "rollouts", "entropy", "answered", "accuracy", ""), rows)
    ]
    if result.confirmation:
        parts += _accuracies("On unseen problems", result.confirmation)
    parts += [Text(result.message, "bold"), *_remarks(result.confirmation, result.notes)]
    if result.cue:
        parts.append(Text(f"To use it: --cue={pasteable(result.cue)}"))
    return Group(*parts, work_done(result.generated_tokens, result.run, result.sampling_seconds))


def render_grading(result: Grading) -> RenderableType:
    grades = result.grades
    scored = [grade for grade in grades if grade.score is not None]
    lines = [f"Graded {counted(len(grades), 'response')}. Kind of answer: {result.kind}."]
    if scored:
        right = sum(bool(grade.correct) for grade in scored)
        lines.append(f"{right} of {len(scored)} correct ({percent(result.accuracy)}).")
    if unscored := len(grades) - len(scored):
        lines.append(f"{unscored} have no reference or no readable verdict, and so no score.")
    if unanswered := sum(grade.answer is None for grade in grades):
        lines.append(f"No answer is stated in {unanswered}; --lenient infers one.")
    if timed_out := sum(grade.timed_out for grade in grades):
        lines.append(f"The grader gave up on {timed_out}, counted as wrong.")
    return Group(*map(line, [*lines, *result.notes]))
