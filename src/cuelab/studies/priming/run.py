"""`cuelab prime`."""

import gc
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from cuelab.core.errors import CuelabError, require_count
from cuelab.core.stats import seeded_interval
from cuelab.engines import load_engine
from cuelab.evaluation.evaluate import evaluate
from cuelab.evaluation.scores import accuracies
from cuelab.evaluation.summary import planned_rollouts
from cuelab.io.files import PathLike
from cuelab.runs.run import Run, folder_name
from cuelab.studies.checkpoints import study_folder
from cuelab.studies.priming.contrasts import Key, contrasts, summary
from cuelab.studies.priming.result import INSTRUCTION, UNTRAINED, ZERO_SHOT, Cell, Priming
from cuelab.tasks import Task
from cuelab.tasks.examples import load_examples
from cuelab.traces.behaviours import Habits, add_responses
from cuelab.traces.run_source import RunSource
from cuelab.training.curriculum import held_out
from cuelab.training.recipe import STEPWISE, Recipe, make_recipe
from cuelab.training.train import for_checkpoint, train

PROMPTS = (ZERO_SHOT, INSTRUCTION, "propose-verify")
SEARCH = (
    "Work by trial: propose a candidate, calculate it, and compare the result with what is asked. "
    "If it is wrong, say so and try another, until one is right."
)


def _short(name: str) -> str:
    return "+".join(Path(part).stem for part in name.split("+"))


def _prompt(name: str, recipe: Recipe, instruction: str) -> dict[str, Any]:
    """The instruction asks in words for what an example shows."""
    if name == INSTRUCTION:
        if recipe.template != "chat":
            raise CuelabError("The instruction is a system message, so it needs --template chat.")
        return {"system": f"{recipe.system or ''} {instruction}".strip()}
    examples = () if name == ZERO_SHOT else tuple(name.split("+"))
    for example in examples:
        load_examples(example)
    return {"example": examples}


def _cell(key: Key, runs: list[Run], solutions: list[str]) -> tuple[Cell, Any]:
    tables, habits = [planned_rollouts(run)[-1] for run in runs], Habits(solutions)
    right = np.array(list(map(accuracies, tables)))
    for run in runs:
        for batch in RunSource(run, conditions=run.manifest["plan"]["conditions"][-1:]).batches():
            add_responses(habits, batch, range(len(batch.texts)))
    capped = np.mean([r.finish == "length" for table in tables for row in table for r in row])
    interval, by_seed = seeded_interval(right, (0.0, 1.0)), right.mean(1).tolist()
    return Cell(*key, float(right.mean()), interval, by_seed, float(capped), habits.means()), right


def study_priming(
    model: PathLike,
    task: Task,
    prompts: Sequence[str] = PROMPTS,
    *,
    transfer: Task | Sequence[Task] = (),
    seeds: int = 1,
    test_rollouts: int = 4,
    instruction: str = SEARCH,
    preset: str | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Priming:
    """Train under each prompt, and test each result, and the untrained model, under each.

    A prompt is "zero-shot", "instruction", or examples by name or file, joined by "+". `transfer`
    are other tasks to test on. `settings` are as for `train`; the template defaults to chat.
    """
    require_count("--seeds", seeds, most=100)
    require_count("--test-rollouts", test_rollouts)
    recipe, placed = make_recipe(preset, settings), engine_options or {}
    if recipe.template is None:
        recipe = replace(recipe, template="chat", system=recipe.system or STEPWISE)
    if recipe.example or recipe.cue:
        raise CuelabError("Name the examples with --prompt. For cues, use `cuelab train`.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise CuelabError("The study runs in one process. To spread training, use `cuelab train`.")
    shown = {_short(name): _prompt(name, recipe, instruction) for name in prompts}
    if len(shown) < len(set(prompts)):
        raise CuelabError("Two of the prompts' files have the same name.")
    tasks = [task, *([transfer] if isinstance(transfer, Task) else transfer)]
    tests = {t.name: replace(t, problems=tuple(held_out(t, recipe.test_problems))) for t in tasks}
    if not shown or len(tests) < len(tasks) or min(len(t.problems) for t in tests.values()) < 2:
        raise CuelabError(
            "The study needs a prompt, and distinct tasks with 2 or more test problems."
        )
    solutions = {
        n: [e.solution for x in p.get("example", ()) for e in load_examples(x)]
        for n, p in shown.items()
    }
    name, results = os.fspath(model), defaultdict[Key, list[Run]](list)

    def test(
        folder: Path, trained: str, weights: str, options: Mapping[str, Any], cap: int, seed: int
    ) -> None:
        gc.collect()
        engine = load_engine(weights, **options)
        for tested, prompt in shown.items():
            for held in tests.values():
                out = folder.with_name(folder_name([folder.name, "test", held.name, tested]))
                asked = recipe.prompt_options(**prompt, max_tokens=cap, seed=seed, out=out)
                evaluate(engine, held, rollouts=test_rollouts, **asked)
                results[held.name, trained, tested].append(Run(out))

    identity = name, task.name, repr(engine_options), instruction
    with study_folder("prime", [Path(name).name, task.name], recipe, *identity) as run:
        curves, notes = defaultdict[str, list[Any]](list), []
        for seed in range(recipe.seed, recipe.seed + seeds):
            for trained, prompt in shown.items():
                folder = run.path / folder_name([trained, f"seed{seed}"])
                own: dict[str, Any] = vars(recipe) | prompt | {"seed": seed, "out": folder}
                done = train(name, task, engine_options=placed, test=False, **own)
                cap, steps = Run(folder).settings["max_tokens"], len(done.steps)
                test(
                    folder.with_name(f"{folder.name}-{steps}"),
                    trained,
                    done.adapter,
                    for_checkpoint(placed),
                    cap,
                    seed,
                )
                curves[trained].append(done.steps)
                notes += [f"{trained}: {note}" for note in done.notes]
        test(run.path / UNTRAINED, UNTRAINED, name, placed, cap, recipe.seed)

        # Copying is from the example that is in view, or else from the one that training showed.
        made = {
            k: _cell(k, runs, solutions[k[2]] or solutions.get(k[1], []))
            for k, runs in results.items()
        }
        found = contrasts(
            {key: right for key, (_, right) in made.items()}, list(tests), list(shown)
        )
        result = Priming(
            model=name,
            seeds=seeds,
            problems={held.name: len(held.problems) for held in tests.values()},
            cells=sorted(
                (cell for cell, _ in made.values()), key=lambda cell: cell.trained != UNTRAINED
            ),
            contrasts=found,
            curves=dict(curves),
            message=summary(found, seeds),
            notes=list(dict.fromkeys(notes)),
            run=str(run.path),
        )
        run.write_table("cells", map(asdict, result.cells))
        run.write_result(result.to_dict())
        return result
