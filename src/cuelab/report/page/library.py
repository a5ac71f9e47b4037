"""The rollouts that a page holds, and the sets of them that its figures lead to.

A set is written as the list of its own rollouts, problem by problem, with how many there are in
all. So the page never has to work out which rollouts are behind a figure, and can always say how
many it lacks.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cuelab.core.types import Rollout
from cuelab.core.wording import counted
from cuelab.report.context import OpenRuns
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import rate
from cuelab.report.page.markup import Markup, shortened
from cuelab.report.page.sampling import ByProblem, Sides, in_order
from cuelab.report.wording import describe_condition, describe_sampling
from cuelab.runs import Run
from cuelab.runs.log import Key, Record

_LONGEST_ANSWER = 200  # characters
_LONGEST_NAME = 80

_Place = tuple[str, Key]  # a rollout's run, and its key there


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a page may hold."""

    rollouts: int
    characters: int


def verdict(score: float | None, answer: str | None, finish: str) -> str:
    """Cut off, unanswered and wrong are three things. It is empty where there is no score."""
    if score is None:
        return ""
    if score >= 1:
        return "right"
    if score > 0:
        return "partly right"
    if answer is not None:
        return "wrong"
    if finish == "length":
        return "cut off"
    return "no answer"


def _facts(rollout: Rollout) -> str:
    facts = []
    if rollout.answer is not None:
        facts.append(f"answer {rollout.answer[:_LONGEST_ANSWER]}")
    if rollout.score is not None and 0 < rollout.score < 1:
        facts.append(f"score {rate(rollout.score)}")
    if rollout.reward is not None:
        facts.append(f"reward {rate(rollout.reward)}")
    tokens = counted(len(rollout.token_ids), "token")
    if rollout.finish == "length":
        tokens = f"stopped at {tokens}"
    facts.append(tokens)
    if forced := sum(end - start for start, end in rollout.forced):
        facts.append(f"{forced} of them forced by the thinking control")
    if rollout.checkpoint is not None:
        facts.append(f"step {rollout.checkpoint}")
    return " · ".join(facts)


def _place(record: Record) -> _Place:
    return record.run, record.id


