"""The one sampler: it asks an engine for whichever rollouts a run does not hold yet.

A cell is a problem, a condition and a sample's index. Its rollout is sampled once, from a random
stream of its own, and stored. So a command that is stopped, or asked for more, goes on from there.
"""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.types import Completion, Problem, Request, Rollout, Sampling
from cuelab.engines import Engine
from cuelab.engines.room import expect_tokens
from cuelab.engines.thinking import sample_with_controls
from cuelab.evaluation.cells import Cell, CellMaker, grid, key_of
from cuelab.evaluation.progress import Progress
from cuelab.evaluation.recorder import Recorder, RolloutGrader
from cuelab.evaluation.spending import Spending
from cuelab.grading.response import Response
from cuelab.runs import Run
from cuelab.runs.log import Key, Record

Caps = Mapping[str, int]  # by condition: where to pause its rollouts, below the run's limit
Rollouts = Sequence[Sequence[Record]]  # [P][G]


def problem_row(problem: Problem) -> dict[str, object]:
    """As the `problems` table holds it."""
    row: dict[str, object] = {
        "id": problem.id,
        "text": problem.text,
        "answer": problem.answer,
        "data": problem.data,
    }
    if problem.history:
        row["history"] = [{"role": turn.role, "content": turn.content} for turn in problem.history]
    if problem.hint:
        row["hint"] = problem.hint
    return row


class _Feed(Iterator[Request]):
    """Requests that can be replaced while an engine draws on them, even after running dry."""

    requests: Iterator[Request] = iter(())

    def __next__(self) -> Request:
        return next(self.requests)


