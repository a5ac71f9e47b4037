"""`cuelab export`: the primed or cued prompts, with their reward, for TRL or verl."""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack

from cuelab.core.errors import CuelabError, require_choice
from cuelab.core.settings import Option, public
from cuelab.core.types import Problem, Result
from cuelab.core.user_code import with_absolute_path
from cuelab.engines.load import EngineSettings, Model
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.seen import without_seen
from cuelab.evaluation.show import without_weights
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.io.files import PathLike
from cuelab.runs.files import replace_file, writing
from cuelab.tasks import Task
from cuelab.training.curriculum import ConditionMix, split
from cuelab.training.recipe import Preset, TrainOptions, TrainSettings, make_recipe
from cuelab.training.reward import SETTINGS, export_obstacle, reward_settings, row_info

_REWARD_FILE = '''"""The task's reward: `reward` for TRL, and `compute_score` for verl."""

from pathlib import Path

import cuelab

reward = cuelab.Reward(Path(__file__).parent)
compute_score = reward.compute_score
'''
_AS_IT_IS = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


@dataclass(frozen=True)
class Export(Result):
    """`train` and `test` are numbers of rows."""

    trainer: str
    train: int
    test: int
    folder: str


def _rows(
    experiment: Experiment, mix: ConditionMix, problems: Sequence[Problem], trainer: str
) -> list[dict[str, Any]]:
    tokenizer = experiment.engine.tokenizer
    start = tokenizer.decode(tokenizer.encode_prompt(""))
    rows = []
    for slot, problem in enumerate(problems):
        condition = mix.choose(slot)
        text = experiment.prompter.text(problem, condition) + (condition.cue or "")
        text = text.removeprefix(start)
        extra_info = row_info(problem, condition) | {"index": slot}
        row: dict[str, Any] = {"prompt": text, "extra_info": extra_info}
        if trainer == "verl":  # which, unlike TRL, adds no start token
            row["prompt"] = [{"role": "user", "content": start + text}]
            row["data_source"] = experiment.task.name
            row["reward_model"] = {"style": "rule", "ground_truth": problem.answer}
        rows.append(row)
    return rows


def _parquet(rows: list[dict[str, Any]]) -> bytes:
    from pyarrow import Table, parquet

    data = io.BytesIO()
    parquet.write_table(Table.from_pylist(rows), data)
    return data.getvalue()


def _check_reward(task: Task, recipe: TrainSettings) -> None:
    """Another process must be able to make the same reward from the folder."""
    if recipe.reward == "random" or callable(recipe.reward):
        raise CuelabError("An exported --reward is task or file.py:function.")
    if recipe.reward_function():
        return
    task.require_labels("The task's reward")
    if obstacle := export_obstacle(task):
        raise CuelabError(obstacle)


def _reward_settings(
    experiment: Experiment, mix: ConditionMix, recipe: TrainSettings
) -> dict[str, Any]:
    conditions = mix.all()
    cues = [*(condition.cue for condition in conditions), *recipe.watch]
    settings = reward_settings(experiment, conditions) | {
        "cut_off": recipe.cut_off,
        "wrong_reward": recipe.wrong_reward,
        "solutions": [example.solution for example in conditions[0].loaded_examples],
        "cues": list(filter(None, dict.fromkeys(cues))),
    }
    if recipe.reward != "task":
        settings |= {"kind": "text", "reward": with_absolute_path(str(recipe.reward))}
    return settings


@public(TrainSettings, EngineSettings)
def export(  # type: ignore[misc]  # its own `out` stands in for the settings'
    model: Model,
    task: TaskArgument,
    out: Annotated[PathLike, Option("--out")],
    *,
    trainer: Literal["trl", "verl"] = "trl",
    preset: Preset | None = None,
    **options: Unpack[TrainOptions],
) -> Export:
    """Write primed or cued prompts and their reward function, for your own trainer.

    It takes the options of `train`, of which those that shape prompts and rewards apply.

    Args:
        model: The model whose tokenizer and chat template the prompts are for.
        task: A benchmark, word-problems, countdown, gym:NAME, a file, or module:Class.
        out: The folder for train.parquet, test.parquet and reward.py.
        trainer: Whose layout to write.
        preset: A published recipe. Options that you give override it.
    """
    require_choice("--trainer", trainer, ("trl", "verl"))
    recipe = make_recipe(preset, options)
    loaded = load_task(task)
    folder = Path(out).expanduser()
    _check_reward(loaded, recipe)
    if folder.is_file() or (any(folder.glob("*")) and not (folder / SETTINGS).exists()):
        raise CuelabError(f"{folder} is in use for something else. Choose a new --out.")
    engine = without_weights(model, EngineSettings.take(options))
    experiment = Experiment("export", engine, [loaded], replace(recipe, out=folder), gpu_limit=1)
    mix = ConditionMix(experiment, recipe)
    if any(condition.has_controls for condition in mix.all()):
        raise CuelabError(
            "A ban, a thinking budget and longer thinking act while a rollout is sampled, so "
            "exported prompts cannot carry them. Leave them out, or use `cuelab train`."
        )
    train, test = split(experiment, loaded, mix.given, recipe.test_problems)
    test = without_seen(test, experiment.history.problems)

    files = {
        SETTINGS: json.dumps(_reward_settings(experiment, mix, recipe), indent=2).encode(),
        "reward.py": _REWARD_FILE.encode(),
        "train.parquet": _parquet(_rows(experiment, mix, train, trainer)),
        "test.parquet": _parquet(_rows(experiment, mix, test, trainer)),
    }
    if trainer == "verl":
        files["chat_template.jinja"] = _AS_IT_IS.encode()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        replace_file(folder / name, [data])
    return Export(trainer=trainer, train=len(train), test=len(test), folder=os.fspath(folder))
