"""`cuelab eval`: conditions side by side with a baseline, on the same problems."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Unpack

from cuelab.core.arguments import listed
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.settings import Option, public
from cuelab.core.types import Cue, Problem
from cuelab.core.wording import counted
from cuelab.engines import Engine
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.evaluation.budgets import grade_at_budgets
from cuelab.evaluation.condition_files import Conditions, load_conditions, with_distinct_names
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Sampler
from cuelab.evaluation.seen import read_search
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.sham import choose_sham
from cuelab.evaluation.shards import Shard
from cuelab.evaluation.summary import Evaluation, summarise
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.io.files import PathLike
from cuelab.runs.manifest import Plan
from cuelab.tasks import Task
from cuelab.text.ban import banned_words

GPU_LIMIT = 31_744  # tokens, as published
MOST_ROLLOUTS = 20_000_000  # in one run

# None, as from a search with no gain, is skipped.
Cues = Annotated[str | Sequence[str | Cue | None], Option("--cue", cue=True)]
Instructions = Annotated[str | Sequence[str], Option("--instruction")]
Bans = Annotated[str | Sequence[str], Option("--ban")]
ThinkBudgets = Annotated[Sequence[int] | int, Option("--think-budget")]
ThinkLongers = Annotated[Sequence[int] | int, Option("--think-longer")]


def _control_conditions(
    ban: Bans, think_budget: ThinkBudgets, think_longer: ThinkLongers
) -> list[Condition]:
    """Each value is one condition. A ban is one text, with commas between its words."""
    asked = [Condition(ban=banned_words(words)) for words in listed(ban)]
    asked += [Condition(think_budget=tokens) for tokens in listed(think_budget)]
    for times in listed(think_longer):
        require_count("--think-longer", times)
        asked.append(Condition(think_longer=times))
    return asked


def asked_conditions(
    cues: Cues = (),
    instructions: Instructions = (),
    conditions: Conditions = (),
    *,
    ban: Bans = (),
    think_budget: ThinkBudgets = (),
    think_longer: ThinkLongers = (),
) -> list[Condition]:
    """Each cue, instruction and control is one condition that differs from the baseline in that."""
    asked = []
    for cue in listed(cues):
        if isinstance(cue, Condition):
            asked.append(cue)
        elif isinstance(cue, Cue):
            asked.append(Condition(cue=cue.text, cue_ids=cue.token_ids))
        elif cue:
            asked.append(Condition(cue=cue))
    asked += [Condition(instruction=text) for text in listed(instructions)]
    asked += _control_conditions(ban, think_budget, think_longer)
    return asked + load_conditions(conditions)


def default_rollouts(experiment: Experiment) -> int:
    if not experiment.settings.temperature:
        return 1
    return 16 if experiment.info.accelerated else 4


@dataclass(frozen=True)
class EvaluationPlan:
    """`conditions` begin with the baseline. `whole` is the plan of all shards, if this is one.

    With `sham`, each ban gets a sham ban too, once the baseline's rollouts show which words to use.
    """

    experiment: Experiment
    problems: Sequence[Problem]
    conditions: Sequence[Condition]
    rollouts: int
    whole: Plan | None = None
    sham: bool = False

    def stored(self) -> Plan:
        return Plan(
            problems=[problem.id for problem in self.problems],
            conditions=[condition.id for condition in self.conditions],
            rollouts=self.rollouts,
            notes=list(dict.fromkeys(self.experiment.notes)),
        )


def plan_evaluation(
    experiment: Experiment,
    asked: Sequence[Condition] = (),
    *,
    problems: int | None = None,
    rollouts: int | None = None,
) -> EvaluationPlan:
    require_count("--problems", problems)
    require_count("--rollouts", rollouts, most=100_000)
    conditions = with_distinct_names([experiment.baseline, *map(experiment.condition, asked)])
    if any(condition.prompt_digest != conditions[0].prompt_digest for condition in conditions):
        conditions[0] = replace(conditions[0], name="baseline")
    pool = experiment.unseen(conditions=conditions)
    chosen = pool[:problems]
    if problems and problems != len(pool):
        experiment.notes.append(f"Scored on {len(chosen)} of the {len(pool)} problems available.")
    rollouts = rollouts or default_rollouts(experiment)
    if (total := len(chosen) * len(conditions) * rollouts) > MOST_ROLLOUTS:
        raise CuelabError(f"{total:,} rollouts are over the limit of {MOST_ROLLOUTS:,} for a run.")
    for condition in conditions:
        experiment.check_budget(condition)
        experiment.notes += experiment.prompter.cautions(chosen[0], condition)
    return EvaluationPlan(experiment, chosen, conditions, rollouts)


def _with_shams(plan: EvaluationPlan, sampler: Sampler) -> EvaluationPlan:
    """A run that goes on keeps the words that it chose first."""
    experiment = plan.experiment
    baseline = plan.conditions[0]
    stored = {condition.name: condition for condition in sampler.run.manifest.conditions.values()}
    records = [
        record for row in sampler.table(plan.problems, baseline, plan.rollouts) for record in row
    ]
    shams = []
    for condition in plan.conditions:
        if not condition.ban or condition.ban == baseline.ban:
            continue
        name = f"sham for {condition.name}"
        kept = stored[name].ban if name in stored else None
        sham = choose_sham(condition.ban, map(sampler.run.read, records), kept)
        if not sham.words:
            experiment.notes.append(
                f"There is no {name}: the baseline never uses those words, or uses no others."
            )
            continue
        shams.append(experiment.condition(condition, name=name, ban=sham.words))
        experiment.notes.append(
            f"The {name} bans {', '.join(sham.words)}: {counted(sham.uses, 'use')} in the "
            f"baseline, against {sham.banned_uses:,} of the real words."
        )
    return replace(plan, conditions=with_distinct_names([*plan.conditions, *shams]))


def run_evaluation(plan: EvaluationPlan) -> Evaluation:
    experiment = plan.experiment
    experiment.check_room(plan.problems, plan.conditions)
    with experiment.open() as sampler:
        sampler.progress.plan("Sampling")
        tables = sampler.tables(plan.problems, plan.conditions, plan.rollouts)
        if plan.sham:
            plan = _with_shams(plan, sampler)
            tables = sampler.tables(plan.problems, plan.conditions, plan.rollouts)
        grade_at_budgets(sampler, tables)
        sampler.run.update(plan=plan.stored(), whole_plan=plan.whole)
        return summarise(
            sampler.run,
            experiment.engine.tokenizer.decode_continuation,
            generated_tokens=sampler.generated_tokens,
            sampling_seconds=sampler.sampling_seconds,
        )


def experiment_after(
    search: PathLike | None, engine: Engine, task: Task, settings: RunSettings, suffix: str = ""
) -> tuple[Experiment, list[Condition]]:
    """An evaluation's experiment, and the conditions that a search or training hands on to it."""
    if search is None:
        experiment = Experiment(
            "eval", engine, [task], settings, gpu_limit=GPU_LIMIT, suffix=suffix
        )
        trained = experiment.history.condition
        if trained is None or settings.prompt != Condition():
            return experiment, []
        if not (trained.cue or trained.has_controls):
            return experiment, []
        as_trained = Condition(
            cue=trained.cue,
            cue_ids=trained.cue_ids,
            ban=trained.ban,
            think_budget=trained.think_budget,
            think_longer=trained.think_longer,
        )
        if (trained.ban and not engine.info.bans) or (
            trained.think_budget or 0
        ) >= experiment.limit:
            experiment.notes.append("The ban or budget of training cannot be applied in this run.")
            as_trained = as_trained.without_controls()
        return experiment, [as_trained]

    winner = read_search(search, engine.tokenizer)
    experiment = Experiment(
        "eval",
        engine,
        [task],
        settings,
        gpu_limit=GPU_LIMIT,
        inherited=winner.baseline,
        seen=winner.selected_on,
        suffix=suffix,
    )
    if winner.verdict != "helps":
        experiment.notes.append("The search did not confirm that its winner helps.")
    return experiment, [winner.changes]


