"""`cuelab implant`: make a model open with its cue by itself, by a small edit of its weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Unpack

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError, require_between, require_count
from cuelab.core.hashing import seed_of
from cuelab.core.identity import identity_of
from cuelab.core.settings import Option, public
from cuelab.core.types import Problem, Request, Sampling
from cuelab.core.wording import in_points
from cuelab.engines.load import EngineSettings, Model, model_folder
from cuelab.engines.protocol import Engine, Ids
from cuelab.engines.source import find_model
from cuelab.evaluation.experiment import Experiment, task_digest
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.seen import TrainingHistory, fingerprints, training_history
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.studies.counterfactual.meaning import EVERYDAY
from cuelab.studies.cue_effects.result import CueEffects, trial
from cuelab.studies.study import Study
from cuelab.text.escapes import pasteable
from cuelab.training.measures import cue_probabilities

if TYPE_CHECKING:
    from cuelab.training.implant import Editable

log = logging.getLogger(__name__)

_TUNING = 48  # problems
_GPU_LIMIT = 4096  # tokens in a rollout
_READ = 512  # tokens of a text
_FREE_TEXTS = 96
_FREE_TOKENS = 48
_PROBABILITY = "the cue's probability"
_OWN_LOSS = "loss on its cued responses"
_OTHER_LOSS = "loss on other text"


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """The edit is fitted on the `tuning` problems, and measured on the `test` ones."""

    experiment: Experiment
    cued: Condition
    tuning: list[Problem]
    test: list[Problem]
    rollouts: int
    target: float
    texts: Sequence[str]
    history: TrainingHistory

    def prompts(self, problems: Sequence[Problem]) -> list[Ids]:
        return [self.experiment.prompter.ids(p, self.experiment.baseline) for p in problems]


@dataclass(frozen=True, kw_only=True)
class _Original:
    """What the model gives before the edit."""

    plain: Rollouts
    cued: Rollouts
    to_keep: list[Ids]  # whole sequences, whose predictions the edit should leave alone
    cued_responses: list[tuple[Ids, Ids]]  # to the test problems, after the cue


def _loss(engine: Engine, pairs: Sequence[tuple[Ids, Ids]]) -> float:
    """In nats a token."""
    return -float(np.mean([value for row in engine.score(pairs) for value in row] or [0]))


def _free_text(engine: Engine, seed: int) -> list[Ids]:
    """What the model writes with no prompt, which stands for its training data."""
    start = engine.info.end_ids[:1] or (0,)
    tokens = min(_FREE_TOKENS, engine.info.context - 1)
    requests = [Request(start, seed_of(seed, n), tokens, tag=n) for n in range(_FREE_TEXTS)]
    done = engine.sample(requests, Sampling(temperature=1, top_p=1, ignore_eos=True))
    return [text.token_ids for text in sorted(done, key=lambda text: text.request.tag)]


def _sample_original(plan: _Plan) -> _Original:
    experiment = plan.experiment
    conditions = [experiment.baseline, plan.cued]
    with experiment.open() as sampler:
        sampler.progress.plan("Sampling")

        def first_responses(
            problems: Sequence[Problem], condition: Condition, table: Rollouts
        ) -> list[tuple[Ids, Ids]]:
            prompts = [(*prompt, *(condition.cue_ids or ())) for prompt in plan.prompts(problems)]
            responses = [sampler.run.read(row[0]).token_ids[:_READ] for row in table]
            return list(zip(prompts, responses, strict=True))

        to_keep: list[Ids] = []
        for condition, table in zip(
            conditions, sampler.tables(plan.tuning, conditions, 1), strict=True
        ):
            to_keep += [(*p, *r) for p, r in first_responses(plan.tuning, condition, table)]
        plain, cued = sampler.tables(plan.test, conditions, plan.rollouts)
        responses = first_responses(plan.test, plan.cued, cued)
    return _Original(plain=plain, cued=cued, to_keep=to_keep, cued_responses=responses)


def _side_effects(engine: Engine, plan: _Plan, original: _Original) -> dict[str, float]:
    texts = [engine.tokenizer.encode_prompt(text)[:_READ] for text in plan.texts]
    chances = cue_probabilities(engine, plan.prompts(plan.test), [plan.cued.cue_ids or ()])
    return {
        _PROBABILITY: float(chances.mean()),
        _OWN_LOSS: _loss(engine, original.cued_responses),
        _OTHER_LOSS: _loss(engine, [(ids[:1], ids[1:]) for ids in texts if ids]),
    }


def _edit_and_sample(
    study: Study, plan: _Plan, editable: "Editable", original: _Original
) -> tuple[Rollouts, dict[str, float]]:
    """The edited model's rollouts, and the figures of the edit. The model is saved too."""
    log.info("Finding the edit.")
    engine = editable.engine
    seed = study.settings.seed
    editable.aim(plan.prompts(plan.tuning), plan.cued.cue_ids or ())
    direction = editable.direction([*original.to_keep, *_free_text(engine, seed)])
    scale = editable.smallest_scale(direction, plan.target)

    measured = {"before": _side_effects(engine, plan, original)}
    with editable.edited(scale * editable.random_direction(seed_of(seed))):
        measured["after a random edit of that size"] = _side_effects(engine, plan, original)
    with editable.edited(scale * direction):
        measured["after"] = _side_effects(engine, plan, original)
        before = plan.experiment
        after = study.experiment(
            "edited", engine, before.task, baseline=before.baseline, max_tokens=before.limit
        )
        with after.open() as sampler:
            edited = sampler.table(plan.test, after.baseline, plan.rollouts)
        if not (folder := study.inner_folder("model")).exists():
            editable.save(folder)
            seen = [name for problem in plan.tuning for name in fingerprints(problem)]
            plan.history.then(seen, before.baseline).write(folder)

    figures = {"size of the edit, as a share of the matrix": editable.share_of_norm(scale)}
    for name in (_PROBABILITY, _OWN_LOSS, _OTHER_LOSS):
        figures |= {f"{name}, {when}": values[name] for when, values in measured.items()}
    return edited, figures


