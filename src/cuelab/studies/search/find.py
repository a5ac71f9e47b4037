"""`cuelab search`, from start to end: plan, choose, confirm, and report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Unpack

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.core.types import Problem
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.evaluation.budgets import accuracy_by_budget, grade_at_budgets
from cuelab.evaluation.cells import grid
from cuelab.evaluation.condition_files import Conditions, describe
from cuelab.evaluation.evaluate import (
    Bans,
    Cues,
    Instructions,
    ThinkBudgets,
    ThinkLongers,
    asked_conditions,
)
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.prompts import is_instruct
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.evaluation.settings import RunSettings
from cuelab.evaluation.tasks import TaskArgument, TaskLike, load_task
from cuelab.runs.evidence import write_evidence
from cuelab.runs.manifest import encode_condition
from cuelab.studies.search import cost, review, usage, wording
from cuelab.studies.search.built_in import MOST_KNOWN, plain_prompts
from cuelab.studies.search.confirm import Size, plan_size
from cuelab.studies.search.contest import Contest
from cuelab.studies.search.proof import look_number, sample_proof
from cuelab.studies.search.result import Candidate, Search
from cuelab.studies.search.settings import SearchOptions, SearchSettings, Selection
from cuelab.studies.search.split import Split, split_problems
from cuelab.studies.search.stages import GROWTH, LENGTH, Chooser, Offered, Stage
from cuelab.studies.search.verdict import Judgement, Test, judge, measure_of

log = logging.getLogger(__name__)

_PUBLISHED_LIMIT = 16_384  # tokens
_AHEAD = 128  # problems of the confirmation, whose baseline can fill an idle engine
_DECIDING = 24  # problems, whose responses decide the kind of answer where no references do
_MOST_ROLLOUTS = 16  # of one problem in the confirmation, unless --rollouts is higher


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """All that is settled before the weights load."""

    experiment: Experiment
    settings: SearchSettings
    split: Split
    select: Selection
    size: Size
    cues: list[Condition]
    instructions: list[Condition]
    others: list[Condition]

    @property
    def problems(self) -> list[Problem]:
        return [*self.split.choosing, *self.split.held_out[: self.size.problems]]


def _selection(settings: SearchSettings, split: Split, temperature: float) -> Selection:
    select = settings.select or "all"
    if select == "entropy" and not temperature:
        raise CuelabError("At --temperature 0 every cue has entropy 0. Choose another --select.")
    if settings.is_for_shorter and not (split.chooses_by_labels and split.confirms_by_labels):
        raise CuelabError(
            "--goal shorter needs reference answers, to show that accuracy is kept. If they are in "
            "a column of another name, give --answer-column."
        )
    if select == "accuracy" and not split.chooses_by_labels:
        raise CuelabError(
            "--select accuracy needs reference answers, and the task lacks them. If they are in a "
            "column of another name, give --answer-column."
        )
    if select == "all" and not split.chooses_by_labels:
        return "agreement"
    return select


def _plan(
    experiment: Experiment,
    settings: SearchSettings,
    cues: list[Condition],
    instructions: list[Condition],
    others: list[Condition],
) -> _Plan:
    asked = [experiment.condition(condition) for condition in (*cues, *instructions, *others)]
    split = split_problems(experiment, settings, asked)
    temperature = experiment.settings.temperature
    plan = _Plan(
        experiment=experiment,
        settings=settings,
        split=split,
        select=_selection(settings, split, temperature),
        size=plan_size(
            settings.confirming,
            len(split.held_out),
            least_rollouts=2 if temperature and not split.confirms_by_labels else 1,
            most_rollouts=max(settings.rollouts, _MOST_ROLLOUTS) if temperature else 1,
        ),
        cues=cues,
        instructions=instructions,
        others=others,
    )
    experiment.check_room(plan.problems, [experiment.condition(cue_ids=(0, 0)), *asked])
    for condition in asked:
        experiment.notes += experiment.prompter.cautions(split.choosing[0], condition)
    return plan


def _plain_prompts(plan: _Plan, contest: Contest) -> list[Condition]:
    """Those that differ from the baseline, and that this model can take."""
    experiment = plan.experiment
    instruct = is_instruct(experiment.info, experiment.prompter.tokenizer)
    found = []
    for prompt in plain_prompts(contest.sampler.kind, is_instruct=instruct):
        try:
            condition = experiment.condition(prompt)
        except CuelabError:
            continue
        if condition.id != experiment.baseline.id and contest.fits(condition, plan.problems):
            found.append(condition)
    return found


def _open_contest(plan: _Plan, sampler: Sampler) -> Contest:
    experiment, split = plan.experiment, plan.split
    confirming = split.held_out[: min(_AHEAD, plan.size.problems)]
    contest = Contest(
        experiment=experiment,
        sampler=sampler,
        settings=plan.settings,
        select=plan.select,
        problems=split.choosing,
        ahead=grid(confirming, [experiment.baseline], 1),
    )
    if experiment.task.kind_is_open:
        sampler.progress.plan("Finding the kind of answer")
        contest.look_at(split.choosing[-_DECIDING:])
        sampler.table(split.choosing[-_DECIDING:], experiment.baseline, 2)
    return contest


def _path(baseline: Condition, stages: Sequence[Stage]) -> dict[str, Condition]:
    """From the baseline to the winner, by the part that each step adds."""
    path = {"baseline": baseline}
    for stage in stages:
        winner = stage.winner
        if not stage.is_kept or winner is None:
            continue
        before = stage.entries[0].condition
        if stage.part == GROWTH:
            path[next(reversed(path))] = winner
        elif stage.part != LENGTH and stage.entries[stage.race.winner or 0].source != "user":
            path[stage.part] = winner
        elif winner.prompt_digest == before.prompt_digest:
            path["cue"] = winner
        elif stage.part == "instruction" and winner.loaded_template == before.loaded_template:
            path["instruction"] = winner
        else:  # a whole condition of the user's, which builds on no earlier stage
            path = {"baseline": baseline, "prompt": winner}
    if len(path) > 2:  # each step is named for what it adds, and the winner for all of that
        last, winner = next(reversed(path.items()))
        path[last] = replace(winner, name=describe(winner, baseline))
    if any(step.prompt_digest != baseline.prompt_digest for step in path.values()):
        path["baseline"] = replace(baseline, name="baseline")
    return path


def _confirm(
    plan: _Plan, sampler: Sampler, path: dict[str, Condition], plain: Sequence[Condition]
) -> tuple[Judgement, dict[str, Rollouts]]:
    """The verdict, and the confirmation's rollouts by condition."""
    split, steps, run = plan.split, list(path.values()), sampler.run
    log.info("Confirming %s on unseen problems.", steps[-1].name)
    proof = sample_proof(
        sampler,
        split.held_out,
        plan.size,
        path=steps,
        plain=plain,
        measure=measure_of(by_labels=split.confirms_by_labels),
    )
    rows = [{"problem": problem.id, "rollouts": plan.size.rollouts} for problem in proof.problems]
    run.write_table("confirmation", rows)
    usage.write_usage(run, plan.experiment, steps[-1], proof.problems)
    test = Test(
        proof=proof,
        parts=list(path)[1:],
        size=plan.size,
        available=len(split.held_out),
        by_labels=split.confirms_by_labels,
        look=look_number(run, "looks", winner=steps[-1].id, sample=rows),
        settings=plan.settings,
    )
    judgement = judge(sampler, test)
    tables = [proof.rollouts[score.condition] for score in judgement.scores]
    grade_at_budgets(sampler, tables)
    for place, curve in enumerate(accuracy_by_budget(run, tables)):
        judgement.scores[place] = replace(judgement.scores[place], accuracy_by_budget=curve)
    return judgement, proof.rollouts


