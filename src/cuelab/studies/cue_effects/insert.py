"""`cuelab insert`: the effect of a cue that comes later in the response.

The model first answers with no cue. Each response is then cut at a place, and continued once after
each cue and once with nothing inserted. All of these share their prefix and their length limit, so
they differ only in the inserted words.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Unpack

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.settings import Option, public
from cuelab.core.types import Problem
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.runs.log import Record
from cuelab.studies.branching import Start, go_on
from cuelab.studies.cue_effects.insertions import (
    Arm,
    compare_arms,
    cut_off_caution,
    describe_insertions,
)
from cuelab.studies.cue_effects.places import AfterTokens, AtParagraph, Place, forced_start
from cuelab.studies.cue_effects.result import Insertion, Insertions, Trial, trial
from cuelab.studies.study import Study, subject
from cuelab.text.escapes import pasteable

DEPTHS = (16, 64, 256)
GPU_LIMIT = 8192  # tokens
_AT_THE_START = "at the start"


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """What is the same at every place."""

    study: Study
    experiment: Experiment
    problems: Sequence[Problem]
    cues: Sequence[str]
    only_right: bool

    def trial_name(self, place: str, cue: str) -> str:
        if len(self.cues) == 1:
            return place
        return f"{pasteable(cue)} {place}"


@dataclass(frozen=True, kw_only=True)
class _Branched:
    """One response, cut at a place. `rollouts` has the one that follows each cue, and ""."""

    row: int
    original: Record
    prefix: str
    rollouts: dict[str, Record]


def _branch_at(plan: _Plan, sampler: Sampler, plain: Rollouts, place: Place) -> list[_Branched]:
    """Of the responses that reach the place, and leave room for every cue."""
    tokenizer = plan.experiment.prompter.tokenizer
    cues = ["", *plan.cues]
    cut_responses = []
    starts = []
    for row, (problem, records) in enumerate(zip(plan.problems, plain, strict=True)):
        for record in records:
            if plan.only_right and not record.correct:
                continue
            cut = place.cut(sampler.run.read(record), tokenizer)
            if cut is None:
                continue
            cut_responses.append((row, record, tokenizer.decode_continuation(cut.kept)))
            for cue in cues:
                forced = forced_start(cut, place.fitted(cue), tokenizer)
                sample = record.sample
                if not forced.token_ids:  # That cell holds the response itself.
                    sample += len(records)
                starts.append(Start(problem, forced, sample, spent=len(cut.kept)))

    sampler.progress.plan(f"Inserting {place.name}")
    continued = iter(go_on(plan.experiment, sampler, starts))
    branched = []
    for row, original, prefix in cut_responses:
        rollouts = {}
        for cue in cues:
            if (new := next(continued)) is not None:
                rollouts[cue] = new
        if len(rollouts) == len(cues):
            branched.append(_Branched(row=row, original=original, prefix=prefix, rollouts=rollouts))
    return branched


def _arm(place: Place, cue: str, branched: Sequence[_Branched]) -> Arm:
    rollouts = defaultdict(list)
    prefixes = defaultdict(list)
    for response in branched:
        rollouts[response.row].append(response.rollouts[cue])
        prefixes[response.row].append(response.prefix)
    return Arm(
        place=place.name,
        cue=cue,
        rollouts=list(rollouts.values()),
        prefixes=list(prefixes.values()),
    )


def _overall_trial(
    plan: _Plan, plain: Rollouts, place: Place, cue: str, branched: Sequence[_Branched]
) -> Trial:
    """All responses, of which those that were not cut stand as they are."""
    table = [list(records) for records in plain]
    for response in branched:
        table[response.row][response.original.sample] = response.rollouts[cue]
    detail = f"{len(branched) / sum(map(len, plain)):.0%} of responses got that far"
    name = plan.trial_name(place.name, cue)
    task = plan.experiment.task.name
    return trial(plan.study, name, task, table, plain, cue=None, detail=detail)


def _sample(
    plan: _Plan, sampler: Sampler, places: Sequence[Place], rollouts: int
) -> tuple[list[Trial], list[list[Arm]]]:
    """The trials, and the arms of each place that any response reaches, with its control first."""
    study = plan.study
    experiment = plan.experiment
    task = experiment.task.name
    conditions = [experiment.baseline, *(experiment.condition(cue=cue) for cue in plan.cues)]
    sampler.progress.plan("Sampling")
    plain, *cued = sampler.tables(plan.problems, conditions, rollouts)

    no_prefixes = [[""] * rollouts for _ in plain]
    trials = [trial(study, "no cue", task, plain, cue="")]
    at_start = [Arm(place=_AT_THE_START, cue="", rollouts=plain, prefixes=no_prefixes)]
    for cue, table in zip(plan.cues, cued, strict=True):
        name = plan.trial_name(_AT_THE_START, cue)
        trials.append(trial(study, name, task, table, plain, cue=cue))
        at_start.append(Arm(place=_AT_THE_START, cue=cue, rollouts=table, prefixes=no_prefixes))

    arms = [at_start]
    which = "right response" if plan.only_right else "response"
    for place in places:
        branched = _branch_at(plan, sampler, plain, place)
        trials += [_overall_trial(plan, plain, place, cue, branched) for cue in plan.cues]
        if branched:
            arms.append([_arm(place, cue, branched) for cue in ("", *plan.cues)])
        else:
            study.notes.append(f"No {which} is long enough for a cue {place.name}.")
    return trials, arms


def _places(depths: Sequence[int], paragraphs: Sequence[int], cues: Sequence[str]) -> list[Place]:
    for depth in depths:
        require_count("--depth", depth)
    for number in paragraphs:
        require_count("--paragraph", number)
    if not depths and not paragraphs:
        depths = DEPTHS
    places: list[Place] = [AfterTokens(depth) for depth in sorted(set(depths))]
    places += [AtParagraph(number) for number in sorted(set(paragraphs))]
    for place in places:
        for cue in cues:
            if not place.fitted(cue):
                raise CuelabError(
                    f"The cue {pasteable(cue)} adds nothing {place.name}, where the response "
                    "already has that break. Give a cue with a word in it."
                )
    return places


@public(RunSettings, EngineSettings)
def insert_cue(
    model: Model,
    task: TaskArgument,
    cue: Annotated[str | Sequence[str], Option("--cue", cue=True)],
    depths: Annotated[Sequence[int], Option("--depth")] = (),
    *,
    paragraphs: Annotated[Sequence[int], Option("--paragraph")] = (),
    only_right: bool = False,
    problems: int = 100,
    rollouts: int = 4,
    **options: Unpack[RunOptions],
) -> Insertions:
    r"""Measure what follows when a cue is put later in the model's own responses.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        cue: The text to insert; \n is a newline. Repeat it to compare several cues after the same
            prefixes.
        depths: Insert after the first sentence that ends at least this many tokens in. Repeatable.
            With no --depth or --paragraph, the depths are 16, 64 and 256.
        paragraphs: Insert at the start of this paragraph, counted from 1. Repeatable.
        only_right: Cut only the responses that were right.
        problems: Problems to test on.
        rollouts: Responses to each problem.
    """
    require_count("--problems", problems)
    require_count("--rollouts", rollouts)
    cues = list(dict.fromkeys(filter(None, listed(cue))))
    if not cues:
        raise CuelabError("Give the --cue to insert.")
    places = _places(listed(depths), listed(paragraphs), cues)
    loaded = load_task(task)
    engine = open_model(model, EngineSettings.take(options))
    loaded.require_labels("Inserting a cue")
    study = Study("insert", [loaded.name], RunSettings.take(options), subject([engine], [loaded]))
    experiment = study.experiment("rollouts", engine, loaded, gpu_limit=GPU_LIMIT)
    chosen = experiment.unseen()[:problems]
    experiment.check_room(chosen, [experiment.condition(cue=text) for text in cues])
    plan = _Plan(
        study=study, experiment=experiment, problems=chosen, cues=cues, only_right=only_right
    )

    with study.open(), experiment.open() as sampler:
        trials, arms = _sample(plan, sampler, places, rollouts)
        insertions: list[Insertion] = []
        for control, *cued in arms:
            insertions += compare_arms(control, cued, sampler.run, len(arms) * len(cues))
            for arm in (control, *cued):
                study.cite(f"{arm.place} / {pasteable(arm.cue)}", arm.rollouts)
        study.notes += cut_off_caution(insertions)
        if only_right:
            study.notes.append("After the start, the prefixes are those of right responses only.")
        result = Insertions(
            title="Insertion",
            trials=trials,
            insertions=insertions,
            message=describe_insertions(insertions),
            notes=study.all_notes(experiment),
            run=str(study.folder),
        )
        return study.finish(result)
