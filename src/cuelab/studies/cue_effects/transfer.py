"""`cuelab transfer`: whether a cue found on one task helps on others."""

from collections.abc import Sequence
from typing import Annotated, Unpack

from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.evaluation.seen import SearchWinner, read_search
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskLike, load_task
from cuelab.io.files import PathLike
from cuelab.studies.cue_effects.result import CueEffects, Trial, trial
from cuelab.studies.search.find import find_cue
from cuelab.studies.study import Study, subject


def _message(winner: SearchWinner, trials: Sequence[Trial]) -> str:
    tried = trials[1::2]
    clauses = []
    if helps := [found.task for found in tried if found.helps]:
        clauses.append(f"helps on {', '.join(helps)}")
    if rest := [found.task for found in tried if not found.helps]:
        clauses.append(f"is not shown to help on {', '.join(rest)}")
    return (
        f"The cue {tried[0].name}, found on {winner.task}, {' and '.join(clauses)}, by the 95% "
        "intervals."
    )


@public(RunSettings, EngineSettings)
def transfer_cue(
    model: Model,
    tasks: Annotated[Sequence[TaskLike], Option("--task", task=True)],
    *,
    cue_from: PathLike | None = None,
    problems: int | None = 100,
    rollouts: int | None = None,
    **options: Unpack[RunOptions],
) -> CueEffects:
    """Test whether a cue found on one task helps on others.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        tasks: The task to search, and then each further one to test on. Repeatable.
        cue_from: A search that is already done. The problems that chose its winner are left out.
        problems: Problems of each task to test on.
        rollouts: Rollouts of each (4 on a CPU, else 16).
    """
    loaded = list(map(load_task, tasks))
    names = [task.name for task in loaded]
    if len(set(names)) < len(names) or len(names) < (1 if cue_from else 2):
        raise CuelabError("Give two or more different tasks, or --cue-from and one or more.")
    for task in loaded:
        task.require_labels("Testing a cue's transfer")
    engine = open_model(model, EngineSettings.take(options))
    winner = read_search(cue_from, engine.tokenizer) if cue_from else None
    about = subject([engine], loaded[:1], prompt=winner and winner.baseline.identity.digest)
    study = Study("transfer", names[:1], RunSettings.take(options), about)

    with study.open():
        if winner is None:
            search = find_cue(engine, loaded[0], settings=study.inner_settings("search"))
            winner = read_search(search.run, engine.tokenizer)
        trials = []
        for task in loaded:
            experiment = study.experiment(
                f"on-{task.name}",
                engine,
                task,
                command="eval",
                inherited=winner.baseline,
                seen=winner.selected_on,
            )
            changed = experiment.condition(winner.changes)
            _, tables = study.evaluate(experiment, [changed], problems=problems, rollouts=rollouts)
            plain = tables[0]
            detail = f"{len(tables[0])} problems"
            trials.append(trial(study, "no cue", task.name, plain, cue=""))
            trials.append(
                trial(
                    study,
                    changed.name,
                    task.name,
                    tables[-1],
                    plain,
                    cue=changed.cue,
                    detail=detail,
                )
            )
        result = CueEffects(
            title="Transfer", trials=trials, message=_message(winner, trials), run=str(study.folder)
        )
        return study.finish(result)