def _notes(plan: _Plan, candidates: Sequence[Candidate], winner: Condition | None) -> list[str]:
    experiment = plan.experiment
    notes = experiment.notes + review.limit_notes(candidates, experiment.limit)
    if plan.settings.exhaustive and plan.select == "entropy":
        notes += review.silence_notes(candidates[0])
    if winner and winner.has_controls:
        notes.append("Only cuelab applies a ban or a thinking control, so there are no scripts.")
    if winner and winner.cue:
        notes += experiment.prompter.cautions(plan.split.choosing[0], winner)
        if winner.join == "ids" and experiment.condition(cue=winner.cue).cue_ids != winner.cue_ids:
            notes.append("Typed as text, the cue gives other tokens. Use the winner's file.")
    return list(dict.fromkeys(notes))


def _result(
    plan: _Plan,
    contest: Contest,
    candidates: list[Candidate],
    winner: Condition | None,
    judgement: Judgement,
) -> Search:
    experiment, sampler = plan.experiment, contest.sampler
    accuracy, agreement = judgement.accuracy, judgement.agreement
    sentences = judgement.sentences
    tested = judgement.scores[-1] if judgement.scores else None
    if winner and not contest.by_labels and judgement.verdict != "helps":
        sentences += review.overlooked(candidates, winner.id)
    return Search(
        verdict=judgement.verdict,
        message=" ".join(sentences),
        cue=winner.cue if winner and judgement.verdict == "helps" else None,
        winner=winner.cue if winner else None,
        winner_ids=list(winner.cue_ids or ()) if winner else None,
        condition=encode_condition(winner) if winner else None,
        condition_file=str(sampler.run.path / usage.CONDITION_FILE) if winner else None,
        gain=accuracy.gain if accuracy else None,
        interval=accuracy.interval if accuracy else None,
        agreement_gain=agreement.gain if agreement else None,
        agreement_interval=agreement.interval if agreement else None,
        goal=plan.settings.goal,
        tokens_change=tested.tokens_change if tested else None,
        tokens_change_interval=tested.tokens_change_interval if tested else None,
        to_label=judgement.to_label,
        problems_needed=accuracy.problems_needed if accuracy else None,
        confirmation=judgement.scores,
        best_plain_prompt=judgement.plain,
        parts=judgement.parts,
        candidates=candidates,
        select=plan.select,
        choosing_rollouts=contest.spent,
        model=experiment.info.model,
        task=experiment.task.name,
        kind=sampler.kind,
        template=experiment.baseline.loaded_template.name,
        max_tokens=experiment.limit,
        notes=_notes(plan, candidates, winner),
        generated_tokens=sampler.generated_tokens,
        sampling_seconds=sampler.sampling_seconds,
        run=str(sampler.run.path),
    )


