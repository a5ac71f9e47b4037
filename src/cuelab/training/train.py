"""`cuelab train`: check the job, train, and score the held-out problems before and after."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import numpy as np

from cuelab.core import stats
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.corpus.edit import Edit
from cuelab.engines.load import EngineSettings, Model, model_folder, open_next_model
from cuelab.evaluation.evaluate import GPU_LIMIT, plan_evaluation, run_evaluation
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.scores import score
from cuelab.evaluation.settings import RunSettings
from cuelab.evaluation.summary import planned_rollouts
from cuelab.evaluation.tasks import TaskLike, load_task
from cuelab.io.files import PathLike
from cuelab.runs import Run
from cuelab.runs.evidence import write_evidence
from cuelab.tasks import Task
from cuelab.traces.responses import FieldOptions, Fields
from cuelab.training.datasets import Documents, SftDataset, Traces
from cuelab.training.recipe import Preset, TrainOptions, TrainSettings, make_recipe
from cuelab.training.result import HeldOutReward, Training
from cuelab.training.reward import own_reward

if TYPE_CHECKING:
    from cuelab.training.job import TrainingJob

TEST_ROLLOUTS = 4


@dataclass(frozen=True)
class _Test:
    """One model's rollouts of the held-out problems."""

    condition: Condition
    rollouts: Rollouts
    rewards: stats.Array | None  # [P], by the user's own function


def checkpoint_model(
    base: str, settings: EngineSettings, checkpoint: PathLike
) -> tuple[str, EngineSettings]:
    """How to open a checkpoint. An adapter goes on its base as given, which may have moved."""
    is_adapter = Path(checkpoint, "adapter_config.json").is_file()
    if is_adapter and not Path(base, "adapter_config.json").is_file():
        return base, replace(settings, adapter=checkpoint)
    return os.fspath(checkpoint), settings.for_checkpoint()


def _test(
    job: "TrainingJob",
    task: Task,
    recipe: TrainSettings,
    model: tuple[str, EngineSettings],
    out: Path,
) -> _Test:
    """Under training's fullest condition: with its examples and first cue, if it used them."""
    trained = job.mix.all()[0]
    settings = replace(recipe.run_settings.without_prompt(), max_tokens=job.cap, out=out)
    held_out = replace(task, problems=tuple(job.test), notes=())
    experiment = Experiment(
        "eval",
        open_next_model(*model),
        [held_out],
        settings,
        gpu_limit=GPU_LIMIT,
        inherited=trained.without_cue(),
    )
    cue = Condition(cue=trained.cue, cue_ids=trained.cue_ids)
    plan = plan_evaluation(experiment, [cue], rollouts=TEST_ROLLOUTS)
    run_evaluation(plan)
    run = Run(out)
    rollouts = planned_rollouts(run)[-1]
    rewards = None
    if function := recipe.reward_function():
        rewards = np.zeros(len(rollouts))
        for index, (problem, records) in enumerate(zip(plan.problems, rollouts, strict=True)):
            texts = [rollout.cue + rollout.text for rollout in map(run.read, records)]
            rewards[index] = np.mean([own_reward(function, problem, text) for text in texts])
    return _Test(plan.conditions[-1], rollouts, rewards)


def _held_out_reward(before: _Test, after: _Test) -> HeldOutReward | None:
    if before.rewards is None or after.rewards is None:
        return None
    change = after.rewards - before.rewards
    spread = float(np.ptp([before.rewards, after.rewards]))
    return HeldOutReward(
        before=float(before.rewards.mean()),
        after=float(after.rewards.mean()),
        change=float(change.mean()),
        interval=stats.mean_interval(change, (-spread, spread)),
    )


def _with_tests(result: Training, before: _Test, after: _Test, recipe: TrainSettings) -> Training:
    note = (
        f"The held-out problems were sampled at temperature {recipe.temperature:g}. By default "
        f"`eval` and `compare` use {RunSettings.temperature:g}, so their figures differ."
    )
    return replace(
        result,
        before=score(before.condition, before.rollouts),
        after=score(after.condition, after.rollouts, before.rollouts),
        held_out_reward=_held_out_reward(before, after),
        notes=[*result.notes, note],
    )


