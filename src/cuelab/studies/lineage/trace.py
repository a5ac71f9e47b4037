"""`cuelab lineage`: what training did to a marker or a cue, from one stage to the next."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Unpack

import numpy as np

from cuelab.core.arguments import listed
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.core.identity import identity_of
from cuelab.core.settings import Option, public
from cuelab.engines import Engine
from cuelab.engines.load import EngineSettings, Model, open_next_model
from cuelab.engines.protocol import require_inspectable
from cuelab.evaluation.seen import SearchWinner, read_search
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskLike, load_task
from cuelab.io.files import PathLike
from cuelab.studies.checkpoints import Expanded, training_run, with_checkpoints
from cuelab.studies.lineage import contexts, drift
from cuelab.studies.lineage.change import default_start, describe_stage, find_change
from cuelab.studies.lineage.cues import follow_cues
from cuelab.studies.lineage.indices import cautions_on, measure_indices, open_revision_audit
from cuelab.studies.lineage.result import Drift, Finding, Lineage
from cuelab.studies.lineage.stages import (
    Part,
    SamplingPlan,
    cite_stages,
    sample_stages,
    stage_models,
    stored_parts,
    unlike,
    unloaded,
)
from cuelab.studies.models import describe, named
from cuelab.studies.study import Study, subject
from cuelab.text.counting import load_counter
from cuelab.text.lexicon import ANY, Marker, choose_markers
from cuelab.traces.markers import read_source
from cuelab.traces.responses import FieldOptions, Fields
from cuelab.traces.tally import Tally, joined
from cuelab.traces.usage import THRESHOLD, cautions

Counted = list[tuple[Part, Tally]]


class LineageOptions(RunOptions, FieldOptions, total=False):
    """The fields of `RunSettings`, `EngineSettings` and `Fields`."""


@dataclass(frozen=True, kw_only=True)
class _Question:
    """Whether `markers` changed from the stage `start`, at which RL began if `is_rl`."""

    markers: tuple[Marker, ...]
    start: str
    is_rl: bool
    last: str
    threshold: float

    @property
    def word(self) -> str:
        return self.markers[0].name if len(self.markers) == 1 else ANY

    @property
    def in_words(self) -> str:
        return repr(self.word) if len(self.markers) == 1 else "the set of markers"


def _count(parts: Sequence[Part], markers: tuple[Marker, ...], tokenizer: str | None) -> Counted:
    counter = load_counter(os.fspath(tokenizer)) if tokenizer else None
    counted = []
    for part in parts:
        whole = read_source(part.source, markers, counter, tokenizer)
        if whole.tokens.min() < 0 or not whole.tokens.any():
            raise CuelabError(
                f"{part.source.name} lacks token counts, so it has no rate. "
                "Name its model with --tokenizer."
            )
        for group, tally in whole.by_group().items():
            counted.append((replace(part, benchmark=part.benchmark or " ".join(group)), tally))
    return counted


def _answer(question: _Question, counted: Counted) -> Finding:
    seeds: dict[str, dict[int | None, list[Tally]]] = defaultdict(lambda: defaultdict(list))
    sources: dict[str, list[str]] = defaultdict(list)
    for part, tally in counted:
        seeds[part.stage][part.seed].append(tally)
        if part.source.name not in sources[part.stage]:
            sources[part.stage].append(part.source.name)
    stages = []
    tallies = {}
    for name, own in seeds.items():
        by_seed = list(map(joined, own.values()))
        stages.append(describe_stage(name, sources[name], by_seed, question.threshold))
        tallies[name] = joined(by_seed)
    return find_change(
        question.in_words, stages, tallies, question.start, question.is_rl, question.threshold
    )


def _by_benchmark(question: _Question, counted: Counted) -> dict[str, Finding]:
    """Empty if there is only one."""
    findings = {}
    for benchmark in dict.fromkeys(part.benchmark for part, _ in counted if part.benchmark):
        own = [(part, tally) for part, tally in counted if part.benchmark == benchmark]
        has_both_ends = {question.start, question.last} <= {part.stage for part, _ in own}
        if has_both_ends and len(own) < len(counted):
            findings[benchmark] = _answer(question, own)
    return findings


def _overlap(question: _Question, counted: Counted) -> list[str]:
    def problems(stage: str) -> Any:
        return np.unique(np.concatenate([t.problem for part, t in counted if part.stage == stage]))

    before = problems(question.start)
    after = problems(question.last)
    if np.array_equal(before, after):
        return []
    return [
        f"{question.start} has {len(before):,} problems and {question.last} has {len(after):,}, of "
        f"which they share {len(np.intersect1d(before, after)):,}. The difference may come from "
        "the problems."
    ]


def _drifts(
    study: Study,
    question: _Question,
    parts: Sequence[Part],
    whole: Finding,
    encoder: tuple[Model, EngineSettings] | None,
    occurrences: int,
    window: int,
) -> dict[str, Drift]:
    if encoder is None:
        study.notes.append(f"Drift needs the model of {question.start}: --encoder.")
        return {}
    drifts: dict[str, Drift] = {}
    enough = [stage.name for stage in whole.stages if stage.marker.count >= drift.LEAST]
    if question.start in enough and len(enough) > 1:
        engine = require_inspectable(open_next_model(*encoder), "Drift")
        sources = {name: [part.source for part in parts if part.stage == name] for name in enough}
        seed = study.settings.seed
        drifts = drift.measure_drift(
            engine, sources, question.start, question.markers, occurrences, seed, window
        )
    if len(drifts) < 2:
        study.notes.append(
            f"Drift needs {drift.LEAST} occurrences at {question.start} and at another stage."
        )
    return drifts


def _question(
    names: Sequence[str], words: str | Sequence[str], rl_from: str | None, threshold: float
) -> _Question:
    if len(names) < 2:
        raise CuelabError("A lineage needs at least two stages, in order: base=... rl=...")
    require_between("--threshold", threshold, 0, 1000, above=True)
    start, is_rl = (rl_from, True) if rl_from else default_start(names)
    require_choice("--rl-from", start, names[:-1])
    markers = choose_markers(() if listed(words) == [ANY] else words)
    return _Question(markers=markers, start=start, is_rl=is_rl, last=names[-1], threshold=threshold)


def _stages(stages: Mapping[str, Any] | Sequence[Model], *, has_task: bool) -> Expanded:
    """With no task to sample on, a training run stands for the rollouts that it trained on."""
    given = named(stages)
    if has_task:
        return with_checkpoints(given)
    sources = [source for own in given.values() for source in own]
    if len(sources) == 1 and training_run(sources[0]):
        raise CuelabError(f"To sample the checkpoints of {describe(sources[0])}, give --task.")
    return Expanded(stages=given)


def _cues(
    typed: str | Sequence[str], search: PathLike | None, engines: Sequence[Engine]
) -> tuple[list[Condition], SearchWinner | None]:
    cues = {text: Condition(cue=text) for text in listed(typed) if text}
    if (cues or search) and len(engines) < 2:
        raise CuelabError(
            "Following a cue needs a --task, and a training run or two stages that are models."
        )
    if search is None:
        return list(cues.values()), None
    winner = read_search(search, engines[0].tokenizer)
    if not winner.condition.cue:
        raise CuelabError(f"The winner of the search in {search} has no cue to follow.")
    cues[winner.condition.cue] = Condition(
        cue=winner.condition.cue, cue_ids=winner.condition.cue_ids
    )
    return list(cues.values()), winner


@public(Fields, RunSettings, EngineSettings)
def trace_lineage(
    stages: Annotated[Mapping[str, Any] | Sequence[Model], Option(several=True)],
    tasks: Annotated[TaskLike | Sequence[TaskLike], Option("--task", task=True)] = (),
    *,
    words: Annotated[str | Sequence[str], Option("--word")] = "wait",
    cues: Annotated[str | Sequence[str], Option("--cue", cue=True)] = (),
    cue_from: PathLike | None = None,
    audit: PathLike | None = None,
    rl_from: str | None = None,
    seeds: int = 1,
    problems: int | None = None,
    rollouts: int | None = None,
    tokenizer: str | None = None,
    by: str | None = None,
    threshold: float = THRESHOLD,
    encoder: Model | None = None,
    occurrences: int = 500,
    drift_window: int = contexts.WHOLE,
    **options: Unpack[LineageOptions],
) -> Lineage:
    r"""Follow a word such as "wait", or a cue, through the stages of a model's training.

    Args:
        stages: NAME=SOURCE, in order. A source is a run, a log, or MODEL[@REVISION] to sample.
            Repeat a name to give its stage several runs or logs. With --task, the folder of a
            training run stands for the model that it began from and all its checkpoints.
        tasks: A benchmark or file to sample the models on. Repeatable.
        words: The marker. Several are counted together, and "any" is the lexicon.
        cues: An opening whose probability and gain to measure at each model; \n is a newline.
            Repeatable.
        cue_from: A search's folder. Adds its cue, and leaves out the problems that chose it.
        audit: A labelled audit of these stages, which gives P(revision | marker) and
            P(marker | revision).
        rl_from: The stage at which RL began. By default it is the start of a GRPO run, or the
            stage before the first that is named like rl or grpo, or else the first.
        seeds: Decoding seeds for each model.
        problems: Use a fixed random subset of each task.
        rollouts: Rollouts of each problem (4 on a CPU, else 16).
        tokenizer: The model's Hub name or folder, to count the tokens of logs.
        by: The logs' column that names the benchmark.
        threshold: A marker counts as present from this rate per 1,000 tokens.
        encoder: The model whose hidden states measure drift. By default, that of --rl-from.
        occurrences: The most occurrences of each stage to encode. 0 leaves drift out.
        drift_window: How many tokens before each occurrence the encoder reads. The default is as
            published. On long traces 128 is far faster, and measures the nearby context only.
    """
    loaded = list(map(load_task, listed(tasks)))
    expanded = _stages(stages, has_task=bool(loaded))
    given = expanded.stages
    names = list(given)
    engine_settings = EngineSettings.take(options)
    question = _question(names, words, rl_from or expanded.rl_from, threshold)
    if len({task.name for task in loaded}) < len(loaded):
        raise CuelabError("Two of the tasks have the same name.")
    require_count("--seeds", seeds, most=100)
    require_count("--occurrences", occurrences or None, drift.LEAST, 10_000)
    require_count("--drift-window", drift_window, most=contexts.WHOLE)
    models = stage_models(given, loaded)
    parts = stored_parts(given, Fields.take(options), listed(by or ()))
    sources = {name: list(map(describe, given[name])) for name in names if name not in models}
    engines = unloaded(models, engine_settings)
    asked, winner = _cues(cues, cue_from, engines)
    audit_run = open_revision_audit(audit) if audit else None
    about = subject(engines, loaded, stages=names, sources=sources)
    if winner is not None:
        about |= identity_of(prompt=winner.baseline.identity.digest)
    del engines
    study = Study("lineage", list(named(stages)), RunSettings.take(options), about)
    study.notes += expanded.notes
    plan = SamplingPlan(
        tasks=loaded, cues=asked, winner=winner, seeds=seeds, problems=problems, rollouts=rollouts
    )

    with study.open() as run:
        sampled, cue_samples = sample_stages(study, models, engine_settings, plan)
        parts += sampled
        parts.sort(key=lambda part: names.index(part.stage))
        counted = _count(parts, question.markers, tokenizer)
        whole = _answer(question, counted)
        study.notes += [*unlike(parts), *_overlap(question, counted)]
        study.notes += [f"{part.stage}: {note}" for part in parts for note in part.source.notes]
        for stage in whole.stages:
            notes = cautions(question.in_words.strip("'"), stage.marker)
            study.notes += [f"{stage.name}: {note}" for note in notes]

        followed = follow_cues(study, cue_samples, question.start)
        indices = []
        if audit_run is not None:
            indices = measure_indices(audit_run, parts, question.markers)
            study.notes += cautions_on(indices)
        drifts = {}
        if occurrences:
            encoder = encoder or models.get(question.start)
            placed = EngineSettings(
                engine="embedded", dtype=engine_settings.dtype, device=engine_settings.device
            )
            opened = (encoder, placed) if encoder else None
            drifts = _drifts(study, question, parts, whole, opened, occurrences, drift_window)
        with_drift = [replace(stage, drift=drifts.get(stage.name)) for stage in whole.stages]
        cite_stages(study, [part for part, _ in counted])
        run.write_table("stages", map(asdict, with_drift))
        result = Lineage(
            **vars(replace(whole, stages=with_drift)),
            word=question.word,
            threshold=threshold,
            rl_from=question.start,
            benchmarks=_by_benchmark(question, counted),
            notes=study.all_notes(),
            generated_tokens=study.generated_tokens,
            run=str(study.folder),
            cues=followed,
            indices=indices,
        )
        return study.finish(result)
