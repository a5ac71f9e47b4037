"""`cuelab probe`: whether markers follow an error more than they follow a right step.

Each model first writes right traces. A trace is copied up to a step with a number in it, once as
it was and once with that number wrong, and the model continues both copies. Sampling can miss a
rare marker altogether, so its exact probability after each copy is measured too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Unpack

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.identity import identity_of
from cuelab.core.settings import Option, public
from cuelab.core.stats import Array
from cuelab.core.types import Grade, Problem
from cuelab.engines import Engine
from cuelab.engines.load import EngineSettings, Model, open_model, open_next_model
from cuelab.evaluation.sampler import Sampler
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskLike, load_task
from cuelab.grading.response import Response
from cuelab.io.files import PathLike
from cuelab.runs.run import folder_name
from cuelab.studies.checkpoints import with_checkpoints
from cuelab.studies.models import named, trained_on
from cuelab.studies.probe.alarms import alarms_in, continue_pairs
from cuelab.studies.probe.detection import (
    ExactDetection,
    change,
    detect,
    detect_exactly,
    exact_change,
)
from cuelab.studies.probe.next_word import marker_chances
from cuelab.studies.probe.result import (
    RARE,
    NothingToProbe,
    Probe,
    Probed,
    describe_detection,
    describe_exact,
)
from cuelab.studies.probe.sites import Pair, Sites, find_sites
from cuelab.studies.study import Study, subject
from cuelab.tasks import Task
from cuelab.text.lexicon import Marker, choose_markers, row_names
from cuelab.traces.responses import FieldOptions, Fields
from cuelab.traces.sources import open_source


class ProbeOptions(RunOptions, FieldOptions, total=False):
    """The fields of `RunSettings`, `EngineSettings` and `Fields`."""


class _Ungraded:
    """Continuations stop after two sentences, so there is no answer to grade."""

    kind = "math"
    identity = "none"
    waits = False

    def grade(self, problem: Problem, response: Response) -> Grade:
        return Grade(answer=None, score=0.0)


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """What is the same for every checkpoint."""

    task: Task | None
    traces: PathLike | None
    fields: Fields
    seen: frozenset[str]
    markers: tuple[Marker, ...]
    problems: int
    attempts: int
    rollouts: int
    min_sentences: int
    continuation_tokens: int


@dataclass(frozen=True)
class _Continued:
    """One checkpoint's pairs, with the ids of their corrupted and clean conditions."""

    model: str
    pairs: list[tuple[Pair, str, str]]
    fired: Array  # [P, (corrupted, clean), G, markers]
    chances: dict[str, Array]  # by marker, [P, (corrupted, clean)]

    def by_problem(self, values: Array) -> dict[str, Array]:
        problems = [pair.problem.id for pair, _, _ in self.pairs]
        return dict(zip(problems, values, strict=True))

    def exact(self) -> dict[str, ExactDetection]:
        found = {word: detect_exactly(chances) for word, chances in self.chances.items()}
        return {word: detection for word, detection in found.items() if detection}


def _sites(study: Study, plan: _Plan, name: str, engine: Engine) -> Sites:
    traces = plan.traces
    if traces is None:
        assert plan.task
        folder = folder_name([name, "traces"])
        experiment = study.experiment(folder, engine, plan.task, command="eval", seen=plan.seen)
        study.evaluate(experiment, problems=plan.problems, rollouts=plan.attempts)
        traces = experiment.folder
    sites = find_sites(
        open_source(traces, plan.fields),
        plan.task.problems if plan.task else (),
        plan.min_sentences,
        plan.problems,
        study.settings.seed,
    )
    study.notes.append(
        f"{name}: of {sites.problems} problems, {sites.right} have a right trace, and "
        f"{len(sites.pairs)} one of {plan.min_sentences} or more sentences and a number."
    )
    return sites


