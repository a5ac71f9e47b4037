"""`cuelab insert`: the cue's effect when it comes later in the response."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Unpack

from cuelab.core.errors import CuelabError, require_count
from cuelab.core.settings import Option, public
from cuelab.core.types import Cue, Rollout
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.studies.branching import branch
from cuelab.studies.cue_effects.result import CueEffects, Trial, trial
from cuelab.studies.study import Study, subject
from cuelab.text.escapes import pasteable
from cuelab.text.scan import sentence_spans
from cuelab.text.tokenizer import Tokenizer

DEPTHS = (16, 64, 256)
_GPU_LIMIT = 8192  # tokens


def with_cue_at(rollout: Rollout, depth: int, cue: str, tokenizer: Tokenizer) -> Cue | None:
    """The response up to its first sentence end from `depth` tokens on, and then the cue."""
    ids = rollout.token_ids
    decode = tokenizer.decode_continuation
    reached = len(decode(ids[:depth]))
    ends = [end for _, end in sentence_spans(rollout.text)[:-1] if end >= reached]
    if not ends:
        return None
    kept = ids[: bisect_left(range(len(ids)), ends[0], key=lambda count: len(decode(ids[:count])))]
    kept += tokenizer.encode_continuation(cue.removeprefix("."))  # the sentence has its stop
    return Cue(decode(kept), kept)


def _message(cue: str, trials: Sequence[Trial]) -> str:
    said = "is not shown to help at any depth"
    if helping := [found.name for found in trials if found.helps]:
        said = f"helps {' and '.join(helping)}"
    if hurting := [found.name for found in trials if found.hurts]:
        said += f", and hurts {' and '.join(hurting)}"
    return f"{pasteable(cue)} {said}, by the 95% intervals."


@public(RunSettings, EngineSettings)
def insert_cue(
    model: Model,
    task: TaskArgument,
    cue: Annotated[str, Option("--cue", cue=True)],
    depths: Annotated[Sequence[int], Option("--depth")] = DEPTHS,
    *,
    problems: int = 100,
    rollouts: int = 4,
    **options: Unpack[RunOptions],
) -> CueEffects:
    r"""Measure a cue's effect when it is put deeper in the model's own responses.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        cue: The text to insert; \n is a newline.
        depths: It goes after the first sentence that ends this many tokens in. A response that has
            no sentence left by then stands as it is. Repeatable.
        problems: Problems to test on.
        rollouts: Rollouts of each.
    """
    require_count("--problems", problems)
    require_count("--rollouts", rollouts)
    for depth in depths:
        require_count("--depth", depth)
    if not cue:
        raise CuelabError("Give the --cue to insert.")
    loaded = load_task(task)
    engine = open_model(model, EngineSettings.take(options))
    loaded.require_labels("Inserting a cue")
    study = Study("insert", [loaded.name], RunSettings.take(options), subject([engine], [loaded]))
    experiment = study.experiment("rollouts", engine, loaded, gpu_limit=_GPU_LIMIT)
    chosen = experiment.unseen()[:problems]
    cued = experiment.condition(cue=cue)
    experiment.check_room(chosen, [cued])

    with study.open(), experiment.open() as sampler:
        sampler.progress.plan("Sampling")
        plain, at_start = sampler.tables(chosen, [experiment.baseline, cued], rollouts)
        trials = [
            trial(study, "no cue", loaded.name, plain, cue=""),
            trial(study, "at the start", loaded.name, at_start, plain, cue=cue),
        ]
        for depth in sorted(set(depths)):
            start = partial(with_cue_at, depth=depth, cue=cue, tokenizer=engine.tokenizer)
            table, count = branch(experiment, sampler, chosen, sampler.run, plain, start)
            detail = f"{count / len(chosen) / rollouts:.0%} of responses got that far"
            name = f"after {depth} tokens"
            trials.append(trial(study, name, loaded.name, table, plain, cue=None, detail=detail))
        result = CueEffects(
            title="Insertion depth",
            trials=trials,
            message=_message(cue, trials),
            notes=study.all_notes(experiment),
            run=str(study.folder),
        )
        return study.finish(result)
