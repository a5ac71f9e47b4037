"""`cuelab counterfactual`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cuelab.core.arguments import is_follower
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.stats import Array, seeded_interval
from cuelab.core.wording import in_points
from cuelab.corpus.edit import Edit
from cuelab.corpus.rewrite import excerpts
from cuelab.engines.load import Model, open_model
from cuelab.evaluation.evaluate import evaluate
from cuelab.evaluation.options import Options
from cuelab.evaluation.scores import accuracies
from cuelab.evaluation.summary import planned_rollouts
from cuelab.io.files import PathLike
from cuelab.runs.run import Run, default_folder
from cuelab.studies.checkpoints import describe, study_folder
from cuelab.studies.counterfactual import meaning
from cuelab.studies.counterfactual.result import Counterfactual, CueScore, Effect, Mix
from cuelab.tasks import Task
from cuelab.text.escapes import pasteable
from cuelab.traces.responses import Fields
from cuelab.training.datasets import Documents
from cuelab.training.train import for_checkpoint, train

ARMS = ("original", "edited")
TRAINING = {"lora_rank": 0, "problems": 32, "steps": 200, "max_tokens": 2048, "warmup": 10}
_LOOKED_AT = 20_000  # documents, for sample edits


def _cues(edit: Edit | None, old: str | None, new: str | None, gap: str) -> tuple[str, str, str]:
    """The two cues, by default the edit's words as a solution would begin, and the new word."""
    first = next(iter(edit.replacements.items()), None) if edit else None
    if first:
        old = old or gap + first[0]
        new = new or re.sub(re.escape(first[0]), lambda _: first[1][0], old, flags=re.IGNORECASE)
    if not old or not new or old == new:
        raise CuelabError("Give two different cues: --old-cue and --new-cue, or --replace OLD=NEW.")
    return old, new, first[1][0] if first else re.sub(r"^\W+|\W+$", "", new)


def _sample_edits(corpus: PathLike, field: Sequence[str], edit: Edit) -> list[tuple[str, str]]:
    documents = Documents(corpus, field, None, _LOOKED_AT, 0)
    pairs = ((t, edit.apply(t)[0]) for t in map(documents.texts, range(len(documents))))
    found = [
        excerpts("\n".join(old), "\n".join(new))
        for old, new in islice((p for p in pairs if p[0] != p[1]), 5)
    ]
    if not found:
        raise CuelabError(f"The edit changes none of {len(documents):,} documents of {corpus}.")
    return found


def _mix(name: str, models: Sequence[Model], cues: Sequence[str], right: Array) -> Mix:
    """`right` is [cues, seeds, P]."""
    scores = [
        CueScore(
            cue,
            float(own.mean()),
            seeded_interval(own, (0.0, 1.0)),
            float((own - right[0]).mean()) if cue else None,
            seeded_interval(own - right[0], (-1.0, 1.0)) if cue else None,
            own.mean(1).tolist(),
        )
        for cue, own in zip(cues, right, strict=True)
    ]
    return Mix(name, list(map(describe, models)), scores)


def _message(
    arms: Sequence[Mix], effect: Effect, moved: bool, sense: meaning.Meaning | None, seeds: int
) -> str:
    before, after = (arm.conditions[2].accuracy for arm in arms)
    said = (
        f"With the edit, {pasteable(effect.cue)} goes from {before:.1%} to {after:.1%}, by "
        f"{in_points(effect.change, effect.interval)}: it "
        f"{'has become' if moved else 'is not shown to have become'} a cue."
    )
    if sense:
        said += f" The word {'keeps' if sense.kept else 'is not shown to keep'} its everyday sense."
    return said + " This is a one-seed result." * (seeds == 1)