class Library:
    """Collects sets and runs while the views are encoded. `fill` then chooses the rollouts."""

    def __init__(self, runs: OpenRuns, markup: Markup) -> None:
        self._runs = runs
        self._markup = markup
        self._run_names: dict[Run, str] = {}
        self._set_numbers: dict[RolloutSet, int] = {}
        self._grouped: dict[RolloutSet, ByProblem] = {}
        self._blocks: list[list[Sides]] = [[]]

        self._rollouts: list[dict[str, Any]] = []
        self._rollout_numbers: dict[_Place, int] = {}
        self._problems: list[dict[str, Any]] = []
        self._problem_numbers: dict[str, int] = {}
        self._conditions: list[dict[str, Any]] = []
        self._condition_numbers: dict[tuple[Run, str], int] = {}
        self._characters = 0

    def next_block(self) -> None:
        """The sets that are linked from now on share the turns of one block."""
        self._blocks.append([])

    def _sides(self, rollouts: RolloutSet) -> Sides:
        if rollouts not in self._grouped:
            self._grouped[rollouts] = self._runs.by_problem(rollouts.records)
        beside: ByProblem = {}
        if rollouts.beside:
            beside = self._sides(rollouts.beside).own
        return Sides(self._grouped[rollouts], beside)

    def link(self, rollouts: RolloutSet | None) -> int | None:
        """The number by which the page knows a set. None if there is nothing to open."""
        if rollouts is None or not rollouts.records:
            return None
        if rollouts not in self._set_numbers:
            self._set_numbers[rollouts] = len(self._set_numbers)
            self._blocks[-1].append(self._sides(rollouts))
            self.link(rollouts.beside)
        return self._set_numbers[rollouts]

    def add_run(self, run: Run, name: str) -> None:
        """Offer all its rollouts, under each condition, whether or not a figure leads to them."""
        if run in self._run_names or not run.records:
            return
        self._run_names[run] = name
        by_condition = defaultdict(list)
        for record in run.records.values():
            by_condition[record.condition].append(record)
        for records in by_condition.values():
            self._blocks[-1].append(Sides(self._runs.by_problem(records), {}))

    def _problem_number(self, record: Record) -> int:
        key = self._runs.problem_key(record)
        if key not in self._problem_numbers:
            run = self._runs.run_of(record)
            problem = self._runs.problems(run)[record.problem]
            reference = problem.answer
            if run.manifest.kind == "code":
                reference = problem.data.get("test", reference)
            turns = [f"{turn.role}: {turn.content}\n" for turn in problem.history]
            row = {
                "text": self._markup.problem("".join([*turns, problem.text])),
                "reference": shortened(reference),
            }
            self._problem_numbers[key] = len(self._problems)
            self._problems.append(row)
            self._characters += len(json.dumps(row))
        return self._problem_numbers[key]

    def _condition_number(self, run: Run, condition_id: str) -> int:
        if (run, condition_id) not in self._condition_numbers:
            condition = run.manifest.conditions[condition_id]
            changes = describe_condition(condition, run.manifest.baseline)
            changes.pop("cue", None)  # which each rollout shows
            self._condition_numbers[run, condition_id] = len(self._conditions)
            self._conditions.append(
                {
                    "run": list(self._run_names).index(run),
                    "name": condition.name[:_LONGEST_NAME],
                    "sampling": describe_sampling(run, condition),
                    "changes": {name: shortened(text) for name, text in changes.items()},
                }
            )
        return self._condition_numbers[run, condition_id]

    def _add_rollout(self, record: Record) -> None:
        run = self._runs.run_of(record)
        self._run_names.setdefault(run, run.path.name)
        rollout = run.read(record)
        examples = run.manifest.conditions[record.condition].loaded_examples
        score = rollout.score if run.is_graded else None
        row = {
            "problem": self._problem_number(record),
            "condition": self._condition_number(run, record.condition),
            "verdict": verdict(score, rollout.answer, rollout.finish),
            "cutOff": rollout.finish == "length",
            "facts": _facts(rollout),
            **self._markup.response(rollout.cue, rollout.text, [e.solution for e in examples]),
        }
        self._rollout_numbers[_place(record)] = len(self._rollouts)
        self._rollouts.append(row)
        self._characters += len(json.dumps(row))

    def _lacking(self, records: Sequence[Record]) -> list[Record]:
        places = {_place(record): record for record in records}
        return [record for place, record in places.items() if place not in self._rollout_numbers]

    def _numbers(self, records: Sequence[Record]) -> list[int]:
        """Of those that are on the page."""
        numbers = [self._rollout_numbers.get(_place(record)) for record in records]
        return [number for number in numbers if number is not None]

    def _encode_set(self, rollouts: RolloutSet) -> dict[str, Any]:
        sides = self._sides(rollouts)
        problems = []
        for key, records in sides.own.items():
            if key not in self._problem_numbers or not (numbers := self._numbers(records)):
                continue
            outcome = rollouts.outcome(records)
            problems.append(
                {
                    "problem": self._problem_numbers[key],
                    "rollouts": numbers,
                    "total": len(records),
                    "value": outcome.value,
                    "outcome": outcome.text,
                    # Other sets may have brought a few of its rollouts, too few to be read alone.
                    "listed": not self._lacking(sides.batch(key)),
                }
            )
        return {
            "label": rollouts.label,
            "total": len(rollouts.records),
            "totalProblems": len(sides.own),
            "problems": problems,
            "beside": self.link(rollouts.beside),
            "chosen": self._numbers(rollouts.chosen.records) if rollouts.chosen else [],
        }

    def fill(self, limits: Limits) -> dict[str, Any]:
        """The page's rollouts, with the problems, conditions, runs and sets that they are of."""
        for batch in in_order(self._blocks):
            new = self._lacking(batch)
            has_room = len(self._rollouts) + len(new) <= limits.rollouts
            if not has_room or self._characters > limits.characters:
                break
            for record in new:
                self._add_rollout(record)

        shown = Counter(folder for folder, _ in self._rollout_numbers)
        runs = []
        for run, name in self._run_names.items():
            runs.append({"name": name, "shown": shown[str(run.path)], "total": len(run.records)})
        return {
            "runs": runs,
            "conditions": self._conditions,
            "sets": list(map(self._encode_set, self._set_numbers)),
            "problems": self._problems,
            "rollouts": self._rollouts,
        }
