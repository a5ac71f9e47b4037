"""`cuelab eval`: cues side by side with no cue."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.types import Cue
from cuelab.engines import Engine
from cuelab.evaluation.found import read_search
from cuelab.evaluation.options import Options
from cuelab.evaluation.sampler import grid
from cuelab.evaluation.setup import Setup
from cuelab.evaluation.shards import Shard
from cuelab.evaluation.summary import Evaluation, summarise
from cuelab.tasks import Task

_PUBLISHED_LIMIT = 31_744
MOST_ROLLOUTS = 20_000_000  # in one run


def evaluate(
    engine: Engine,
    task: Task,
    cues: Sequence[str | Cue | None] = (),
    *,
    problems: int | None = None,
    rollouts: int | None = None,
    cue_from: str | os.PathLike[str] | None = None,
    shard: str | None = None,
    **options: Any,
) -> Evaluation:
    """Sample `rollouts` responses to each problem under each cue and under none, and score them.

    `problems` takes a fixed random subset. `cue_from` names a search's folder: its winner is
    added, its prompt is the default, and the problems that selected it are left out. `shard` is
    "I/N". `options` are the fields of `Options`. A cue of None, from a search with no gain, is
    skipped.
    """
    require_count("--problems", problems)
    require_count("--rollouts", rollouts, most=100_000)
    settings, part = Options(**options), Shard.parse(shard) if shard else None
    found = read_search(cue_from, engine.tokenizer) if cue_from else None
    if found:
        settings = replace(settings, join=settings.join or found.join)  # type: ignore[arg-type]
    setup = Setup(engine, [task], settings, _PUBLISHED_LIMIT, found.template if found else None)
    asked: list[Any] = ["", *([found.cue] if found else []), *listed(cues)]
    conditions = list(
        {c.id: c for c in map(setup.prompter.condition, (a or "" for a in asked))}.values()
    )
    rollouts = rollouts or (1 if not settings.temperature else 16 if setup.info.accelerated else 4)

    pool, notes = setup.unseen(task), []
    if found and (kept := [p for p in pool if p.id not in found.selected_on]) != pool:
        notes.append(f"Left out the {len(pool) - len(kept)} problems that selected the cue.")
        pool = kept
    if not pool:
        raise CuelabError(
            f"No problem of {task.name} is left that the prompt or search did not use."
        )
    if found and found.verdict != "helps":
        notes.append("The search did not confirm that its winner helps.")
    if problems and problems != len(pool):
        notes.append(f"Scored on {min(problems, len(pool))} of the {len(pool)} problems available.")
    chosen = pool[:problems]
    if (total := len(chosen) * len(conditions) * rollouts) > MOST_ROLLOUTS:
        raise CuelabError(f"{total:,} rollouts are over the limit of {MOST_ROLLOUTS:,} for a run.")
    notes += [note for c in conditions for note in setup.prompter.cautions(chosen[0], c.cue)]
    plan = {
        "problems": [problem.id for problem in chosen],
        "conditions": [condition.id for condition in conditions],
        "rollouts": rollouts,
        "notes": notes,
    }
    whole = None
    if part:
        whole, chosen = plan, part.select(chosen)
        note = f"This is shard {shard} only. Join all the shards with `cuelab merge`."
        plan = plan | {"problems": [problem.id for problem in chosen], "notes": [*notes, note]}
    setup.check_room(chosen, conditions)

    with setup.open("eval", chosen, part.suffix if part else "") as sampler:
        sampler.register(conditions)
        sampler.run.update(plan=plan, whole_plan=whole)
        sampler.progress.plan("Sampling")
        sampler.collect(grid(chosen, conditions, rollouts))
        decode = engine.tokenizer.decode_continuation
        return summarise(sampler.run, decode, sampler.generated_tokens, sampler.sampling_seconds)
