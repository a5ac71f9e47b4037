"""Rewards, for cuelab's trainer and, through an exported folder, for TRL's and verl's."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cuelab.core.conditions import AnswerExtraction, Condition
from cuelab.core.errors import CuelabError
from cuelab.core.types import Grade, Message, Problem
from cuelab.core.user_code import import_named, with_absolute_path
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.tasks import load_task
from cuelab.grading.judged import JudgeGrader
from cuelab.grading.kinds import grader_of_kind
from cuelab.grading.response import Response
from cuelab.io.files import PathLike, read_text
from cuelab.tasks import Task
from cuelab.text.thinking import opened_by
from cuelab.training.recipe import RewardFunction

SETTINGS = "cuelab.json"


def task_reward(grade: Grade, wrong_reward: float) -> float | None:
    """The grader's score. None if it has none."""
    if grade.score == 0 and grade.answer is not None and not grade.malformed:
        return wrong_reward
    return grade.score


def own_reward(function: RewardFunction, problem: Problem, response: str) -> float:
    value: Any = function(problem, response)
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise CuelabError(
            f"The reward function returned {value!r} for {problem.text[:50]!r}. It must return a "
            "finite number."
        )
    return float(value)


def export_obstacle(task: Task) -> str | None:
    """Why another process could not grade this task from a folder, if there is a reason."""
    if isinstance(task.grader, JudgeGrader):
        return "A judge cannot be exported. Give --reward file.py:function."
    if task.grader.identity is None and not task.source:
        return "The reward must be able to import your task. Give it as module:Class."
    return None


def reward_settings(experiment: Experiment, conditions: Sequence[Condition]) -> dict[str, Any]:
    """What `Reward` reads from its folder, to give the grader's score under these conditions."""
    task = experiment.task
    by_condition = {}
    for condition in conditions:
        by_condition[condition.id] = {
            "reading": asdict(condition.loaded_template.extraction),
            "stop": condition.loaded_template.stop,
            "opening": opened_by(experiment.prompter.text(task.problems[0], condition)),
        }
    return {
        "source": task.source and with_absolute_path(task.source),
        "kind": task.kind,
        "labels": list(getattr(task.grader, "labels", ())),
        **by_condition[conditions[0].id],
        "conditions": by_condition,
        "end_ids": experiment.info.end_ids,
        "cut_off": "grade",
        "wrong_reward": 0.0,
    }


def row_info(problem: Problem, condition: Condition) -> dict[str, Any]:
    """What `Reward` needs to know of one row. Every value is text, so any table can hold it."""
    return {
        "problem": problem.text,
        "answer": problem.answer,
        "data": json.dumps(dict(problem.data), default=str),
        "history": json.dumps([[turn.role, turn.content] for turn in problem.history]),
        "row": json.dumps(dict(problem.row), default=str),
        "condition": condition.id,
        "cue": condition.cue,
    }


class Reward:
    """The reward of a folder that `cuelab export` wrote. Pass it to TRL as a reward function."""

    def __init__(self, folder: PathLike) -> None:
        self.__name__ = "cuelab"
        path = Path(folder, SETTINGS)
        if not path.is_file():
            raise CuelabError(f"{folder} is not a folder that `cuelab export` wrote.")
        self.settings: dict[str, Any] = json.loads(read_text(path))
        if source := self.settings["source"]:
            self._grader = load_task(source).grader
        else:
            self._grader = grader_of_kind(self.settings["kind"], self.settings.get("labels", ()))
        self._function = None
        if reward := self.settings.get("reward"):
            self._function = import_named(reward, "the reward")

    def score(self, text: str, row: Mapping[str, Any], *, cut_off: bool = False) -> float:
        """Of a continuation, given its row's `extra_info`."""
        # Rows of several conditions each name their own way of reading.
        settings = self.settings | self.settings.get("conditions", {}).get(row.get("condition"), {})
        # Other trainers do not stop where a base model starts another problem.
        ends = [text.index(stop) for stop in settings["stop"] if stop in text]
        if cut_off and not ends and settings["cut_off"] != "grade":
            return 0.0
        text = row["cue"] + text[: min(ends, default=len(text))]
        problem = Problem(
            row["problem"],
            row["answer"],
            json.loads(row["data"]),
            history=tuple(Message(*turn) for turn in json.loads(row.get("history", "[]"))),
            row=json.loads(row.get("row", "{}")),
        )
        if self._function:
            return own_reward(self._function, problem, text)
        response = Response(settings["opening"] + text, AnswerExtraction(**settings["reading"]))
        return task_reward(self._grader.grade(problem, response), settings["wrong_reward"]) or 0.0

    def __call__(
        self,
        *,
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        extra_info: Sequence[Mapping[str, Any]],
        **_: Any,
    ) -> list[float]:
        """As TRL calls it."""
        rewards = []
        for text, ids, row in zip(completions, completion_ids, extra_info, strict=True):
            rewards.append(self.score(text, row, cut_off=ids[-1] not in self.settings["end_ids"]))
        return rewards

    def compute_score(
        self,
        data_source: str,
        solution_str: str,
        ground_truth: str,
        extra_info: Mapping[str, Any],
        **_: Any,
    ) -> float:
        """As verl calls it. It does not say whether a response was cut off."""
        return self.score(solution_str, extra_info)