def counterfactual(
    model: PathLike | None,
    corpus: PathLike | None,
    task: Task,
    edit: Edit | None = None,
    *,
    checkpoints: tuple[Model, Model] | None = None,
    old_cue: str | None = None,
    new_cue: str | None = None,
    sentences: Sequence[str] = (),
    seeds: int = 1,
    problems: int | None = None,
    rollouts: int | None = None,
    field: Sequence[str] = (),
    training: Mapping[str, Any] | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Counterfactual | None:
    """Train `model` on `corpus` and on its edited copy, and score no cue and both cues on both.

    With `checkpoints`, trained elsewhere on the two mixes, nothing is trained. `sentences` use the
    new word in its everyday sense. `training` are fields of `Recipe`, and `options` of `Options`.
    Under `accelerate launch`, only the first process scores, and the others return None.
    """
    require_count("--seeds", seeds, most=100)
    settings, placed = Options(**options), engine_options or {}
    if bool(checkpoints) == bool(model and corpus and edit) or (
        checkpoints and (model or seeds > 1)
    ):
        raise CuelabError(
            "Give MODEL, CORPUS and an edit; or else only --checkpoints ORIGINAL EDITED."
        )
    old, new, word = _cues(edit, old_cue, new_cue, settings.load_template(task.kind).gap)
    pairs = meaning.split_sentences(word, sentences or meaning.EVERYDAY.get(word.lower(), ()))
    identity = (
        str(model),
        str(corpus),
        repr(edit),
        repr(training),
        repr(engine_options),
        list(map(describe, checkpoints or ())),
    )
    folder = Path(
        settings.out or default_folder(["counterfactual", task.name], [repr(settings), identity])
    ).expanduser()
    leads = not is_follower()

    with (
        study_folder("counterfactual", [], replace(settings, out=folder))
        if leads
        else nullcontext() as run
    ):
        models: dict[str, list[Model]] = {
            arm: [given] for arm, given in zip(ARMS, checkpoints or (), strict=False)
        }
        edits = _sample_edits(corpus, field, edit) if corpus and edit else []
        for seed in range(settings.seed, settings.seed + seeds) if model else ():
            for arm, change in zip(ARMS, (None, edit), strict=True):
                own: dict[str, Any] = (
                    TRAINING
                    | {**(training or {})}
                    | {"seed": seed, "out": folder / f"{arm}-seed{seed}"}
                )
                done = train(
                    model or "",
                    corpus=corpus,
                    edit=change,
                    fields=Fields(field=field),
                    engine_options=placed,
                    **own,
                )
                models.setdefault(arm, []).append(done.adapter)
        if run is None:
            return None

        right, read = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
        for arm in ARMS:
            for number, trained in enumerate(models[arm]):
                engine = open_model(trained, for_checkpoint(placed) if model else placed)
                asked = replace(
                    settings, seed=settings.seed + number, out=folder / f"{arm}-test{number}"
                )
                scored = evaluate(
                    engine, task, [old, new], problems=problems, rollouts=rollouts, **vars(asked)
                )
                right[arm].append(list(map(accuracies, planned_rollouts(Run(scored.run)))))
                read[arm] += [meaning.read_everyday(engine, pairs)] if pairs else []
                del engine
        before, after = (np.array(right[arm]).swapaxes(0, 1) for arm in ARMS)
        cues = ["", old, new]
        arms = [
            _mix(arm, models[arm], cues, own)
            for arm, own in zip(ARMS, (before, after), strict=True)
        ]
        effects = [
            Effect(cue, float(change.mean()), seeded_interval(change, (-1.0, 1.0)))
            for cue, change in zip(cues, after - before, strict=True)
        ]
        gains = [after[2] - after[0], after[2] - after[0] - (before[2] - before[0])]
        moved = all(seeded_interval(gain / 2, (-1.0, 1.0))[0] > 0 for gain in gains)
        sense = meaning.compare_meaning(word, pairs, read) if pairs else None
        result = Counterfactual(
            task=task.name,
            problems=before.shape[2],
            seeds=seeds,
            arms=arms,
            effects=effects,
            moved=moved,
            meaning=sense,
            sample_edits=edits,
            message=_message(arms, effects[2], moved, sense, seeds),
            notes=[f"To check that {word!r} keeps its meaning, give --sentences that use it."]
            * (not pairs),
            run=str(run.path),
        )
        run.write_result(result.to_dict())
        return result
