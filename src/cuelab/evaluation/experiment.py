"""An experiment: one model on some tasks, under conditions that vary one baseline.

It settles everything that can be settled before weights load: the baseline, the problems that may
be scored, and the run's identity and folder. If that run exists, its stored template, stops, date
and ids are the ones used. `open` then gives the sampler.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cuelab.core.conditions import Condition, Template
from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.identity import Identity, identity_of
from cuelab.core.types import Problem
from cuelab.core.wording import counted
from cuelab.engines import Engine
from cuelab.engines.room import expect_tokens
from cuelab.evaluation.cells import CellMaker
from cuelab.evaluation.condition_files import describe
from cuelab.evaluation.prompts import Prompter, complete, is_instruct, spells_its_cue
from cuelab.evaluation.recorder import Recorder, RolloutGrader
from cuelab.evaluation.sampler import Sampler
from cuelab.evaluation.seen import training_history, without_seen
from cuelab.evaluation.settings import PROMPT_FIELDS, RunSettings
from cuelab.runs.run import Run, default_folder, folder_name, invocation
from cuelab.tasks import Task
from cuelab.tasks.templates import TEMPLATES, default_template, load_template, stopping_at_next_turn
from cuelab.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LAPTOP_LIMIT = 1024
_LEAST_ROOM = 16  # tokens that a prompt must leave free
_MEASURED = 256  # of the longest problems, whose prompts are tokenised to check the context


def task_digest(task: Task) -> str:
    return digest(sorted(problem.id for problem in task.problems))


def in_fixed_order(problems: Collection[Problem]) -> list[Problem]:
    """The order is by a hash, so any first part is a fixed random subset."""
    return sorted(problems, key=lambda problem: (problem.fingerprint, problem.id))


def _as_in_format_1(task: Task) -> Task:
    """Format 1 shows a problem's text alone, and names it by that text without its spacing."""
    problems: dict[str, Problem] = {}
    for problem in task.problems:
        name = Problem(problem.text).fingerprint
        problems.setdefault(name, replace(problem, history=(), hint="", stored_id=name))
    return replace(task, problems=tuple(problems.values()))


def tasks_for(run: Run | None, tasks: Sequence[Task]) -> list[Task]:
    """The tasks, with the problem ids that a stored run uses."""
    if run is not None and run.manifest.format == 1:
        return list(map(_as_in_format_1, tasks))
    return list(tasks)


def stored_run(out: Any) -> Run | None:
    if out is not None and Run.exists(Path(out).expanduser()):
        return Run(out)
    return None


