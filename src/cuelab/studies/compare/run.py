"""`cuelab compare`: what training changed, and how much of its gain a cue gets from the base."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Unpack

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.errors import require_count
from cuelab.core.settings import public
from cuelab.core.stats import Array
from cuelab.core.types import Cue, Rollout
from cuelab.engines.load import EngineSettings, Model
from cuelab.evaluation.evaluate import Cues, asked_conditions
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.evaluation.scores import accuracies, estimate
from cuelab.evaluation.seen import read_search
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.io.files import PathLike
from cuelab.studies.branching import branch
from cuelab.studies.compare import arms, predictions
from cuelab.studies.compare.plan import ComparisonPlan, open_pair, plan_comparison
from cuelab.studies.compare.readout import read_update
from cuelab.studies.compare.result import (
    Comparison,
    ExampleResponse,
    OpeningChange,
    ReadOut,
    Recovery,
)
from cuelab.studies.models import describe
from cuelab.studies.study import Study, subject
from cuelab.text.escapes import pasteable
from cuelab.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CANDIDATES = 4  # openings that gained most
_EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class _Samples:
    """All that the two models gave."""

    openings: list[OpeningChange]
    arms: dict[str, Rollouts]
    cue: Condition | None
    divergences: list[Array]  # along one response to each problem
    examples: list[ExampleResponse]
    update: ReadOut | None


def _opening_of(rollout: Rollout, length: int, tokenizer: Tokenizer) -> Cue | None:
    if len(rollout.token_ids) <= length:
        return None
    ids = rollout.token_ids[:length]
    return Cue(tokenizer.decode_continuation(ids), ids)


def _choose_cue(
    study: Study, plan: ComparisonPlan, sampler: Sampler, openings: list[OpeningChange], size: int
) -> Condition | None:
    """Of those given, or else of the openings that gained most: the most accurate on the base."""
    if not plan.choosing:
        return plan.cues[0] if len(plan.cues) == 1 else None
    candidates = plan.cues or [
        plan.base.condition(cue=opening.opening, cue_ids=tuple(opening.token_ids))
        for opening in openings[:_CANDIDATES]
        if opening.change > 0
    ]
    if len(candidates) < 2:
        return next(iter(candidates), None)
    tables = sampler.tables(plan.choosing, candidates, size)
    study.notes.append(
        f"The cue was the best of {len(candidates)} on {len(plan.choosing)} other problems."
    )
    return candidates[int(np.argmax([estimate(accuracies(table)).mean or 0 for table in tables]))]


def _sample(
    study: Study, plan: ComparisonPlan, *, rollouts: int, opening_tokens: int, positions: int
) -> _Samples:
    problems = plan.problems
    prompts = [plan.base.prompter.ids(problem, plan.base.baseline) for problem in problems]
    given = [Cue(condition.cue or "", condition.cue_ids or ()) for condition in plan.cues]
    opening = partial(_opening_of, length=opening_tokens, tokenizer=plan.engines[0].tokenizer)
    with plan.base.open() as base, plan.tuned.open() as tuned:
        base.progress.plan("Sampling the base model")
        tuned.progress.plan("Sampling the tuned model")
        openings = predictions.opening_changes(*plan.engines, prompts, given)
        before = base.table(problems, plan.base.baseline, rollouts)
        after = tuned.table(problems, plan.tuned.baseline, rollouts)
        tables = {
            "base": before,
            "tuned": after,
            "base_after_tuned": branch(plan.base, base, problems, tuned.run, after, opening)[0],
            "tuned_after_base": branch(plan.tuned, tuned, problems, base.run, before, opening)[0],
        }
        if cue := _choose_cue(study, plan, base, openings, rollouts):
            tables["base_after_cue"] = base.table(problems, cue, rollouts)
        responses = [tuned.run.read(row[0]).token_ids[:positions] for row in after]
        study.generated_tokens += base.generated_tokens + tuned.generated_tokens

    log.info("Comparing predictions along %d responses.", len(problems))
    divergences = []
    examples = []
    for index, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
        is_shown = index < _EXAMPLES
        values, views = predictions.divergences(*plan.engines, prompt, response, shown=is_shown)
        divergences.append(values)
        if is_shown:
            examples.append(ExampleResponse(problems[index].text, views))
    return _Samples(
        openings=openings,
        arms=tables,
        cue=cue,
        divergences=divergences,
        examples=examples,
        update=read_update(*plan.engines, prompts, study.notes),
    )


def _opening_sentence(openings: Sequence[OpeningChange]) -> str:
    risen = [opening for opening in openings if opening.interval[0] > 0]
    fallen = [opening for opening in reversed(openings) if opening.interval[1] < 0]
    if not risen and not fallen:
        return "No opening's probability is shown to have changed."
    top = (risen or fallen)[0]
    return f"The opening {pasteable(top.opening)} went from {top.base:.1%} to {top.tuned:.1%}."


def _recovery_sentence(cue: str, recovered: Recovery) -> str:
    if recovered.share is None or not recovered.interval:
        return "The tuned model is not shown to be better: there is no gain to recover."
    low, high = recovered.interval
    return (
        f"On the base, {pasteable(cue)} recovers {recovered.share:.0%} of the gain "
        f"(95% interval {low:.0%} to {high:.0%})."
    )


def _analyse(
    study: Study, plan: ComparisonPlan, samples: _Samples, names: Sequence[str], opening_tokens: int
) -> Comparison:
    tables = samples.arms
    share, share_interval = predictions.opening_share(samples.divergences, opening_tokens)
    sentences = [_opening_sentence(samples.openings)]
    if share is not None:
        sentences.append(f"The first {opening_tokens} tokens hold {share:.0%} of the divergence.")
    recovered = []
    if samples.cue:
        for k in sorted({1, len(tables["base"][0])}):
            if found := arms.recovery(k, tables["base"], tables["base_after_cue"], tables["tuned"]):
                recovered.append(found)
        if recovered:
            sentences.append(_recovery_sentence(samples.cue.cue or "", recovered[0]))
    return Comparison(
        base=names[0],
        tuned=names[1],
        task=plan.base.task.name,
        problems=len(plan.problems),
        openings=samples.openings,
        kl_by_position=predictions.by_position(samples.divergences),
        opening_share=share,
        opening_share_interval=share_interval,
        examples=samples.examples,
        swap={name: arms.arm(table, tables["base"]) for name, table in tables.items()},
        opening_tokens=opening_tokens,
        update=samples.update,
        cue=samples.cue.cue if samples.cue else None,
        recovered=recovered,
        message=" ".join(sentences),
        notes=study.all_notes(plan.base),
        generated_tokens=study.generated_tokens,
        run=str(study.folder),
    )


@public(RunSettings, EngineSettings)
def compare(
    base: Model,
    tuned: Model,
    task: TaskArgument,
    cues: Cues = (),
    *,
    cue_from: PathLike | None = None,
    problems: int = 100,
    rollouts: int = 4,
    opening_tokens: int = 2,
    positions: int = 256,
    **options: Unpack[RunOptions],
) -> Comparison:
    r"""Show what training changed, and how much of its gain a cue gets from the base model.

    Args:
        base: The model before training, as MODEL[@REVISION].
        tuned: The model or adapter after it. A checkpoint of `train` brings its prompt.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        cues: A cue to try; \n is a newline. Repeatable. By default, the openings that gained most.
        cue_from: A search's folder, whose winner and prompt to use.
        problems: Problems to compare on.
        rollouts: Rollouts of each problem, which is also the k of pass@k.
        opening_tokens: The length of the opening that the models swap.
        positions: How far into each response their predictions are compared.
    """
    require_count("--problems", problems, most=100_000)
    require_count("--rollouts", rollouts, most=100_000)
    require_count("--opening-tokens", opening_tokens, most=100_000)
    require_count("--positions", positions, most=100_000)
    settings = RunSettings.take(options)
    loaded = load_task(task)
    engines = open_pair(base, tuned, EngineSettings.take(options))
    winner = read_search(cue_from, engines[0].tokenizer) if cue_from else None
    about = subject(engines, [loaded], prompt=winner and winner.baseline.identity.digest)
    study = Study("compare", [loaded.name], settings, about)

    plan = plan_comparison(
        study, engines, loaded, cues=asked_conditions(cues), winner=winner, problems=problems
    )
    with study.open() as run:
        samples = _sample(
            study, plan, rollouts=rollouts, opening_tokens=opening_tokens, positions=positions
        )
        result = _analyse(study, plan, samples, [describe(base), describe(tuned)], opening_tokens)
        for name, table in samples.arms.items():
            study.cite(name, table)
        run.write_table("kl_by_position", map(asdict, result.kl_by_position))
        return study.finish(result)
