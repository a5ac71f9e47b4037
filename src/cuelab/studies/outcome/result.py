"""What `cuelab outcome` reports, and its finding in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.core.wording import counted, in_points


@dataclass(frozen=True, slots=True, kw_only=True)
class Kept:
    """Accuracy when the first `tokens` of a response are kept and the rest is sampled again."""

    tokens: int
    after_right: float  # The tokens are those of a right response.
    after_right_interval: Interval
    after_wrong: float
    after_wrong_interval: Interval
    gap: float  # between the two, paired by problem
    gap_interval: Interval
    ended: float  # the share of responses that had ended by then, and stand as they are


@dataclass(frozen=True, slots=True, kw_only=True)
class Jump:
    """The rise in the gap between two neighbouring lengths. Other problems chose the two."""

    start: int
    end: int
    rise: float
    interval: Interval


@dataclass(frozen=True, kw_only=True)
class OutcomeMap(Result):
    """Accuracy against how much of a response is kept. `opening` is one of the `points`."""

    model: str
    task: str
    problems: int
    mixed: int  # the problems that have both a right and a wrong response
    scored: int  # those of them that the figures come from; the rest chose the points
    points: list[Kept]
    opening: Kept
    jump: Jump
    message: str
    notes: list[str]
    generated_tokens: int
    run: str


def _opening_sentence(opening: Kept, whole: Kept) -> str:
    low, high = opening.gap_interval
    half = whole.gap / 2
    if low > half:
        verdict = "The opening decides most of the outcome"
    elif low > 0 and high < half:
        verdict = "The opening matters, but most of the outcome is decided later"
    elif low > 0:
        verdict = "The opening decides part of the outcome"
    elif high < half:
        verdict = "Most of the outcome is decided after the opening"
    else:
        verdict = "These problems are too few to tell how much the opening decides"
    return (
        f"{verdict}. Keeping the first {counted(opening.tokens, 'token')} of a right response, in "
        f"place of a wrong one's, is worth {in_points(opening.gap, opening.gap_interval)}."
    )


def half_decided_by(points: Sequence[Kept]) -> int | None:
    """The shortest length from which every gap is shown to be over half of the last one.

    The lengths are tested from the longest down until one fails. Such a fixed sequence of tests
    needs no correction for their number.
    """
    shortest = None
    for kept in reversed(points[:-1]):
        if kept.gap_interval[0] <= points[-1].gap / 2:
            break
        shortest = kept.tokens
    return shortest


def describe_map(points: Sequence[Kept], opening: Kept, jump: Jump) -> str:
    message = _opening_sentence(opening, whole=points[-1])
    half = half_decided_by(points)
    if half is not None and half > opening.tokens:
        message += f" Over half of the outcome is decided within {half:,} tokens."
    if jump.interval[0] > 0 and jump.end > opening.tokens:
        message += (
            f" From {jump.start:,} to {jump.end:,} kept tokens, the gap between right and wrong "
            "grows by "
            f"{in_points(jump.rise, jump.interval)}."
        )
    return message
