"""Which problems each step trains on, and under which condition."""

import random
from collections.abc import Iterable, Sequence
from functools import lru_cache

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.hashing import seed_of
from cuelab.core.types import Problem
from cuelab.evaluation.condition_files import load_conditions
from cuelab.evaluation.experiment import Experiment, in_fixed_order
from cuelab.evaluation.seen import fingerprints, without_seen
from cuelab.tasks import Task
from cuelab.training.recipe import TrainSettings


def held_out_count(task: Task, count: int | None) -> int:
    """A task that generates its training problems can spare all of its own."""
    if count is not None:
        return count
    if task.training:
        return min(100, len(task.problems))
    return min(100, len(task.problems) // 10)


def held_out(task: Task, count: int | None) -> list[Problem]:
    """Problems to test on. The seed and the prompt have no say, so that all runs share a test."""
    return in_fixed_order(task.problems)[: held_out_count(task, count)]


def _all_fingerprints(problems: Iterable[Problem]) -> frozenset[str]:
    return frozenset(name for problem in problems for name in fingerprints(problem))


def split(
    experiment: Experiment, task: Task, conditions: Sequence[Condition], count: int | None
) -> tuple[list[Problem], list[Problem]]:
    """The problems to train on, and those to test on."""
    test = held_out(task, count)
    if task.training:
        source = task.training()
        reserved = task.problems
    else:
        source = task
        reserved = tuple(test)
    pool = experiment.not_worked_through(source, conditions)
    train = without_seen(pool, _all_fingerprints(reserved))
    if not train:
        raise CuelabError(f"No problem of {task.name} is left to train on. Lower --test-problems.")
    return train, test


class Order:
    """An endless sequence of indices, shuffled anew on each pass."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._shuffle = lru_cache(2)(
            lambda epoch: random.Random(seed_of(seed, epoch)).sample(range(count), count)
        )

    def batch(self, step: int, size: int) -> list[int]:
        places = (divmod(n, self._count) for n in range(step * size, (step + 1) * size))
        return [self._shuffle(epoch)[index] for epoch, index in places]


class ConditionMix:
    """The conditions that training draws from: with the examples or without, cued or not."""

    def __init__(self, experiment: Experiment, recipe: TrainSettings) -> None:
        self._recipe = recipe
        self._experiment = experiment
        given = load_conditions(recipe.conditions)
        if given and recipe.cue:
            raise CuelabError("Give --cue or --conditions, not both. A condition can hold a cue.")
        self.given = [experiment.condition(condition) for condition in given]
        self._variants: dict[tuple[int, bool, str | None], Condition] = {}

    def _variant(self, index: int, *, primed: bool, cue: str | None) -> Condition:
        """A `cue` of None keeps the condition's own."""
        if (index, primed, cue) not in self._variants:
            condition = self.given[index] if self.given else self._experiment.baseline
            changes: dict[str, object] = {}
            if not primed:
                changes |= {"name": "", "examples": ()}
            if cue is not None:
                changes |= {"name": "", "cue": cue, "cue_ids": None}
            self._variants[index, primed, cue] = self._experiment.condition(condition, **changes)
        return self._variants[index, primed, cue]

    def all(self) -> list[Condition]:
        """All that can be chosen. The first is the most fully prompted."""
        recipe = self._recipe
        cues: list[str | None] = []
        if recipe.cued_share > 0:
            cues += recipe.cue or [None]
        if recipe.cued_share < 1:
            cues.append("")
        primings = []
        if recipe.primed_share > 0:
            primings.append(True)
        if recipe.primed_share < 1:
            primings.append(False)
        return [
            self._variant(index, primed=primed, cue=cue)
            for index in range(len(self.given) or 1)
            for primed in primings
            for cue in cues
        ]

    def choose(self, slot: int) -> Condition:
        """For the problem in this place of the whole run."""
        recipe = self._recipe
        rng = random.Random(seed_of(recipe.seed, "prompt", slot))
        primed = rng.random() < recipe.primed_share
        cue: str | None = ""
        if rng.random() < recipe.cued_share:
            cue = rng.choice(recipe.cue) if recipe.cue else None
        return self._variant(rng.randrange(len(self.given) or 1), primed=primed, cue=cue)
