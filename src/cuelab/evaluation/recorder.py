"""Turns completions into graded rollouts and stores them, while sampling goes on."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from cuelab.core.types import Finish, Grade, Problem, Rollout
from cuelab.engines.stops import Stops
from cuelab.evaluation.conditions import Condition, Prompter
from cuelab.grading.grader import THREADS
from cuelab.runs import Run
from cuelab.tasks.task import Task

Cell = tuple[Problem, Condition, int]  # with the sample's index
_BACKLOG = 1024  # rollouts that may wait for the grader


class Examiner:
    def __init__(self, prompter: Prompter, stops: Stops, tasks: list[Task]) -> None:
        self._prompter, self._stops = prompter, stops
        self._sources = {p.id: (task, p) for task in reversed(tasks) for p in task.problems}
        self._thinks = prompter.opens_thinking(tasks[0].problems[0])

    def grade(self, rollout: Rollout) -> Grade:
        task, problem = self._sources[rollout.problem]
        text = "<think>" * self._thinks + rollout.cue + rollout.text
        reading = self._prompter.template.reading
        return task.grade(problem, text, reading, cut_off=rollout.finish == "length")

    def graded(self, rollout: Rollout, grade: Grade | None = None) -> Rollout:
        grade = grade or self.grade(rollout)
        key = None if grade.answer is None else grade.key or grade.answer
        return replace(
            rollout, answer=grade.answer, key=key, correct=grade.correct, timed_out=grade.timed_out
        )

    def rollout(self, cell: Cell, token_ids: tuple[int, ...], finish: Finish) -> Rollout:
        """Not graded yet."""
        problem, condition, sample = cell
        text, stop = self._stops.read(token_ids)
        names = problem.id, condition.id, condition.cue.text, sample
        return Rollout(*names, token_ids, text, finish, stop, None, None, False, False)


class Recorder(Examiner):
    def __init__(self, run: Run, prompter: Prompter, stops: Stops, tasks: list[Task]) -> None:
        super().__init__(prompter, stops, tasks)
        self._run, self._pool = run, ThreadPoolExecutor(THREADS, "cuelab-grader")
        self._pending: deque[Future[None]] = deque()

    def record(self, rollout: Rollout, *, paused: bool) -> None:
        def finish() -> None:
            self._run.add(self.graded(rollout), paused=paused)

        if not self._sources[rollout.problem][0].grader.waits:
            finish()
            return
        self._pending.append(self._pool.submit(finish))
        while self._pending and (self._pending[0].done() or len(self._pending) > _BACKLOG):
            self._pending.popleft().result()

    def flush(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        """What has been sampled is still stored, after an error or Ctrl-C too."""
        self._pool.shutdown()
