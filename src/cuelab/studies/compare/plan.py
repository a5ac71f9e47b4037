"""What a comparison will sample: two experiments on the same prompts and the same problems."""

from collections.abc import Sequence
from dataclasses import dataclass

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.types import Problem
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.engines.protocol import Inspectable, require_inspectable
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.seen import SearchWinner, training_history
from cuelab.studies.models import describe, trained_on
from cuelab.studies.study import Study
from cuelab.tasks import Task

_CHOOSING = 30  # problems
_GPU_LIMIT = 4096  # tokens


@dataclass(frozen=True, kw_only=True)
class ComparisonPlan:
    """`choosing` are the problems on which the best of several cues is chosen."""

    engines: tuple[Inspectable, Inspectable]
    base: Experiment
    tuned: Experiment
    problems: list[Problem]
    choosing: list[Problem]
    cues: list[Condition]


def open_pair(
    base: Model, tuned: Model, settings: EngineSettings
) -> tuple[Inspectable, Inspectable]:
    if settings.adapter or settings.revision:
        raise CuelabError("Give an adapter's folder as TUNED, and a revision as MODEL@REVISION.")
    first = require_inspectable(open_model(base, settings.in_process()), "A comparison")
    second = require_inspectable(open_model(tuned, settings.in_process()), "A comparison")
    if first is second:
        raise CuelabError("BASE and TUNED are the same engine. Load each.")
    if first.tokenizer.backend.get_vocab() != second.tokenizer.backend.get_vocab():
        raise CuelabError(
            f"{describe(base)} and {describe(tuned)} have different tokenizers, so the same token "
            "ids mean different text and their predictions cannot be compared. Compare their "
            "accuracies with `cuelab eval`."
        )
    return first, second


def _experiments(
    study: Study, engines: tuple[Inspectable, Inspectable], task: Task, winner: SearchWinner | None
) -> tuple[Experiment, Experiment]:
    """Both models see the same ids, even if training changed the chat template."""
    trained = training_history(engines[1].info).condition
    inherited = trained and trained.without_cue()
    seen = trained_on(engines)
    if winner:
        inherited = winner.baseline
        seen = seen | winner.selected_on
    elif inherited:
        which = "the one" if study.settings.prompt == Condition() else "not the one"
        study.notes.append(f"The prompt is {which} that training used.")

    # A base model may have no chat template, and then the tuned model's is used.
    asked = inherited.loaded_template.chat if inherited else False
    if study.settings.template is not None:
        asked = study.settings.template == "chat"
    writer = engines[1] if asked and not engines[0].tokenizer.chat_template else engines[0]
    base = study.experiment(
        "base",
        engines[0],
        task,
        gpu_limit=_GPU_LIMIT,
        inherited=inherited,
        seen=seen,
        tokenizer=writer.tokenizer,
        join="ids",
    )
    tuned = study.experiment(
        "tuned",
        engines[1],
        task,
        gpu_limit=base.limit,
        baseline=base.baseline,
        tokenizer=writer.tokenizer,
        max_tokens=base.limit,
    )
    return base, tuned


def plan_comparison(
    study: Study,
    engines: tuple[Inspectable, Inspectable],
    task: Task,
    *,
    cues: Sequence[Condition],
    winner: SearchWinner | None,
    problems: int,
) -> ComparisonPlan:
    if study.settings.join == "text":
        raise CuelabError(
            "A comparison forces openings as token ids, so --join text does not apply."
        )
    base, tuned = _experiments(study, engines, task, winner)
    if winner and winner.condition.cue:
        cues = [*cues, Condition(cue=winner.condition.cue, cue_ids=winner.condition.cue_ids)]
    given = list(map(base.condition, cues))

    # The choosing problems come from the other end, so testing more does not choose again.
    pool = base.unseen()
    chooses = task.is_labelled and len(given) != 1
    spare = min(_CHOOSING, len(pool) // 3) if chooses else 0
    tested = pool[: len(pool) - spare][:problems]
    choosing = pool[len(pool) - spare :]
    if len(tested) < 2 or (chooses and not choosing):
        raise CuelabError(
            f"{task.name} has too few problems that training did not use, to choose a cue and to "
            "test it. Give another --task."
        )
    if not task.is_labelled:
        study.notes.append(
            f"{task.name} lacks reference answers, so no cue is chosen by accuracy. The openings, "
            "the lengths and the divergence need none."
        )
    base.check_room([*tested, *choosing], [base.baseline, *given])
    return ComparisonPlan(
        engines=engines, base=base, tuned=tuned, problems=tested, choosing=choosing, cues=given
    )
