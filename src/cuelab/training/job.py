"""A training job: check it, open its run, and load what it needs."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from cuelab.core.errors import CuelabError
from cuelab.core.identity import Identity, identity_of
from cuelab.core.types import Problem
from cuelab.engines.load import EngineSettings, engine_kind, open_model
from cuelab.engines.source import find_model
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.seen import without_seen
from cuelab.grading.maths.grader import MathsGrader
from cuelab.runs import Run
from cuelab.tasks import Task
from cuelab.training import memory
from cuelab.training.actor import Actor, EmbeddedActor, VllmActor
from cuelab.training.curriculum import ConditionMix, held_out, split
from cuelab.training.datasets import SftDataset
from cuelab.training.distributed import Distributed
from cuelab.training.grpo import Grpo
from cuelab.training.loop import Method, run_steps, steps_done
from cuelab.training.policy import Policy, load_policy
from cuelab.training.recipe import TrainSettings
from cuelab.training.supervised import Supervised

log = logging.getLogger(__name__)

_STEPS = 50


class TrainingJob:
    """GRPO on `task`, or supervised training on a `dataset`, with `task` only to test on."""

    def __init__(
        self,
        *,
        model: str,
        task: Task | None,
        dataset: SftDataset | None,
        recipe: TrainSettings,
        engine_settings: EngineSettings,
    ) -> None:
        self._kind = engine_kind(engine_settings)
        if self._kind == "server":
            raise CuelabError("A server cannot follow the weights. Use --engine embedded or vllm.")
        self._engine_settings = engine_settings
        self._recipe = recipe
        self._dataset = dataset
        self.distributed = Distributed(engine_settings.device, recipe.log_with)
        self._engine = open_model(model, engine_settings)
        info = self._engine.info
        adapter = str(engine_settings.adapter) if engine_settings.adapter else None
        self._source = replace(find_model(model, adapter, engine_settings.revision), info=info)
        if info.dtype == "float16":
            raise CuelabError("Training in float16 overflows. Use --dtype bfloat16 or float32.")
        self._dtype: torch.dtype = getattr(torch, info.dtype)

        usual = 256 if self.distributed.device.type == "cpu" else 1024
        self.cap = recipe.max_tokens or min(usual, info.context // 2)
        if dataset:
            self.total = recipe.steps or math.ceil(len(dataset) / recipe.problems)
            self._plan_supervised(dataset, task)
        else:
            assert task
            self.total = recipe.steps or _STEPS
            self._plan_grpo(task)
        self.mix = ConditionMix(self.experiment, recipe)
        self._check()

    def _experiment(
        self, task: Task, settings: TrainSettings, identity: Identity | None
    ) -> Experiment:
        return Experiment(
            "train", self._engine, [task], settings, gpu_limit=self.cap, identity=identity
        )

    def _identity(self) -> Identity:
        identity = self._recipe.training_identity()
        if self._recipe.decay:
            identity |= identity_of(steps=self.total)
        return identity

    def _plan_grpo(self, task: Task) -> None:
        settings = replace(self._recipe, max_tokens=self.cap)
        whole = self._experiment(task, settings, None)
        given = ConditionMix(whole, self._recipe).given
        train, test = split(whole, task, given, self._recipe.test_problems)
        identity = self._identity()
        if given:
            identity |= identity_of(conditions=[condition.identity.digest for condition in given])
        self.experiment = self._experiment(replace(task, problems=tuple(train)), settings, identity)
        self.experiment.notes = whole.notes
        self.test = self._untrained(test, frozenset())

    def _plan_supervised(self, dataset: SftDataset, task: Task | None) -> None:
        problems = tuple(dataset.problems) or (Problem("text"),)
        grader = task.grader if task else MathsGrader()
        identity = self._identity() | identity_of(lessons=dataset.fingerprint)
        trained = Task(Path(dataset.name).stem, problems, grader)
        self.experiment = self._experiment(trained, self._recipe, identity)
        self.test = []
        if task:
            in_traces = frozenset().union(*map(dataset.fingerprints, range(len(dataset))))
            self.test = self._untrained(held_out(task, self._recipe.test_problems), in_traces)

    def _untrained(self, test: list[Problem], seen: frozenset[str]) -> list[Problem]:
        """Without those that an earlier stage, or this one's traces, hold."""
        kept = without_seen(test, seen | self.experiment.history.problems)
        if len(kept) < len(test):
            self.experiment.notes.append(
                f"{len(test) - len(kept)} of the {len(test)} held-out problems are not scored, "
                "because the model is trained on them."
            )
        return kept

    def _check(self) -> None:
        experiment = self.experiment
        conditions = self.mix.all()
        problems = experiment.task.problems
        for condition in conditions:
            experiment.notes += experiment.prompter.cautions(problems[0], condition)
            if (condition.temperature, condition.top_p) != (None, None):
                raise CuelabError(
                    "In training, a condition cannot set its own temperature or top-p."
                )
        if not self._dataset:
            experiment.check_room(problems, conditions)
        prompt, _ = experiment.longest_prompt(problems, conditions)
        self.memory = memory.estimate(
            self._source,
            self._recipe,
            self._dtype,
            self.distributed,
            prompt,
            self.cap,
            samples=not self._dataset,
        )
        steps_done(experiment.folder, self.total)  # a run that has gone further is refused

    @contextmanager
    def open(self) -> Iterator[Run | None]:
        """The run, in the main process."""
        if not self.distributed.is_main_process:
            yield None
            return
        with self.experiment.open() as sampler:
            if not self._dataset:
                sampler.register(self.experiment.task.problems, self.mix.all())
                sampler.run.update(followed=self.test[0].text if self.test else None)
            yield sampler.run

    def _actor(self, model: object) -> Actor:
        settings = self._engine_settings
        source = self._source
        if self._kind == "vllm":
            arguments = settings.engine_args or {}
            return VllmActor(model, source, source.info.dtype, self.distributed, arguments)
        return EmbeddedActor(model, source, self._dtype, self.distributed, settings.memory)

    def _method(self, folder: Path) -> Method:
        recipe = self._recipe
        model = load_policy(self._source, recipe, self._dtype, self.distributed.device)
        if self._dataset:
            return Supervised(
                dataset=self._dataset,
                experiment=self.experiment,
                recipe=recipe,
                mix=self.mix,
                policy=Policy(model, recipe, self._dtype, self.distributed, self.total),
                distributed=self.distributed,
            )
        actor = self._actor(model)  # before the policy shards the model
        return Grpo(
            experiment=self.experiment,
            recipe=recipe,
            mix=self.mix,
            policy=Policy(model, recipe, self._dtype, self.distributed, self.total),
            actor=actor,
            distributed=self.distributed,
            folder=folder,
            followed=next(iter(self.test), None),
        )

    def train(self, run: Run | None) -> Path:
        """Take the steps that are still to take, and return the run's folder."""
        folder: Path = self.distributed.broadcast(run and run.path)
        if steps_done(folder, self.total) < self.total:
            log.info("%s", self.memory)
            run_steps(
                self._method(folder),
                distributed=self.distributed,
                recipe=self._recipe,
                folder=folder,
                run=run,
                total=self.total,
                tokenizer=self._source.tokenizer.backend,
            )
            gc.collect()
            torch.cuda.empty_cache()
        return folder
