"""Turn completions into graded rollouts, and store them while sampling goes on."""

import logging
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

from cuelab.core.conditions import Condition
from cuelab.core.hashing import digest
from cuelab.core.types import Grade, Problem, Rollout
from cuelab.evaluation.prompts import Prompter
from cuelab.grading.grader import THREADS, Grader, grade_all
from cuelab.grading.kinds import grader_of_kind, kind_of_responses
from cuelab.grading.response import Response
from cuelab.runs import Run
from cuelab.tasks import Task
from cuelab.text.thinking import opened_by

log = logging.getLogger(__name__)

_BACKLOG = 1024  # rollouts that may wait for the grader
_BATCH = 128  # rollouts that a judge gets at once
_DECIDING = 500  # responses that decide the kind of answer


def with_grade(rollout: Rollout, grade: Grade) -> Rollout:
    return replace(
        rollout,
        answer=grade.answer,
        key=None if grade.answer is None else grade.key or grade.answer,
        correct=grade.correct,
        score=grade.score,
        timed_out=grade.timed_out,
    )


class RolloutGrader:
    """Grades a rollout by its problem's task, and reads it as its condition says."""

    def __init__(
        self, prompter: Prompter, tasks: Sequence[Task], conditions: Mapping[str, Condition]
    ) -> None:
        self.tasks = list(tasks)
        self.conditions = dict(conditions)
        self._prompter = prompter
        self._problems: dict[str, tuple[int, Problem]] = {}
        for index, task in enumerate(tasks):
            for problem in task.problems:
                self._problems.setdefault(problem.id, (index, problem))
        self._openings: dict[str, str] = {}  # by condition: the thinking that its prompt opens

    def grader_of(self, rollout: Rollout) -> Grader:
        return self.tasks[self._problems[rollout.problem][0]].grader

    def response(self, rollout: Rollout) -> tuple[Problem, Response]:
        problem = self._problems[rollout.problem][1]
        condition = self.conditions[rollout.condition]
        if condition.id not in self._openings:
            self._openings[condition.id] = opened_by(self._prompter.text(problem, condition))
        text = self._openings[condition.id] + rollout.cue + rollout.text
        extraction = condition.loaded_template.extraction
        return problem, Response(text, extraction, cut_off=rollout.finish == "length")

    def grades(self, rollouts: Sequence[Rollout]) -> list[Grade]:
        places = defaultdict(list)
        for place, rollout in enumerate(rollouts):
            places[self._problems[rollout.problem][0]].append(place)
        found: dict[int, Grade] = {}
        for index, own in places.items():
            pairs = [self.response(rollouts[place]) for place in own]
            found.update(zip(own, grade_all(self.tasks[index].grader, pairs), strict=True))
        return [found[place] for place in range(len(rollouts))]

    def graded(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """A rollout of a problem that the tasks no longer hold keeps its grade."""
        known = [rollout for rollout in rollouts if rollout.problem in self._problems]
        grades = iter(self.grades(known))
        return [with_grade(r, next(grades)) if r.problem in self._problems else r for r in rollouts]

    @property
    def digest(self) -> str | None:
        """Changes whenever a grade could. None if there is no telling."""
        graders = [task.grader.identity for task in self.tasks]
        if None in graders:
            return None
        problems = (problem for _, problem in self._problems.values())
        references = sorted((p.id, p.answer, repr(p.data)) for p in problems)
        return digest(graders, references)


class Recorder:
    """Grades rollouts and adds them to a run: at once, in threads, or in a judge's batches."""

    def __init__(self, run: Run, grader: RolloutGrader) -> None:
        self._run = run
        self.grader = grader
        self._lacks_references = grader.tasks[0].kind_is_open
        self._pool = ThreadPoolExecutor(THREADS, "cuelab-grader")
        self._pending: deque[Future[None]] = deque()
        self._batch: list[tuple[Rollout, bool]] = []  # each with whether it is paused

    def _store(self, rollout: Rollout, paused: bool) -> None:
        self._run.add(self.grader.graded([rollout])[0], paused=paused)

    def _store_batch(self) -> None:
        graded = self.grader.graded([rollout for rollout, _ in self._batch])
        batch = self._batch
        self._batch = []
        for rollout, (_, paused) in zip(graded, batch, strict=True):
            self._run.add(rollout, paused=paused)

    def record(self, rollout: Rollout, *, paused: bool) -> None:
        grader = self.grader.grader_of(rollout)
        if grader.waits:
            self._pending.append(self._pool.submit(self._store, rollout, paused))
            while self._pending and (self._pending[0].done() or len(self._pending) > _BACKLOG):
                self._pending.popleft().result()
        elif hasattr(grader, "grade_batch"):
            self._batch.append((rollout, paused))
            if len(self._batch) >= _BATCH:
                self._store_batch()
        else:
            self._store(rollout, paused)

    def flush(self) -> None:
        self._store_batch()
        while self._pending:
            self._pending.popleft().result()
        self._decide_the_kind()

    def bring_grades_up_to_date(self, *, extraction_changed: bool = False) -> None:
        """A changed grader or reference calls for new grades, but no new rollouts."""
        run = self._run
        manifest = self._run.manifest
        if not self._lacks_references:
            run.update(kind_from_responses=False)
        elif manifest.kind_from_responses and manifest.kind:
            self._use_kind(manifest.kind, manifest.labels)
        wanted = self.grader.digest
        if run.records and (extraction_changed or wanted is None or manifest.grading != wanted):
            if wanted is not None:
                log.info("Grading the stored rollouts again.")
            run.update(grading=None)  # until both files are done
            run.regrade(self.grader.graded)
        task = self.grader.tasks[0]
        labels = list(getattr(task.grader, "labels", ()))
        run.update(grading=wanted, kind=task.kind, labels=labels)
        self._decide_the_kind()

    def _use_kind(self, kind: str, labels: Sequence[str]) -> None:
        for index, task in enumerate(self.grader.tasks):
            if task.kind_is_open:
                grader = grader_of_kind(kind, labels)
                self.grader.tasks[index] = replace(task, grader=grader, kind_is_open=False)

    def _decide_the_kind(self) -> None:
        """For a task with no references, from its first responses. The run then keeps to it."""
        if not self.grader.tasks[0].kind_is_open or not self._run.records:
            return
        records = islice(
            sorted(self._run.records.values(), key=lambda r: (r.sample, r.id)), _DECIDING
        )
        responses = [self.grader.response(self._run.read(record))[1] for record in records]
        kind, labels = kind_of_responses(responses)
        self._run.update(kind=kind, labels=labels, kind_from_responses=True)
        self.bring_grades_up_to_date()

    def close(self) -> None:
        """What has been sampled is still stored, after an error or Ctrl-C too."""
        self._pool.shutdown()
        if self._batch:
            self._run.update(grading=None)  # so that they are graded when the run goes on
            for rollout, paused in self._batch:
                self._run.add(rollout, paused=paused)
