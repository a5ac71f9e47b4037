"""What a search found, and how to say it."""

import math
from dataclasses import dataclass

from cuelab.core.stats import Interval
from cuelab.core.wording import in_points
from cuelab.evaluation.result import RunResult
from cuelab.evaluation.scores import Score
from cuelab.studies.search.confirm import Confirmation, Verdict
from cuelab.text.escapes import pasteable


@dataclass(frozen=True, slots=True)
class Candidate:
    """As of the last round that it ran in. These problems chose the winner, so they flatter it."""

    cue: str
    cue_ids: list[int]
    source: str  # "none" (the baseline), "user", "beam" or "known"
    probability: float | None  # its mean mass in the beam
    problems: int
    rollouts: int  # in all
    entropy: float
    accuracy: float
    answered: float
    capped: float
    cap: int
    dropped: str | None


@dataclass(frozen=True, kw_only=True)
class Search(RunResult):
    verdict: Verdict
    message: str
    cue: str | None  # the winner, only if it helps
    winner: str | None
    winner_ids: list[int] | None
    gain: float | None
    interval: Interval | None  # at least 95%, allowing for the early stop
    problems_needed: int | None
    confirmation: list[Score]  # no cue, then the winner
    candidates: list[Candidate]  # no cue, then best first
    select: str


NO_WINNER = (
    "Inconclusive: every candidate answered too rarely or gave one constant answer. Try a higher "
    "--max-tokens, another --template, or --select accuracy."
)


def describe(cue: str, outcome: Confirmation, available: int, min_gain: float) -> str:
    high, unseen = 100 * outcome.interval[1], "problems that the search never saw"
    figures = f"{in_points(outcome.gain, outcome.interval)} on {outcome.look.problems} {unseen}"
    if outcome.verdict == "helps":
        return f"The cue {pasteable(cue)} helps: {figures}."
    if outcome.verdict == "no_gain":
        bound = (
            f"gains less than {math.ceil(10 * high) / 10} points" if high > 0 else "gains nothing"
        )
        return f"The best candidate, {pasteable(cue)}, {bound}: {figures}."
    needed = outcome.problems_needed or 0
    how = f"run again with --confirm-size {needed * outcome.look.rollouts}"
    if needed > available:
        how = f"only {available} are left here, so add a larger --confirm-task"
    return (
        f"Inconclusive: the best candidate, {pasteable(cue)}, gave {figures}. About {needed} "
        f"problems would show a gain or rule out one of {100 * min_gain:g} points: {how}."
    )
