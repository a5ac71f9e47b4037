"""`cuelab prime`: train under several prompts, and test every result under every prompt."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Unpack

import numpy as np

from cuelab.core.arguments import listed
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.settings import Option, public
from cuelab.core.stats import Array, seeded_interval
from cuelab.engines.load import EngineSettings, Model, model_folder, open_next_model
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.scores import accuracies, lengths, scored_in_all
from cuelab.evaluation.seen import history_in
from cuelab.evaluation.tasks import TaskArgument, TaskLike, load_task
from cuelab.runs import Run
from cuelab.studies.priming.contrasts import Key, contrasts, summary, with_tokens
from cuelab.studies.priming.following import KindOf, follow_styles, kinds_by
from cuelab.studies.priming.result import (
    INSTRUCTION,
    UNTRAINED,
    ZERO_SHOT,
    Cell,
    Following,
    Priming,
)
from cuelab.studies.priming.styles import Styles, solutions_by_style
from cuelab.studies.study import Study, subject
from cuelab.tasks import Task
from cuelab.tasks.examples import load_examples
from cuelab.traces.behaviours import Habits
from cuelab.training.curriculum import held_out_count
from cuelab.training.recipe import STEPWISE, Preset, TrainOptions, TrainSettings, make_recipe
from cuelab.training.result import Training
from cuelab.training.train import checkpoint_model, run_training

PROMPTS = (ZERO_SHOT, INSTRUCTION, "propose-verify")
SEARCH = (
    "Work by trial: propose a candidate, calculate it, and compare the result with what is asked. "
    "If it is wrong, say so and try another, until one is right."
)


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """`prompts` are by their short names. The first task is the one that is trained on."""

    model: str
    engine_settings: EngineSettings
    recipe: TrainSettings
    prompts: dict[str, Condition]
    tasks: list[Task]
    test_problems: int | None
    seeds: range
    kind_of: KindOf


def _prompt(name: str, recipe: TrainSettings, instruction: str) -> Condition:
    """The instruction asks in words for what an example shows."""
    short = "+".join(Path(part).stem for part in name.split("+"))
    if name == INSTRUCTION:
        return Condition(name=short, system=f"{recipe.system or ''} {instruction}".strip())
    if name == ZERO_SHOT:
        return Condition(name=short)
    for example in name.split("+"):
        load_examples(example)
    return Condition(name=short, examples=tuple(name.split("+")))


def _solutions(prompt: Condition | None) -> list[str]:
    names = prompt.examples if prompt and prompt.examples else ()
    return [example.solution for name in names for example in load_examples(str(name))]


def _train(study: Study, plan: _Plan) -> dict[str, list[Training]]:
    """By prompt and seed. A study that is asked for more test problems keeps its first split."""
    first = study.inner_folder(next(iter(plan.prompts)), f"seed{plan.seeds[0]}")
    recipe = plan.recipe
    if Run.exists(first):
        recipe = replace(recipe, test_problems=Run(first).settings["test_problems"])
    trainings = defaultdict(list)
    for seed in plan.seeds:
        for name, prompt in plan.prompts.items():
            own = replace(
                recipe,
                example=[str(example) for example in prompt.examples or ()],
                system=prompt.system or recipe.system,
                seed=seed,
                out=study.inner_folder(name, f"seed{seed}"),
            )
            done = run_training(plan.model, plan.tasks[0], own, plan.engine_settings, test=False)
            trainings[name].append(done)
            study.notes += [f"{name}: {note}" for note in done.notes]
    return dict(trainings)


def _test(
    study: Study, plan: _Plan, trainings: dict[str, list[Training]], rollouts: int
) -> dict[Key, list[Rollouts]]:
    """Every model under every prompt, on problems that no model was trained on. By seed."""
    every = [done for seeds in trainings.values() for done in seeds]
    seen = frozenset().union(*(history_in(Path(d.adapter).resolve()).problems for d in every))
    cap = Run(every[0].run).settings["max_tokens"]
    models = [(UNTRAINED, UNTRAINED, plan.seeds[0], (plan.model, plan.engine_settings))]
    for name, seeds in trainings.items():
        for seed, done in zip(plan.seeds, seeds, strict=True):
            model = checkpoint_model(plan.model, plan.engine_settings, done.adapter)
            models.append((name, f"{name}-seed{seed}-{len(done.steps)}", seed, model))

    results = defaultdict(list)
    for trained, label, seed, model in models:
        engine = open_next_model(*model)
        for task in plan.tasks:
            experiment = study.experiment(
                f"{label}-test-{task.name}",
                engine,
                task,
                command="eval",
                seen=seen,
                max_tokens=cap,
                seed=seed,
            )
            conditions = list(map(experiment.condition, plan.prompts.values()))
            pool = experiment.unseen(conditions=conditions)
            problems = pool[: held_out_count(task, plan.test_problems)]
            experiment.check_room(problems, conditions)
            with experiment.open() as sampler:
                sampler.progress.plan(f"Testing {label}")
                tables = sampler.tables(problems, conditions, rollouts)
            for tested, table in zip(plan.prompts, tables, strict=True):
                results[task.name, trained, tested].append(table)
        del engine, experiment, sampler
    return dict(results)


def _measures(tables: Sequence[Rollouts], solutions: list[str]) -> dict[str, float | None]:
    habits = Habits(solutions)
    for table in tables:
        run = Run(table[0][0].run)
        texts = {row["id"]: row["text"] for row in run.table("problems")}
        rollouts = [run.read(record) for row in table for record in row]
        problems = [texts[rollout.problem] for rollout in rollouts]
        habits.add([rollout.text for rollout in rollouts], problems, problems)
    return habits.means()


def _accuracies(results: dict[Key, list[Rollouts]], task: str) -> dict[Key, Array]:
    """[seeds, P] for each cell of a task, on the problems that have a score in all of them."""
    keys = [key for key in results if key[0] == task]
    arrays = [np.array(list(map(accuracies, results[key]))) for key in keys]
    return dict(zip(keys, scored_in_all(*arrays), strict=True))


def _styles(
    study: Study,
    plan: _Plan,
    trainings: dict[str, list[Training]],
    results: dict[Key, list[Rollouts]],
) -> list[Following]:
    """For each prompt that has several examples."""
    found = []
    for name, prompt in plan.prompts.items():
        solutions = solutions_by_style(list(map(str, prompt.examples or ())))
        if len(solutions) < 2:
            continue
        styles = Styles(solutions)
        if styles.alike:
            study.notes.append(
                f"{name}: the wording of {' and '.join(styles.alike)} is too like another "
                "example's to tell which of them a response follows."
            )
            continue
        following = follow_styles(
            study,
            name,
            styles,
            tasks=plan.tasks,
            trainings=[Run(done.run) for done in trainings[name]],
            results=results,
            kind_of=plan.kind_of,
        )
        found.append(following)
    return found


def _analyse(
    study: Study,
    plan: _Plan,
    trainings: dict[str, list[Training]],
    results: dict[Key, list[Rollouts]],
) -> Priming:
    right: dict[Key, Array] = {}
    for task in plan.tasks:
        right |= _accuracies(results, task.name)
    cells = []
    for (task_name, trained, tested), tables in results.items():
        values = right[task_name, trained, tested]
        # Copying is from the example that is in view, or else from the one that training showed.
        solutions = _solutions(plan.prompts[tested]) or _solutions(plan.prompts.get(trained))
        finishes = [record.finish for table in tables for row in table for record in row]
        cell = Cell(
            task=task_name,
            trained=trained,
            tested=tested,
            accuracy=float(values.mean()),
            interval=seeded_interval(values, (0.0, 1.0)),
            by_seed=values.mean(1).tolist(),
            capped=finishes.count("length") / len(finishes),
            measures=_measures(tables, solutions),
        )
        cells.append(cell)
    found = contrasts(right, [task.name for task in plan.tasks], list(plan.prompts))
    tokens = {key: np.array(list(map(lengths, tables))) for key, tables in results.items()}
    found = [with_tokens(contrast, tokens) for contrast in found]
    styles = _styles(study, plan, trainings, results)
    return Priming(
        model=plan.model,
        seeds=len(plan.seeds),
        problems={key[0]: values.shape[1] for key, values in right.items()},
        cells=cells,
        contrasts=found,
        curves={name: [done.steps for done in seeds] for name, seeds in trainings.items()},
        message=summary(found, len(plan.seeds)),
        notes=study.all_notes(),
        run=str(study.folder),
        kinds={task.name: task.kind for task in plan.tasks},
        styles=styles,
    )


def _check(plan: _Plan, prompts: Sequence[str]) -> None:
    recipe = plan.recipe
    if recipe.example or recipe.cue or recipe.conditions:
        raise CuelabError("Name the examples with --prompt. For cues, use `cuelab train`.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise CuelabError("The study runs in one process. To spread training, use `cuelab train`.")
    if len(plan.prompts) < len(set(prompts)):
        raise CuelabError("Two of the prompts' files have the same name.")
    names = {task.name for task in plan.tasks}
    fewest = min(held_out_count(task, plan.test_problems) for task in plan.tasks)
    if not plan.prompts or len(names) < len(plan.tasks) or fewest < 2:
        raise CuelabError(
            "The study needs a prompt, and distinct tasks with 2 or more test problems."
        )
    for task in plan.tasks:
        task.require_labels("The priming study")


@public(TrainSettings, EngineSettings)
def study_priming(  # type: ignore[misc]  # its own `instruction` stands in for the settings'
    model: Model,
    task: TaskArgument,
    prompts: Annotated[Sequence[str], Option("--prompt")] = PROMPTS,
    *,
    transfer: TaskLike | Sequence[TaskLike] = (),
    by: str | None = None,
    seeds: int = 1,
    test_rollouts: int = 4,
    instruction: str | None = None,
    preset: Preset | None = None,
    **options: Unpack[TrainOptions],
) -> Priming:
    """Test whether a worked example in the prompt changes what RL teaches a model.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: The task to train on. The template is chat unless you give another.
        prompts: A prompt to train under: zero-shot, instruction, or a worked example
            (propose-verify, answer-only, backwards, flawed, or a file). Join several examples with
            +. Repeatable.
        transfer: Another task to test on. Repeatable.
        by: A column of the task that gives each problem's kind. A prompt of several examples
            reports which of them the responses follow, for each kind.
        seeds: How many times to repeat each training, each with another seed.
        test_rollouts: Rollouts of each test problem.
        instruction: What the instruction prompt adds to the system message. By default it asks
            for trial and error.
        preset: A published recipe. Options that you give override it.
    """
    require_count("--seeds", seeds, most=100)
    require_count("--test-rollouts", test_rollouts)
    recipe = make_recipe(preset, options)
    if recipe.template is None:
        recipe = replace(recipe, template="chat", system=recipe.system or STEPWISE)
    name, engine_settings = model_folder(model, EngineSettings.take(options))
    others: Any = transfer if isinstance(transfer, Sequence) else [transfer]
    conditions = [_prompt(prompt, recipe, instruction or SEARCH) for prompt in listed(prompts)]
    tasks = list(map(load_task, [task, *listed(others)]))
    plan = _Plan(
        model=name,
        engine_settings=engine_settings,
        recipe=recipe,
        prompts={condition.name: condition for condition in conditions},
        tasks=tasks,
        test_problems=recipe.test_problems,
        seeds=range(recipe.seed, recipe.seed + seeds),
        kind_of=kinds_by(by, tasks[0]),
    )
    _check(plan, listed(prompts))

    engine = open_next_model(name, engine_settings)
    about = subject([engine], plan.tasks[:1], instruction=instruction)
    about |= replace(recipe, test_problems=None).training_identity()
    study = Study("prime", [Path(name).name, plan.tasks[0].name], recipe.run_settings, about)
    with study.open() as run:
        trainings = _train(study, plan)
        results = _test(study, plan, trainings, test_rollouts)
        result = _analyse(study, plan, trainings, results)
        for key, tables in results.items():
            study.cite(" / ".join(key), [row for table in tables for row in table])
        run.write_table("cells", map(asdict, result.cells))
        return study.finish(result)
