"""Choose the winner in stages: the template, an instruction, worked examples, and then the cue.

Each stage races changes to the best condition so far, and keeps its winner only if that is probably
better. Last, a cue grows by a token at a time for as long as that helps. When the goal is
fewer tokens there is one race for all, since each further change would add its own loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.types import Problem
from cuelab.evaluation.condition_files import with_distinct_names
from cuelab.studies.search import cues, pilot, shorter
from cuelab.studies.search.built_in import known_cues, known_instructions
from cuelab.studies.search.contest import Contest, Entry
from cuelab.studies.search.examples import example_sets
from cuelab.studies.search.race import Race
from cuelab.studies.search.settings import CONTROLS

GROWTH = "longer cue"
LENGTH = "fewest tokens"

_SHARES = {"template": 1, "instruction": 2, "examples": 2, "cue": 5}  # of a --budget
_PILOT_SHARE = 0.12  # of a stage's rollouts
_GROWTH_SHARE = 0.1
_PROBABLY = 0.75  # the chance of being better, at which a stage's winner is kept
_SURELY = 0.9  # the same for a longer cue
MOST_GROWTH = 6  # tokens
GROWTH_BUDGET = 96  # rollouts for each token
_TITLES = {
    "template": "templates",
    "instruction": "instructions",
    "examples": "sets of examples",
    "cue": "cues",
    GROWTH: "longer cues",
    LENGTH: "ways to be shorter",
}


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One race. Its first entry is the best condition before it."""

    part: str
    entries: list[Entry]
    race: Race
    is_kept: bool

    @property
    def winner(self) -> Condition | None:
        if self.race.winner is None:
            return None
        return self.entries[self.race.winner].condition


@dataclass(frozen=True, kw_only=True)
class Offered:
    """What the user and the built-in prompts bring to a search.

    `all_problems` must fit in the model's context under any winner.
    """

    cues: Sequence[Condition]
    instructions: Sequence[Condition]
    others: Sequence[Condition]
    plain_prompts: Sequence[Condition]
    all_problems: Sequence[Problem]


