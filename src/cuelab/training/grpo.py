"""A GRPO step: sample, score, update."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cuelab.core.hashing import seed_of
from cuelab.core.types import Completion, Grade, Problem, Request, Rollout
from cuelab.engines.stops import Stops
from cuelab.evaluation.conditions import Condition
from cuelab.evaluation.recorder import Examiner
from cuelab.evaluation.setup import Setup
from cuelab.grading.grader import THREADS
from cuelab.training import update
from cuelab.training.actor import Actor
from cuelab.training.curriculum import Order, Prompts
from cuelab.training.distributed import Distributed
from cuelab.training.measures import text_measures
from cuelab.training.packing import Item
from cuelab.training.policy import Policy
from cuelab.training.recipe import Recipe
from cuelab.training.reward import reward_for

Slot = tuple[int, Problem, Condition]  # numbered through the whole run


@dataclass
class Grpo:
    setup: Setup
    recipe: Recipe
    prompts: Prompts
    policy: Policy
    actor: Actor
    distributed: Distributed
    run: Path
    followed: Problem | None  # held out, and answered once at every step

    def __post_init__(self) -> None:
        self._problems = self.setup.tasks[0].problems
        self._order = Order(len(self._problems), self.recipe.seed)
        self._sampling = self.recipe.sampling(self.setup.template.stop)
        stops = Stops(self.setup.engine.tokenizer, self.setup.info.end_ids, self._sampling)
        task = self.setup.tasks[0]
        known = (*task.problems, *filter(None, [self.followed]))
        self._examiner = Examiner(self.setup.prompter, stops, [replace(task, problems=known)])

    def _sample(self, slots: list[Slot]) -> list[Completion]:
        size, requests = self.recipe.rollouts, []
        for number, problem, condition in slots:
            prompt = self.prompts.ids(problem, condition)
            most = min(self.setup.limit, self.setup.info.context - len(prompt))
            for sample in range(number * size, (number + 1) * size):
                seed = seed_of(self.recipe.seed, problem.id, condition.id, sample)
                requests.append(Request(prompt, seed, most, (), (problem, condition, sample), True))
        if self.followed and self.distributed.is_main_process:
            condition = self.prompts.conditions()[0]
            prompt = self.prompts.ids(self.followed, condition)
            most, cell = (
                min(self.setup.limit, self.setup.info.context - len(prompt)),
                (self.followed, condition, -1),
            )
            requests.append(Request(prompt, seed_of(self.recipe.seed, "followed"), most, tag=cell))
        done = self.actor.engine.sample(requests, self._sampling)
        return sorted(done, key=lambda completion: completion.request.tag[2])

    def _score(self, completions: list[Completion], step: int) -> list[Rollout]:
        recipe, examiner = self.recipe, self._examiner

        def score(completion: Completion) -> Rollout:
            rollout = examiner.rollout(
                completion.request.tag, completion.token_ids, completion.finish
            )
            grade = counted = examiner.grade(rollout)
            if rollout.finish == "length":
                ended = recipe.cut_off == "grade"
                counted = (
                    examiner.grade(replace(rollout, finish="stop"))
                    if ended
                    else Grade(answer=None, score=0.0)
                )
            reward = reward_for(counted, recipe.wrong_reward)
            if recipe.reward == "random":
                reward = float(
                    random.Random(seed_of(completion.request.seed, "reward")).random() < 0.5
                )
            return replace(examiner.graded(rollout, grade), checkpoint=step, reward=reward)

        if not self.setup.tasks[0].grader.waits:
            return list(map(score, completions))
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(score, completions))

    def _watch(self, slots: list[Slot]) -> dict[str, float]:
        prompts = [self.prompts.prompter(condition).ids(problem) for _, problem, condition in slots]
        if not (
            cues := [cue for cue in dict.fromkeys([*self.recipe.cue, *self.recipe.watch]) if cue]
        ):
            return {}
        ids = [self.prompts.primed.condition(cue).cue.token_ids for cue in cues]
        logprobs = self.policy.logprobs([Item(prompt, cue) for prompt in prompts for cue in ids])
        parts = logprobs.split([len(cue) for cue in ids] * len(prompts)) if prompts else ()
        own = np.exp([float(part.sum()) for part in parts]).reshape(len(prompts), len(ids))
        return dict(
            zip(cues, np.concatenate(self.distributed.gather([own])).mean(0).tolist(), strict=True)
        )

    def step(self, step: int) -> tuple[dict[str, Any], list[Rollout]]:
        recipe, distributed = self.recipe, self.distributed
        first, chosen = step * recipe.problems, self._order.batch(step, recipe.problems)
        slots = [
            (first + n, self._problems[i], self.prompts.choose(first + n))
            for n, i in enumerate(chosen)
        ]

        self.actor.follow(self.policy, self.run)
        watched = self._watch(list(distributed.share(slots)))
        done = self._sample(list(distributed.share(slots)))
        scored, followed = self._score(done, step), {}
        if self.followed and distributed.is_main_process:
            shown, done = scored.pop(0), done[1:]
            followed = {
                name: getattr(shown, name)
                for name in ("cue", "text", "finish", "answer", "correct")
            }
        own = zip(scored, done, strict=True)
        every = distributed.gather([(rollout, c.request.prompt, c.logprobs) for rollout, c in own])
        every.sort(key=lambda row: row[0].sample)
        rollouts, shape = [row[0] for row in every], (recipe.problems, recipe.rollouts)

        capped = np.array([rollout.finish == "length" for rollout in rollouts]).reshape(shape)
        batch = update.Batch(
            items=[Item(prompt, rollout.token_ids) for rollout, prompt, _ in every],
            rewards=np.array([rollout.reward for rollout in rollouts]).reshape(shape),
            masked=capped & (recipe.cut_off == "mask"),
            sampled=[logprobs for _, _, logprobs in every],
        )
        parts = update.prepare(
            self.policy, distributed, recipe, batch, self.setup.limit, self.actor.corrected
        )
        learned = update.update(self.policy, distributed, recipe, parts, step)

        measures = text_measures(
            [rollout.cue for rollout in rollouts],
            [rollout.text for rollout in rollouts],
            [self._problems[index].text for index in chosen for _ in range(recipe.rollouts)],
            [len(rollout.token_ids) for rollout in rollouts],
            [example.solution for example in self.setup.template.examples],
        )
        return {
            "reward": float(batch.rewards.mean()),
            "accuracy": float(np.mean([rollout.correct for rollout in rollouts])),
            "no_signal": float((np.ptp(batch.rewards, axis=1) == 0).mean()),
            "capped": float(capped.mean()),
            **measures,
            "cue_probability": watched,
            **learned,
            "followed": followed or None,
        }, rollouts
