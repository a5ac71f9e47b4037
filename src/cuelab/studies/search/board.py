"""What a race has seen so far, and what each kind of selection makes of it.

An arm is one candidate, and arm 0 is the baseline. A trial is one arm's rollouts of one problem.
Arms are not all tried on the same problems, so the board is a table with gaps.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np

from cuelab.core.stats import Array, entropy
from cuelab.studies.search.settings import Selection

# Without labels, an arm gets full credit where its own rollouts agree. Where they do not, it gets
# this much for agreeing with other arms. By itself, that would favour a mistake that most arms
# share.
_OTHERS_CREDIT = 0.5
_SUPPORT_PRIOR = 5  # wrong answers' worth of doubt about an arm's support
_MOST_SUPPORT = 0.1


class Answer(Protocol):
    """What a race needs of a rollout."""

    @property
    def key(self) -> str | None: ...

    @property
    def score(self) -> float | None: ...

    @property
    def tokens(self) -> int: ...


class Trial(NamedTuple):
    """`problem` counts on past the last one, where a small task's problems are used again."""

    arm: int
    problem: int
    rollouts: int


Column = Mapping[int, Sequence[Answer]]  # one problem's answers, by arm


def entropies(rows: Iterable[Sequence[Answer]], *, silence_agrees: bool) -> Array:
    """Of each problem's answers, in bits.

    The published score takes "no answer" as one more answer, which rewards a cue that silences
    the model. Without `silence_agrees`, each missing answer is unlike any other.
    """
    values = []
    for row in rows:
        symbols: list[str | int | None] = [answer.key for answer in row]
        if not silence_agrees:
            symbols = [place if key is None else key for place, key in enumerate(symbols)]
        values.append(entropy(symbols))
    return np.array(values)


def _shared_with_others(column: Column) -> dict[int, float]:
    """For each arm, the chance that one of its answers equals one of another arm's."""
    everyone = Counter(answer.key for row in column.values() for answer in row)
    total = everyone.total()
    shares = {}
    for arm, row in column.items():
        keys = [answer.key for answer in row]
        equal = 0
        for key in keys:
            if key is not None:
                equal += everyone[key] - keys.count(key)
        shares[arm] = equal / max(len(row) * (total - len(row)), 1)
    return shares


def _shared_within(row: Sequence[Answer]) -> float:
    counts = Counter(answer.key for answer in row if answer.key is not None)
    return sum(n * (n - 1) for n in counts.values()) / (len(row) * (len(row) - 1))


def _mean_score(row: Sequence[Answer]) -> float:
    total, scored = 0.0, 0
    for answer in row:
        if answer.score is not None:
            total += answer.score
            scored += 1
    return total / scored if scored else math.nan


class Board:
    """The answers of some trials, by problem and by arm."""

    def __init__(
        self, arms: int, trials: Sequence[Trial], answers: Sequence[Sequence[Answer]]
    ) -> None:
        self.columns: dict[int, dict[int, Sequence[Answer]]] = defaultdict(dict)
        self.rows: list[list[Sequence[Answer]]] = [[] for _ in range(arms)]  # [arm][trial]
        for trial, row in zip(trials, answers, strict=True):
            self.columns[trial.problem][trial.arm] = row
            self.rows[trial.arm].append(row)
        self._shape = (arms, max(self.columns) + 1)

    def values(self, select: Selection, *, own_agreement: bool = True) -> Array:
        """[arms, problems], from 0 to 1, where higher is better. NaN where there is no trial."""
        table = np.full(self._shape, np.nan)
        for problem, column in self.columns.items():
            if select == "agreement":
                for arm, shared in _shared_with_others(column).items():
                    if own_agreement and len(column[arm]) > 1:
                        own = _shared_within(column[arm])
                        table[arm, problem] = own + (1 - own) * _OTHERS_CREDIT * shared
                    else:
                        table[arm, problem] = shared
            elif select == "entropy":
                for arm, row in column.items():
                    [bits] = entropies([row], silence_agrees=False)
                    table[arm, problem] = 1 - bits / math.log2(len(row))
            else:
                for arm, row in column.items():
                    table[arm, problem] = _mean_score(row)
        return table

    def support(self, scores: Array) -> Array:
        """[arms]: how much more than usual other arms share an arm's wrong answers.

        A wrong answer that others give too is often a near miss, while a stray one is often
        nonsense. That holds only where wrong answers seldom coincide. Where most do, as with two
        labels or a tempting mistake, sharing one says nothing, and the result fades to 0.
        """
        excess = [0.0] * self._shape[0]
        counts = [0] * self._shape[0]
        means = []
        is_wrong = scores == 0
        for problem in np.flatnonzero(is_wrong.sum(axis=0) > 1).tolist():
            column = self.columns[problem]
            wrong = {arm: column[arm] for arm in np.flatnonzero(is_wrong[:, problem]).tolist()}
            shares = _shared_with_others(wrong)
            means.append(sum(shares.values()) / len(shares))
            for arm, share in shares.items():
                excess[arm] += share - means[-1]
                counts[arm] += 1
        if not means:
            return np.array(excess)
        trust = max(0.0, 1 - 2 * float(np.mean(means)))
        support = np.divide(excess, np.add(counts, _SUPPORT_PRIOR))
        return trust * np.clip(support, -_MOST_SUPPORT, _MOST_SUPPORT)

    def repeats_itself(self) -> float:
        """The share of trials with several rollouts in which all gave the same answer."""
        several = [row for rows in self.rows for row in rows if len(row) > 1]
        answered = [row for row in several if any(answer.key for answer in row)]
        return sum(len({answer.key for answer in row}) == 1 for row in answered) / max(
            len(answered), 1
        )

    def tokens(self) -> Array:
        """[arms, problems]: the mean length, or NaN where there is no trial."""
        table = np.full(self._shape, np.nan)
        for problem, column in self.columns.items():
            for arm, row in column.items():
                table[arm, problem] = max(1, sum(answer.tokens for answer in row) / len(row))
        return table

    def mean_tokens(self) -> Array:
        """[arms]"""
        return np.array([fmean([a.tokens for row in rows for a in row]) for rows in self.rows])
