"""The race: find the best of some arms with few rollouts.

It goes in rounds, so that an engine always has a batch to work on. After each, `posterior` says how
good each arm may be. The next round is for the leader, and for the arms that are most likely to
beat it by much. An arm that sat out can return if the leader falls. The race ends when taking the
leader is expected to lose very little, or when the budget is spent.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array
from cuelab.studies.search.board import Answer, Board, Trial, entropies
from cuelab.studies.search.guards import objection
from cuelab.studies.search.posterior import fit
from cuelab.studies.search.saving import Saving
from cuelab.studies.search.schedule import Schedule
from cuelab.studies.search.settings import Selection

# It is given all the trials so far, since a raised length cap can change an earlier answer.
Measure = Callable[[Sequence[Trial]], Sequence[Sequence[Answer]]]

BEHIND = "behind"
CLEARLY_BEHIND = "clearly behind"

_FIRST_ROUND = 0.19  # of the budget
_LATER_ROUND = 0.11
_LEAST_ROUND = 48  # rollouts, since an engine takes hardly less time for fewer
_CONTENDER = 0.3  # of the threat of the most threatening arm
_LEAST_TRIALS = 10  # of a winner, for the guards to judge it by
_QUIET_VARIANCE = 0.105  # of a trial, up to which the usual budget is enough
_DETERMINISTIC = 0.95  # of trials, whose rollouts all agree
_WEIGHTS = {"all": 1.0, "accuracy": 1.0, "agreement": 1.25, "entropy": 3.0}  # of a trial


@dataclass(frozen=True, slots=True)
class Arm:
    """Arms of one family are expected to do alike."""

    cue: str
    family: Hashable


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How one race is run.

    Attributes:
        problems: How many there are, counting each time that one may be used again.
        rollouts: In one trial.
        budget: The rollouts to spend, if no arm is clearly best before.
        most: What the budget may rise to, in proportion to how noisy the trials are.
        tolerance: The expected loss, as a share, at which the leader is taken.
        baseline_competes: It matters whether the winner beats the baseline.
        saving: With it, the goal is fewer tokens at the same accuracy.
    """

    select: Selection
    problems: int
    rollouts: int = 1
    budget: int
    most: int
    tolerance: float = 0.008
    baseline_competes: bool = False
    saving: Saving | None = None

    @property
    def by_labels(self) -> bool:
        return self.select in ("all", "accuracy")


