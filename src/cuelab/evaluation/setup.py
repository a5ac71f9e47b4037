"""Check a job before any weights load, and open its run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Problem
from cuelab.core.wording import counted
from cuelab.engines import Engine
from cuelab.engines.stops import Stops
from cuelab.evaluation.conditions import Condition, Prompter
from cuelab.evaluation.options import Options
from cuelab.evaluation.recorder import Recorder
from cuelab.evaluation.sampler import Sampler
from cuelab.runs.run import Run, default_folder, invocation
from cuelab.tasks.task import Task
from cuelab.tasks.templates import Template

log = logging.getLogger(__name__)

_LAPTOP_LIMIT = 1024
_LEAST_ROOM = 16  # tokens that a prompt must leave free


def _fingerprint(task: Task) -> str:
    return digest(sorted(problem.id for problem in task.problems))


class Setup:
    """`tasks` are all that the run may sample from; the first one names it."""

    def __init__(
        self,
        engine: Engine,
        tasks: list[Task],
        options: Options,
        published_limit: int,
        inherited: Template | None = None,
    ) -> None:
        self.engine, self.tasks, self.options, self.info = engine, tasks, options, engine.info
        self.template = options.load_template(tasks[0].kind, inherited)
        self.prompter = Prompter(engine.tokenizer, self.template, options.join or "ids")
        usual = published_limit if self.info.accelerated else _LAPTOP_LIMIT
        context = self.info.context
        self.limit = options.max_tokens or min(usual, max(context - 1024, context // 2))

    def unseen(self, task: Task) -> list[Problem]:
        """A task's problems, without those that the prompt works through.

        They are in order of id. That is a hash, so any first part is a fixed random subset.
        """
        shown = {Problem(example.problem).id for example in self.template.examples}
        problems = [problem for problem in task.problems if problem.id not in shown]
        if left_out := len(task.problems) - len(problems):
            log.warning(
                "Left out %s of %s that the prompt works through.",
                counted(left_out, "problem"),
                task.name,
            )
        return sorted(problems, key=lambda problem: problem.id)

    def check_room(self, problems: Sequence[Problem], conditions: Sequence[Condition]) -> None:
        cue = max((condition.cue for condition in conditions), key=lambda c: len(c.token_ids))
        length, longest = max((len(self.prompter.ids(p, cue)), p.text) for p in problems)
        room = self.info.context - length
        if room < (self.options.max_tokens or _LEAST_ROOM):
            fix = f"Lower --max-tokens to {room}." if room >= _LEAST_ROOM else "Shorten the prompt."
            raise CuelabError(
                f"The prompt for {longest[:50]!r} has {length:,} tokens, which leaves too little "
                f"of the model's {self.info.context:,}-token context. {fix}"
            )

    def settings(self, command: str) -> dict[str, Any]:
        """What must stay the same for rollouts to belong in one run."""
        info, template = self.info, self.template
        sampling = asdict(self.options.sampling(template.stop))
        return {
            "command": command,
            **{n: getattr(info, n) for n in ("model", "revision", "adapter", "engine", "dtype")},
            "task": [_fingerprint(task) for task in self.tasks],
            "template": {"text": template.text, "chat": template.chat},
            "examples": [asdict(example) for example in template.examples],
            "system": template.system,
            "join": self.prompter.join,
            "max_tokens": self.limit,
            **sampling,
            "end_ids": info.end_ids,
            "seed": self.options.seed,
        }

    def _folder(self, settings: dict[str, Any], suffix: str) -> Path:
        if self.options.out is not None:
            return Path(self.options.out).expanduser()
        parts = settings["command"], Path(self.info.model).name, self.tasks[0].name
        return default_folder(parts, settings, suffix)

    @contextmanager
    def open(
        self, command: str, problems: Sequence[Problem], suffix: str = "", /, **own: Any
    ) -> Iterator[Sampler]:
        """`own` are settings of the command's, which join or replace the usual ones."""
        settings = self.settings(command) | own
        sampling = self.options.sampling(self.template.stop)
        with Run.open(self._folder(settings, suffix), settings) as run:
            stops = Stops(self.engine.tokenizer, self.info.end_ids, sampling)
            recorder = Recorder(run, self.prompter, stops, self.tasks)
            with closing(Sampler(self.engine, run, self.prompter, sampling, recorder)) as sampler:
                self._grade_alike(run, recorder)
                run.clear_result()
                known = {row["id"]: row for row in run.table("problems")}
                known |= {p.id: {"id": p.id, **asdict(p)} for p in problems}
                run.write_table("problems", known.values())
                run.update(
                    tasks=[task.name for task in self.tasks],
                    template={"name": self.template.name, "reading": asdict(self.template.reading)},
                    invocation=invocation(),
                )
                stored = (
                    f", which holds {counted(len(run.records), 'rollout')}" if run.records else ""
                )
                log.info("Storing in %s%s.", run.path, stored)
                if ending := self.template.text[len(self.template.text.rstrip()) :]:
                    log.warning(
                        "The template %s ends in %r. The model sees that, and it changes how "
                        "responses open.",
                        self.template.name,
                        ending,
                    )
                yield sampler

    def _grade_alike(self, run: Run, recorder: Recorder) -> None:
        """A changed grader or reference answer calls for new grades, but no new rollouts."""
        golds = [sorted((p.id, p.answer) for p in task.problems) for task in self.tasks]
        grading = digest(
            [t.grader.identity for t in self.tasks], asdict(self.template.reading), golds
        )
        if run.records and run.manifest.get("grading") != grading:
            log.info("The grading has changed: grading the stored rollouts again.")
            run.update(grading=None)  # until both files are done
            run.regrade(recorder.graded)
        run.update(grading=grading)