def _chances(
    study: Study, plan: _Plan, sampler: Sampler, copies: Sequence[tuple[Problem, Condition]]
) -> dict[str, Array]:
    """Empty if the engine can only sample."""
    if not hasattr(sampler.engine, "score"):
        return {}
    if sampler.engine.info.may_charge and len(plan.markers) > 1:
        study.notes.append(
            "Exact probabilities take several requests for each marker, so a remote service is "
            "asked for them only with a single --word."
        )
        return {}
    try:
        found = marker_chances(sampler, copies, plan.markers)
    except CuelabError as error:  # Servers refuse to score in many ways.
        study.notes.append(f"The markers' exact probabilities are left out. {error}")
        return {}
    return {word: chances.reshape(-1, 2) for word, chances in found.items()}


def _continue(study: Study, plan: _Plan, name: str, engine: Engine, sites: Sites) -> _Continued:
    """The pairs that fit in the model's context."""
    task_name = plan.task.name if plan.task else "traces"
    problems = tuple(pair.problem for pair in sites.pairs)
    experiment = study.experiment(
        folder_name([name, "pairs"]),
        engine,
        Task(name=task_name, problems=problems, grader=_Ungraded()),
        # Which problems have a pair is an outcome, and more may join when the run is extended.
        identity=identity_of(task=task_name),
        max_tokens=plan.continuation_tokens,
    )
    room = experiment.info.context - plan.continuation_tokens
    kept: list[tuple[Pair, Problem, Condition, Condition]] = []
    for pair, problem in zip(sites.pairs, experiment.task.problems, strict=True):
        corrupted = experiment.condition(cue=pair.corrupted, name="corrupted")
        clean = experiment.condition(cue=pair.clean, name="clean")
        if len(experiment.prompter.ids(problem, corrupted)) < room:
            kept.append((pair, problem, corrupted, clean))
    if not kept:
        raise CuelabError(f"No trace leaves room for {plan.continuation_tokens} more tokens.")

    with experiment.open() as sampler:
        copies = [(problem, copy) for _, problem, *both in kept for copy in both]
        texts, records = continue_pairs(sampler, copies, plan.rollouts)
        chances = _chances(study, plan, sampler, copies)
        study.generated_tokens += sampler.generated_tokens
    study.cite(f"{name} / corrupted", records[0::2])
    study.cite(f"{name} / clean", records[1::2])
    return _Continued(
        model=engine.info.model,
        pairs=[(pair, corrupted.id, clean.id) for pair, _, corrupted, clean in kept],
        fired=alarms_in(texts, plan.markers).reshape(len(kept), 2, plan.rollouts, -1),
        chances=chances,
    )


def _pair_rows(continued: Mapping[str, _Continued]) -> list[dict[str, Any]]:
    rows = []
    for name, own in continued.items():
        for (pair, corrupted, clean), fired in zip(own.pairs, own.fired, strict=True):
            hits, false_alarms = fired[..., -1].sum(1).tolist()
            rows.append(
                {
                    "checkpoint": name,
                    "problem": pair.problem.id,
                    "old": pair.old,
                    "new": pair.new,
                    "edit": pair.edit,
                    "corrupted": corrupted,
                    "clean": clean,
                    "hits": hits,
                    "false_alarms": false_alarms,
                }
            )
    return rows


def _probed(name: str, own: _Continued, first: _Continued, words: Sequence[str]) -> Probed:
    """The changes from the `first` checkpoint are for all the markers together."""
    word = words[-1]
    probed = Probed(
        name=name,
        model=own.model,
        problems=len(own.pairs),
        markers={word: detect(own.fired[..., n]) for n, word in enumerate(words)},
        change=None,
        exact=own.exact(),
    )
    if own is first:
        return probed
    moved = change(first.by_problem(first.fired[..., -1]), own.by_problem(own.fired[..., -1]))
    moved_exactly = None
    if word in probed.exact and word in first.exact():
        moved_exactly = exact_change(
            first.by_problem(first.chances[word]), own.by_problem(own.chances[word])
        )
    return replace(probed, change=moved, exact_change=moved_exactly)


