"""What a probe reports."""

from dataclasses import dataclass

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.studies.probe.detection import Detection


@dataclass(frozen=True, slots=True)
class Probed:
    """One checkpoint's figures, by marker."""

    name: str
    model: str
    problems: int  # with a trace that could take an error
    markers: dict[str, Detection]
    change: dict[str, tuple[float, Interval]] | None  # from the first checkpoint


@dataclass(frozen=True)
class Probe(Detection, Result):
    """The figures at the top are of the last checkpoint, and of all the markers together."""

    word: str
    checkpoints: list[Probed]
    message: str
    notes: list[str]
    generated_tokens: int
    run: str


class NothingToProbe(CuelabError):
    """No right trace had a place for an error."""


def describe_detection(word: str, checkpoint: str, found: Detection) -> str:
    interval = found.intervals["d_prime"]
    if found.d_prime is None or not interval:
        tries = f"{2 * found.continuations:,} continuations"
        return f"At {checkpoint}, {word} never follows in {tries}, so d′ is undefined."
    low, high = interval
    if low > 0:
        finding = "follows errors more than it follows right steps"
    elif high < 0:
        finding = "follows errors less than it follows right steps"
    else:
        finding = "is not shown to follow errors"
    figures = f"d′ {found.d_prime:.2f} (95% interval {low:.2f} to {high:.2f})"
    message = f"At {checkpoint}, {word} {finding}: {figures}."
    fired = found.hits + found.false_alarms
    if fired < 10:
        message += f" It fired in only {fired} continuations, so d′ says little."
    return message
