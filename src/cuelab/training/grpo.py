"""A GRPO step: sample a group of rollouts for each problem, reward them, and update the policy."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.hashing import seed_of
from cuelab.core.stats import Array
from cuelab.core.types import Completion, Grade, Problem, Rollout
from cuelab.engines.thinking import sample_with_controls
from cuelab.evaluation.cells import Cell
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.recorder import RolloutGrader, with_grade
from cuelab.evaluation.seen import TrainingHistory, fingerprints
from cuelab.training import update
from cuelab.training.actor import Actor, require_agreement
from cuelab.training.curriculum import ConditionMix, Order
from cuelab.training.distributed import Distributed
from cuelab.training.measures import text_measures
from cuelab.training.packing import Item
from cuelab.training.policy import Policy
from cuelab.training.recipe import TrainSettings
from cuelab.training.reward import own_reward, task_reward

_FOLLOWED = -1  # the sample index of the held-out problem's answer


class Slot(NamedTuple):
    """One group of rollouts. Slots are numbered through the whole run."""

    number: int
    problem: Problem
    condition: Condition


class Sampled(NamedTuple):
    """A rollout, with what the update needs of its sampling."""

    rollout: Rollout
    prompt: tuple[int, ...]
    logprobs: tuple[float, ...]


def _with_missing_at_the_mean(rewards: Array) -> Array:  # [P, G]
    """A rollout whose verdict could not be read then has no advantage."""
    known = ~np.isnan(rewards)
    means = np.where(known, rewards, 0).sum(1) / known.sum(1).clip(1)
    return np.where(known, rewards, means[:, None])


@dataclass(kw_only=True)
class Grpo:
    """`followed` is a held-out problem that is answered once at every step, for the report."""

    experiment: Experiment
    recipe: TrainSettings
    mix: ConditionMix
    policy: Policy
    actor: Actor
    distributed: Distributed
    folder: Path
    followed: Problem | None

    def __post_init__(self) -> None:
        task = self.experiment.task
        self._problems = task.problems
        self._order = Order(len(task.problems), self.recipe.seed)
        self._reward_function = self.recipe.reward_function()
        if self.followed:
            task = replace(task, problems=(*task.problems, self.followed))
        conditions = {condition.id: condition for condition in self.mix.all()}
        self._grader = RolloutGrader(self.experiment.prompter, [task], conditions)

    def history(self, steps: int) -> TrainingHistory:
        used = self._order.batch(0, min(steps * self.recipe.problems, len(self._problems)))
        seen = [name for index in used for name in fingerprints(self._problems[index])]
        return self.experiment.history.then(seen, self.mix.all()[0])

    def _slots(self, step: int) -> list[Slot]:
        first = step * self.recipe.problems
        indices = self._order.batch(step, self.recipe.problems)
        return [
            Slot(number, self._problems[index], self.mix.choose(number))
            for number, index in enumerate(indices, first)
        ]

    def _sample(self, slots: list[Slot]) -> list[Completion]:
        """In order of their sample index, which counts through the whole run."""
        size = self.recipe.rollouts
        maker = self.experiment.maker
        cells = [
            Cell(slot.problem, slot.condition, sample)
            for slot in slots
            for sample in range(slot.number * size, (slot.number + 1) * size)
        ]
        if self.followed and self.distributed.is_main_process:
            cells.append(Cell(self.followed, self.mix.all()[0], _FOLLOWED))
        requests = defaultdict(list)
        for cell in cells:
            requests[maker.sampling(cell.condition)].append(maker.request(cell, logprobs=True))
        done: list[Completion] = []
        for sampling, group in requests.items():
            done += sample_with_controls(self.actor.engine, group, sampling)
        return sorted(done, key=lambda completion: completion.request.tag.sample)

    def _reward(self, completion: Completion, rollout: Rollout, grade: Grade) -> float | None:
        if self.recipe.reward == "random":
            return float(random.Random(seed_of(completion.request.seed, "reward")).random() < 0.5)
        if rollout.finish == "length" and self.recipe.cut_off != "grade":
            return 0.0
        if self._reward_function:
            problem = completion.request.tag.problem
            return own_reward(self._reward_function, problem, rollout.cue + rollout.text)
        if rollout.finish == "length":
            [grade] = self._grader.grades([replace(rollout, finish="stop")])
        return task_reward(grade, self.recipe.wrong_reward)

    def _score(self, completions: list[Completion], step: int) -> list[Sampled]:
        maker = self.experiment.maker
        rollouts = [
            maker.rollout(c.request.tag, c.token_ids, c.finish, c.forced) for c in completions
        ]
        scored = []
        for completion, rollout, grade in zip(
            completions, rollouts, self._grader.grades(rollouts), strict=True
        ):
            reward = self._reward(completion, rollout, grade)
            rollout = replace(with_grade(rollout, grade), checkpoint=step, reward=reward)
            scored.append(Sampled(rollout, completion.request.prompt, completion.logprobs))
        return scored

    def _item(self, sampled: Sampled) -> Item:
        rollout = sampled.rollout
        ban = self.experiment.maker.ban(self._grader.conditions[rollout.condition])
        return Item(sampled.prompt, rollout.token_ids, ban=ban, forced=rollout.forced)

    def _cue_probabilities(self, slots: list[Slot]) -> dict[str, float]:
        """The chance that the policy opens with each forced or watched cue, on these prompts."""
        watched = [*self.mix.all(), *(self.experiment.condition(cue=c) for c in self.recipe.watch)]
        cues = {condition.cue: condition.cue_ids for condition in watched if condition.cue}
        if not cues:
            return {}
        prompter = self.experiment.prompter
        prompts = [prompter.uncued_ids(slot.problem, slot.condition) for slot in slots]
        items = [Item(prompt, ids or ()) for prompt in prompts for ids in cues.values()]
        parts = self.policy.logprobs(items).split([len(item.completion) for item in items] or [0])
        chances = np.exp([float(part.sum()) for part in parts[: len(items)]])
        every = np.concatenate(self.distributed.gather([chances.reshape(-1, len(cues))]))
        return dict(zip(cues, every.mean(0).tolist(), strict=True))

    def _measures(self, slots: list[Slot], rollouts: list[Rollout]) -> dict[str, Any]:
        examples = (e for condition in self.mix.all() for e in condition.loaded_examples)
        scores = [rollout.score for rollout in rollouts if rollout.score is not None]
        return {
            "accuracy": float(np.mean(scores)) if scores else None,
            "capped": float(np.mean([rollout.finish == "length" for rollout in rollouts])),
            **text_measures(
                cues=[rollout.cue for rollout in rollouts],
                texts=[rollout.text for rollout in rollouts],
                problems=[slot.problem.text for slot in slots for _ in range(self.recipe.rollouts)],
                tokens=[len(rollout.token_ids) for rollout in rollouts],
                solutions=dict.fromkeys(example.solution for example in examples),
            ),
        }

    def step(self, step: int) -> tuple[dict[str, Any], list[Rollout]]:
        recipe = self.recipe
        distributed = self.distributed
        slots = self._slots(step)
        own_slots = list(distributed.share(slots))

        cue_probability = self._cue_probabilities(own_slots)
        with self.actor.sampling(self.policy, self.folder):
            completions = self._sample(own_slots)
        scored = self._score(completions, step)
        followed = None
        if scored and scored[0].rollout.sample == _FOLLOWED:
            shown = scored.pop(0).rollout
            followed = {
                n: getattr(shown, n) for n in ("cue", "text", "finish", "answer", "correct")
            }
        sampled = sorted(distributed.gather(scored), key=lambda entry: entry.rollout.sample)
        rollouts = [entry.rollout for entry in sampled]

        shape = (recipe.problems, recipe.rollouts)
        rewards = np.array([rollout.reward for rollout in rollouts], float).reshape(shape)
        capped = np.array([rollout.finish == "length" for rollout in rollouts]).reshape(shape)
        batch = update.Batch(
            items=[self._item(entry) for entry in sampled],
            rewards=_with_missing_at_the_mean(rewards),
            masked=capped & (recipe.cut_off == "mask"),
            sampled=[entry.logprobs for entry in sampled],
        )
        limit = self.experiment.limit
        corrected = self.actor.corrected
        parts = update.prepare(self.policy, distributed, recipe, batch, limit, corrected)
        learned = update.update(self.policy, distributed, recipe, parts, step)
        require_agreement(learned["mismatch"], step=step)

        row = {
            "reward": float(batch.rewards.mean()),
            "no_signal": float((np.ptp(batch.rewards, axis=1) == 0).mean()),
            **self._measures(slots, rollouts),
            "cue_probability": cue_probability,
            **learned,
            "followed": followed,
        }
        return row, rollouts
