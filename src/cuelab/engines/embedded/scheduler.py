"""Decides which tokens each step computes. It holds no tensors.

Jobs whose tokens have been the same so far form one *branch*, which is computed once. A branch
splits where its jobs part, whether their prompts differ or they sampled different tokens, and the
parts go on sharing its pages of the KV cache. Branches stay in depth-first order, so the rows that
share pages are neighbours in a batch.

Batching is continuous and prefill is chunked: every step decodes the running branches, and spends
a budget of prefill tokens on waiting ones. If the cache fills up, the latest branches are
preempted, and their tokens are computed again later.

With recurrent layers a branch also holds the *slot* of a state, which is shared at a split and
copied on write, like a last page. But a state holds only the end of a sequence. So a preempted
branch starts again from nothing, and to share its prefix it is merged with others that do.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

import numpy as np

from cuelab.engines.embedded.pages import PAGE, PagePool, pages_for
from cuelab.engines.embedded.spans import Batch

_FIRST_LENGTH_GUESS = 2048  # tokens to set aside for a rollout until some have finished
_LENGTH_MARGIN = 1.5  # from then on, this many times their mean length
_SPARE_STATES = 8  # slots that are kept for the prefixes at which waiting branches split off


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    """A sequence to compute. For each row of logits that it reads, its owner advances it."""

    tokens: list[int]
    read_from: int  # the next position whose logits the owner needs
    tokens_left: int  # the most that may still be added
    owner: Any
    done: bool = False
    initial_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.initial_length = len(self.tokens)

    def append(self, token: int) -> None:
        """Advance a job that is sampled. Its owner sets `done` when it ends."""
        self.tokens.append(token)
        self.read_from += 1
        self.tokens_left -= 1

    def mark_read(self) -> None:
        """Advance a job whose tokens are all given."""
        self.read_from += 1
        self.done = self.read_from == len(self.tokens)


Reader = tuple[int, Job]  # a row of a step's logits, and a job that reads it


@dataclass(slots=True, eq=False, kw_only=True)
class _Branch:
    """Jobs that start with the same tokens, and the pages that hold those tokens."""

    jobs: list[Job]
    pages: "array[int]"
    cached: int  # tokens that are in the pages
    common: int  # tokens that all the jobs have in common
    state: int | None = None  # the slot of its recurrent state after the cached tokens
    admitted: bool = False  # rows and memory are set aside for all its jobs
    scheduled: int = 0  # tokens that the current step computes


@dataclass(slots=True, kw_only=True)
class _Budget:
    """What is left to hand out in the step that is being planned."""

    rows: int
    pages: float
    prefill_tokens: int

    def schedule(self, branch: _Branch, pages_per_job: float) -> None:
        """Give a branch one token, and as much more of its prefill as the budget allows."""
        branch.scheduled = min(branch.common - branch.cached, 1 + self.prefill_tokens)
        self.prefill_tokens -= branch.scheduled - 1
        self.rows -= len(branch.jobs)
        self.pages -= pages_per_job * len(branch.jobs)


def states_for(rows: int) -> int:
    """The slots with which so many rows of a recurrent model can decode at once."""
    return rows + _SPARE_STATES


def _common_length(first: list[int], second: list[int], *, at_least: int = 0) -> int:
    """The length of the prefix that two sequences share."""
    shorter = min(len(first), len(second))
    for position in range(at_least, shorter):
        if first[position] != second[position]:
            return position
    return shorter


def _expected_pages(branch: _Branch, expected_length: float) -> float:
    """How many more pages one of a branch's jobs is likely to need."""
    job = branch.jobs[0]
    generated = len(job.tokens) - job.initial_length
    to_generate = min(job.tokens_left, max(expected_length - generated, PAGE))
    to_prefill = len(job.tokens) - branch.cached
    return (to_prefill + to_generate) / PAGE + 1


