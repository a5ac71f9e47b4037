"""A training job: check it, open its run, and load what it needs."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from cuelab.core.errors import CuelabError
from cuelab.core.identity import Identity, identity_of
from cuelab.core.types import Problem
from cuelab.engines.load import EngineSettings, engine_kind, open_model, release_models
from cuelab.engines.memory import available_bytes, model_without_weights
from cuelab.engines.source import find_model
from cuelab.engines.vllm import gpus_per_model
from cuelab.evaluation.condition_files import load_conditions
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.seen import without_seen
from cuelab.grading.maths.grader import MathsGrader
from cuelab.runs import Run
from cuelab.tasks import Task
from cuelab.training import memory
from cuelab.training.actor import Actor, EmbeddedActor, VllmActor, require_own_samplers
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
        chosen_on = (name for c in load_conditions(self._recipe.conditions) for name in c.chosen_on)
        kept = without_seen(test, seen.union(chosen_on) | self.experiment.history.problems)
        if len(kept) < len(test):
            self.experiment.notes.append(
                f"{len(test) - len(kept)} of the {len(test)} held-out problems are not scored, "
                "because the model is trained on them, or its condition was chosen on them."
            )
        return kept

    def _check(self) -> None:
        experiment = self.experiment
        conditions = self.mix.all()
        problems = experiment.task.problems
        for condition in conditions:
            experiment.notes += experiment.prompter.cautions(problems[0], condition)
            if self._dataset and condition.has_controls:
                raise CuelabError(
                    "--ban, --think-budget and --think-longer are for GRPO. With --sft or --corpus "
                    "nothing is sampled."
                )
            experiment.check_budget(condition)
            if (condition.temperature, condition.top_p) != (None, None):
                raise CuelabError(
                    "In training, a condition cannot set its own temperature or top-p."
                )
        if not self._dataset:
            experiment.check_room(problems, conditions)
        prompt, _ = experiment.longest_prompt(problems, conditions)
        self._longest = prompt + self.cap
        self._plan_memory(prompt)

    def _plan_memory(self, prompt: int) -> None:
        distributed = self.distributed
        arguments = self._engine_settings.engine_args or {}
        sampler = None if self._dataset else self._kind
        if sampler == "vllm":
            require_own_samplers(arguments, distributed)
        work = memory.Workload.of(
            model_without_weights(self._source),
            dtype=self._dtype,
            device=distributed.device,
            prompt=prompt,
            response=self.cap,
            sampler=sampler,
            shards=distributed.size if distributed.sharded else 1,
            vllm_gpus=gpus_per_model(arguments),
        )
        release_models()
        # All the processes follow one plan, which must fit the fullest device.
        available = min(distributed.gather([available_bytes(distributed.device)]))
        self.memory = memory.plan_training(work, self._recipe, available)
        # A run that has gone further is refused here, and one that is finished needs no memory.
        if steps_done(self.experiment.folder, self.total) < self.total:
            memory.require_fit(self._source.name, work, self._recipe, self.memory)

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
            return VllmActor(
                model,
                source,
                self.distributed,
                arguments,
                tokens=self._longest,
                gpu_bytes=self.memory.for_vllm,
            )
        return EmbeddedActor(model, source, self._dtype, self.distributed, settings.memory)

    @contextmanager
    def _method(self, folder: Path) -> Iterator[Method]:
        recipe = replace(
            self._recipe,
            batch_tokens=self.memory.batch_tokens,
            gradient_checkpointing=self.memory.checkpointing,
        )
        model = load_policy(self._source, recipe, self._dtype, self.distributed.device)
        if self._dataset:
            yield Supervised(
                dataset=self._dataset,
                experiment=self.experiment,
                recipe=recipe,
                mix=self.mix,
                policy=Policy(model, recipe, self._dtype, self.distributed, self.total),
                distributed=self.distributed,
            )
            return
        with closing(self._actor(model)) as actor:  # before the policy shards the model
            yield Grpo(
                experiment=self.experiment,
                recipe=recipe,
                mix=self.mix,
                policy=Policy(model, recipe, self._dtype, self.distributed, self.total),
                actor=actor,
                distributed=self.distributed,
                folder=folder,
                followed=next(iter(self.test), None),
            )

    def _take_steps(self, folder: Path, run: Run | None) -> None:
        with self._method(folder) as method:
            run_steps(
                method,
                distributed=self.distributed,
                recipe=self._recipe,
                folder=folder,
                run=run,
                total=self.total,
                tokenizer=self._source.tokenizer.backend,
            )

    def train(self, run: Run | None) -> Path:
        """Take the steps that are still to take, and return the run's folder."""
        folder: Path = self.distributed.broadcast(run and run.path)
        if steps_done(folder, self.total) < self.total:
            log.info("%s", self.memory)
            self._take_steps(folder, run)
            gc.collect()
            torch.cuda.empty_cache()
        return folder