class Chooser:
    """`stages` grows as `choose` runs."""

    def __init__(self, contest: Contest, offered: Offered) -> None:
        self.stages: list[Stage] = []
        self._contest = contest
        self._experiment = contest.experiment
        self._settings = contest.settings
        self._offered = offered
        self._best = self._experiment.baseline

    def _on_best(self, changes: Condition) -> Condition:
        return self._experiment.condition(changes.over(self._best))

    def _users(self, part: str) -> list[Entry]:
        """A cue or an instruction joins its own stage. Anything else runs in the last, as it is."""
        by_part = {"cue": self._offered.cues, "instruction": self._offered.instructions}
        conditions = list(map(self._on_best, by_part.get(part, ())))
        if part == self._settings.vary[-1]:
            others = [
                c for name, own in by_part.items() if name not in self._settings.vary for c in own
            ]
            conditions += map(self._experiment.condition, [*others, *self._offered.others])
        return [Entry(c, "user", cues.family_of(c.cue or "")) for c in conditions]

    def _pilot(self, budget: int | None, size: int) -> list[pilot.Attempt]:
        if budget is not None:
            size = max(3, min(size, int(_PILOT_SHARE * budget)))
        return pilot.run_pilot(self._contest, self._best, size)

    def _nominees(self, part: str, budget: int | None) -> list[Entry]:
        contest, settings = self._contest, self._settings
        if part == "template":
            return [Entry(condition, "known") for condition in self._offered.plain_prompts]
        if part == "instruction":
            texts = known_instructions(contest.sampler.kind) if settings.known else []
            return [Entry(self._on_best(Condition(instruction=text)), "known") for text in texts]
        if part == "examples":
            return example_sets(contest, self._best, self._pilot(budget, 2 * pilot.USUAL_SIZE))
        if settings.is_published:
            return cues.published_cues(contest, self._best)
        attempts = self._pilot(budget, pilot.USUAL_SIZE) if settings.nominees else []
        built_in = known_cues(self._best.loaded_template, contest.sampler.kind)
        return cues.varied_cues(
            contest, self._best, attempts, built_in=built_in, nominees=settings.nominees
        )

    def _entries(self, users: Sequence[Entry], nominees: Sequence[Entry]) -> list[Entry]:
        """The best so far, and then each candidate once. A nominee that is too long is left out."""
        entries = {self._best.id: Entry(self._best, "none")}
        texts = set()
        fitting: dict[str, bool] = {}
        for entry in [*users, *nominees]:
            condition = entry.condition
            if condition.prompt_digest not in fitting:
                fits = self._contest.fits(condition, self._offered.all_problems)
                fitting[condition.prompt_digest] = fits
            as_text = replace(condition, cue_ids=None).identity.digest
            if entry.source == "user" or (
                fitting[condition.prompt_digest] and as_text not in texts
            ):
                entries.setdefault(condition.id, entry)
            texts.add(as_text)
        named = with_distinct_names([entry.condition for entry in entries.values()])
        return [replace(entries[condition.id], condition=condition) for condition in named]

    def _race(self, part: str, entries: list[Entry], budget: int | None, bar: float | None) -> bool:
        """Whether its winner is kept. With no `bar`, any winner is."""
        title = f"Racing {len(entries) - 1} {_TITLES[part]}"
        race = self._contest.race(title, entries, budget=budget, baseline_competes=bar is not None)
        is_kept = race.winner is not None and race.lead >= (bar or 0)
        self.stages.append(Stage(part=part, entries=entries, race=race, is_kept=is_kept))
        if is_kept and race.winner is not None:
            self._best = entries[race.winner].condition
        return is_kept

    def _left(self) -> int | None:
        if self._settings.budget is None:
            return None
        return self._settings.budget - self._contest.spent

    @property
    def _grows(self) -> bool:
        settings = self._settings
        if settings.is_published or settings.is_for_shorter:
            return False
        return "cue" in settings.vary and bool(settings.nominees)

    def _run_stage(self, part: str) -> None:
        budget = self._left()
        if budget is not None:
            parts = self._settings.vary[self._settings.vary.index(part) :]
            budget = budget * _SHARES[part] // sum(_SHARES[name] for name in parts)
            if part == "cue" and self._grows:
                budget -= int(_GROWTH_SHARE * budget)
        before = self._contest.spent
        entries = self._entries(self._users(part), self._nominees(part, budget))
        if len(entries) == 1:
            if part == "examples":
                self._experiment.notes.append(
                    "The model gave no good response to use as an example."
                )
            return
        if budget is not None:
            budget -= self._contest.spent - before
        self._race(part, entries, budget, _PROBABLY if len(self._settings.vary) > 1 else None)

    def _grow(self) -> None:
        for _ in range(MOST_GROWTH):
            left = self._left()
            budget = GROWTH_BUDGET if left is None else min(GROWTH_BUDGET, left)
            if self._settings.thorough and left is None:
                budget *= 3
            if 2 * budget < GROWTH_BUDGET:
                return
            entries = self._entries([], cues.longer_cues(self._contest, self._best))
            if len(entries) == 1 or not self._race(GROWTH, entries, budget, _SURELY):
                return

    def _race_for_length(self) -> None:
        contest, settings, offered = self._contest, self._settings, self._offered
        attempts = self._pilot(settings.budget, pilot.USUAL_SIZE // 2)
        nominees = []
        if "template" in settings.vary:
            nominees += self._nominees("template", None)
        if "instruction" in settings.vary and settings.known:
            nominees += shorter.instructions(contest)
        if "examples" in settings.vary:
            nominees += example_sets(contest, self._best, shorter.short_and_good(attempts))
        if "cue" in settings.vary:
            nominees += shorter.brief_cues(contest, self._best, attempts)
        if CONTROLS in settings.vary and settings.known:
            nominees += shorter.controls(contest, attempts)
        asked = [*offered.cues, *offered.instructions, *offered.others]
        users = [Entry(self._experiment.condition(condition), "user") for condition in asked]
        entries = self._entries(users, nominees)
        if len(entries) > 1:
            self._race(LENGTH, entries, self._left(), bar=None)

    def choose(self) -> Condition | None:
        """The winner. If no stage kept its own, that of the stage that came closest is tested."""
        if self._settings.is_for_shorter:
            self._race_for_length()
        else:
            for part in self._settings.vary:
                self._run_stage(part)
        if not self.stages:
            raise CuelabError(
                "There is no candidate to race. Give a --cue or an --instruction, raise "
                "--nominees, or choose another --vary."
            )
        if self._grows and self._best.cue:
            self._grow()
        if any(stage.is_kept for stage in self.stages):
            return self._best
        closest = max(self.stages, key=lambda stage: (stage.winner is not None, stage.race.lead))
        if closest.winner is not None:
            self.stages[self.stages.index(closest)] = replace(closest, is_kept=True)
        return closest.winner
