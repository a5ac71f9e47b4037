"""Generated word problems that need one to three steps of arithmetic.

They are easy enough for the smallest models, and need no download. Stored runs refer to them by
their text, so the wording and the order of the random draws must never change.
"""

import random
from collections.abc import Iterator

from cuelab.core.types import Problem

_NAMES = "Ada Ben Carla Dev Elena Farid Grace Hugo Ines Jonah Kim Leo Mina Noor Omar Priya"
_THINGS = "apples books coins marbles pencils shells stamps stickers cards buttons eggs beads"
_GAINS = ("{name} buys {n} more", "{name} finds {n} more", "A friend gives {name} {n} more")
_LOSSES = ("{name} gives away {n}", "{name} loses {n}", "{name} sells {n}")
_LARGEST_CHANGE = 30


def _gain_or_loss(rng: random.Random, name: str, amount: int) -> tuple[str, int]:
    """The words for one event, and the amount after it."""
    if amount > 3 and rng.random() < 0.5:
        lost = rng.randint(2, min(amount - 1, _LARGEST_CHANGE))
        return rng.choice(_LOSSES).format(name=name, n=lost), amount - lost
    gained = rng.randint(2, _LARGEST_CHANGE)
    return rng.choice(_GAINS).format(name=name, n=gained), amount + gained


def _story(rng: random.Random, steps: int) -> Problem:
    name = rng.choice(_NAMES.split())
    things = rng.choice(_THINGS.split())
    events = steps
    if rng.random() < 0.25:
        bags = rng.randint(2, 9)
        each = rng.randint(2, 12)
        amount = bags * each
        sentences = [f"{name} has {bags} bags with {each} {things} in each bag."]
        events -= 1  # The multiplication is one of the steps.
    else:
        amount = rng.randint(5, 50)
        sentences = [f"{name} has {amount} {things}."]

    for _ in range(events):
        event, amount = _gain_or_loss(rng, name, amount)
        sentences.append(f"{event} {things}.")
    ending = "now" if events else "in all"
    sentences.append(f"How many {things} does {name} have {ending}?")
    return Problem(text=" ".join(sentences), answer=str(amount))


def generate_word_problems(count: int, steps: int) -> Iterator[Problem]:
    """Distinct problems. A larger `count` begins with the same ones."""
    rng = random.Random(f"word problems {steps}")
    seen: set[str] = set()
    while len(seen) < count:
        problem = _story(rng, steps)
        if problem.id not in seen:
            seen.add(problem.id)
            yield problem
