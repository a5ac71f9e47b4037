"""Lay sequences out as a tree, so that what their prompts share is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

Ids = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Item:
    """Only the completion's tokens are predicted."""

    prompt: Ids
    completion: Ids


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """Tokens that see each other in order, and all of their ancestors."""

    tokens: Ids
    start: int  # the first one's position
    parent: "Segment | None"


@dataclass(slots=True)
class Pass:
    """One forward pass: shared segments, then a segment for each item, which predicts `targets`."""

    shared: list[Segment] = field(default_factory=list)
    own: list[Segment] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    first: int = 0  # how many of all the items' targets come before these

    @property
    def segments(self) -> list[Segment]:
        return self.shared + self.own


@dataclass(frozen=True, slots=True)
class Round:
    """The trunk goes forward once, is held while the passes go both ways, and then goes back."""

    trunk: Pass | None
    passes: list[Pass]


def _common(first: Ids, second: Ids) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _tree(prompts: set[Ids]) -> tuple[list[Segment], dict[Ids, Segment | None]]:
    """The segments, parents first, and the one in which each prompt ends."""
    segments, ends = list[Segment](), dict[Ids, Segment | None]()
    waiting: list[tuple[list[Ids], int, Segment | None]] = [(sorted(prompts), 0, None)]
    while waiting:
        members, start, parent = waiting.pop()
        if (end := _common(members[0], members[-1])) > start:
            parent = Segment(members[0][start:end], start, parent)
            segments.append(parent)
        for token, branch in groupby(members, lambda prompt: prompt[end : end + 1]):
            if token:
                waiting.append((list(branch), end, parent))
            else:
                ends[next(branch)] = parent
    return segments, ends


def _runs(
    items: Sequence[Item], budget: int, prompts: bool, completions: bool
) -> Iterator[list[Item]]:
    """Neighbours whose new prompt tokens, completion tokens or both fit the budget together."""
    run, size = list[Item](), 0
    for item in items:
        same = bool(run) and run[-1].prompt == item.prompt
        new = 0 if same else len(item.prompt) - (_common(run[-1].prompt, item.prompt) if run else 0)
        cost = prompts * new + completions * len(item.completion)
        if run and cost and size + cost > budget:
            yield run
            run, size, cost = [], 0, prompts * len(item.prompt) + completions * len(item.completion)
        run.append(item)
        size += cost
    yield from filter(None, [run])


def plan(items: Sequence[Item], budget: int, *, share: bool, hold: bool) -> list[Round]:
    """Items that share a prompt should be neighbours. Without `share` each is a plain pass, and
    without `hold` each pass has its own copy of its prompts."""
    rounds, first = [], 0
    for run in _runs(items, budget, True, not hold) if share else ([item] for item in items):
        # A prompt's last token predicts a completion's first, so each item keeps that one.
        shared, ends = _tree({item.prompt[:-1] for item in run})
        passes = []
        for part in _runs(run, budget, False, True):
            made = Pass(first=first)
            for item in part:
                stem = item.prompt[:-1]
                made.own.append(
                    Segment(item.prompt[-1:] + item.completion[:-1], len(stem), ends[stem])
                )
                made.targets += item.completion
            passes.append(made)
            first += len(made.targets)
        if len(passes) == 1:
            passes[0].shared, shared = shared, []
        rounds.append(Round(Pass(shared) if shared else None, passes))
    return rounds
