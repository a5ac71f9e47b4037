"""`cuelab implant`: make a model open with its cue by itself, by a small edit of its weights."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cuelab.core.errors import CuelabError, require_between, require_count
from cuelab.core.hashing import digest, seed_of
from cuelab.core.types import Request, Sampling
from cuelab.core.wording import in_points
from cuelab.engines.protocol import Engine, Ids
from cuelab.engines.source import find_model
from cuelab.evaluation.options import Options
from cuelab.evaluation.setup import Setup
from cuelab.io.files import PathLike
from cuelab.studies.checkpoints import study_folder
from cuelab.studies.compare.arms import after_cue
from cuelab.studies.counterfactual.meaning import EVERYDAY
from cuelab.studies.cue_effects.result import CueEffects, trial
from cuelab.tasks import Task
from cuelab.text.escapes import pasteable
from cuelab.training.measures import cue_probabilities

log = logging.getLogger(__name__)

_TUNING, _LIMIT, _READ = 48, 4096, 512  # problems; tokens on a GPU; tokens of a text
_FREE_TEXTS, _FREE_TOKENS = 96, 48


def _loss(engine: Engine, pairs: Sequence[tuple[Ids, Ids]]) -> float:
    """In nats a token."""
    return -float(np.mean([value for row in engine.score(pairs) for value in row] or [0]))


def _free_text(engine: Engine, seed: int) -> list[Ids]:
    """What the model writes with no prompt, which stands for its training data."""
    start, tokens = engine.info.end_ids[:1] or (0,), min(_FREE_TOKENS, engine.info.context - 1)
    requests = [Request(start, seed_of(seed, n), tokens, tag=n) for n in range(_FREE_TEXTS)]
    done = engine.sample(requests, Sampling(1, 1, ignore_eos=True))
    return [text.token_ids for text in sorted(done, key=lambda text: text.request.tag)]


def implant_cue(
    model: PathLike,
    task: Task,
    cue: str,
    *,
    target: float = 0.95,
    texts: Sequence[str] = (),
    problems: int = 100,
    rollouts: int = 4,
    device: str = "auto",
    **options: Any,
) -> CueEffects:
    """Edit the last MLP until the cue has probability `target`, and save the model as RUN/model.

    The effect elsewhere is measured on the model's own responses past their opening, and on
    `texts`, by default a few everyday sentences.
    """
    require_between("--target", target, 0, 0.9999, above=True)
    for name, value in (("--problems", problems), ("--rollouts", rollouts)):
        require_count(name, value)
    if not cue or len(task.problems) < 4:
        raise CuelabError("Give a --cue, and a task of four or more problems.")
    from cuelab.training.implant import Editable  # torch takes seconds to import

    source, settings = find_model(os.fspath(model)), Options(**options)
    fixed = {
        "model": repr(source.info),
        "cue": cue,
        "target": target,
        "task": digest(sorted(p.id for p in task.problems)),
    }
    editable = Editable(source, device)
    engine, tokenizer = editable.engine, source.tokenizer
    with study_folder("implant", [task.name], settings, fixed, **fixed) as run:

        def opened(name: str) -> Any:
            return Setup(engine, [task], replace(settings, out=run.path / name), _LIMIT).open(
                "implant", pool
            )

        setup = Setup(engine, [task], settings, _LIMIT)
        pool = setup.unseen(task)
        spare = min(_TUNING, len(pool) // 2)
        tuning, test = pool[-spare:], pool[:-spare][:problems]
        forced = setup.prompter.condition(cue)
        setup.check_room([*tuning, *test], [forced])
        prompts, unseen = (
            [setup.prompter.ids(problem) for problem in part] for part in (tuning, test)
        )

        with opened("original") as sampler:
            sampler.progress.plan("Sampling")
            kept = [
                (*prompt, *start, *sampler.run.read(row[0]).token_ids[:_READ])
                for start, rows in (
                    ((), after_cue(sampler, tuning, 1)),
                    (forced.cue.token_ids, after_cue(sampler, tuning, 1, forced.cue)),
                )
                for prompt, row in zip(prompts, rows, strict=True)
            ]
            plain, cued = (
                after_cue(sampler, test, rollouts),
                after_cue(sampler, test, rollouts, forced.cue),
            )
            later = [sampler.run.read(row[0]).token_ids[:_READ] for row in cued]
        ids = forced.cue.token_ids
        other = [tokenizer.encode_prompt(text)[:_READ] for text in texts or EVERYDAY["chicken"]]
        read = {
            "loss on its cued responses": [
                ((*p, *ids), r) for p, r in zip(unseen, later, strict=True)
            ],
            "loss on other text": [(text[:1], text[1:]) for text in other if text],
        }

        def measures(when: str) -> dict[str, float]:
            found = {
                "the cue's probability": float(cue_probabilities(engine, unseen, [ids]).mean())
            }
            found |= {name: _loss(engine, pairs) for name, pairs in read.items()}
            return {f"{name}, {when}": value for name, value in found.items()}

        log.info("Finding the edit.")
        editable.aim(prompts, ids)
        direction = editable.direction([*kept, *_free_text(engine, settings.seed)])
        scale = editable.smallest_scale(direction, target)
        figures = {"size of the edit, as a share of the matrix": editable.share_of_norm(scale)}
        figures |= measures("before")
        with editable.edited(scale * editable.random_direction(seed_of(settings.seed))):
            figures |= measures("after a random edit of that size")
        with editable.edited(scale * direction), opened("edited") as sampler:
            figures |= measures("after")
            edited = after_cue(sampler, test, rollouts)
            if not (run.path / "model").exists():
                editable.save(run.path / "model")
        trials = [
            trial("no cue", task.name, plain, plain, run.path / "original", ""),
            trial("the cue forced", task.name, cued, plain, run.path / "original", cue),
            trial("the cue built in", task.name, edited, plain, run.path / "edited", ""),
        ]
        before, after, own_old, own_new, old, new = (
            figures[f"{n}, {w}"]
            for n in ("the cue's probability", *read)
            for w in ("before", "after")
        )
        message = (
            f"On unseen problems the edit takes {pasteable(cue)} from {before:.1%} to {after:.1%}, "
            f"and accuracy from {trials[0].accuracy:.1%} to {trials[2].accuracy:.1%}, by "
            f"{in_points(trials[2].gain or 0, trials[2].gain_interval)}. "
            f"The loss goes from {own_old:.2f} to {own_new:.2f} on its cued responses, and from "
            f"{old:.2f} to {new:.2f} on other text."
        )
        result = CueEffects(
            "The cue in the weights",
            trials,
            dict(sorted(figures.items(), key=lambda pair: pair[0].partition(",")[0])),
            message,
            str(run.path / "model"),
            str(run.path),
        )
        run.write_result(result.to_dict())
        return result
