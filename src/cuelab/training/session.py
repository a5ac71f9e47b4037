"""Check a training job, open its run, and load what it needs."""

import gc
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cuelab.core.errors import CuelabError
from cuelab.core.types import Problem
from cuelab.engines.load import load_engine
from cuelab.engines.source import find_model
from cuelab.engines.vllm import VllmEngine
from cuelab.evaluation.options import Options
from cuelab.evaluation.setup import Setup
from cuelab.grading.maths.grader import MathsGrader
from cuelab.runs import Run
from cuelab.tasks import Task
from cuelab.training import memory
from cuelab.training.actor import Actor, EmbeddedActor, VllmActor
from cuelab.training.curriculum import Order, Prompts, held_out, longest_prompt, split
from cuelab.training.datasets import SftDataset
from cuelab.training.distributed import Distributed
from cuelab.training.grpo import Grpo
from cuelab.training.loop import Method, run_steps, steps_done
from cuelab.training.policy import Policy, load_policy
from cuelab.training.recipe import Recipe
from cuelab.training.supervised import Supervised

log = logging.getLogger(__name__)

_STEPS = 50


class Session:
    """GRPO on `task`, or supervised training on `lessons`, with `task` only to test on."""

    def __init__(
        self,
        model: str,
        task: Task | None,
        lessons: SftDataset | None,
        recipe: Recipe,
        engine_options: Mapping[str, Any],
    ) -> None:
        self._options, self._recipe, self._lessons = engine_options, recipe, lessons
        if "://" in str(engine_options.get("engine")):
            raise CuelabError("A server cannot follow the weights. Use --engine embedded or vllm.")
        self.distributed = Distributed(engine_options.get("device", "auto"), recipe.log_with)
        engine = load_engine(model, **engine_options)
        self._uses_vllm = isinstance(engine, VllmEngine)
        source = find_model(model, engine_options.get("adapter"), engine_options.get("revision"))
        self._source = replace(source, info=engine.info)
        if engine.info.dtype == "float16":
            raise CuelabError("Training in float16 overflows. Use --dtype bfloat16 or float32.")
        self._dtype: torch.dtype = getattr(torch, engine.info.dtype)

        usual = 256 if self.distributed.device.type == "cpu" else 1024
        cap = recipe.max_tokens or min(usual, engine.info.context // 2)
        options = Options(**recipe.prompt_options(max_tokens=recipe.max_tokens if lessons else cap))
        if lessons:
            problems = tuple(lessons.problems) or (Problem("text"),)
            trained = Task(
                name=Path(lessons.name).stem,
                problems=problems,
                grader=task.grader if task else MathsGrader(),
            )
            self.test = held_out(task, recipe.test_problems, problems) if task else []
        else:
            assert task
            rest, self.test = split(Setup(engine, [task], options, cap), task, recipe.test_problems)
            trained = replace(task, problems=tuple(rest))
        self.setup, self.cap = Setup(engine, [trained], options, cap), cap
        self.prompts = Prompts(self.setup.prompter, recipe)
        self.total = recipe.steps or (
            math.ceil(len(lessons) / recipe.problems) if lessons else _STEPS
        )
        self.notes = [
            note
            for condition in self.prompts.conditions()
            for note in self.setup.prompter.cautions(trained.problems[0], condition.cue)
        ]
        prompt = longest_prompt(self.prompts, trained.problems)
        if not lessons:
            longest = max(trained.problems, key=lambda problem: len(problem.text))
            self.setup.check_room([longest], self.prompts.conditions())
        self.memory = memory.estimate(
            self._source, recipe, self._dtype, self.distributed, prompt, cap, samples=not lessons
        )

    @contextmanager
    def open(self) -> Iterator[Run | None]:
        """The run, for the leader."""
        if not self.distributed.is_main_process:
            yield None
            return
        own = self._recipe.identity() | ({"steps": self.total} if self._recipe.decay else {})
        if self._lessons:
            own["lessons"] = self._lessons.fingerprint
        problems = () if self._lessons else self.setup.tasks[0].problems
        with self.setup.open("train", problems, **own) as sampler:
            if not self._lessons:
                sampler.register(self.prompts.conditions())
                sampler.run.update(followed=self.test[0].text if self.test else None)
            yield sampler.run

    def _method(self, folder: Path) -> Method:
        recipe, distributed, source = self._recipe, self.distributed, self._source
        model = load_policy(source, recipe, self._dtype, distributed.device)
        if lessons := self._lessons:
            info, end = source.info, source.tokenizer.backend.eos_token_id
            items = partial(
                lessons.items,
                prompter=self.setup.prompter,
                end=info.end_ids[0] if end is None else end,
                limit=recipe.max_tokens or info.context,
                context=info.context,
            )
            policy = Policy(model, recipe, self._dtype, distributed, self.total)
            return Supervised(
                items, Order(len(lessons), recipe.seed), recipe.problems, policy, distributed
            )
        actor: Actor
        if self._uses_vllm:
            actor = VllmActor(
                model,
                source,
                source.info.dtype,
                distributed,
                self._options.get("engine_args") or {},
            )
        else:
            actor = EmbeddedActor(
                model, source, self._dtype, distributed, self._options.get("memory")
            )
        policy = Policy(model, recipe, self._dtype, distributed, self.total)
        return Grpo(
            self.setup,
            recipe,
            self.prompts,
            policy,
            actor,
            distributed,
            folder,
            next(iter(self.test), None),
        )

    def train(self, run: Run | None) -> Path:
        folder: Path = self.distributed.broadcast(run and run.path)
        if steps_done(folder, self.total) < self.total:
            log.info("%s", self.memory)
            tokenizer = self._source.tokenizer.backend
            run_steps(
                self._method(folder),
                self.distributed,
                self._recipe,
                folder,
                run,
                self.total,
                tokenizer,
            )
            gc.collect()
            torch.cuda.empty_cache()
        return folder