def _cautions(steps: list[dict[str, Any]]) -> list[str]:
    flat = [row["no_signal"] for row in steps if "no_signal" in row]
    if flat and sum(flat) > 0.9 * len(flat):
        return [
            f"In {sum(flat) / len(flat):.0%} of the groups all rewards were equal, which teaches "
            "nothing. The task may be too hard or too easy, or --max-tokens too low."
        ]
    return []


def run_training(
    model: Model,
    task: Task | None,
    recipe: TrainSettings,
    engine_settings: EngineSettings,
    *,
    dataset: SftDataset | None = None,
    test: bool = True,
) -> Training:
    """GRPO on the task, or supervised training on the dataset."""
    name, engine_settings = model_folder(model, engine_settings)
    if dataset is None:
        assert task
        if recipe.rollouts < 2:
            raise CuelabError(
                "GRPO compares a problem's rollouts, so --rollouts must be 2 or more."
            )
        if recipe.reward == "task":
            task.require_labels("Without a --reward of your own, GRPO")
    elif recipe.cue or recipe.primed_share < 1 or recipe.reward != "task":
        raise CuelabError(
            "--cue, --primed-share and --reward are for GRPO. With --sft, put cues in the traces."
        )

    # torch takes seconds to import.
    from cuelab.training.checkpoints import latest
    from cuelab.training.job import TrainingJob

    job = TrainingJob(
        model=name, task=task, dataset=dataset, recipe=recipe, engine_settings=engine_settings
    )
    with job.open() as run:
        folder = job.train(run)
        job.distributed.barrier()  # until the last checkpoint is there
        checkpoint = str(latest(folder)[1])
        steps = Run(folder).table("steps")
        result = Training(
            model=job.experiment.info.model,
            task=task.name if task else getattr(dataset, "name", ""),
            steps=steps,
            adapter=checkpoint,
            before=None,
            after=None,
            memory=job.memory.total / 1e9,
            notes=[*dict.fromkeys(job.experiment.notes), *_cautions(steps)],
            run=str(folder),
        )
        if run is None:
            return result
        if task and test and job.test:
            trained = checkpoint_model(name, engine_settings, checkpoint)
            before = _test(job, task, recipe, (name, engine_settings), folder / "test-0")
            after = _test(job, task, recipe, trained, folder / f"test-{len(steps)}")
            result = _with_tests(result, before, after, recipe)
            write_evidence(run, {"before": before.rollouts, "after": after.rollouts})
        run.write_result(result.to_dict())
        return result


class _Options(TrainOptions, FieldOptions, total=False):
    """With the fields of `Fields`."""


@public(TrainSettings, Fields, EngineSettings)
def train(
    model: Model,
    task: Annotated[TaskLike | None, Option("--task", task=True)] = None,
    *,
    preset: Preset | None = None,
    sft: PathLike | None = None,
    corpus: PathLike | None = None,
    edit: Annotated[Edit | None, Option(hidden=True)] = None,
    test: Annotated[bool, Option(hidden=True)] = True,
    **options: Unpack[_Options],
) -> Training:
    """Train with GRPO under any prompt or cue, or fine-tune on traces or documents.

    Args:
        model: A Hub name, a model folder, or an adapter to train further.
        task: A benchmark, word-problems, countdown, gym:NAME, a file, or module:Class.
        preset: A published recipe. Options that you give override it.
        sft: A run or log of traces to fine-tune on, in place of GRPO. The task is then the test.
        corpus: Documents to train on, token by token, in place of GRPO.
        edit: A change to make to the documents as they are read.
        test: Score the held-out problems. Under `accelerate launch`, the first process does.
    """
    recipe = make_recipe(preset, options)
    fields = Fields.take(options)
    if not (task or sft or corpus) or (sft and corpus):
        raise CuelabError("Give --task for GRPO, or one of --sft TRACES and --corpus TEXT.")
    dataset: SftDataset | None = None
    if sft:
        dataset = Traces(sft, fields)
    elif corpus:
        dataset = Documents.for_training(corpus, fields.names(), edit, recipe)
    loaded = load_task(task) if task else None
    engine_settings = EngineSettings.take(options)
    return run_training(model, loaded, recipe, engine_settings, dataset=dataset, test=test)