def default_rules(
    arms: int,
    select: Selection,
    *,
    problems: int,
    rollouts: int,
    thorough: bool = False,
    saving: Saving | None = None,
) -> Rules:
    """`rollouts` is the most that one arm may get of one of the `problems`."""
    in_a_trial = min(rollouts, {"agreement": 2, "entropy": 4}.get(select, 1))
    budget = max(200, (75 if select == "entropy" else 32) * arms)
    if saving is not None:  # a loss of a few points takes more to see than a gain worth having
        budget = max(600, 2 * budget)
    most = budget
    if thorough:
        budget = most = 10 * budget // 3
    elif select != "entropy":
        most = 5 * budget // 3
    return Rules(
        select=select,
        problems=problems * (rollouts // in_a_trial),
        rollouts=in_a_trial,
        budget=budget,
        most=most,
        tolerance=0.002 if thorough else Rules.tolerance,
        saving=saving,
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Standing:
    """An arm after a round that it ran in. `problems` are all that it has had."""

    round: int
    arm: int
    problems: int
    estimate: float


@dataclass(frozen=True, kw_only=True)
class Race:
    """`winner` is the best arm other than the baseline, if any passes the guards.

    Attributes:
        lead: The chance that the winner is better than the baseline.
        estimates: Of each arm's value on all the problems that were tried.
        merits: What the arms are ranked by.
        dropped: Why each arm did not win. It is None for the winner and the baseline.
    """

    winner: int | None
    lead: float
    estimates: list[float]
    merits: list[float]
    dropped: list[str | None]
    standings: list[Standing]
    trials: list[Trial]
    board: Board

    @property
    def spent(self) -> int:
        return sum(trial.rollouts for trial in self.trials)


class _Judgement:
    """What one board says of the arms."""

    def __init__(self, board: Board, values: Array, arms: Sequence[Arm], rules: Rules) -> None:
        self._board = board
        self._arms = arms
        self._rules = rules
        support = board.support(values) if rules.select == "all" else None
        families = [arm.family for arm in arms]
        posterior = fit(values, families, support, _WEIGHTS[rules.select])
        self.estimates = posterior.estimates()
        self.draws = posterior.draws()
        self.merits = posterior.skill
        if rules.saving is not None:
            self.draws = rules.saving.worth(self.draws, board)
            self.merits = self.draws.mean(axis=0)
        ranked = [int(arm) for arm in np.argsort(-self.merits, kind="stable") if arm]
        self.winner = next((arm for arm in ranked if not self.objection(arm)), None)
        self.contenders = [arm for arm in ranked if not self.objection(arm, clearly=True)]
        self.leader = self.winner
        if rules.baseline_competes:
            self.contenders.append(0)
            if self.winner is not None and self.merits[0] > self.merits[self.winner]:
                self.leader = 0

    def objection(self, arm: int, *, clearly: bool = False) -> str | None:
        rows = self._board.rows
        by_labels = self._rules.by_labels
        return objection(
            rows[arm], rows[0], self._arms[arm].cue, by_labels=by_labels, clearly=clearly
        )

    def is_settled(self) -> bool:
        """Whether taking the leader is expected to lose less than the tolerance."""
        if self.leader is None or len(self._board.rows[self.leader]) < _LEAST_TRIALS:
            return False
        best = self.draws[:, self.contenders].max(axis=1)
        return bool(np.mean(best - self.draws[:, self.leader]) < self._rules.tolerance)

    def next_arms(self) -> list[int]:
        """The leader, and its threats. An arm with long rollouts must threaten more."""
        rivals = [arm for arm in self.contenders if arm != self.leader]
        if self.leader is None:
            return rivals
        if not rivals:
            return [self.leader]
        margins = self.draws[:, rivals] - self.draws[:, [self.leader]]
        cost = np.sqrt(self._board.mean_tokens()[rivals] + 1)
        threats = margins.clip(min=0).mean(axis=0) / cost
        chosen = threats >= _CONTENDER * threats.max()
        return [self.leader, *(arm for arm, is_in in zip(rivals, chosen, strict=True) if is_in)]

    def chance(self, arm: int, other: int) -> float:
        """That one arm is better than the other."""
        return float(np.mean(self.draws[:, arm] > self.draws[:, other]))

    def reason(self, arm: int) -> str | None:
        if arm in (0, self.winner):
            return None
        if self.winner is None or self.chance(arm, self.winner) > 0.5:
            return self.objection(arm) or BEHIND
        if beyond_doubt := self.objection(arm, clearly=True):
            return beyond_doubt
        return CLEARLY_BEHIND if self.chance(arm, self.winner) < 0.025 else BEHIND


def race(measure: Measure, arms: Sequence[Arm], rules: Rules) -> Race:
    """Arm 0 is the baseline. Arms are compared only once all of a round's rollouts are in."""
    least = 2 * len(arms) * rules.rollouts
    if rules.most < least:
        raise CuelabError(
            f"{len(arms) - 1} candidates need at least {least} rollouts, and --budget leaves them "
            f"{rules.most}. Raise it, or lower --nominees."
        )
    schedule = Schedule(rules.problems)
    trials: list[Trial] = []
    standings: list[Standing] = []
    running = list(range(len(arms)))
    rollouts = rules.rollouts
    size = max(least, _FIRST_ROUND * rules.budget, min(_LEAST_ROUND, rules.budget))
    values = None
    number = 0
    while pairs := schedule.deal(running, int(size / len(running) / rollouts), values):
        trials += [Trial(arm, problem, rollouts) for arm, problem in pairs]
        board = Board(len(arms), trials, measure(trials))
        if not number and rules.select == "agreement" and board.repeats_itself() > _DETERMINISTIC:
            rollouts = 1  # a second one would tell nothing
        values = board.values(rules.select, own_agreement=rollouts > 1)
        judgement = _Judgement(board, values, arms, rules)
        number += 1
        for arm in running:
            estimate = float(judgement.estimates[arm])
            standings.append(
                Standing(round=number, arm=arm, problems=len(board.rows[arm]), estimate=estimate)
            )
        if not judgement.contenders or judgement.is_settled():
            break

        running = judgement.next_arms()
        is_compared_with = not rules.by_labels or rules.saving is not None
        if 0 not in running and (is_compared_with or len(running) == 1):
            running.append(0)
        noise = schedule.variance(values) / _QUIET_VARIANCE
        budget = np.clip(rules.budget * noise, rules.budget, rules.most)
        left = budget - sum(trial.rollouts for trial in trials)
        size = min(left, max(_LATER_ROUND * rules.budget, _LEAST_ROUND, len(running) * rollouts))
        if size < len(running) * rollouts:
            break

    winner = judgement.winner
    return Race(
        winner=winner,
        lead=0.0 if winner is None else judgement.chance(winner, 0),
        estimates=judgement.estimates.tolist(),
        merits=judgement.merits.tolist(),
        dropped=list(map(judgement.reason, range(len(arms)))),
        standings=standings,
        trials=trials,
        board=board,
    )


def screen(
    measure: Measure, arms: Sequence[Arm], select: Selection, *, problems: int, rollouts: int
) -> Race:
    """The published procedure: every arm gets every rollout, and the best mean wins."""
    trials = [
        Trial(arm, problem, rollouts) for problem in range(problems) for arm in range(len(arms))
    ]
    board = Board(len(arms), trials, measure(trials))
    if select == "entropy":
        bits = np.array([entropies(rows, silence_agrees=True).mean() for rows in board.rows])
        means = 1 - bits / np.log2(rollouts)
    else:
        means = np.nan_to_num(np.nanmean(board.values(select), axis=1))
    means = means.round(12)

    dropped: list[str | None] = [None]
    for arm, rows in zip(arms[1:], board.rows[1:], strict=True):
        by_labels = select in ("all", "accuracy")
        dropped.append(objection(rows, board.rows[0], arm.cue, by_labels=by_labels) or BEHIND)
    passing = [arm for arm, reason in enumerate(dropped) if reason == BEHIND]
    winner = max(passing, key=lambda arm: means[arm], default=None)
    if winner is not None:
        dropped[winner] = None
    return Race(
        winner=winner,
        lead=float(winner is not None and means[winner] > means[0]),
        estimates=means.tolist(),
        merits=means.tolist(),
        dropped=dropped,
        standings=[
            Standing(round=1, arm=arm, problems=problems, estimate=float(mean))
            for arm, mean in enumerate(means)
        ],
        trials=trials,
        board=board,
    )
