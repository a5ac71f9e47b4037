"""Figures as they stand in sentences."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def in_points(change: float, interval: tuple[float, float] | None) -> str:
    """Of a difference between two shares."""
    low, high = (f"{100 * end:+.1f}" for end in interval or ())
    return f"{100 * change:+.1f} points (95% interval {low} to {high})"
