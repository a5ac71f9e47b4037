"""Nominate sets of worked examples, from the model's own good responses.

One example in the prompt can change how a model goes about every problem. Its own responses are in
a style that it can follow, and showing only the good ones primes it without any training.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

from cuelab.core.conditions import Condition, Example
from cuelab.grading.words import text_key
from cuelab.studies.search.contest import Contest, Entry
from cuelab.studies.search.pilot import Attempt
from cuelab.tasks.templates import solution_gap

_SETS = 6
_IN_A_SET = 3
_MOST_IN_A_SET = 8


def _as_example(attempt: Attempt, gap: str) -> Example:
    solution = attempt.text.removeprefix(gap)
    if gap != "\n":  # code keeps its indent
        solution = solution.lstrip()
    return Example(attempt.problem.text, solution.rstrip())


def _by_label(
    attempts: Sequence[Attempt], good: Sequence[Attempt], gap: str
) -> list[list[Example]]:
    """A model that never gives some label has no response to show for it, so the label stands
    in."""
    examples = defaultdict(list)
    for attempt in good:
        examples[text_key(attempt.problem.answer or attempt.key or "")].append(
            _as_example(attempt, gap)
        )
    answered = set(examples)
    for problem in (attempt.problem for attempt in attempts):
        if problem.answer and text_key(problem.answer) not in answered:
            examples[text_key(problem.answer)].append(Example(problem.text, problem.answer))
    return list(examples.values())


def _balanced_sets(groups: Sequence[list[Example]], rng: random.Random) -> list[list[Example]]:
    """Examples that lean to one label teach the model to give it."""
    sets = []
    for number in range(_SETS):
        each = 1 + number % 2
        drawn = [rng.sample(group, min(each, len(group))) for group in groups]
        rng.shuffle(drawn)
        examples = list(filter(None, chain(*zip_longest(*drawn))))[:_MOST_IN_A_SET]
        sets.append(rng.sample(examples, len(examples)))
    return sets


def _sets_by_length(examples: Sequence[Example], rng: random.Random) -> list[list[Example]]:
    """Length stands for style: the shortest answer at once, and the longest show their work."""
    ranked = sorted(examples, key=lambda example: len(example.solution))
    third = max(_IN_A_SET, len(ranked) // 3)
    middle = ranked[max(0, len(ranked) - third) // 2 :][:third]
    pools = [ranked[:third], middle, ranked[-third:]] * (_SETS // 3)
    return [rng.sample(pool, min(_IN_A_SET, len(pool))) for pool in pools]


def example_sets(contest: Contest, base: Condition, attempts: Sequence[Attempt]) -> list[Entry]:
    """An example has no earlier turns, so conversations give none."""
    usable = {}
    for attempt in attempts:
        has_turns = any(turn.role != "system" for turn in attempt.problem.history)
        if attempt.is_good and attempt.finished and not has_turns:
            usable[attempt.problem.id] = attempt
    good = list(usable.values())
    gap = solution_gap(base.loaded_template)
    rng = random.Random(contest.experiment.settings.seed)
    if contest.sampler.kind == "label":
        sets = _balanced_sets(_by_label(attempts, good, gap), rng)
    else:
        sets = _sets_by_length([_as_example(attempt, gap) for attempt in good], rng)

    entries = []
    for letter, examples in zip("ABCDEFGH", filter(None, sets), strict=False):
        name = f"{len(examples)} of its own examples (set {letter})"
        condition = contest.experiment.condition(base, name=name, examples=tuple(examples))
        entries.append(Entry(condition, "pilot"))
    return entries
