"""What chose or trained something never scores it.

A checkpoint carries the problems of all its training stages, and a search those that it selected
on. They are known by fingerprints, so they are found again in another file or layout.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path

import msgspec

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Problem
from cuelab.engines import EngineInfo
from cuelab.evaluation.prompts import spells_its_cue
from cuelab.io.files import PathLike
from cuelab.runs import Run
from cuelab.runs.run import write_json
from cuelab.text.tokenizer import Tokenizer

HISTORY_FILE = "cuelab-training.json"

_LABEL = re.compile(
    r"^\W*(?:[A-Za-z]+ ?\d*:|<\|[^|]*\|>\w*)\s*"
)  # "Question: ", or a turn's header
_ENDING = re.compile(r"\s*(?:<\|[^|]*\|>\w*|(?:Answer|Solution|A):)\s*$")
_MOST_LINES = 12


def fingerprints(problem: Problem) -> set[str]:
    """A Countdown puzzle is also the same whatever the order of its numbers."""
    found = {problem.fingerprint}
    if "numbers" in problem.data and "target" in problem.data:
        found.add(digest(sorted(map(str, problem.data["numbers"])), str(problem.data["target"])))
    return found


def prompt_fingerprints(problem: Problem) -> set[str]:
    """A log's prompt may hold its problem inside a template: any run of its lines could be it."""
    lines = [line for line in problem.text.split("\n") if line.strip()][-_MOST_LINES:]
    found = {problem.fingerprint, Problem(problem.text).fingerprint}
    for start in range(len(lines)):
        for end in range(start + 1, len(lines) + 1):
            span = "\n".join(lines[start:end])
            for text in (span, _ENDING.sub("", _LABEL.sub("", span))):
                found.add(Problem(text).fingerprint)
    return found


def without_seen(problems: Iterable[Problem], seen: frozenset[str]) -> list[Problem]:
    if not seen:
        return list(problems)
    return [problem for problem in problems if seen.isdisjoint(fingerprints(problem))]


@dataclass(frozen=True, slots=True)
class TrainingHistory:
    """What a model was trained on, in all its stages, and the condition of its last stage."""

    problems: frozenset[str] = frozenset()  # fingerprints
    condition: Condition | None = None

    def then(self, problems: Iterable[str], condition: Condition | None) -> "TrainingHistory":
        """The problems that chose a stage's condition count with those that it trained on."""
        seen = self.problems.union(problems)
        if condition is None:
            return TrainingHistory(seen, self.condition)
        return TrainingHistory(seen.union(condition.chosen_on), replace(condition, chosen_on=()))

    def write(self, folder: Path) -> None:
        condition = msgspec.to_builtins(self.condition)
        write_json(
            folder / HISTORY_FILE, {"condition": condition, "problems": sorted(self.problems)}
        )


def _format_1_history(checkpoint: Path) -> TrainingHistory:
    """Such a checkpoint has no file of its own, but the run around it has its rollouts."""
    if checkpoint.parent.name != "checkpoints" or not Run.exists(checkpoint.parent.parent):
        return TrainingHistory()
    run = Run(checkpoint.parent.parent)
    condition = run.manifest.baseline
    if condition and not run.settings["primed_share"]:
        condition = replace(condition, examples=())
    earlier = history_in(Path(run.settings["model"]))
    return earlier.then((problem for problem, _, _ in run.records), condition)


def history_in(folder: Path) -> TrainingHistory:
    path = folder / HISTORY_FILE
    if not path.is_file():
        return _format_1_history(folder) if folder.is_absolute() else TrainingHistory()
    try:
        return msgspec.convert(json.loads(path.read_bytes()), TrainingHistory)
    except (ValueError, msgspec.ValidationError) as error:
        raise CuelabError(f"{path} is damaged: {error}.") from error


def training_history(info: EngineInfo) -> TrainingHistory:
    """Of the model's weights and of its adapter. It is empty for a model from elsewhere."""
    history = history_in(Path(info.model))
    if info.adapter_folder:
        adapter = history_in(Path(info.adapter_folder))
        history = history.then(adapter.problems, adapter.condition)
    return history


@dataclass(frozen=True, slots=True)
class SearchWinner:
    """What a search hands on to a later command."""

    condition: Condition
    baseline: Condition
    verdict: str
    selected_on: frozenset[str]  # fingerprints
    task: str

    @property
    def changes(self) -> Condition:
        """Only what the winner changes, so that it can be tried on another baseline."""
        changed = {}
        for entry in fields(Condition):
            value = getattr(self.condition, entry.name)
            if entry.compare and value != getattr(self.baseline, entry.name):
                changed[entry.name] = value
        return Condition(**changed)


def read_search(path: PathLike, tokenizer: Tokenizer) -> SearchWinner:
    run = Run(path)
    if run.command != "search":
        raise CuelabError(f"--cue-from needs a run of `cuelab search`, and {path} is not one.")
    result = run.result()
    baseline = run.manifest.baseline
    assert baseline
    if result.get("condition"):
        condition = msgspec.convert(result["condition"], Condition)
    elif result["winner"] is not None:  # format 1 has only its cue
        condition = Condition(cue=result["winner"], cue_ids=result["winner_ids"]).over(baseline)
    else:
        raise CuelabError(f"The search in {path} found no candidate to evaluate.")
    if tokenizer.is_text or condition.join == "text":  # then only the cue's text counts
        condition = replace(condition, cue_ids=None)
    elif not spells_its_cue(condition, tokenizer):
        raise CuelabError(
            f"The search in {path} used another tokenizer, so its cue's ids mean other text here. "
            "Pass the cue with --cue."
        )
    return SearchWinner(
        condition=condition,
        baseline=baseline,
        verdict=result["verdict"],
        selected_on=frozenset(run.manifest.selected_on),
        task=run.manifest.tasks[0],
    )
