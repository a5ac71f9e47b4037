"""`cuelab transfer`: whether a cue found on one task helps on others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.engines import Engine
from cuelab.evaluation.evaluate import evaluate
from cuelab.evaluation.options import Options
from cuelab.evaluation.summary import planned_rollouts
from cuelab.io.files import PathLike
from cuelab.runs.run import Run, folder_name
from cuelab.studies.checkpoints import study_folder
from cuelab.studies.cue_effects.result import CueEffects, trial
from cuelab.studies.search.find import find_cue
from cuelab.tasks import Task
from cuelab.text.escapes import pasteable


def transfer_cue(
    engine: Engine,
    tasks: Sequence[Task],
    *,
    cue_from: PathLike | None = None,
    problems: int | None = 100,
    rollouts: int | None = None,
    **options: Any,
) -> CueEffects:
    """Search the first task, or take the search in `cue_from`, and score its winner on each task.

    The problems that chose the winner are left out of every task.
    """
    names, settings = [task.name for task in tasks], Options(**options)
    if len(set(names)) < len(names) or len(names) < (1 if cue_from else 2):
        raise CuelabError("Give two or more different tasks, or --cue-from and one or more.")
    with study_folder("transfer", names, settings, repr(engine.info), str(cue_from)) as run:
        search = (
            cue_from
            or find_cue(engine, tasks[0], **vars(replace(settings, out=run.path / "search"))).run
        )
        trials = []
        for task in tasks:
            own = vars(replace(settings, out=run.path / folder_name(["on", task.name])))
            done = evaluate(
                engine, task, cue_from=search, problems=problems, rollouts=rollouts, **own
            )
            plain, cued = planned_rollouts(Run(done.run))
            cue, detail = done.conditions[1].cue, f"{len(plain)} problems"
            trials.append(trial("no cue", task.name, plain, plain, done.run, ""))
            trials.append(trial(pasteable(cue), task.name, cued, plain, done.run, cue, detail))
        helps = [found.task for found in trials if found.helps]
        rest = [name for name in names if name not in helps]
        said = [f"helps on {', '.join(helps)}"] * bool(helps) + [
            f"is not shown to help on {', '.join(rest)}"
        ] * bool(rest)
        message = (
            f"The cue {pasteable(cue)}, found on {Run(search).manifest['tasks'][0]}, "
            f"{' and '.join(said)}, by the 95% intervals."
        )
        result = CueEffects("Transfer", trials, {}, message, None, str(run.path))
        run.write_result(result.to_dict())
        return result