class Sampler:
    """`generated_tokens` and `sampling_seconds` count its own work, not the whole run's."""

    def __init__(self, engine: Engine, run: Run, maker: CellMaker, recorder: Recorder) -> None:
        self.engine = engine
        self.run = run
        self.prompter = maker.prompter
        self.limit = maker.limit
        self.grader: RolloutGrader = recorder.grader
        self.progress = Progress()
        self.spending = Spending(maker)
        self.generated_tokens = 0
        self.sampling_seconds = 0.0
        self._maker = maker
        self._recorder = recorder
        self._queues_ahead = maker.info.queues_ahead
        self._problems = {row["id"]: row for row in run.stored_rows("problems")}
        self._noted_problems: set[str] = set()
        self._noted_conditions: set[str] = set()
        self._feed = _Feed()
        self._stream: Iterator[Completion] = iter(())
        self._sampling: Sampling | None = None  # of the open stream
        self._in_flight: set[Key] = set()

    @property
    def kind(self) -> str:
        """The kind of answer, which the responses decide if the task has no references."""
        return self._recorder.grader.tasks[0].kind

    def register(self, problems: Sequence[Problem], conditions: Sequence[Condition]) -> None:
        """Store what these ids stand for. `collect` does so before it stores any rollout."""
        rows = {p.id: problem_row(p) for p in problems if p.id not in self._noted_problems}
        self._noted_problems.update(rows)
        if any(self._problems.get(name) != row for name, row in rows.items()):
            self._problems |= rows
            self.run.write_table("problems", self._problems.values())

        new = {}
        for condition in conditions:
            if condition.id not in self._noted_conditions:
                new[condition.id] = replace(condition, chosen_on=())
        assert "" not in new, "a condition must come from its experiment"
        self._noted_conditions.update(new)
        if new:
            self.run.update(conditions=self.run.manifest.conditions | new)
            self._recorder.grader.conditions |= new

    def _lacks(self, cell: Cell, caps: Caps) -> bool:
        record = self.run.records.get(key_of(cell))
        if record is None:
            return True
        return record.paused and record.tokens < caps.get(cell.condition.id, self.limit)

    def _request(self, cell: Cell, caps: Caps) -> Request:
        self._in_flight.add(key_of(cell))
        paused = self.run.records.get(key_of(cell))
        cap = caps.get(cell.condition.id)
        if paused is None:
            return self._maker.request(cell, cap=cap)
        so_far = self.run.read(paused)
        return self._maker.request(cell, cap=cap, resumed=so_far.token_ids, forced=so_far.forced)

    def _receive(self) -> Key:
        completion = next(self._stream, None)
        if completion is None and not self._in_flight:
            assert self._sampling
            self._stream = sample_with_controls(self.engine, self._feed, self._sampling)
            completion = next(self._stream, None)
        if completion is None:
            raise CuelabError("The engine ended without answering every request.")
        request = completion.request
        ids = completion.token_ids
        cell: Cell = request.tag
        self._in_flight.remove(key_of(cell))
        new_tokens = max(0, len(ids) - len(request.resumed))
        self.generated_tokens += new_tokens
        self.progress.advance(new_tokens)
        paused = completion.finish == "length" and len(ids) < self._maker.room(request.prompt)
        rollout = self._maker.rollout(cell, ids, completion.finish, completion.forced)
        self._recorder.record(rollout, paused=paused)
        return key_of(cell)

    def _sample(
        self, sampling: Sampling, missing: Sequence[Cell], ahead: Sequence[Cell], caps: Caps
    ) -> None:
        """An engine takes one `Sampling` at a time, so conditions with others wait their turn."""
        if sampling != self._sampling:
            self._feed.requests = iter(())
            while self._in_flight:
                self._receive()
            self._recorder.flush()
            self._close_stream()
            self._sampling = sampling
            missing = [cell for cell in missing if self._lacks(cell, caps)]
        waiting = set(map(key_of, missing))
        extra = [
            cell
            for cell in ahead
            if key_of(cell) not in waiting
            and key_of(cell) not in self.run.records
            and self._maker.sampling(cell.condition) == sampling
        ]
        busy = set(self._in_flight)
        fresh = (cell for cell in chain(missing, extra) if key_of(cell) not in busy)
        self._feed.requests = (self._request(cell, caps) for cell in fresh)
        while waiting:
            waiting.discard(self._receive())
        if not self._in_flight:
            self._close_stream()

    def collect(
        self, cells: Sequence[Cell], caps: Caps | None = None, ahead: Sequence[Cell] = ()
    ) -> list[Record]:
        """Each cell's rollout as it stood at its cap, sampled now if need be.

        `ahead` are cells likely to be wanted next. An engine that would otherwise drain while
        the last long rollouts finish starts on them, and keeps going after this returns.
        """
        caps = caps or {}
        ahead = ahead if self._queues_ahead else ()
        problems = {cell.problem.id: cell.problem for cell in chain(cells, ahead)}
        conditions = {cell.condition.id: cell.condition for cell in chain(cells, ahead)}
        self.register(list(problems.values()), list(conditions.values()))
        while missing := [cell for cell in cells if self._lacks(cell, caps)]:
            self.spending.before_sampling([*missing, *ahead])
            expect_tokens(self.engine, self.limit)
            self.engine.prepare()
            began = time.perf_counter()
            self.progress.begin(len(missing))
            groups = defaultdict(list)
            for cell in missing:
                groups[self._maker.sampling(cell.condition)].append(cell)
            for sampling, group in groups.items():
                self._sample(sampling, group, ahead, caps)
            self.sampling_seconds += time.perf_counter() - began
            self._recorder.flush()
        return [self._at_cap(cell, caps.get(cell.condition.id, self.limit)) for cell in cells]

    def tables(
        self, problems: Sequence[Problem], conditions: Sequence[Condition], samples: int
    ) -> list[Rollouts]:
        """For each condition, `samples` rollouts of each problem."""
        records = self.collect(grid(problems, conditions, samples))
        rows = [records[start : start + samples] for start in range(0, len(records), samples)]
        return [rows[index :: len(conditions)] for index in range(len(conditions))]

    def table(self, problems: Sequence[Problem], condition: Condition, samples: int) -> Rollouts:
        return self.tables(problems, [condition], samples)[0]

    def _at_cap(self, cell: Cell, cap: int) -> Record:
        """Cutting a longer rollout back makes a resumed search decide as the first one did."""
        record = self.run.records[key_of(cell)]
        if record.tokens <= cap:
            return record
        whole = self.run.read(record)
        cut = self._maker.rollout(cell, whole.token_ids[:cap], "length", whole.forced)
        shortened = Record.of(self._recorder.grader.graded([cut])[0])
        shortened.run = record.run
        shortened.offset = record.offset
        shortened.paused = record.paused
        return shortened

    def rollout(self, cell: Cell) -> Rollout:
        return self.run.read(self.run.records[key_of(cell)])

    def response(self, record: Record) -> Response:
        """A stored rollout, as a grader reads it."""
        return self._recorder.grader.response(self.run.read(record))[1]

    def _close_stream(self) -> None:
        if isinstance(self._stream, Generator):
            self._stream.close()
        self._stream = iter(())

    def close(self) -> None:
        self._close_stream()
        self.progress.close()
        self._recorder.close()
