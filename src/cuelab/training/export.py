"""`cuelab export`: the primed or cued prompts, with their reward, for TRL or verl."""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, require_choice
from cuelab.core.types import Problem, Result
from cuelab.engines import Engine
from cuelab.engines.source import find_model
from cuelab.evaluation.options import Options
from cuelab.evaluation.setup import Setup
from cuelab.io.files import PathLike
from cuelab.runs.files import replace_file, writing
from cuelab.tasks import Task
from cuelab.training.curriculum import Prompts, split
from cuelab.training.recipe import make_recipe
from cuelab.training.reward import SETTINGS

_REWARD_FILE = '''"""The task's reward: `reward` for TRL, and `compute_score` for verl."""

from pathlib import Path

import cuelab

reward = cuelab.Reward(Path(__file__).parent)
compute_score = reward.compute_score
'''
_AS_IT_IS = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


@dataclass(frozen=True)
class Export(Result):
    trainer: str
    train: int  # rows
    test: int
    folder: str


def _rows(
    prompts: Prompts, problems: Sequence[Problem], task: str, trainer: str
) -> list[dict[str, Any]]:
    tokenizer, rows = prompts.primed.tokenizer, []
    start = tokenizer.decode(tokenizer.encode_prompt(""))
    for slot, problem in enumerate(problems):
        condition = prompts.choose(slot)
        text = (condition.template.render(problem, tokenizer) + condition.cue.text).removeprefix(
            start
        )
        about = {
            "problem": problem.text,
            "answer": problem.answer,
            "data": json.dumps(dict(problem.data)),
        }
        row: dict[str, Any] = {
            "prompt": text,
            "extra_info": about | {"cue": condition.cue.text, "index": slot},
        }
        if trainer == "verl":  # which, unlike TRL, adds no start token
            row["prompt"] = [{"role": "user", "content": start + text}]
            row |= {
                "data_source": task,
                "reward_model": {"style": "rule", "ground_truth": problem.answer},
            }
        rows.append(row)
    return rows


def _parquet(rows: list[dict[str, Any]]) -> bytes:
    from pyarrow import Table, parquet

    parquet.write_table(Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def export(
    model: PathLike | Engine,
    task: Task,
    out: PathLike,
    *,
    trainer: str = "trl",
    preset: str | None = None,
    **settings: Any,
) -> Export:
    """Write train.parquet, test.parquet and reward.py. Only the model's tokenizer is used.

    `settings` are the fields of `Recipe` that shape prompts and rewards.
    """
    require_choice("--trainer", trainer, ("trl", "verl"))
    recipe, folder = make_recipe(preset, settings), Path(out).expanduser()
    if task.grader.identity is None and not task.source:
        raise CuelabError("The reward must be able to import your task. Give it as module:Class.")
    if folder.is_file() or (any(folder.glob("*")) and not (folder / SETTINGS).exists()):
        raise CuelabError(f"{folder} is in use for something else. Choose a new --out.")
    engine: Any = find_model(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    setup = Setup(engine, [task], Options(**recipe.prompt_options()), 1)
    prompts, (train, test) = (
        Prompts(setup.prompter, recipe),
        split(setup, task, recipe.test_problems),
    )
    location, _, name = (task.source or "").rpartition(":")
    stored = {
        "source": f"{Path(location).resolve()}:{name}" if location.endswith(".py") else task.source,
        "kind": task.kind,
        "reading": asdict(setup.template.reading),
        "opening": "<think>" * setup.prompter.opens_thinking(train[0]),
        "stop": setup.template.stop,
        "end_ids": setup.info.end_ids,
        "cut_off": recipe.cut_off,
        "wrong_reward": recipe.wrong_reward,
        "solutions": [example.solution for example in setup.template.examples],
        "cues": [cue for cue in (*recipe.cue, *recipe.watch) if cue],
    }
    files = {SETTINGS: json.dumps(stored, indent=2).encode(), "reward.py": _REWARD_FILE.encode()}
    for part, problems in (("train", train), ("test", test)):
        files[f"{part}.parquet"] = _parquet(_rows(prompts, problems, task.name, trainer))
    files |= {"chat_template.jinja": _AS_IT_IS.encode()} if trainer == "verl" else {}
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for file, data in files.items():
        replace_file(folder / file, [data])
    return Export(trainer, len(train), len(test), os.fspath(folder))
