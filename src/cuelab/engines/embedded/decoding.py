"""The state of one call to `sample`: requests become jobs, and jobs grow into completions.

A runner only computes logits. The decoder draws a token from them for each job, and applies the
stopping rules, so both runners sample in exactly the same way.
"""

import torch

from cuelab.core.stats import Array
from cuelab.core.types import Completion, Finish, Request, Sampling
from cuelab.engines.embedded.draw import draw
from cuelab.engines.embedded.masks import NOTHING, mask_rows
from cuelab.engines.embedded.paged import Step
from cuelab.engines.embedded.scheduler import Job, Reader
from cuelab.engines.protocol import EngineInfo
from cuelab.engines.stops import Stops
from cuelab.text.tokenizer import Tokenizer


@torch.inference_mode()
def _masked_steps(step: Step, masks: dict[Job, Array]) -> list[Step]:
    """The step's readers, each with logits in which its own mask is applied.

    Rows are masked in place. Jobs with the same tokens share a row, though, and those whose mask
    differs from their row's first job read a copy of it, in a second step.
    """
    row_masks: dict[int, Array] = {}
    readers: list[Reader] = []
    copied_rows: list[int] = []
    copy_masks: dict[int, Array] = {}
    copy_readers: list[Reader] = []
    for row, job in step.readers:
        mask = masks.get(job, NOTHING)
        if row_masks.setdefault(row, mask) is mask:
            readers.append((row, job))
        else:
            copy_masks[len(copied_rows)] = mask
            copy_readers.append((len(copied_rows), job))
            copied_rows.append(row)

    steps = [Step(step.logits, readers)]
    if copied_rows:
        copies = step.logits[copied_rows]
        mask_rows(copies, copy_masks)
        steps.append(Step(copies, copy_readers))
    mask_rows(step.logits, row_masks)
    return steps


class Decoder:
    """Adds sampled tokens to jobs. The `owner` of each of its jobs is a `Request`."""

    def __init__(self, *, tokenizer: Tokenizer, info: EngineInfo, sampling: Sampling) -> None:
        self._info = info
        self._sampling = sampling
        self._stops = Stops(tokenizer, info.end_ids, sampling)
        self._finishes: dict[Job, Finish] = {}
        self._logprobs: dict[Job, list[float]] = {}
        self._ban_states: dict[Job, str] = {}

    def job_for(self, request: Request) -> Job:
        self._info.check(request)
        tokens = [*request.prompt, *request.resumed]
        job = Job(
            tokens=tokens,
            read_from=len(tokens) - 1,
            tokens_left=request.max_tokens - len(request.resumed),
            owner=request,
        )
        if request.ban is not None:
            self._ban_states[job] = request.ban.start(request.prompt, request.resumed)
        return job

    def add_tokens(self, step: Step) -> None:
        """Draw the next token of every job that reads this step, and see whether it ends there."""
        states = self._ban_states
        banned = [job for _, job in step.readers if job in states]
        if not banned:
            self._draw_tokens(step)
            return
        masks = {job: job.owner.ban.masked(states[job]) for job in banned}
        for masked_step in _masked_steps(step, masks):
            self._draw_tokens(masked_step)
        for job in banned:
            states[job] = job.owner.ban.after(states[job], job.tokens[-1])

    def _draw_tokens(self, step: Step) -> None:
        rows, jobs = zip(*step.readers, strict=True)
        tokens = draw(
            step.logits,
            rows=rows,
            seeds=[job.owner.seed for job in jobs],
            positions=[job.owner.max_tokens - job.tokens_left for job in jobs],
            sampling=self._sampling,
        )
        if any(job.owner.logprobs for job in jobs):
            tempered = step.logits.float() / (self._sampling.temperature or 1)  # [B, V]
            logprobs = tempered.log_softmax(-1)[list(rows), tokens].tolist()
            for job, logprob in zip(jobs, logprobs, strict=True):
                if job.owner.logprobs:
                    self._logprobs.setdefault(job, []).append(logprob)

        for job, token in zip(jobs, tokens, strict=True):
            job.append(token)
            request = job.owner
            finish = self._stops.finish(job.tokens, len(request.prompt), request.max_tokens)
            if finish:
                job.done = True
                self._finishes[job] = finish

    def finished_jobs(self) -> list[Job]:
        """The jobs that have ended, and whose completions have not been taken yet."""
        return list(self._finishes)

    def take_completion(self, job: Job) -> Completion:
        request = job.owner
        self._ban_states.pop(job, None)
        return Completion(
            request=request,
            token_ids=tuple(job.tokens[len(request.prompt) :]),
            finish=self._finishes.pop(job),
            logprobs=tuple(self._logprobs.pop(job, ())),
        )
