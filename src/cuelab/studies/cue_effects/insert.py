"""`cuelab insert`: the cue's effect when it comes later in the response."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cuelab.core.errors import CuelabError, require_count
from cuelab.core.types import Cue, Rollout
from cuelab.engines import Engine
from cuelab.evaluation.options import Options
from cuelab.evaluation.setup import Setup
from cuelab.studies.checkpoints import study_folder
from cuelab.studies.compare.arms import after_cue, branched
from cuelab.studies.cue_effects.result import CueEffects, trial
from cuelab.tasks import Task
from cuelab.text.escapes import pasteable
from cuelab.text.scan import sentence_spans
from cuelab.text.tokenizer import Tokenizer

DEPTHS = (16, 64, 256)
_LIMIT = 8192  # tokens, on a GPU


def with_cue_at(rollout: Rollout, depth: int, cue: str, tokenizer: Tokenizer) -> Cue | None:
    """The response up to its first sentence end from `depth` tokens on, and then the cue."""
    ids, decode = rollout.token_ids, tokenizer.decode_continuation
    reached = len(decode(ids[:depth]))
    ends = [end for _, end in sentence_spans(rollout.text)[:-1] if end >= reached]
    if not ends:
        return None
    kept = ids[: bisect_left(range(len(ids)), ends[0], key=lambda count: len(decode(ids[:count])))]
    kept += tokenizer.encode_continuation(cue.removeprefix("."))  # the sentence has its stop
    return Cue(decode(kept), kept)


def insert_cue(
    engine: Engine,
    task: Task,
    cue: str,
    depths: Sequence[int] = DEPTHS,
    *,
    problems: int = 100,
    rollouts: int = 4,
    **options: Any,
) -> CueEffects:
    """Force the cue at the start, and at each depth of the model's own uncued responses.

    A response that has no sentence left by then stands as it is.
    """
    for name, value in (
        ("problems", problems),
        ("rollouts", rollouts),
        *(("depth", d) for d in depths),
    ):
        require_count(f"--{name}", value)
    if not cue:
        raise CuelabError("Give the --cue to insert.")
    settings = Options(**options)
    with study_folder("insert", [task.name], settings, repr(engine.info)) as run:
        setup = Setup(engine, [task], replace(settings, out=run.path / "rollouts"), _LIMIT)
        chosen = setup.unseen(task)[:problems]
        condition = setup.prompter.condition(cue)
        setup.check_room(chosen, [condition])
        with setup.open("insert", chosen) as sampler:
            sampler.progress.plan("Sampling")
            plain, where = after_cue(sampler, chosen, rollouts), sampler.run.path
            trials = [
                trial("no cue", task.name, plain, plain, where, ""),
                trial(
                    "at the start",
                    task.name,
                    after_cue(sampler, chosen, rollouts, condition.cue),
                    plain,
                    where,
                    cue,
                ),
            ]
            for depth in sorted(set(depths)):
                cut = partial(with_cue_at, depth=depth, cue=cue, tokenizer=engine.tokenizer)
                table, count = branched(sampler, sampler, chosen, plain, cut)
                detail = f"{count / len(chosen) / rollouts:.0%} of responses got that far"
                trials.append(
                    trial(f"after {depth} tokens", task.name, table, plain, where, None, detail)
                )
        helping = [found.name for found in trials if found.helps]
        said = f"helps {' and '.join(helping)}" if helping else "is not shown to help at any depth"
        if hurting := [found.name for found in trials if found.hurts]:
            said += f", and hurts {' and '.join(hurting)}"
        message = f"{pasteable(cue)} {said}, by the 95% intervals."
        result = CueEffects("Insertion depth", trials, {}, message, None, str(run.path))
        run.write_result(result.to_dict())
        return result
