"""What a search found. A field with a default is one that results of format 1 lack."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cuelab.core.stats import Interval
from cuelab.evaluation.result import RunResult
from cuelab.evaluation.scores import Score

# The last two are for a task without labels, where only agreement can be measured.
Verdict = Literal["helps", "no_gain", "inconclusive", "agrees_more", "agrees_no_more"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """One condition in one stage's race. The problems that chose a winner flatter it.

    Attributes:
        source: none (the one to beat), user, beam, pilot, known or grown.
        probability: That the model opens so by itself, for a cue from the beam.
        accuracy: Of its own rollouts, on problems that were chosen to tell candidates apart.
        estimate: Of the race's measure on all of its problems. Only this compares candidates.
        last_round: In which it was sampled.
        dropped: Why it did not win.
    """

    name: str = ""
    condition: str = ""  # its id
    stage: str = "cue"
    cue: str
    cue_ids: list[int]
    source: str
    probability: float | None
    problems: int
    rollouts: int  # in all
    entropy: float | None
    accuracy: float | None
    estimate: float | None = None
    mean_tokens: float | None = None
    answered: float
    capped: float
    cap: int
    last_round: int | None = None
    dropped: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class PlainPrompt:
    """The best prompt with no cue, of the baseline and the built-in ones.

    `gain` is the winner's over it: in accuracy or, without labels, in agreement.
    """

    name: str
    accuracy: float | None
    gain: float | None
    gain_interval: Interval | None
    score: Score


@dataclass(frozen=True, slots=True, kw_only=True)
class Part:
    """What one part of the winner adds to those before it. The parts' gains add up to the whole."""

    part: str
    gain: float | None
    gain_interval: Interval | None
    score: Score


@dataclass(frozen=True, kw_only=True)
class Search(RunResult):
    """The verdict on the winner, and the races that chose it.

    Attributes:
        cue: The winner's cue, only if the winner helps.
        winner: Its cue, which is empty if it has none. None if there is no winner.
        condition: The whole winner, as `condition_file` holds it.
        gain: In accuracy. `interval` holds at 95%, allowing for a later look at more problems.
        agreement_gain: Without labels, in the chance that two rollouts give the same answer.
        goal: With shorter, `helps` means fewer tokens and a loss under the limit.
        tokens_change: The winner's, against the baseline.
        to_label: Without labels, the sheet of problems whose labels would settle the gain.
        confirmation: The baseline, and then the winner.
        candidates: Stage by stage, the one to beat and then the best first.
    """

    verdict: Verdict
    message: str
    cue: str | None
    winner: str | None
    winner_ids: list[int] | None
    condition: dict[str, Any] | None = None
    condition_file: str | None = None
    gain: float | None
    interval: Interval | None
    agreement_gain: float | None = None
    agreement_interval: Interval | None = None
    goal: str = "accuracy"
    tokens_change: float | None = None
    tokens_change_interval: Interval | None = None
    to_label: str | None = None
    problems_needed: int | None
    confirmation: list[Score]
    best_plain_prompt: PlainPrompt | None = None
    parts: list[Part] = field(default_factory=list)
    candidates: list[Candidate]
    select: str
    choosing_rollouts: int | None = None
