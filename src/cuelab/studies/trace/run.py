"""`cuelab trace`: find the source in a corpus that a cue leads back to."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Unpack

from cuelab.core.arguments import listed
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.identity import identity_of
from cuelab.core.settings import Option, public
from cuelab.corpus.openings import opening_in
from cuelab.corpus.records import find_fields, with_source
from cuelab.corpus.shards import Shard, find_corpus
from cuelab.corpus.spread import check_executor
from cuelab.corpus.survey import Survey, Workers
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.engines.protocol import BatchesStates
from cuelab.evaluation.evaluate import EvaluationPlan, plan_evaluation, run_evaluation
from cuelab.evaluation.seen import SearchWinner, read_search
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.summary import planned_rollouts
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.io.files import PathLike
from cuelab.runs import Run
from cuelab.studies.models import describe
from cuelab.studies.study import Study, subject
from cuelab.studies.trace import analyse, shifts
from cuelab.studies.trace.bank import Bank, BankFolder, BankSettings
from cuelab.studies.trace.command import TraceCall, with_word
from cuelab.studies.trace.neighbours import NeighbourIndex, match_responses
from cuelab.studies.trace.result import Trace
from cuelab.tasks import Task

log = logging.getLogger(__name__)

CONTROL_WORDS = ("Pebble", "Lantern", "Velvet")
_RESPONSE_TOKENS = 128  # as far as the paper follows a shift
_ONE_SOURCE = (
    "A trace compares sources, and {corpus} has only one. Put each source in a folder of its own, "
    "or name the field that tells them apart with --by."
)


class TraceOptions(RunOptions, total=False):
    """With the fields of `BankSettings`."""

    bank: PathLike
    bank_size: int | None
    depth: float
    neighbours: int


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """The conditions of the `evaluation` are no cue, the cue, and then the `controls`."""

    engine: BatchesStates
    evaluation: EvaluationPlan
    cue: str
    opening: str | None
    controls: list[str]
    settings: BankSettings


def _open_engine(model: Model, settings: EngineSettings) -> BatchesStates:
    engine = open_model(model, settings.in_process())
    if not isinstance(engine, BatchesStates):
        raise CuelabError("A trace needs the model's hidden states: use --engine embedded.")
    return engine


def _check_sources(corpus: PathLike, shards: Sequence[Shard], call: TraceCall) -> None:
    """Refuse a wrong field, or a corpus that plainly has one source, before the long pass."""
    ends = [shards[0], shards[-1]]
    found = [with_source(shard, find_fields(shard, listed(call.field)), call.by) for shard in ends]
    has_folders = any("/" in shard.name for shard in shards)
    if not has_folders and all(fields.source_index is None for fields in found):
        raise CuelabError(_ONE_SOURCE.format(corpus=corpus))


def _cue_condition(cue: str | None, winner: SearchWinner | None) -> Condition:
    if bool(cue) == bool(winner):
        raise CuelabError("Give the cue to trace, with either --cue or --cue-from.")
    if winner is None:
        return Condition(cue=cue)
    if not winner.condition.cue:
        raise CuelabError("The winner of that search has no cue. Give one with --cue.")
    return Condition(cue=winner.condition.cue, cue_ids=winner.condition.cue_ids)


def _controls(given: Sequence[str], cue: str, opening: str | None) -> list[str]:
    if cue in given or "" in given:
        raise CuelabError("A --control must differ from the cue, and from no cue.")
    if given:
        return list(dict.fromkeys(given))
    return [with_word(cue, opening, word) for word in CONTROL_WORDS if word != opening]


def _plan_sampling(
    study: Study,
    engine: BatchesStates,
    task: Task,
    asked: Sequence[Condition],
    *,
    winner: SearchWinner | None,
    problems: int,
    rollouts: int,
) -> EvaluationPlan:
    inherited = None
    seen: frozenset[str] = frozenset()
    if winner:
        inherited = winner.condition.without_cue()
        seen = winner.selected_on
    experiment = study.experiment(
        "responses",
        engine,
        task,
        inherited=inherited,
        seen=seen,
        max_tokens=study.settings.max_tokens or min(_RESPONSE_TOKENS, engine.info.context // 4),
    )
    evaluation = plan_evaluation(experiment, asked, problems=problems, rollouts=rollouts)
    if len(evaluation.conditions) != len(asked) + 1:
        raise CuelabError("The cue and each --control must have different tokens.")
    experiment.check_room(evaluation.problems, evaluation.conditions)
    return evaluation


def _sample_and_match(study: Study, plan: _Plan, bank: Bank) -> shifts.Neighbours:
    if len(bank.states) < 2 * plan.settings.neighbours:
        raise CuelabError(
            f"The bank has only {len(bank.states)} states, which are too few to find the nearest "
            f"{plan.settings.neighbours}. Raise --bank-size, or lower --neighbours."
        )
    evaluation = plan.evaluation
    experiment = evaluation.experiment
    study.generated_tokens += run_evaluation(evaluation).generated_tokens
    run = Run(experiment.folder)
    tables = planned_rollouts(run)
    for condition, table in zip(evaluation.conditions, tables, strict=True):
        study.cite(f"after {condition.cue}", table)

    # The responses to one problem are neighbours, so that its prompt is computed once.
    responses = []
    for number, problem in enumerate(evaluation.problems):
        for condition, table in zip(evaluation.conditions, tables, strict=True):
            prompt = experiment.prompter.ids(problem, condition)
            for record in table[number]:
                tokens = run.read(record).token_ids
                if tokens and tokens[-1] in experiment.info.end_ids:
                    tokens = tokens[:-1]
                responses.append((prompt, tokens))

    log.info("Finding the nearest neighbours of %d responses.", len(responses))
    index = NeighbourIndex(bank, plan.settings.neighbours)
    matches = match_responses(plan.engine, index, responses, plan.settings.depth)
    size = evaluation.rollouts
    groups = [matches[start : start + size] for start in range(0, len(matches), size)]
    baseline, cued, *controls = [groups[first :: len(tables)] for first in range(len(tables))]
    return shifts.Neighbours(baseline=baseline, cued=cued, controls=controls)


def _analyse(
    study: Study,
    plan: _Plan,
    call: TraceCall,
    *,
    survey: Survey,
    bank: Bank,
    neighbours: shifts.Neighbours,
    folder: BankFolder,
) -> Trace:
    sources = analyse.rank_sources(survey, bank, neighbours, plan.opening)
    named = analyse.named_source(sources)
    followed = named or sources[0]
    names = sorted(survey.sources)
    in_source = analyse.sources_of_states(bank, names) == names.index(followed.name)
    duration = shifts.shift_by_window(neighbours, in_source)

    command = None
    tested = analyse.source_to_test(sources)
    if tested and plan.opening and "=" not in plan.opening:  # which --replace could not spell
        command = call.counterfactual(plan.cue, plan.opening, tested.name)
    study.notes += analyse.cautions(survey, sources)
    experiment = plan.evaluation.experiment
    if command and not experiment.task.is_labelled:
        study.notes.append("A counterfactual measures accuracy, so it needs a task with answers.")
    return Trace(
        model=describe(call.model),
        corpus=os.fspath(call.corpus),
        task=experiment.task.name,
        cue=plan.cue,
        opening=plan.opening,
        controls=plan.controls,
        problems=len(plan.evaluation.problems),
        rollouts=plan.evaluation.rollouts,
        source=named.name if named else None,
        sources=sources,
        duration_source=followed.name,
        duration=duration,
        lasts=shifts.tokens_lasted(duration),
        documents=shifts.nearest_documents(neighbours, bank, plan.engine.tokenizer),
        command=command,
        message=analyse.finding(plan.cue, plan.opening, sources, duration),
        notes=study.all_notes(experiment),
        bank=str(folder.path),
        encoded_tokens=bank.encoded_tokens,
        generated_tokens=study.generated_tokens,
        run=str(study.folder),
    )


@public(BankSettings, RunSettings, EngineSettings)
def trace_cue(
    model: Model,
    corpus: PathLike,
    task: TaskArgument,
    cue: Annotated[str | None, Option("--cue", cue=True)] = None,
    *,
    cue_from: PathLike | None = None,
    controls: Annotated[str | Sequence[str], Option("--control", cue=True)] = (),
    problems: int = 100,
    rollouts: int = 2,
    field: str | Sequence[str] = (),
    by: str | None = None,
    workers: int | None = None,
    executor: Literal["local", "slurm", "ray"] | None = None,
    executor_args: Annotated[Mapping[str, Any] | None, Option("--executor-arg", pairs=True)] = None,
    **options: Unpack[TraceOptions],
) -> Trace:
    r"""Find the source in a training corpus that a cue leads back to, and how to test the link.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        corpus: JSONL (plain or compressed) or Parquet: a file, a folder or an fsspec URL.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        cue: The opening to trace; \n is a newline.
        cue_from: A search's folder, whose winning cue and prompt to use.
        controls: An opening to compare the cue with. Repeatable. By default, three arbitrary words.
        problems: Problems on which responses are sampled.
        rollouts: Responses to each problem after each opening, by default of up to 128 tokens.
        field: The corpus's field of text or messages. Repeatable.
        by: The field that names a document's source. By default, source or the top folder.
        workers: The number of processes that read the corpus. By default, one for each core.
        executor: Read the corpus on this executor of datatrove's.
        executor_args: NAME=VALUE for the executor, such as partition=cpu. Repeatable.
    """
    call = TraceCall(
        model=model,
        corpus=corpus,
        task=task,
        cue_from=cue_from,
        field=field,
        by=by,
        options=options,
    )
    run_settings = RunSettings.take(options)
    settings = BankSettings.take(options)
    if executor:
        check_executor(executor)
    elif executor_args:
        raise CuelabError("--executor-arg needs --executor.")
    files = find_corpus(corpus)
    _check_sources(corpus, files.shards, call)
    loaded = load_task(task)
    engine = _open_engine(model, EngineSettings.take(options))
    winner = read_search(cue_from, engine.tokenizer) if cue_from else None
    cued = _cue_condition(cue, winner)
    text = cued.cue or ""
    opening = opening_in(text)
    control_texts = _controls(listed(controls), text, opening)

    size = settings.size_for(engine)
    folder = BankFolder(
        settings.bank,
        corpus,
        files.shards,
        fields=listed(field),
        by=by,
        size=size,
        seed=run_settings.seed,
    )
    prompt = winner and winner.condition.identity.digest
    about = subject([engine], [loaded], corpus=folder.path.name, cue=text, prompt=prompt)
    about |= identity_of(replace(settings, bank_size=size), controls=control_texts)
    study = Study("trace", [loaded.name], run_settings, about)
    study.notes += files.notes
    asked = [cued, *(Condition(cue=control) for control in control_texts)]
    plan = _Plan(
        engine=engine,
        evaluation=_plan_sampling(
            study, engine, loaded, asked, winner=winner, problems=problems, rollouts=rollouts
        ),
        cue=text,
        opening=opening,
        controls=control_texts,
        settings=settings,
    )

    with study.open():
        where = Workers(count=workers, executor=executor, arguments=executor_args or {})
        survey = folder.survey(opening, where)
        if len(survey.sources) < 2:
            raise CuelabError(_ONE_SOURCE.format(corpus=corpus))
        bank = folder.bank(engine, settings.depth)
        neighbours = _sample_and_match(study, plan, bank)
        result = _analyse(
            study, plan, call, survey=survey, bank=bank, neighbours=neighbours, folder=folder
        )
        return study.finish(result)