class Scheduler:
    """Plans the steps for a stream of jobs, in a KV cache of so many `pages`.

    About `max_rows` jobs decode at once, and a step prefills at most `max_prefill` more tokens.
    `states` is the number of slots for recurrent states, or 0 if the model has none.
    """

    def __init__(
        self, jobs: Iterator[Job], *, pages: int, max_rows: int, max_prefill: int, states: int = 0
    ) -> None:
        self.pool = PagePool(pages)
        self.states = PagePool(states)
        self._is_recurrent = states > 0
        self._has_restarted = False  # whether the last step made a branch start again
        self._incoming = jobs
        self._jobs_at_a_time = 4 * max_rows
        self._max_rows = max_rows
        if states:
            self._max_rows = min(max_rows, states - min(_SPARE_STATES, states // 4))
        self._max_prefill = max_prefill
        self._branches: list[_Branch] = []
        self._unfinished_jobs = 0
        self._finished_jobs = 0
        self._finished_tokens = 0  # generated by those jobs

    def step(self) -> tuple[Batch, list[Reader]] | None:
        """The next batch and the readers of its logits, or None when every job is done."""
        advanced: list[_Branch] = []
        for branch in self._branches:
            advanced += self._advance(branch)
        self._branches = advanced
        if self._has_restarted:
            self._merge_restarted()
        self._take_new_jobs()
        if not self._branches:
            return None
        self._schedule()
        return self._build_batch()

    def _take_new_jobs(self) -> None:
        """Jobs are taken many at a time, so that those with a common prefix meet in one branch."""
        if self._unfinished_jobs >= self._jobs_at_a_time // 2:
            return
        jobs = list(islice(self._incoming, self._jobs_at_a_time))
        if jobs:
            self._unfinished_jobs += len(jobs)
            self._branches += self._new_branches(jobs)

    def _new_branches(self, jobs: list[Job]) -> list[_Branch]:
        return self._split(_Branch(jobs=jobs, pages=array("q"), cached=0, common=0))

    def _merge_restarted(self) -> None:
        """Neighbours with nothing cached are sorted into branches afresh."""
        merged: list[_Branch] = []
        for is_empty, neighbours in groupby(self._branches, key=lambda branch: branch.cached == 0):
            if is_empty:
                merged += self._new_branches([job for branch in neighbours for job in branch.jobs])
            else:
                merged += neighbours
        self._branches = merged
        self._has_restarted = False

    def _advance(self, branch: _Branch) -> list[_Branch]:
        """What a branch becomes after the last step: itself, several branches, or none."""
        if not branch.scheduled:
            return [branch]
        branch.cached += branch.scheduled
        branch.scheduled = 0
        if len(branch.jobs) == 1 and not branch.jobs[0].done:  # by far the most common case
            branch.common = len(branch.jobs[0].tokens)
            return [branch]

        unfinished = []
        for job in branch.jobs:
            if job.done:
                self._unfinished_jobs -= 1
                self._finished_jobs += 1
                self._finished_tokens += len(job.tokens) - job.initial_length
            else:
                unfinished.append(job)
        branch.jobs = unfinished
        if branch.cached == branch.common:
            return self._split(branch)
        return [branch]

    def _split(self, branch: _Branch) -> list[_Branch]:
        """One branch for each different next token. They all hold the pages so far."""
        by_next_token: dict[int, list[Job]] = {}
        for job in branch.jobs:
            by_next_token.setdefault(job.tokens[branch.cached], []).append(job)

        parts = []
        for jobs in by_next_token.values():
            # What the first and the last in sorted order have in common, they all have.
            sequences = [job.tokens for job in jobs]
            common = _common_length(min(sequences), max(sequences), at_least=branch.cached + 1)
            part = _Branch(
                jobs=jobs,
                pages=branch.pages[:],
                cached=branch.cached,
                common=common,
                state=branch.state,
                admitted=branch.admitted,
            )
            parts.append(part)

        # The first part takes over the branch's own hold on the pages and the state.
        for _ in parts[1:]:
            self.pool.share(branch.pages)
            if branch.state is not None:
                self.states.share([branch.state])
        if not parts:
            self._release(branch)
        return parts

    def _release(self, branch: _Branch) -> None:
        """Give up all that a branch holds."""
        self.pool.release(branch.pages)
        if branch.state is not None:
            self.states.release([branch.state])
        branch.pages = array("q")
        branch.state = None
        branch.cached = 0
        branch.scheduled = 0
        branch.admitted = False

    def _schedule(self) -> None:
        """Schedule tokens for the admitted branches, and then for as many waiting ones as fit."""
        expected_length: float = _FIRST_LENGTH_GUESS
        if self._finished_jobs:
            expected_length = _LENGTH_MARGIN * self._finished_tokens / self._finished_jobs
        budget = _Budget(
            rows=self._max_rows, pages=self.pool.free, prefill_tokens=self._max_prefill
        )

        for branch in self._branches:
            if branch.admitted:
                budget.schedule(branch, _expected_pages(branch, expected_length))

        for index, branch in enumerate(self._branches):
            if branch.admitted:
                continue
            if budget.rows <= 0 or budget.prefill_tokens == 0:
                break
            if index > 0 and branch.common - branch.cached > PAGE and not self._is_recurrent:
                self._reuse_prefix(branch, neighbour=self._branches[index - 1])
            pages_per_job = _expected_pages(branch, expected_length)
            others_are_running = budget.rows < self._max_rows
            if pages_per_job > budget.pages and others_are_running:
                break
            budget.schedule(branch, pages_per_job)
            branch.admitted = budget.rows >= 0 and budget.pages >= 0

    def _reuse_prefix(self, branch: _Branch, *, neighbour: _Branch) -> None:
        """Share pages with a neighbour whose jobs arrived earlier, or were not preempted."""
        reusable = min(
            _common_length(branch.jobs[0].tokens, neighbour.jobs[0].tokens),
            neighbour.cached,
            branch.common - 1,  # the branch must have a token left to compute
            min(job.read_from for job in branch.jobs),  # the cache holds no logits
        )
        if reusable > branch.cached:
            pages = neighbour.pages[: pages_for(reusable)]
            self.pool.share(pages)
            self.pool.release(branch.pages)
            branch.pages = pages
            branch.cached = reusable

    def _preempt(self, victims: list[_Branch], *, pages_needed: int) -> None:
        """Take pages from the last victims first. They keep their tokens, to compute again."""
        # Releasing a shared page frees nothing at once, so that is tried only in a second round.
        for release_shared in (False, True):
            for victim in reversed(victims):
                if self.pool.free >= pages_needed:
                    return
                pages = victim.pages
                while pages and (release_shared or self.pool.ref_counts[pages[-1]] == 1):
                    self.pool.release([pages.pop()])
                    victim.cached = len(pages) * PAGE
                    victim.scheduled = 0
                    victim.admitted = False

    def _restart(self, victims: list[_Branch], *, room_for: _Branch) -> None:
        """Like `_preempt`, for branches with recurrent states, which keep all or nothing."""
        for release_shared in (False, True):
            for victim in reversed(victims):
                if self._fits(room_for):
                    return
                if victim.state is not None and (release_shared or self._owns_state(victim)):
                    self._release(victim)
                    self._has_restarted = True

    def _owns_state(self, branch: _Branch) -> bool:
        return branch.state is not None and self.states.ref_counts[branch.state] == 1

    def _needs_state(self, branch: _Branch) -> bool:
        return self._is_recurrent and not self._owns_state(branch)

    def _lacks_state(self, branch: _Branch) -> bool:
        return self._needs_state(branch) and not self.states.free

    def _fits(self, branch: _Branch) -> bool:
        return not self._lacks_state(branch) and self.pool.free >= self._pages_needed(branch)

    def _must_copy_last_page(self, branch: _Branch) -> bool:
        """Whether the branch would write into a page that others hold too."""
        is_partly_filled = branch.cached % PAGE > 0
        return is_partly_filled and self.pool.ref_counts[branch.pages[-1]] > 1

    def _pages_needed(self, branch: _Branch) -> int:
        needed = pages_for(branch.cached + branch.scheduled) - len(branch.pages)
        if self._must_copy_last_page(branch):
            needed += 1
        return needed

    def _make_room(self, index: int) -> bool:
        """Free what a branch's scheduled tokens need, and say whether there is enough."""
        branch = self._branches[index]
        if self._fits(branch):
            return True
        running = (other for other in self._branches if other.scheduled)
        if self._lacks_state(branch) and any(map(self._owns_state, running)):
            return False  # waiting for one of them to finish costs less than computing it again

        idle = [other for other in self._branches[:index] if not other.scheduled]
        victims = idle + self._branches[index + 1 :]
        if self._is_recurrent:
            self._restart(victims, room_for=branch)
        else:
            self._preempt(victims, pages_needed=self._pages_needed(branch))
        return self._fits(branch)

    def _allocate(
        self, branch: _Branch, *, copies: list[tuple[int, int]], state_copies: list[tuple[int, int]]
    ) -> None:
        """What is shared is copied on write, and the copies that this needs are listed."""
        if self._needs_state(branch):
            shared_state = branch.state
            branch.state = self.states.take()
            if shared_state is not None:
                self.states.release([shared_state])
                state_copies.append((shared_state, branch.state))

        if self._must_copy_last_page(branch):
            shared = branch.pages[-1]
            private = self.pool.take()
            self.pool.release([shared])
            branch.pages[-1] = private
            copies.append((shared, private))
        while len(branch.pages) * PAGE < branch.cached + branch.scheduled:
            branch.pages.append(self.pool.take())

    def _build_batch(self) -> tuple[Batch, list[Reader]]:
        tokens: list[int] = []
        positions: list[int] = []
        page_tables = array("q")
        table_starts: list[int] = []
        copies: list[tuple[int, int]] = []
        logit_rows: list[int] = []
        readers: list[Reader] = []
        runs: list[tuple[int, int, int]] = []
        state_copies: list[tuple[int, int]] = []
        ref_counts = self.pool.ref_counts

        for index, branch in enumerate(self._branches):
            if not branch.scheduled:
                continue
            start = branch.cached
            end = start + branch.scheduled
            has_room = end <= len(branch.pages) * PAGE and ref_counts[branch.pages[-1]] == 1
            if not has_room or self._needs_state(branch):
                if not self._make_room(index):
                    branch.scheduled = 0
                    continue
                self._allocate(branch, copies=copies, state_copies=state_copies)
            if branch.state is not None:
                runs.append((len(tokens), branch.scheduled, branch.state))

            first_read = min([job.read_from for job in branch.jobs])
            for position in range(max(start, first_read), end):
                for job in branch.jobs:
                    if job.read_from <= position:
                        readers.append((len(logit_rows), job))
                logit_rows.append(len(tokens) + position - start)
            tokens += branch.jobs[0].tokens[start:end]
            positions += range(start, end)
            table_starts += [len(page_tables)] * branch.scheduled
            page_tables += branch.pages
        assert tokens, "a sequence is longer than the cache"

        position_array = np.array(positions, np.int64)  # [T]
        start_array = np.array(table_starts, np.int64)  # [T]
        table_array = np.array(page_tables, np.int64)
        page_of_token = table_array[start_array + position_array // PAGE]  # [T]
        batch = Batch(
            tokens=np.array(tokens, np.int64),
            positions=position_array,
            page_tables=table_array,
            table_starts=start_array,
            slots=page_of_token * PAGE + position_array % PAGE,
            copies=copies,
            logit_rows=logit_rows,
            runs=np.array(runs, np.int64).reshape(-1, 3),
            state_copies=state_copies,
        )
        return batch, readers
