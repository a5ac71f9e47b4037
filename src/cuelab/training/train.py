"""`cuelab train`."""

import gc
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.corpus.edit import Edit
from cuelab.engines import load_engine
from cuelab.evaluation.evaluate import evaluate
from cuelab.evaluation.options import Options
from cuelab.evaluation.scores import Score, score
from cuelab.evaluation.summary import planned_rollouts
from cuelab.io.files import PathLike
from cuelab.runs import Run
from cuelab.tasks import Task
from cuelab.traces.responses import Fields
from cuelab.training.datasets import Documents, SftDataset, Traces
from cuelab.training.recipe import Recipe, make_recipe
from cuelab.training.result import Training

TEST_ROLLOUTS = 4


def for_checkpoint(engine_options: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's folder names its own base."""
    return {
        name: value for name, value in engine_options.items() if name not in ("adapter", "revision")
    }


def _test(
    models: Mapping[str, tuple[str, Mapping[str, Any]]],
    task: Task,
    recipe: Recipe,
    cap: int,
    folder: Path,
) -> tuple[Score, Score]:
    """Before and after, under the examples and the first cue if training used them at all."""
    cue = recipe.cue[:1] if recipe.cued_share else ()
    examples, tables = recipe.example if recipe.primed_share else (), []
    for name, (model, engine_options) in models.items():
        gc.collect()
        options = recipe.prompt_options(max_tokens=cap, example=examples, out=folder / name)
        done = evaluate(
            load_engine(model, **engine_options), task, cue, rollouts=TEST_ROLLOUTS, **options
        )
        tables.append(planned_rollouts(Run(done.run))[-1])
    named = done.conditions[-1].cue, done.conditions[-1].cue_ids
    return score(*named, tables[0]), score(*named, tables[1], tables[0])


def _cautions(steps: list[dict[str, Any]]) -> list[str]:
    flat = [row["no_signal"] for row in steps if "no_signal" in row]
    if flat and sum(flat) > 0.9 * len(flat):
        return [
            f"In {sum(flat) / len(flat):.0%} of the groups all rewards were equal, which teaches "
            "nothing. The task may be too hard or too easy, or --max-tokens too low."
        ]
    return []


def train(
    model: PathLike,
    task: Task | None = None,
    *,
    preset: str | None = None,
    sft: PathLike | None = None,
    corpus: PathLike | None = None,
    edit: Edit | None = None,
    test: bool = True,
    fields: Fields | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Training:
    """Train a model or adapter.

    It learns with GRPO on `task`, on the traces in `sft`,
    or to predict the documents of `corpus` as `edit` changes them.

    `settings` are the fields of `Recipe`, and override the `preset`'s. `engine_options` are those
    of `load_engine`. Without `test`, the held-out problems are not scored; under `accelerate
    launch`, only the first process scores them.
    """
    recipe, engine_options = make_recipe(preset, settings), engine_options or {}
    if not isinstance(model, str | os.PathLike):
        raise CuelabError("Training takes a model's name or folder, not an engine.")
    if not (task or sft or corpus) or (sft and corpus):
        raise CuelabError("Give --task for GRPO, or one of --sft TRACES and --corpus TEXT.")
    if not (sft or corpus) and recipe.rollouts < 2:
        raise CuelabError("GRPO compares a problem's rollouts, so --rollouts must be 2 or more.")
    if (sft or corpus) and (recipe.cue or recipe.primed_share < 1):
        raise CuelabError(
            "--cue and --primed-share are for GRPO. With --sft, put them in the traces."
        )

    # torch takes seconds to import.
    from cuelab.training.checkpoints import latest
    from cuelab.training.session import Session

    lessons: SftDataset | None = Traces(sft, fields) if sft else None
    if corpus:
        most = recipe.steps and recipe.steps * recipe.problems
        lessons = Documents(corpus, (fields or Fields()).names(), edit, most, recipe.seed)
    name = os.fspath(model)
    session = Session(name, task, lessons, recipe, engine_options)
    with session.open() as run:
        folder = session.train(run)
        session.distributed.gather([None])  # until the last checkpoint is there
        before = after = None
        notes = list(dict.fromkeys(session.notes))
        trained, steps = str(latest(folder)[1]), Run(folder).table("steps")
        if run and task and test and session.test:
            models = {
                "test-0": (name, engine_options),
                f"test-{len(steps)}": (trained, for_checkpoint(engine_options)),
            }
            held_out = replace(task, problems=tuple(session.test))
            before, after = _test(models, held_out, recipe, session.cap, folder)
            notes.append(
                f"The held-out problems were sampled at temperature {recipe.temperature:g}. By "
                f"default `eval` and `compare` use {Options.temperature:g}, so their "
                "figures differ."
            )
        result = Training(
            model=session.setup.info.model,
            task=task.name if task else os.fspath(sft or corpus or ""),
            steps=steps,
            adapter=trained,
            before=before,
            after=after,
            memory=session.memory.total / 1e9,
            notes=[*notes, *_cautions(steps)],
            run=str(folder),
        )
        if run:
            run.write_result(result.to_dict())
        return result
