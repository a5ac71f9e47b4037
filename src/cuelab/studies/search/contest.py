"""Carries out the races of one search with a sampler, and keeps count of what they use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.types import Problem
from cuelab.evaluation.cells import Cell, key_of
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Sampler
from cuelab.runs.log import Key, Record
from cuelab.studies.search.board import Trial
from cuelab.studies.search.caps import WORTH_CAPPING, AdaptiveCaps
from cuelab.studies.search.race import Arm, Race, default_rules, race, screen
from cuelab.studies.search.saving import Saving
from cuelab.studies.search.settings import SCREENED, SearchSettings, Selection


@dataclass(frozen=True, slots=True)
class Entry:
    """A candidate, and where it came from. Candidates of one `family` are expected to do alike."""

    condition: Condition
    source: str
    family: str = ""
    probability: float | None = None


class Contest:
    """`problems` are those that the search may choose on. `ahead` are for an idle engine."""

    def __init__(
        self,
        *,
        experiment: Experiment,
        sampler: Sampler,
        settings: SearchSettings,
        select: Selection,
        problems: Sequence[Problem],
        ahead: Sequence[Cell],
    ) -> None:
        self.experiment = experiment
        self.sampler = sampler
        self.settings = settings
        self.select = select
        self.problems = list(problems)
        self.seen: dict[str, Problem] = {}  # those that anything has looked at, by id
        self._cells: set[Key] = set()
        self._ahead = ahead
        self._caps = None
        needs_whole_responses = settings.exhaustive or settings.is_for_shorter
        if sampler.limit > WORTH_CAPPING and not needs_whole_responses:
            self._caps = AdaptiveCaps(sampler, ahead)

    @property
    def spent(self) -> int:
        """Rollouts."""
        return len(self._cells)

    @property
    def by_labels(self) -> bool:
        return self.select in ("all", "accuracy")

    def cap(self, condition: Condition) -> int:
        if self._caps is None:
            return self.sampler.limit
        return self._caps.caps[condition.id]

    def fits(self, condition: Condition, problems: Sequence[Problem]) -> bool:
        """Whether its prompts leave a response room in the model's context."""
        try:
            self.experiment.check_room(problems, [condition])
        except CuelabError:
            return False
        return True

    def look_at(self, problems: Sequence[Problem]) -> None:
        self.seen |= {problem.id: problem for problem in problems}

    def collect(self, cells: Sequence[Cell]) -> list[Record]:
        self.look_at([cell.problem for cell in cells])
        self._cells.update(map(key_of, cells))
        if self._caps is None:
            return self.sampler.collect(cells, ahead=self._ahead)
        return self._caps.collect(cells)

    def _problems_for(self, conditions: Sequence[Condition]) -> list[Problem]:
        """Without those that a prompt works through.

        Those that no earlier race used come first, since the others flatter its winner.
        """
        shown = {example.problem for c in conditions for example in c.loaded_examples}
        problems = [problem for problem in self.problems if problem.text not in shown]
        raced = {problem for problem, condition, _ in self._cells if condition == conditions[0].id}
        return sorted(problems, key=lambda problem: problem.id in raced)

    def _measure(
        self,
        conditions: Sequence[Condition],
        problems: Sequence[Problem],
        in_a_trial: int,
        trials: Sequence[Trial],
    ) -> list[list[Record]]:
        cells = []
        for trial in trials:
            repeat, place = divmod(trial.problem, len(problems))
            samples = range(repeat * in_a_trial, repeat * in_a_trial + trial.rollouts)
            cells += [Cell(problems[place], conditions[trial.arm], sample) for sample in samples]
        records = iter(self.collect(cells))
        return [list(islice(records, trial.rollouts)) for trial in trials]

    def race(
        self, title: str, entries: Sequence[Entry], *, budget: int | None, baseline_competes: bool
    ) -> Race:
        """The first entry is the one to beat. Without a `budget`, the race takes its usual one."""
        settings = self.settings
        conditions = [entry.condition for entry in entries]
        problems = self._problems_for(conditions)
        arms = [Arm(e.condition.cue or "", e.family or e.condition.id) for e in entries]
        rollouts = settings.rollouts if self.experiment.settings.temperature else 1
        later = 2 * settings.confirming
        if settings.exhaustive:
            self.sampler.progress.plan(title, later)
            measure = partial(self._measure, conditions, problems, rollouts)
            screened = min(settings.problems or SCREENED, len(problems))
            return screen(measure, arms, self.select, problems=screened, rollouts=rollouts)

        saving = None
        if settings.is_for_shorter:
            saving = Saving(max_loss=settings.max_loss, confirming=settings.confirming)
        rules = default_rules(
            len(arms),
            self.select,
            problems=len(problems),
            rollouts=rollouts,
            thorough=settings.thorough,
            saving=saving,
        )
        rules = replace(rules, baseline_competes=baseline_competes)
        if budget is not None:
            rules = replace(rules, budget=budget, most=budget)

        def measure_round(trials: Sequence[Trial]) -> list[list[Record]]:
            left = rules.budget - sum(trial.rollouts for trial in trials)
            self.sampler.progress.plan(title, max(left, 0) + later)
            return self._measure(conditions, problems, rules.rollouts, trials)

        return race(measure_round, arms, rules)