def _analyse(study: Study, plan: _Plan, continued: Mapping[str, _Continued]) -> Probe:
    words = row_names(plan.markers)
    first = next(iter(continued.values()))
    checkpoints = [_probed(name, own, first, words) for name, own in continued.items()]
    word = words[-1]
    last = checkpoints[-1]
    sampled = last.markers[word]
    in_words = "a marker" if len(plan.markers) > 1 else repr(word)
    result = Probe(
        **vars(sampled),
        word=word,
        checkpoints=checkpoints,
        message=describe_detection(in_words, last.name, sampled),
        notes=study.all_notes(),
        generated_tokens=study.generated_tokens,
        run=str(study.folder),
    )
    if sampled.hits + sampled.false_alarms >= RARE or word not in last.exact:
        return result
    message = describe_exact(in_words, last.name, last.exact[word], sampled)
    return replace(result, **vars(last.exact[word]), message=message, measured_by="probability")


@public(Fields, RunSettings, EngineSettings)
def probe(
    models: Annotated[Model | Sequence[Model] | Mapping[str, Model], Option(several=True)],
    task: Annotated[TaskLike | None, Option("--task", task=True)] = None,
    *,
    traces: PathLike | None = None,
    words: Annotated[str | Sequence[str], Option("--word")] = (),
    problems: int = 300,
    attempts: int = 4,
    rollouts: int = 4,
    min_sentences: int = 6,
    continuation_tokens: int = 300,
    **options: Unpack[ProbeOptions],
) -> Probe:
    """Put an arithmetic error into a right solution, and test whether "wait" then follows.

    Args:
        models: One or more checkpoints in order, each [NAME=]MODEL[@REVISION]. The folder of a
            training run stands for the model that it began from and all its checkpoints.
        task: The benchmark or file whose problems each model solves.
        traces: A run or log of right traces, to use in place of the model's own.
        words: A marker to score, in place of the lexicon. Repeatable.
        problems: The most problems to use.
        attempts: How many times the model may try each problem, to get a right solution.
        rollouts: How many continuations to sample, both with the error and without it.
        min_sentences: Use only solutions with at least this many sentences.
        continuation_tokens: The most tokens in a continuation, which stops after two sentences.
    """
    expanded = with_checkpoints(named(models))
    given = expanded.stages
    engine_settings = EngineSettings.take(options)
    if not given or any(len(several) > 1 for several in given.values()):
        raise CuelabError("Give at least one model, and each its own name.")
    if not (task or traces):
        raise CuelabError("Give --task for the model to solve, or right --traces to use.")
    require_count("--problems", problems, most=100_000)
    require_count("--attempts", attempts, most=100_000)
    require_count("--rollouts", rollouts, most=100_000)
    require_count("--min-sentences", min_sentences, most=100_000)
    require_count("--continuation-tokens", continuation_tokens, most=100_000)
    loaded = load_task(task) if task else None
    engines = [open_model(model, engine_settings) for [model] in given.values()]  # with no weights
    plan = _Plan(
        task=loaded,
        traces=traces,
        fields=Fields.take(options),
        seen=trained_on(engines),
        markers=choose_markers(words),
        problems=problems,
        attempts=attempts,
        rollouts=rollouts,
        min_sentences=min_sentences,
        continuation_tokens=continuation_tokens,
    )
    about = subject(engines, [loaded] if loaded else [], traces=traces, tokens=continuation_tokens)
    study = Study("probe", list(named(models)), RunSettings.take(options), about)
    study.notes += expanded.notes
    del engines

    with study.open() as run:
        continued = {}
        for name, [model] in given.items():
            engine = open_next_model(model, engine_settings)
            sites = _sites(study, plan, name, engine)
            if sites.pairs:
                continued[name] = _continue(study, plan, name, engine, sites)
            del engine
        if not continued:
            raise NothingToProbe(
                f"Nothing to probe. {' '.join(study.notes)} Raise --problems or --attempts, lower "
                "--min-sentences, or supply --traces."
            )
        run.write_table("pairs", _pair_rows(continued))
        return study.finish(_analyse(study, plan, continued))
