"""What a probe reports."""

from dataclasses import dataclass, field

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.studies.probe.detection import Detection, ExactDetection

RARE = 10  # Under so many alarms, the d′ of sampled continuations says little.
_NEGLIGIBLE = 0.05  # a d′


@dataclass(frozen=True, slots=True)
class Probed:
    """One checkpoint's figures, by marker."""

    name: str
    model: str
    problems: int  # with a trace that could take an error
    markers: dict[str, Detection]
    change: dict[str, tuple[float, Interval]] | None  # from the first checkpoint
    # From the probability that the marker is the next word, where the engine gives it.
    exact: dict[str, ExactDetection] = field(default_factory=dict)
    exact_change: dict[str, tuple[float, Interval]] | None = None


@dataclass(frozen=True)
class Probe(Detection, Result):
    """The figures at the top are of the last checkpoint, and of all the markers together.

    They are from sampled continuations. For a marker that was too rare in those, the two rates, d′
    and the criterion are from its exact probability, and `measured_by` says so.
    """

    word: str
    checkpoints: list[Probed]
    message: str
    notes: list[str]
    generated_tokens: int
    run: str
    measured_by: str = "sampling"  # or "probability"


class NothingToProbe(CuelabError):
    """No right trace had a place for an error."""


def _finding(d_prime: float, interval: Interval) -> str:
    low, high = interval
    if low > -_NEGLIGIBLE and high < _NEGLIGIBLE:
        finding = "is about as likely after an error as after a right step"
    elif low > 0:
        finding = "follows errors more than it follows right steps"
    elif high < 0:
        finding = "follows errors less than it follows right steps"
    else:
        finding = "is not shown to follow errors"
    return f"{finding}: d′ {d_prime:.2f} (95% interval {low:.2f} to {high:.2f})"


def describe_detection(word: str, checkpoint: str, found: Detection) -> str:
    interval = found.intervals["d_prime"]
    if found.d_prime is None or not interval:
        tries = f"{2 * found.continuations:,} continuations"
        return f"At {checkpoint}, {word} never follows in {tries}, so d′ is undefined."
    message = f"At {checkpoint}, {word} {_finding(found.d_prime, interval)}."
    fired = found.hits + found.false_alarms
    if fired < RARE:
        message += f" It fired in only {fired} continuations, so d′ says little."
    return message


def describe_exact(word: str, checkpoint: str, exact: ExactDetection, sampled: Detection) -> str:
    finding = _finding(exact.d_prime, exact.intervals["d_prime"])
    fired = sampled.hits + sampled.false_alarms
    return (
        f"At {checkpoint}, {word} {finding}. This is from its exact probability as the next word, "
        f"because it followed in only {fired} of {2 * sampled.continuations:,} sampled "
        "continuations."
    )
