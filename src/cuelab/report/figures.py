"""A figure: a number with its kind, its interval, and the rollouts that it was computed from.

Every number that a view shows is turned into text here, for the terminal and the page alike. The
page's scripts round nothing. The rule is Python's own, to the nearest and a tie to the even digit,
which is also the rule of the sentences that studies write.
"""

import math
from dataclasses import dataclass
from typing import Literal

from cuelab.core.stats import Interval
from cuelab.core.wording import in_points
from cuelab.report.evidence import RolloutSet

Kind = Literal["share", "points", "rate", "number", "change"]

MISSING = "–"


@dataclass(frozen=True, slots=True, kw_only=True)
class Figure:
    """Make one with `share`, `points`, `count`, `rate`, `number` or `change`.

    `value` is None where there is nothing to report. `rollouts` is None for a figure that does not
    come from stored rollouts, such as a probability that the model gave.
    """

    value: float | None
    kind: Kind
    interval: Interval | None = None
    rollouts: RolloutSet | None = None
    decimals: int = 0  # of a number or a change

    @property
    def is_known(self) -> bool:
        return self.value is not None and math.isfinite(self.value)

    def _digits(self, value: float) -> str:
        match self.kind:
            case "share":
                return f"{100 * value:.1f}"
            case "points":
                return f"{100 * value:+.1f}"
            case "change":
                return f"{value:+,.{self.decimals}f}"
            case "number":
                return f"{value:,.{self.decimals}f}"
            case "rate" if abs(value) >= 999.5:  # which three digits would write as 1e+03
                return f"{value:,.0f}"
            case "rate":
                return f"{value:.3g}"

    def _with_unit(self, value: float) -> str:
        if self.kind == "share":
            return f"{self._digits(value)}%"
        return self._digits(value)

    @property
    def value_text(self) -> str:
        if self.value is None or not self.is_known:
            return MISSING
        return self._with_unit(self.value)

    @property
    def interval_text(self) -> str:
        if self.interval is None or not self.is_known:
            return ""
        low, high = self.interval
        return f"[{self._digits(low)}, {self._digits(high)}]"

    def __str__(self) -> str:
        """As it stands in a table: 33.0% [20.1, 45.0]."""
        return f"{self.value_text} {self.interval_text}".rstrip()

    def in_words(self) -> str:
        """As it stands in a sentence: 33.0% (95% interval 20.1% to 45.0%)."""
        if self.value is None or self.interval is None:
            return self.value_text
        if self.kind == "points":
            return in_points(self.value, self.interval)
        low, high = map(self._with_unit, self.interval)
        return f"{self.value_text} (95% interval {low} to {high})"


def share(
    value: float | None, interval: Interval | None = None, rollouts: RolloutSet | None = None
) -> Figure:
    """From 0 to 1, shown as a percentage."""
    return Figure(value=value, kind="share", interval=interval, rollouts=rollouts)


def points(
    value: float | None, interval: Interval | None = None, rollouts: RolloutSet | None = None
) -> Figure:
    """A difference between two shares, shown in percentage points."""
    return Figure(value=value, kind="points", interval=interval, rollouts=rollouts)


def count(value: float | None, rollouts: RolloutSet | None = None) -> Figure:
    """A count, or a mean of counts, shown as a whole number."""
    return Figure(value=value, kind="number", rollouts=rollouts)


def rate(
    value: float | None, interval: Interval | None = None, rollouts: RolloutSet | None = None
) -> Figure:
    """A number of any size, shown to three significant digits."""
    return Figure(value=value, kind="rate", interval=interval, rollouts=rollouts)


def number(
    value: float | None,
    interval: Interval | None = None,
    rollouts: RolloutSet | None = None,
    *,
    decimals: int = 2,
) -> Figure:
    return Figure(
        value=value, kind="number", interval=interval, rollouts=rollouts, decimals=decimals
    )


def change(
    value: float | None,
    interval: Interval | None = None,
    rollouts: RolloutSet | None = None,
    *,
    decimals: int = 2,
) -> Figure:
    """A difference between two numbers, shown with its sign."""
    return Figure(
        value=value, kind="change", interval=interval, rollouts=rollouts, decimals=decimals
    )
