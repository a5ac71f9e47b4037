"""Lay training sequences out as a tree, so that what their prompts share is computed once.

The rollouts of a group share a prompt, and prompts may share their examples. The prompts become a
prefix tree of *segments*, and each completion is a leaf. One forward *pass* takes segments laid end
to end. If the leaves need several passes, the tree of prompts gets a pass of its own, the *trunk*,
whose keys and values they all use.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from cuelab.core.types import Spans, TokenMask

Ids = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Item:
    """A sequence to train on. Only the completion's tokens are predicted."""

    prompt: Ids
    completion: Ids
    ban: TokenMask | None = None  # under which it was sampled
    forced: Spans = ()  # tokens of the completion that the model did not choose


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Segment:
    """A run of tokens. Each attends to those before it here, and to all of the ancestors'."""

    tokens: Ids
    start: int  # the first token's position
    parent: "Segment | None"
    is_leaf: bool = False  # it holds a completion, so no segment descends from it


@dataclass(slots=True, kw_only=True)
class Pass:
    """One forward pass: segments of prompts, and then one leaf for each item."""

    prompts: list[Segment] = field(default_factory=list)
    leaves: list[Segment] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)  # what each token of the leaves predicts
    first_target: int = 0  # how many of all the items' targets come before these

    @property
    def segments(self) -> list[Segment]:
        return self.prompts + self.leaves


@dataclass(frozen=True, slots=True, kw_only=True)
class Round:
    """Passes with a common trunk, which goes forward before them and backward after them."""

    trunk: Pass | None
    passes: list[Pass]


def _common_length(first: Ids, second: Ids) -> int:
    for position, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return position
    return min(len(first), len(second))


def _prefix_tree(prompts: set[Ids]) -> tuple[list[Segment], dict[Ids, Segment | None]]:
    """The segments, with parents first, and the segment in which each prompt ends."""
    segments: list[Segment] = []
    last_segments: dict[Ids, Segment | None] = {}
    # An entry holds sorted prompts, how many of their tokens are placed, and the last segment.
    stack: list[tuple[list[Ids], int, Segment | None]] = [(sorted(prompts), 0, None)]
    while stack:
        members, start, parent = stack.pop()
        end = _common_length(members[0], members[-1])
        if end > start:
            parent = Segment(tokens=members[0][start:end], start=start, parent=parent)
            segments.append(parent)
        for next_token, branch in groupby(members, key=lambda prompt: prompt[end : end + 1]):
            if next_token:
                stack.append((list(branch), end, parent))
            else:  # this prompt ends here
                last_segments[next(branch)] = parent
    return segments, last_segments


def _split_by_budget(
    items: Sequence[Item], budget: int, *, count_prompts: bool, count_completions: bool
) -> Iterator[list[Item]]:
    """Groups of neighbours whose counted tokens fit the budget. An item over it stands alone."""

    def cost(item: Item, group: list[Item]) -> int:
        tokens = 0
        if count_prompts:
            tokens += _new_prompt_tokens(item, group)
        if count_completions:
            tokens += len(item.completion)
        return tokens

    group: list[Item] = []
    used = 0
    for item in items:
        added = cost(item, group)
        if group and added > 0 and used + added > budget:
            yield group
            group = []
            used = 0
            added = cost(item, group)
        group.append(item)
        used += added
    if group:
        yield group


def _new_prompt_tokens(item: Item, group: list[Item]) -> int:
    """How much of an item's prompt it does not share with the last item of a group."""
    if not group:
        return len(item.prompt)
    if group[-1].prompt == item.prompt:  # the usual case, and much quicker to see
        return 0
    return len(item.prompt) - _common_length(group[-1].prompt, item.prompt)


def _plan_round(items: list[Item], budget: int, *, first_target: int) -> Round:
    # A prompt's last token predicts the completion's first, so it goes into each item's leaf.
    prompts, last_segments = _prefix_tree({item.prompt[:-1] for item in items})
    passes = []
    for group in _split_by_budget(items, budget, count_prompts=False, count_completions=True):
        forward_pass = Pass(first_target=first_target)
        for item in group:
            shared = item.prompt[:-1]
            leaf = Segment(
                tokens=item.prompt[-1:] + item.completion[:-1],
                start=len(shared),
                parent=last_segments[shared],
                is_leaf=True,
            )
            forward_pass.leaves.append(leaf)
            forward_pass.items.append(item)
            forward_pass.targets += item.completion
        passes.append(forward_pass)
        first_target += len(forward_pass.targets)

    if len(passes) > 1 and prompts:
        return Round(trunk=Pass(prompts=prompts), passes=passes)
    passes[0].prompts = prompts
    return Round(trunk=None, passes=passes)


def plan(
    items: Sequence[Item], budget: int, *, share_prefixes: bool, use_trunks: bool
) -> list[Round]:
    """Passes of about `budget` tokens. Items that share a prompt should be neighbours.

    Without `share_prefixes`, each item is a plain pass. Without `use_trunks`, each pass has its own
    copy of its prompts.
    """
    if share_prefixes:
        groups = list(
            _split_by_budget(items, budget, count_prompts=True, count_completions=not use_trunks)
        )
    else:
        groups = [[item] for item in items]
    rounds = []
    first_target = 0
    for group in groups:
        rounds.append(_plan_round(group, budget, first_target=first_target))
        first_target += sum(len(item.completion) for item in group)
    return rounds
