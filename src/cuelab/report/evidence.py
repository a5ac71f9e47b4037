"""The exact rollouts behind a figure.

A set is named by a view, but found only when a page asks for its records, so printing a result
reads no rollout. A set that cannot be found whole is empty, and its figure then links to nothing:
no link is better than a link to other rollouts.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cuelab.core import stats
from cuelab.core.wording import counted
from cuelab.runs.log import Record

_ANSWERS_NAMED = 4


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a set did on one problem. Two sets disagree on a problem if their values differ."""

    value: float | str | None
    text: str


def _tally(records: Sequence[Record]) -> tuple[str | None, str]:
    """The commonest answer, and the counts of the answers in words."""
    votes = Counter(record.key for record in records if record.key is not None)
    if not votes:
        return None, "no answer"
    ranked = sorted(votes, key=lambda answer: (-votes[answer], answer))
    counts = [f"{votes[answer]} for {answer[:40]}" for answer in ranked[:_ANSWERS_NAMED]]
    if rest := ranked[_ANSWERS_NAMED:]:
        counts.append(counted(len(rest), "other answer"))
    return ranked[0], ", ".join(counts)


def by_score(records: Sequence[Record]) -> Outcome:
    """The mean score or, where there is none, the commonest answer."""
    scores = [record.score for record in records if record.score is not None]
    if not scores:
        commonest, counts = _tally(records)
        return Outcome(commonest, f"Answers: {counts}")
    text = f"{scores.count(1)} of {len(scores)} right"
    if partly := sum(0 < score < 1 for score in scores):
        text += f", and {partly} partly right"
    return Outcome(round(sum(scores) / len(scores), 9), text)


def by_vote(records: Sequence[Record]) -> Outcome:
    """The rollouts give one answer, by majority."""
    scored = [record for record in records if record.score is not None]
    chance = stats.vote([record.key for record in scored], [bool(r.correct) for r in scored])
    verdict = "It is a tie between right and wrong."
    if chance == 1:
        verdict = "The vote is right."
    elif chance == 0:
        verdict = "The vote is not right."
    return Outcome(round(chance, 9), f"Votes: {_tally(scored)[1]}. {verdict}")


@dataclass(frozen=True, eq=False, kw_only=True)
class RolloutSet:
    """Some stored rollouts, from any number of runs.

    Attributes:
        label: What the page calls them.
        find: Gives their records. It is called once at most.
        beside: The set to show next to them on each problem, such as their baseline.
        outcome: Sums up those of one problem.
        chosen: Those of them that a method picked, which the page marks.
    """

    label: str
    find: Callable[[], Iterable[Record]]
    beside: "RolloutSet | None" = None
    outcome: Callable[[Sequence[Record]], Outcome] = by_score
    chosen: "RolloutSet | None" = None

    @cached_property
    def records(self) -> list[Record]:
        return list(self.find())

    def where(self, label: str, test: Callable[[Record], bool]) -> "RolloutSet":
        return RolloutSet(label=label, find=lambda: filter(test, self.records))

    def next_to(self, other: "RolloutSet") -> "RolloutSet":
        """The same rollouts, with another set beside them."""
        return replace(self, find=lambda: self.records, beside=other)

    def voting(self) -> "RolloutSet":
        """The same rollouts, where those of a problem give one answer by majority."""
        beside = self.beside and self.beside.voting()
        return replace(self, find=lambda: self.records, beside=beside, outcome=by_vote)


class Split:
    """A set divided by a key, such as the training step, in one pass for all of its parts."""

    def __init__(self, whole: RolloutSet, key: Callable[[Record], Hashable]) -> None:
        self._whole = whole
        self._key = key

    @cached_property
    def _parts(self) -> dict[Hashable, list[Record]]:
        parts = defaultdict(list)
        for record in self._whole.records:
            parts[self._key(record)].append(record)
        return parts

    def part(self, key: Hashable, label: str, beside: RolloutSet | None = None) -> RolloutSet:
        return RolloutSet(label=label, find=lambda: self._parts.get(key, []), beside=beside)