class Experiment:
    """`tasks` are all that the run may sample from, and the first one names it.

    Args:
        gpu_limit: The default for the most tokens in a rollout, on an accelerator.
        inherited: The baseline of an earlier run, which the settings may change. By default it is
            the one that the model was trained under.
        seen: Fingerprints of problems to leave out, beside those that trained the model.
        identity: What the command adds to the run's identity, or replaces in it.
        suffix: For the default folder's name.
        date: The day that a chat template takes for today, in a new run.
        tokenizer: Writes the prompts, in place of the engine's.
    """

    def __init__(
        self,
        command: str,
        engine: Engine,
        tasks: Sequence[Task],
        settings: RunSettings,
        *,
        gpu_limit: int,
        inherited: Condition | None = None,
        seen: frozenset[str] = frozenset(),
        identity: Identity | None = None,
        suffix: str = "",
        date: str | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.command = command
        self.engine = engine
        self.info = engine.info
        self.settings = settings
        self.prompter = Prompter(tokenizer or engine.tokenizer)
        self._date = date
        self.history = training_history(self.info)
        self.notes = [note for task in tasks for note in task.notes]
        self.notes += self.info.notes
        if settings.prompt.join == "ids" and self.prompter.tokenizer.is_text:
            raise CuelabError("--join ids needs token ids, and this service takes only text.")
        self._seen = seen
        self._given_tasks = list(tasks)
        self._own_identity = identity or Identity({})

        usual = gpu_limit if self.info.accelerated else _LAPTOP_LIMIT
        context = self.info.context
        self.limit = settings.max_tokens or min(usual, max(context - 1024, context // 2))
        if inherited is None and self.history.condition is not None:
            inherited = self.history.condition.without_cue().without_controls()
            which = "the one" if settings.prompt == Condition() else "not the one"
            self.notes.append(f"The prompt is {which} that the model was trained under.")
        self._inherited = inherited
        if inherited is not None:
            self._seen |= frozenset(inherited.chosen_on)

        if settings.out is None:
            self.folder = self._default_folder(suffix)
        else:
            self.folder = Path(settings.out).expanduser()
        self._stored = stored_run(self.folder)
        self._settle(self._stored, keep_template=True)
        if self._stored is not None and self._stored.manifest.format == 1:
            self._check_format_1(self._stored)

    def _baseline(self, stored: Condition | None, *, keep_template: bool) -> Condition:
        """With `keep_template`, a stored template stands in for the default."""
        asked = self.settings.prompt
        tokenizer = self.prompter.tokenizer
        if self._inherited is not None and asked.template is None:
            asked = asked.over(self._inherited)
        elif self._inherited is not None:
            asked = asked.over(Condition(join=self._inherited.join))

        template = asked.template
        if isinstance(template, str):
            template = load_template(template)
        elif template is None and stored is not None and keep_template:
            template = stored.loaded_template
            template = replace(
                template, extraction=TEMPLATES.get(template.name, template).extraction
            )
        elif template is None:
            kind = self._given_tasks[0].kind
            template = default_template(kind, is_instruct=is_instruct(self.info, tokenizer))

        if self.settings.chat_settings and not template.chat:
            raise CuelabError("--chat-setting is for the chat template. Add --template chat.")
        template = stopping_at_next_turn(template, self.task.problems)

        date = self._date
        if stored is not None and template.text == stored.loaded_template.text:
            template = replace(template, stop=stored.loaded_template.stop)
            date = (stored.chat_settings or {}).get("date", date)
            if asked.examples is None and template.name == "few-shot":
                asked = replace(asked, examples=stored.examples)
        if date is not None:
            own = self.settings.chat_settings or {}
            settings = {**(asked.chat_settings or {}), "date": own.get("date", date)}
            asked = replace(asked, chat_settings=settings)
        baseline = replace(asked, template=self._read_as_asked(template), cue="", cue_ids=())
        baseline = complete(baseline, tokenizer, self._given_tasks[0].kind)
        if baseline.open_thinking and keep_template and stored and not stored.open_thinking:
            self.notes.append(
                "This run goes on as it began, with its cues before the model opens its thinking. "
                "To put them inside it, choose a new --out."
            )
            return replace(baseline, open_thinking=False)
        return baseline

    def _read_as_asked(self, template: Template) -> Template:
        if self.settings.answers is None:
            return template
        extraction = replace(template.extraction, lenient=self.settings.answers == "lenient")
        return replace(template, extraction=extraction)

    def _settle(self, stored: Run | None, *, keep_template: bool) -> None:
        """Set the tasks, the baseline and the identity, as they are if `stored` is the run."""
        self.tasks = tasks_for(stored, self._given_tasks)
        manifest = stored.manifest if stored else None
        baseline = self._baseline(
            manifest.baseline if manifest else None, keep_template=keep_template
        )
        known = manifest.conditions.values() if manifest else ()
        self._stored_ids = {condition.identity.digest: condition.id for condition in known}
        self.baseline = replace(baseline, name="no cue", id=self._id_of(baseline))
        prompt = baseline.identity
        if manifest and manifest.format == 1 and "chat_settings" in prompt.values:
            prompt = Identity(prompt.values | {"chat_settings": None}, prompt.defaults)
        self.identity = (
            identity_of(command=self.command, task=list(map(task_digest, self.tasks)))
            | self.info.identity
            | identity_of(RunSettings.take(vars(self.settings)), without=PROMPT_FIELDS)
            | prompt
            | identity_of(max_tokens=self.limit)
            | self._own_identity
        )
        # Format 1 draws every command's rollouts from the same streams.
        purpose = None if manifest and manifest.format == 1 else self.command
        self.maker = CellMaker(
            info=self.info,
            prompter=self.prompter,
            settings=self.settings,
            limit=self.limit,
            purpose=purpose,
        )

    def _default_folder(self, suffix: str) -> Path:
        """That of a run with these settings, though an older version named it. Else a new one."""
        parts = (self.command, Path(self.info.model).name, self._given_tasks[0].name)
        for folder in sorted(Path("runs").glob(f"{folder_name(parts)}-????????{suffix}")):
            if stored := stored_run(folder):
                self._settle(stored, keep_template=False)
                loses_turns = any(p.history or p.hint for p in self._given_tasks[0].problems)
                is_outdated = stored.manifest.format == 1 and loses_turns
                if not is_outdated and not self.identity.differences(stored.settings):
                    return folder
        self._settle(None, keep_template=False)
        return default_folder(parts, self.identity, suffix)

    def _check_format_1(self, stored: Run) -> None:
        """Its ids ignore spacing and earlier turns, so they do not tell when those have changed."""
        texts = {row["id"]: row["text"] for row in stored.stored_rows("problems")}
        for problem in self.task.problems:
            if texts.get(problem.id, problem.text) != problem.text:
                raise CuelabError(
                    f"{stored.path} was made with other spacing in {problem.text[:50]!r}. Choose a "
                    "new --out."
                )
        pairs = zip(self._given_tasks[0].problems, self.task.problems, strict=False)
        if any((given.history, given.hint) != (used.history, used.hint) for given, used in pairs):
            self.notes.append(
                "This run's prompts stay as it stored them, with no system message, earlier turns "
                "or list of labels. For those, choose a new --out."
            )

    @property
    def task(self) -> Task:
        return self.tasks[0]

    def _id_of(self, condition: Condition) -> str:
        content = condition.identity.digest
        return self._stored_ids.get(content, content[:12])

    def condition(self, given: Condition | None = None, **fields: Any) -> Condition:
        """The baseline with these changes, complete and with its id."""
        asked = replace(given or Condition(), **fields)
        if asked.chosen_on:
            self._seen |= frozenset(asked.chosen_on)
        if asked.cue_ids and not spells_its_cue(asked, self.prompter.tokenizer):
            asked = replace(asked, cue_ids=None)  # they are another tokenizer's
        if isinstance(asked.template, str):
            template = stopping_at_next_turn(load_template(asked.template), self.task.problems)
            asked = replace(asked, template=template)
        if isinstance(asked.template, Template):
            template = self._read_as_asked(asked.template)
            if (template.text, template.chat) == self._baseline_template():
                template = self.baseline.loaded_template
            asked = replace(asked, template=template)
        condition = asked.over(self.baseline)
        if asked.cue is None and asked.cue_ids:
            condition = replace(condition, cue=None)
        if asked.template is not None and asked.examples is None and not self.settings.example:
            condition = replace(condition, examples=None)  # those of few-shot go with the template
        condition = complete(condition, self.prompter.tokenizer, self.task.kind)
        if condition.ban:
            self.info.require_bans()
        name = condition.name or describe(condition, self.baseline)
        return replace(condition, name=name, id=self._id_of(condition))

    def _baseline_template(self) -> tuple[str, bool]:
        return self.baseline.loaded_template.text, self.baseline.loaded_template.chat

    def not_worked_through(self, task: Task, conditions: Sequence[Condition] = ()) -> list[Problem]:
        """The task's problems in their fixed order, without those that a prompt works through."""
        examples = [e for c in (self.baseline, *conditions) for e in c.loaded_examples]
        shown = frozenset(Problem(example.problem).fingerprint for example in examples)
        problems = without_seen(task.problems, shown)
        if left_out := len(task.problems) - len(problems):
            self.notes.append(
                f"Left out {counted(left_out, 'problem')} of {task.name} that the prompt works "
                "through."
            )
        return in_fixed_order(problems)

    def unseen(
        self, task: Task | None = None, conditions: Sequence[Condition] = ()
    ) -> list[Problem]:
        """Those of them that neither trained the model nor chose a condition."""
        task = task or self.task
        problems = self.not_worked_through(task, conditions)
        kept = without_seen(problems, self.history.problems | self._seen)
        if len(kept) < len(problems):
            which = (
                f"{counted(len(problems) - len(kept), 'problem')} that training or a search used"
            )
            if self.settings.include_seen:
                self.notes.append(f"This includes {which}, which flatters the result.")
            else:
                self.notes.append(f"Left out {which}.")
                problems = kept
        if not problems:
            raise CuelabError(
                f"No problem of {task.name} is left that training, a search or the prompt did not "
                "use. Give another --task, or --include-seen."
            )
        return problems

    def longest_prompt(
        self, problems: Sequence[Problem], conditions: Sequence[Condition]
    ) -> tuple[int, Problem]:
        """In tokens. Only the longest texts are tried, since tokenising a large task is slow."""

        def size(problem: Problem) -> int:
            texts = [problem.text, *(turn.content for turn in problem.history)]
            return sum(len(text.encode(errors="replace")) for text in texts)

        by_prompt: dict[str, Condition] = {}
        for condition in sorted(conditions, key=lambda condition: len(condition.cue_ids or ())):
            by_prompt[condition.prompt_digest] = condition
        lengths = [
            (len(self.prompter.ids(problem, condition)), problem)
            for problem in sorted(problems, key=size)[-_MEASURED:]
            for condition in by_prompt.values()
        ]
        return max(lengths, key=lambda pair: pair[0])

    def check_budget(self, condition: Condition) -> None:
        if (condition.think_budget or 0) >= self.limit:
            raise CuelabError(
                f"--think-budget {condition.think_budget} leaves no room to answer in "
                f"{self.limit:,} tokens. Raise --max-tokens."
            )

    def check_room(self, problems: Sequence[Problem], conditions: Sequence[Condition]) -> None:
        length, problem = self.longest_prompt(problems, conditions)
        expect_tokens(self.engine, min(length + self.limit, self.info.context))
        room = self.info.context - length
        if room < (self.settings.max_tokens or _LEAST_ROOM):
            fix = f"Lower --max-tokens to {room}." if room >= _LEAST_ROOM else "Shorten the prompt."
            raise CuelabError(
                f"The prompt for {problem.text[:50]!r} has {length:,} tokens, which leaves too "
                f"little of the model's {self.info.context:,}-token context. {fix}"
            )

    def _stored_conditions(self, run: Run) -> dict[str, Condition]:
        """Read as this call asks, which may differ from how they were read before."""
        conditions = {}
        for name, condition in run.manifest.conditions.items():
            template = self._read_as_asked(condition.loaded_template)
            if (template.text, template.chat) == self._baseline_template():
                template = replace(template, extraction=self.baseline.loaded_template.extraction)
            conditions[name] = replace(condition, template=template)
        return conditions

    @contextmanager
    def open(self, engine: Engine | None = None) -> Iterator[Sampler]:
        """`engine` samples in place of the experiment's own, which it wraps."""
        with Run.open(self.folder, self.identity) as run:
            conditions = self._stored_conditions(run)
            recorder = Recorder(run, RolloutGrader(self.prompter, self.tasks, conditions))
            with closing(Sampler(engine or self.engine, run, self.maker, recorder)) as sampler:
                extraction_changed = conditions != run.manifest.conditions
                recorder.bring_grades_up_to_date(extraction_changed=extraction_changed)
                run.update(
                    conditions=conditions,
                    baseline=replace(self.baseline, chosen_on=()),
                    tasks=[task.name for task in self.tasks],
                    task_revisions={t.name: t.revision for t in self.tasks if t.revision},
                    invocation=invocation() or run.manifest.invocation,
                )
                self._announce(run)
                yield sampler

    def _announce(self, run: Run) -> None:
        if run.records:
            log.info(
                "Storing in %s, which holds %s.", run.path, counted(len(run.records), "rollout")
            )
        else:
            log.info("Storing in %s.", run.path)
        template = self.baseline.loaded_template
        if ending := template.text[len(template.text.rstrip()) :]:
            log.warning(
                "The template %s ends in %r. The model sees that, and it changes how responses "
                "open.",
                template.name,
                ending,
            )
