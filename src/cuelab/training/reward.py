"""A task's reward, for cuelab's trainer and, through an exported folder, for TRL's and verl's."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.types import Grade, Problem
from cuelab.evaluation.tasks import load_task
from cuelab.grading.kinds import grader_of_kind
from cuelab.grading.response import Reading, Response
from cuelab.io.files import PathLike, read_text

SETTINGS = "cuelab.json"


def reward_for(grade: Grade, wrong: float) -> float:
    return 1.0 if grade.correct else wrong * (grade.answer is not None and not grade.malformed)


class Reward:
    """Of a folder that `cuelab export` wrote. Pass it to TRL as a reward function."""

    def __init__(self, folder: PathLike) -> None:
        self.__name__ = "cuelab"
        if not (path := Path(folder, SETTINGS)).is_file():
            raise CuelabError(f"{folder} is not a folder that `cuelab export` wrote.")
        self.settings: dict[str, Any] = json.loads(read_text(path))
        source = self.settings["source"]
        self._grader = load_task(source).grader if source else grader_of_kind(self.settings["kind"])
        self._reading = Reading(**self.settings["reading"])

    def score(self, text: str, row: Mapping[str, Any], *, cut_off: bool = False) -> float:
        """Of a continuation, given its row's `extra_info`."""
        # Other trainers do not stop where a base model starts another problem.
        ends = [text.index(stop) for stop in self.settings["stop"] if stop in text]
        if cut_off and not ends and self.settings["cut_off"] != "grade":
            return 0.0
        problem = Problem(row["problem"], row["answer"], json.loads(row["data"]))
        whole = self.settings["opening"] + row["cue"] + text[: min(ends, default=len(text))]
        grade = self._grader.grade(problem, Response(whole, self._reading))
        return reward_for(grade, self.settings["wrong_reward"])

    def __call__(
        self,
        *,
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        extra_info: Sequence[Mapping[str, Any]],
        **_: Any,
    ) -> list[float]:
        rows, ends = (
            zip(completions, completion_ids, extra_info, strict=True),
            self.settings["end_ids"],
        )
        return [self.score(text, row, cut_off=ids[-1] not in ends) for text, ids, row in rows]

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
