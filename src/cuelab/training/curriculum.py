"""Which problems each step trains on, and under which prompt."""

import random
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import seed_of
from cuelab.core.types import Problem
from cuelab.evaluation.conditions import Condition, Prompter
from cuelab.evaluation.setup import Setup
from cuelab.tasks import Task
from cuelab.training.recipe import Recipe


def _content(problem: Problem) -> Hashable:
    """A Countdown puzzle is the same whatever the order of its numbers."""
    if {"numbers", "target"} <= problem.data.keys():
        return *sorted(problem.data["numbers"]), problem.data["target"]
    return problem.id


def held_out(task: Task, count: int | None, shown: Iterable[Problem] = ()) -> list[Problem]:
    """Problems to test on. The seed and the prompt have no say, so that all runs share a test."""
    count = min(100, len(task.problems) // (1 if task.training else 10)) if count is None else count
    seen = {problem.id for problem in shown}
    return [
        problem
        for problem in sorted(task.problems, key=lambda p: p.id)[:count]
        if problem.id not in seen
    ]


def split(setup: Setup, task: Task, count: int | None) -> tuple[list[Problem], list[Problem]]:
    """Problems to train on, and to test on."""
    test = held_out(task, count)
    reserved = set(map(_content, task.problems if task.training else test))
    others = setup.unseen(task.training() if task.training else task)
    if not (train := [problem for problem in others if _content(problem) not in reserved]):
        raise CuelabError(f"No problem of {task.name} is left to train on. Lower --test-problems.")
    return train, test


class Order:
    """An endless sequence of indices, shuffled anew on each pass."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._shuffle = lru_cache(2)(
            lambda n: random.Random(seed_of(seed, n)).sample(range(count), count)
        )

    def batch(self, step: int, size: int) -> list[int]:
        places = (divmod(n, self._count) for n in range(step * size, (step + 1) * size))
        return [self._shuffle(epoch)[index] for epoch, index in places]


class Prompts:
    """Mixes prompts with and without the examples, and responses with and without a cue."""

    def __init__(self, primed: Prompter, recipe: Recipe) -> None:
        bare = replace(primed.template, examples=())
        self._recipe, self.primed = recipe, primed
        self._prompters = {primed.template: primed}
        self._prompters.setdefault(bare, Prompter(primed.tokenizer, bare, primed.join))
        self._conditions = {
            (has_examples, cue): self._prompters[template].condition(cue)
            for has_examples, template in ((True, primed.template), (False, bare))
            for cue in ("", *recipe.cue)
        }

    def conditions(self) -> list[Condition]:
        """All that can be chosen."""
        recipe = self._recipe
        cues = [*recipe.cue] * (recipe.cued_share > 0)
        cues += [""] * (not cues or recipe.cued_share < 1)
        shown = [True] * (recipe.primed_share > 0) + [False] * (recipe.primed_share < 1)
        return [self._conditions[has_examples, cue] for has_examples in shown for cue in cues]

    def choose(self, slot: int) -> Condition:
        recipe, rng = self._recipe, random.Random(seed_of(self._recipe.seed, "prompt", slot))
        primed, cued = rng.random() < recipe.primed_share, rng.random() < recipe.cued_share
        return self._conditions[primed, rng.choice(recipe.cue) if cued and recipe.cue else ""]

    def prompter(self, condition: Condition) -> Prompter:
        return self._prompters[condition.template]

    def ids(self, problem: Problem, condition: Condition) -> tuple[int, ...]:
        return self.prompter(condition).ids(problem, condition.cue)


def longest_prompt(prompts: Prompts, problems: Sequence[Problem]) -> int:
    """Of the few longest texts, since tokenising a whole training set is slow."""
    longest = sorted(problems, key=lambda problem: -len(problem.text))[:50]
    return max(len(prompts.ids(p, c)) for p in longest for c in prompts.conditions())