def _analyse(
    study: Study, plan: _Plan, original: _Original, edited: Rollouts, figures: dict[str, float]
) -> CueEffects:
    task = plan.experiment.task.name
    cue = plan.cued.cue or ""
    plain = trial(study, "no cue", task, original.plain, cue="")
    forced = trial(study, "the cue forced", task, original.cued, original.plain, cue=cue)
    built_in = trial(study, "the cue built in", task, edited, original.plain, cue="")

    def change(name: str, form: str) -> str:
        return f"from {figures[f'{name}, before']:{form}} to {figures[f'{name}, after']:{form}}"

    message = (
        f"On unseen problems the edit takes {pasteable(cue)} {change(_PROBABILITY, '.1%')}, and "
        f"accuracy from {plain.accuracy or 0:.1%} to {built_in.accuracy or 0:.1%}, by "
        f"{in_points(built_in.gain or 0, built_in.gain_interval)}. The loss goes "
        f"{change(_OWN_LOSS, '.2f')} on its cued responses, and {change(_OTHER_LOSS, '.2f')} on "
        "other text."
    )
    return CueEffects(
        title="The cue in the weights",
        trials=[plain, forced, built_in],
        figures=figures,
        message=message,
        model=str(study.inner_folder("model")),
        notes=study.all_notes(plan.experiment),
        run=str(study.folder),
    )


@public(RunSettings, EngineSettings)
def implant_cue(
    model: Model,
    task: TaskArgument,
    cue: Annotated[str, Option("--cue", cue=True)],
    *,
    target: float = 0.95,
    texts: Annotated[Sequence[str], Option(lines=True)] = (),
    problems: int = 100,
    rollouts: int = 4,
    **options: Unpack[RunOptions],
) -> CueEffects:
    r"""Build a cue into a model's weights, and save it as an ordinary model folder.

    The edit is made in float32, on the embedded engine.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        cue: The opening; \n is a newline.
        target: The probability that it should get.
        texts: Other text to measure the edit's side effects on. On the command line, a file with
            one text a line. By default, a few everyday sentences.
        problems: Problems to test on.
        rollouts: Rollouts of each.
    """
    require_between("--target", target, 0, 0.9999, above=True)
    require_count("--problems", problems)
    require_count("--rollouts", rollouts)
    loaded = load_task(task)
    asked = EngineSettings.take(options)
    if not cue or len(loaded.problems) < 4:
        raise CuelabError("Give a --cue, and a task of four or more problems.")
    if asked.in_process().names != ["embedded"] or asked.dtype not in ("auto", "float32"):
        raise CuelabError("The edit is made in float32 on the embedded engine.")
    loaded.require_labels("Implanting a cue")
    from cuelab.training.implant import Editable  # torch takes seconds to import

    name, engine_settings = model_folder(model, asked)
    adapter = engine_settings.adapter and str(engine_settings.adapter)
    source = find_model(name, adapter or None, engine_settings.revision)
    fixed = source.info.identity | identity_of(cue=cue, target=target, task=task_digest(loaded))
    study = Study("implant", [loaded.name], RunSettings.take(options), fixed, fixed)

    editable = Editable(source, asked.device)
    history = training_history(source.info)
    experiment = study.experiment(
        "original",
        editable.engine,
        loaded,
        gpu_limit=_GPU_LIMIT,
        inherited=history.condition and history.condition.without_cue(),
        seen=history.problems,
    )
    pool = experiment.unseen()
    spare = min(_TUNING, len(pool) // 2)
    plan = _Plan(
        experiment=experiment,
        cued=experiment.condition(cue=cue),
        tuning=pool[-spare:],
        test=pool[:-spare][:problems],
        rollouts=rollouts,
        target=target,
        texts=texts or EVERYDAY["chicken"],
        history=history,
    )
    experiment.check_room([*plan.tuning, *plan.test], [plan.cued])
    with study.open():
        original = _sample_original(plan)
        edited, figures = _edit_and_sample(study, plan, editable, original)
        return study.finish(_analyse(study, plan, original, edited, figures))
