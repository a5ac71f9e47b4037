"""`cuelab grade`: how a file of responses did."""

from cuelab.core.wording import counted
from cuelab.evaluation.grade_file import Grading
from cuelab.report.blocks import View
from cuelab.report.context import Context
from cuelab.report.figures import share
from cuelab.report.registry import view


@view()
def grading(result: Grading, context: Context) -> View:
    grades = result.grades
    scores = [grade.score for grade in grades if grade.score is not None]
    right = f"{scores.count(1):,} of {len(scores):,} correct"
    if not scores:
        finding = "No response has a score."
    elif any(0 < score < 1 for score in scores):
        finding = f"{right}. With partial scores, the mean is {share(result.accuracy)}."
    else:
        finding = f"{right} ({share(result.accuracy)})."

    caveats = []
    if unscored := len(grades) - len(scores):
        caveats.append(f"{unscored:,} have no reference or no readable verdict, and so no score.")
    if unanswered := sum(grade.answer is None for grade in grades):
        caveats.append(f"No answer is stated in {unanswered:,}; --lenient infers one.")
    if timed_out := sum(grade.timed_out for grade in grades):
        caveats.append(f"The grader gave up on {timed_out:,}, counted as wrong.")
    return View(
        title="Grades",
        finding=finding,
        subject=f"Graded {counted(len(grades), 'response')}. Kind of answer: {result.kind}.",
        caveats=[*caveats, *result.notes],
    )
