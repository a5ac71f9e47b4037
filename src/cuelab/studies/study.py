"""The context of a study: it owns the folder, the identity and the result.

A study plans its experiments, samples them, and analyses the stored rollouts. Each experiment is
a run inside the study's folder, and guards its own settings. So the study's identity only has to
name its default folder, and leaves out sizes: asking for more goes on with the same runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

from cuelab.core.conditions import Condition
from cuelab.core.identity import Identity, identity_of
from cuelab.core.types import Problem, Result
from cuelab.engines import Engine
from cuelab.evaluation.evaluate import GPU_LIMIT, plan_evaluation, run_evaluation
from cuelab.evaluation.experiment import Experiment, stored_run, task_digest
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.settings import RunSettings
from cuelab.evaluation.summary import planned_rollouts
from cuelab.runs.evidence import write_evidence
from cuelab.runs.run import Run, default_folder, folder_name, invocation
from cuelab.tasks import Task
from cuelab.text.tokenizer import Tokenizer

R = TypeVar("R", bound=Result)


def subject(engines: Sequence[Engine], tasks: Sequence[Task], **more: Any) -> Identity:
    """What a study is about, for its default folder."""
    models = [engine.info.identity.digest for engine in engines]
    return identity_of(models=models, tasks=list(map(task_digest, tasks)), **more)


class Study:
    """One call of a study. Nothing is written until `open`.

    Args:
        names: The readable part of the default folder's name.
        about: With the settings, what tells this study's default folder from another's.
        fixed: What no inner run guards, and so must stay the same in this folder.
    """

    def __init__(
        self,
        command: str,
        names: Sequence[str],
        settings: RunSettings,
        about: Identity,
        fixed: Identity | None = None,
    ) -> None:
        self.settings = settings
        self.notes: list[str] = []
        self.generated_tokens = 0
        self._identity = identity_of(command=command) | (fixed or Identity({}))
        if settings.out is None:
            whole = self._identity | identity_of(settings) | about
            self.folder = default_folder([command, *names], whole)
        else:
            self.folder = Path(settings.out).expanduser()
        self.stored = stored_run(self.folder)
        # Its runs may begin on different days, and must all show a chat template the same date.
        self._date = (self.stored and self.stored.manifest.date) or date.today().isoformat()
        self._cited: dict[str, Rollouts] = {}
        self._run: Run | None = None

    def inner_folder(self, *names: str) -> Path:
        return self.folder / folder_name(names)

    def inner_settings(self, *names: str, **changes: Any) -> RunSettings:
        settings = RunSettings.take(vars(self.settings))
        return replace(settings, out=self.inner_folder(*names), **changes)

    def experiment(
        self,
        name: str,
        engine: Engine,
        task: Task,
        *,
        command: str | None = None,
        gpu_limit: int = GPU_LIMIT,
        baseline: Condition | None = None,
        inherited: Condition | None = None,
        seen: frozenset[str] = frozenset(),
        identity: Identity | None = None,
        tokenizer: Tokenizer | None = None,
        **changes: Any,
    ) -> Experiment:
        """An inner run. `changes` are to the study's settings.

        A `baseline` is taken as it is. An `inherited` one is a default, which settings may change.
        """
        settings = self.inner_settings(name, **changes)
        if baseline is not None:
            settings = settings.without_prompt()
        return Experiment(
            command or self._identity.values["command"],
            engine,
            [task],
            settings,
            gpu_limit=gpu_limit,
            inherited=baseline or inherited,
            seen=seen,
            identity=identity,
            date=self._date,
            tokenizer=tokenizer,
        )

    def evaluate(
        self,
        experiment: Experiment,
        asked: Sequence[Condition] = (),
        *,
        problems: int | None,
        rollouts: int | None,
    ) -> tuple[Sequence[Problem], list[Rollouts]]:
        """Run an inner evaluation. Its problems, and each condition's rollouts, baseline first."""
        plan = plan_evaluation(experiment, asked, problems=problems, rollouts=rollouts)
        self.generated_tokens += run_evaluation(plan).generated_tokens
        return plan.problems, planned_rollouts(Run(experiment.folder))

    @contextmanager
    def open(self) -> Iterator[Run]:
        with Run.open(self.folder, self._identity) as run:
            run.update(invocation=invocation() or run.manifest.invocation, date=self._date)
            self._run = run
            yield run

    def cite(self, name: str, rollouts: Rollouts) -> None:
        """Keep the rollouts behind a figure, which the study's view asks for by this name."""
        self._cited[name] = rollouts

    def all_notes(self, *experiments: Experiment) -> list[str]:
        own = [note for experiment in experiments for note in experiment.notes]
        return list(dict.fromkeys([*own, *self.notes]))

    def finish(self, result: R) -> R:
        assert self._run
        write_evidence(self._run, self._cited)
        self._run.write_result(result.to_dict())
        return result