def _announce(plan: _Plan, sampler: Sampler) -> None:
    """Tell a user of a remote service the most that the search can take."""
    settings = plan.settings
    experiment = plan.experiment
    listed = MOST_KNOWN + len(plan.cues) + len(plan.instructions) + len(plan.others)
    problems = plan.split.choosing
    rollouts = cost.most_for_choosing(settings, plan.select, listed=listed, problems=len(problems))
    kind = sampler.kind
    if experiment.task.kind_is_open:
        rollouts += 2 * _DECIDING
        kind = "math"  # which has the most plain prompts
    instruct = is_instruct(experiment.info, experiment.prompter.tokenizer)
    plain = plain_prompts(kind, is_instruct=instruct)
    rollouts += cost.most_for_confirming(settings, plan.size, plain_prompts=len(plain))
    sampler.spending.announce(rollouts, grid(problems, [experiment.baseline], 1))


def _search(plan: _Plan, sampler: Sampler) -> Search:
    run = sampler.run
    _announce(plan, sampler)
    contest = _open_contest(plan, sampler)
    plain = _plain_prompts(plan, contest)
    offered = Offered(
        cues=plan.cues,
        instructions=plan.instructions,
        others=plan.others,
        plain_prompts=plain,
        all_problems=plan.problems,
    )
    chooser = Chooser(contest, offered)
    winner = chooser.choose()
    # An earlier search in this folder may have chosen on others, and its result was seen.
    chose = [*run.manifest.selected_on, *(problem.fingerprint for problem in contest.seen.values())]
    run.update(selected_on=list(dict.fromkeys(chose)))
    run.write_table("race", review.race_table(chooser.stages))

    raced = review.list_candidates(contest, chooser.stages)
    cited = {f"candidate {place}": rollouts for place, (_, rollouts) in enumerate(raced)}
    judgement = Judgement(verdict="inconclusive", sentences=[wording.NO_WINNER])
    if winner is not None:
        path = _path(plan.experiment.baseline, chooser.stages)
        winner = next(reversed(path.values()))
        rivals = [] if plan.settings.is_for_shorter else plain
        judgement, confirming = _confirm(plan, sampler, path, rivals)
        cited |= confirming
    result = _result(plan, contest, [candidate for candidate, _ in raced], winner, judgement)
    write_evidence(run, cited)
    run.write_result(result.to_dict())
    return result


@public(SearchSettings, RunSettings, EngineSettings)
def find_cue(
    model: Model,
    task: TaskArgument,
    cues: Cues = (),
    *,
    instruction: Instructions = (),
    ban: Bans = (),
    think_budget: ThinkBudgets = (),
    think_longer: ThinkLongers = (),
    conditions: Conditions = (),
    confirm_task: Annotated[TaskLike | None, Option(task=True)] = None,
    **options: Unpack[SearchOptions],
) -> Search:
    r"""Find the cue or prompt that helps a model most, and prove the gain on unseen problems.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class. It need not have
            reference answers.
        cues: A cue of your own to race; \n is a newline. Repeatable.
        instruction: An instruction of your own to race, which follows the problem. Repeatable.
        ban: Race a ban of these words, with commas between them, or of `markers`. Repeatable.
        think_budget: Race closing the thinking after this many tokens. Repeatable.
        think_longer: Race replacing the end of the thinking with "Wait" this often. Repeatable.
        conditions: A JSON, YAML or TOML file of further conditions to race. Repeatable.
        confirm_task: Confirm on this task, and not on the rest of --task.
    """
    settings, run_settings = SearchSettings.take(options), RunSettings.take(options)
    tasks = [load_task(given) for given in (task, confirm_task) if given]
    others = asked_conditions(
        conditions=conditions, ban=ban, think_budget=think_budget, think_longer=think_longer
    )
    engine = open_model(model, EngineSettings.take(options))
    experiment = Experiment("search", engine, tasks, run_settings, gpu_limit=_PUBLISHED_LIMIT)
    instructions = asked_conditions(instructions=instruction)
    plan = _plan(experiment, settings, asked_conditions(cues), instructions, others)
    with experiment.open() as sampler:
        return _search(plan, sampler)
