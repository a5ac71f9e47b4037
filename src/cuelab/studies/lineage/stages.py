"""Turn each stage's runs, logs or checkpoint into sources of responses.

Stages that are models all answer the same problems under the same prompt, so that a difference
between them comes from the weights.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.identity import Identity
from cuelab.engines import Engine
from cuelab.engines.load import EngineSettings, Model, open_model, open_next_model
from cuelab.evaluation.seen import SearchWinner, training_history
from cuelab.runs.log import Record
from cuelab.runs.run import Run, folder_name
from cuelab.studies.lineage.cues import CueSample, sample_cues
from cuelab.studies.models import describe, is_model, trained_on
from cuelab.studies.study import Study
from cuelab.tasks import Task
from cuelab.traces.responses import Fields, Source
from cuelab.traces.run_source import RunSource
from cuelab.traces.sources import open_source

Stages = Mapping[str, Sequence[Model]]

_DECODING = ("temperature", "top_p", "max_tokens")


@dataclass(frozen=True, slots=True)
class Part:
    """Some of a stage's responses."""

    stage: str
    source: Source
    benchmark: str = ""  # of a run; a log's may be in a column
    seed: int | None = None


def _baseline_ids(run: Run) -> set[str]:
    baseline = run.manifest.baseline
    return {name for name, condition in run.manifest.conditions.items() if condition == baseline}


def _of_run(stage: str, run: Run) -> Part:
    """Only the rollouts of its baseline, if it has any: a cue changes what follows it."""
    source = RunSource(run, conditions=_baseline_ids(run) or None)
    return Part(stage, source, run.manifest.tasks[0], run.settings["seed"])


def stored_parts(stages: Stages, fields: Fields, by: Sequence[str]) -> list[Part]:
    """Of the sources that are runs or logs."""
    parts = []
    for stage, sources in stages.items():
        for source in sources:
            if is_model(source):
                continue
            path = Path(describe(source)).expanduser()
            if Run.exists(path):
                parts.append(_of_run(stage, Run(path)))
            else:
                parts.append(Part(stage, open_source(path, fields, by)))
    return parts


def stage_models(stages: Stages, tasks: Sequence[Task]) -> dict[str, Model]:
    models = {}
    for stage, sources in stages.items():
        for source in filter(is_model, sources):
            if stage in models:
                raise CuelabError("A stage can have several runs or logs, but only one model.")
            if not tasks:
                raise CuelabError(
                    f"{describe(source)} is not a run or a log. To sample it as the model of the "
                    f"stage {stage!r}, give --task."
                )
            models[stage] = source
    return models


def unloaded(models: Mapping[str, Model], settings: EngineSettings) -> list[Engine]:
    """Opening loads no weights, and finds a mistyped name before any stage is sampled."""
    return [open_model(model, settings) for model in models.values()]


@dataclass(frozen=True, kw_only=True)
class SamplingPlan:
    """What every stage that is a model is asked. `winner` is from a search for one of the cues."""

    tasks: Sequence[Task]
    cues: Sequence[Condition]
    winner: SearchWinner | None
    seeds: int
    problems: int | None
    rollouts: int | None


def _shared_prompt(
    engines: Sequence[Engine], winner: SearchWinner | None
) -> tuple[Condition | None, frozenset[str]]:
    """The default prompt and the problems to leave out.

    The prompt is the one that the search used, or else the one that the last stage trained under.
    """
    seen = trained_on(engines)
    if winner is not None:
        return winner.baseline, seen | winner.selected_on
    for engine in reversed(engines):
        if condition := training_history(engine.info).condition:
            return condition.without_cue(), seen
    return None, seen


def sample_stages(
    study: Study, models: Mapping[str, Model], engine_settings: EngineSettings, plan: SamplingPlan
) -> tuple[list[Part], list[CueSample]]:
    inherited, seen = _shared_prompt(unloaded(models, engine_settings), plan.winner)
    parts = []
    cue_samples = []
    seeds = range(study.settings.seed, study.settings.seed + plan.seeds)
    for stage, model in models.items():
        engine = open_next_model(model, engine_settings)
        for task, seed in product(plan.tasks, seeds):
            name = folder_name([stage, task.name, f"seed{seed}"])
            experiment = study.experiment(
                name, engine, task, command="eval", inherited=inherited, seen=seen, seed=seed
            )
            problems, [plain] = study.evaluate(
                experiment, problems=plan.problems, rollouts=plan.rollouts
            )
            study.notes += experiment.notes
            parts.append(_of_run(stage, Run(experiment.folder)))
            if plan.cues:
                experiment = study.experiment(
                    f"cued-{name}", engine, experiment.task, baseline=experiment.baseline, seed=seed
                )
                cue_samples += sample_cues(study, stage, experiment, plan.cues, problems, plain)
        del engine, experiment
    return parts, cue_samples


def cite_stages(study: Study, parts: Sequence[Part]) -> None:
    """Cite each stage as "STAGE" and as "BENCHMARK / STAGE", unless some of it is from a log."""
    rollouts: dict[str, list[list[Record]]] = defaultdict(list)
    from_logs = set()
    for part in parts:
        names = [part.stage, f"{part.benchmark} / {part.stage}"]
        if not isinstance(part.source, RunSource):
            from_logs.update(names)
            continue
        run = part.source.run
        conditions = _baseline_ids(run) or run.manifest.conditions
        records = [record for record in run.records.values() if record.condition in conditions]
        for name in names:
            rollouts[name].append(records)
    for name, cited in rollouts.items():
        if name not in from_logs:
            study.cite(name, cited)


def _decoding(run: Run) -> Identity:
    assert run.manifest.baseline
    prompt = run.manifest.baseline.identity.values
    shown = {name: prompt.get(name) for name in ("template", "examples", "system", "instruction")}
    return Identity({name: run.settings[name] for name in _DECODING} | shown)


def unlike(parts: Sequence[Part]) -> list[str]:
    """Rates are comparable only where the stages were decoded alike."""
    runs = [(part.stage, part.source.run) for part in parts if isinstance(part.source, RunSource)]
    notes = []
    for stage, run in runs[1:]:
        first_stage, first_run = runs[0]
        if changed := _decoding(first_run).differences(_decoding(run).values):
            notes.append(f"{stage} was decoded with {changed} as {first_stage} was.")
    return notes
