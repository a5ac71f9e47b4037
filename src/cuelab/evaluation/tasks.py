"""`load_task`, which also opens the model that --grader judge:MODEL names.

Tasks know nothing of engines, so a judge is opened here and passed down to the grader.
"""

from dataclasses import replace
from typing import Annotated, Any

from cuelab.core.errors import CuelabError, suggest
from cuelab.core.settings import Option, public
from cuelab.engines.judges import open_judge
from cuelab.engines.load import EngineSettings
from cuelab.grading.judged import JudgeGrader
from cuelab.grading.kinds import KINDS
from cuelab.io.files import PathLike
from cuelab.tasks import Task
from cuelab.tasks.from_table import Columns
from cuelab.tasks.load import find_task

# A task, or what `load_task` takes. On the command line it is --task.
TaskLike = Task | PathLike | type
TaskArgument = Annotated[TaskLike, Option("--task", task=True)]

_JUDGE = "judge:"
_REPLY_TOKENS = 1024  # room for a judge that thinks first


def parse_grader(grader: Any) -> tuple[str | None, JudgeGrader | None]:
    """The kind of answer that --grader asks for, and its judge if it names one.

    In Python, a judge may also be an engine or a function from a prompt to a reply.
    """
    if grader is None or grader in KINDS:
        return grader, None
    if isinstance(grader, str):
        if not grader.startswith(_JUDGE) or grader == _JUDGE:
            choices = [*KINDS, f"{_JUDGE}MODEL_OR_URL"]
            raise CuelabError(f"Unknown --grader {grader!r}. {suggest(grader, choices)}")
        grader = grader.removeprefix(_JUDGE)
    return "text", JudgeGrader(open_judge(grader, _REPLY_TOKENS, EngineSettings()))


@public()
def load_task(
    source: Any,
    *,
    problem_column: str | None = None,
    answer_column: str | None = None,
    choices_column: str | None = None,
    grader: Any = None,
) -> Task:
    """Load a built-in name, hf:OWNER/NAME, gym:NAME, a file, `module:Class`, or such a class.

    The references decide the kind of answer, unless `grader` names one or is "judge:MODEL_OR_URL".
    """
    if isinstance(source, Task):
        return source
    kind, judge = parse_grader(grader)
    task = find_task(source, Columns(problem_column, answer_column, choices_column), kind)
    if judge is None:
        return task
    if not any(problem.answer for problem in task.problems):
        raise CuelabError(f"A judge compares responses with references, and {task.name} has none.")
    return replace(task, grader=judge, scores_itself=False)
