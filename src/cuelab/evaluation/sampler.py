"""The one sampler: asks an engine for whichever rollouts a run does not hold yet."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import seed_of
from cuelab.core.types import Completion, Problem, Request, Rollout, Sampling
from cuelab.engines import Engine
from cuelab.evaluation.conditions import Condition, Prompter
from cuelab.evaluation.progress import Progress
from cuelab.evaluation.recorder import Cell, Recorder
from cuelab.runs import Run
from cuelab.runs.log import Key, Record

Caps = Mapping[str, int]  # by condition: where to pause its rollouts, below the run's limit


def grid(problems: Sequence[Problem], conditions: Sequence[Condition], samples: int) -> list[Cell]:
    """In the order that shares the most: by problem, then by cue."""
    return [(p, c, sample) for p in problems for c in conditions for sample in range(samples)]


def _key(cell: Cell) -> Key:
    return cell[0].id, cell[1].id, cell[2]


class _Feed(Iterator[Request]):
    """Requests that can be replaced while an engine draws on them, even after running dry."""

    requests: Iterator[Request] = iter(())

    def __next__(self) -> Request:
        return next(self.requests)


class Sampler:
    def __init__(
        self, engine: Engine, run: Run, prompter: Prompter, sampling: Sampling, recorder: Recorder
    ) -> None:
        self.engine, self.run, self.prompter, self.progress = engine, run, prompter, Progress()
        self.limit: int = run.settings["max_tokens"]
        self.generated_tokens, self.sampling_seconds = 0, 0.0  # by this sampler, not the whole run
        self._sampling, self._recorder, self._info = sampling, recorder, engine.info
        self.context, self._feed = self._info.context, _Feed()
        self._stream: Iterator[Completion] = iter(())
        self._in_flight: set[Key] = set()

    def register(self, conditions: Sequence[Condition]) -> None:
        new: dict[str, dict[str, Any]] = {}
        for c in conditions:
            new[c.id] = {"cue": c.cue.text, "cue_ids": list(c.cue.token_ids)}
            if c.template != self.prompter.template:
                new[c.id]["examples"] = []
        self.run.update(conditions=self.run.manifest["conditions"] | new)

    def _lacks(self, cell: Cell, caps: Caps) -> bool:
        record = self.run.records.get(_key(cell))
        return not record or (record.paused and record.tokens < caps.get(cell[1].id, self.limit))

    def _request(self, cell: Cell, caps: Caps) -> Request:
        problem, condition, _ = cell
        prompt = self.prompter.ids(problem, condition.cue)
        most = min(self.limit, self.context - len(prompt))
        record = self.run.records.get(_key(cell))
        self._in_flight.add(_key(cell))
        return Request(
            prompt,
            seed_of(self.run.settings["seed"], *_key(cell)),
            min(caps.get(condition.id, most), most),
            self.run.read(record).token_ids if record else (),
            (cell, most),
        )

    def _receive(self) -> Key:
        completion = next(self._stream, None)
        if completion is None and not self._in_flight:
            self._stream = iter(self.engine.sample(self._feed, self._sampling))
            completion = next(self._stream, None)
        if completion is None:
            raise CuelabError("The engine ended without answering every request.")
        request, ids = completion.request, completion.token_ids
        cell, most = request.tag
        self._in_flight.remove(_key(cell))
        self.generated_tokens += len(ids) - len(request.resumed)
        self.progress.advance(len(ids) - len(request.resumed))
        paused = completion.finish == "length" and len(ids) < most
        self._recorder.record(self._recorder.rollout(cell, ids, completion.finish), paused=paused)
        return _key(cell)

    def collect(
        self, cells: Sequence[Cell], caps: Caps | None = None, ahead: Sequence[Cell] = ()
    ) -> list[Record]:
        """Each cell's rollout as it stood at its cap, sampled now if need be.

        `ahead` are cells likely to be wanted next. An engine that would otherwise drain while
        the last long rollouts finish starts on them, and keeps going after this returns.
        """
        caps = caps or {}
        while missing := [cell for cell in cells if self._lacks(cell, caps)]:
            self.engine.prepare()
            began, waiting = time.perf_counter(), set(map(_key, missing))
            self.progress.begin(len(missing))
            extra = [
                cell
                for cell in (ahead if self._info.queues_ahead else ())
                if _key(cell) not in waiting and _key(cell) not in self.run.records
            ]
            busy = set(self._in_flight)
            fresh = (cell for cell in chain(missing, extra) if _key(cell) not in busy)
            self._feed.requests = (self._request(cell, caps) for cell in fresh)
            while waiting:
                waiting.discard(self._receive())
            if not self._in_flight:
                self._close_stream()
            self.sampling_seconds += time.perf_counter() - began
            self._recorder.flush()
        return [self._at_cap(cell, caps.get(cell[1].id, self.limit)) for cell in cells]

    def _at_cap(self, cell: Cell, cap: int) -> Record:
        """Cutting a longer rollout back makes a resumed search decide as the first one did."""
        record = self.run.records[_key(cell)]
        if record.tokens <= cap:
            return record
        cut = self._recorder.rollout(cell, self.run.read(record).token_ids[:cap], "length")
        return Record.of(self._recorder.graded(cut))

    def rollout(self, cell: Cell) -> Rollout:
        return self.run.read(self.run.records[_key(cell)])

    def _close_stream(self) -> None:
        if isinstance(self._stream, Generator):
            self._stream.close()
        self._stream = iter(())

    def close(self) -> None:
        self._close_stream()
        self.progress.close()
        self._recorder.close()