@public(RunSettings, EngineSettings)
def evaluate(
    model: Model,
    task: TaskArgument,
    cues: Cues = (),
    *,
    instruction: Instructions = (),
    ban: Bans = (),
    sham: bool = False,
    think_budget: ThinkBudgets = (),
    think_longer: ThinkLongers = (),
    conditions: Conditions = (),
    cue_from: PathLike | None = None,
    problems: int | None = None,
    rollouts: int | None = None,
    shard: str | None = None,
    **options: Unpack[RunOptions],
) -> Evaluation:
    r"""Score cues, instructions and other prompts side by side with the baseline.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: The problems: a file such as a CSV or JSONL, a benchmark such as gsm8k, word-problems,
            hf:OWNER/NAME, or file.py:Class.
        cues: Text that the response is forced to begin with; \n is a newline. Each one adds a
            condition.
        instruction: A line to add after the problem. Repeatable.
        ban: Words that may never appear, with commas between them, or `markers`. Repeatable.
        sham: As a control for each ban, also ban other words that are just as frequent.
        think_budget: Close the thinking after this many tokens, and let it answer. Repeatable.
        think_longer: Replace the end of the thinking with "Wait", up to this often. Repeatable.
        conditions: A JSON, YAML or TOML file of further conditions. Repeatable.
        cue_from: A search's folder. Its winner is added as a condition, and the problems that chose
            it are left out.
        problems: Score a fixed random subset of this many problems. By default all are scored.
        rollouts: How many responses to sample for each problem under each condition. The default is
            4 on a CPU, and 16 on a GPU.
        shard: Do only part I of N, written as I/N. `cuelab merge` joins the parts.
    """
    settings = RunSettings.take(options)
    loaded = load_task(task)
    asked = asked_conditions(
        cues, instruction, conditions, ban=ban, think_budget=think_budget, think_longer=think_longer
    )
    part = Shard.parse(shard) if shard else None
    if sham and not any(condition.ban for condition in asked) and cue_from is None:
        raise CuelabError("--sham is a control for a ban. Add --ban WORDS.")
    if sham and part:
        raise CuelabError(
            "Each shard would choose other words for --sham. Choose them in a small run with "
            "--problems, and give them to every shard as a second --ban."
        )
    engine = open_model(model, EngineSettings.take(options))
    suffix = part.suffix if part else ""
    experiment, handed_on = experiment_after(cue_from, engine, loaded, settings, suffix)
    plan = plan_evaluation(experiment, [*handed_on, *asked], problems=problems, rollouts=rollouts)
    if part:
        plan = replace(plan, problems=part.select(plan.problems), whole=plan.stored())
        experiment.notes.append(
            f"This is shard {shard} only. Join all the shards with `cuelab merge`."
        )
    return run_evaluation(replace(plan, sham=sham))
