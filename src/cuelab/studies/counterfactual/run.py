"""`cuelab counterfactual`: train on a corpus and on its edited copy, and see if the cue moves."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Unpack

import numpy as np

from cuelab.core.arguments import is_follower, listed
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.identity import identity_of
from cuelab.core.settings import Option, Settings, public, setting
from cuelab.core.stats import Array, seeded_interval
from cuelab.core.wording import in_points
from cuelab.corpus.edit import Edit
from cuelab.corpus.rewrite import excerpts
from cuelab.engines.load import EngineSettings, Model, model_folder, open_model, open_next_model
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.scores import Estimate, accuracies, lengths, relative_change, scored_in_all
from cuelab.evaluation.seen import read_search
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.io.files import PathLike
from cuelab.studies.counterfactual import meaning
from cuelab.studies.counterfactual.result import Counterfactual, CueScore, Effect, Mix
from cuelab.studies.counterfactual.variants import Kind, Variants, choose_variants
from cuelab.studies.models import describe, trained_on
from cuelab.studies.study import Study, subject
from cuelab.tasks import Task
from cuelab.tasks.templates import solution_gap
from cuelab.text.escapes import pasteable
from cuelab.training.datasets import Documents
from cuelab.training.recipe import TrainSettings
from cuelab.training.train import checkpoint_model, run_training

ARMS = ("original", "edited")
_LOOKED_AT = 20_000  # documents, for sample edits
_SAMPLE_EDITS = 5

Opened = tuple[Model, EngineSettings]


@dataclass(frozen=True, kw_only=True)
class CorpusTraining(Settings):
    """Training."""

    steps: int = setting(200, "Batches to train each arm on.", identity=False)
    documents: int = setting(32, "Documents in a step.")
    window: int = setting(2048, "A longer document is cut into pieces of this many tokens.")
    lr: float = setting(1e-5, "AdamW's learning rate.")
    warmup: int = setting(10, "Steps over which the learning rate rises.")
    decay: bool = setting(False, "Let the learning rate fall linearly to 0.")
    lora_rank: int = setting(0, "The rank of a LoRA adapter. 0 trains all the weights.")
    batch_tokens: int | None = setting(None, "Tokens in one forward pass.", identity=False)
    gradient_checkpointing: bool = setting(
        False, "Recompute activations in the backward pass, to save memory.", identity=False
    )

    def recipe(self, seed: int, out: PathLike) -> TrainSettings:
        own = {"problems": self.documents, "max_tokens": self.window, "seed": seed, "out": out}
        return TrainSettings.take(vars(self) | own)


class CounterfactualOptions(RunOptions, total=False):
    """With the fields of `CorpusTraining`."""

    steps: int
    documents: int
    window: int
    lr: float
    warmup: int
    decay: bool
    lora_rank: int
    batch_tokens: int | None
    gradient_checkpointing: bool


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """`pairs` split everyday uses of the new word. `seen` are the problems that chose the cue."""

    task: Task
    baseline: Condition
    variants: Variants
    seen: frozenset[str]
    pairs: list[tuple[str, str]]
    sample_edits: list[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class _Samples:
    """By arm, and then by seed."""

    models: dict[str, list[str]]
    rollouts: dict[str, list[list[Rollouts]]]  # and then by cue
    everyday: dict[str, list[tuple[Array, list[str]]]]


def _sample_edits(corpus: PathLike, field: Sequence[str], edit: Edit) -> list[tuple[str, str]]:
    documents = Documents(corpus, field, edit, _LOOKED_AT, 0)
    pairs = ((documents.texts(n), documents.edited_texts(n)) for n in range(len(documents)))
    changed = islice((pair for pair in pairs if pair[0] != pair[1]), _SAMPLE_EDITS)
    found = [excerpts("\n".join(before), "\n".join(after)) for before, after in changed]
    if not found:
        raise CuelabError(f"The edit changes none of {len(documents):,} documents of {corpus}.")
    return found


def _train_both(
    study: Study,
    start: Opened,
    corpus: PathLike,
    edit: Edit,
    *,
    field: Sequence[str],
    training: CorpusTraining,
    seeds: int,
) -> dict[str, list[Opened]]:
    """Both arms see the same documents in the same order."""
    name, engine_settings = model_folder(*start)
    models: dict[str, list[Opened]] = defaultdict(list)
    for seed in range(study.settings.seed, study.settings.seed + seeds):
        for arm, change in zip(ARMS, (None, edit), strict=True):
            recipe = training.recipe(seed, study.inner_folder(arm, f"seed{seed}"))
            documents = Documents.for_training(corpus, field, change, recipe)
            done = run_training(name, None, recipe, engine_settings, dataset=documents)
            models[arm].append(checkpoint_model(name, engine_settings, done.adapter))
    return models


def _sample(
    study: Study,
    plan: _Plan,
    models: dict[str, list[Opened]],
    *,
    problems: int | None,
    rollouts: int | None,
) -> _Samples:
    seen = trained_on(open_model(*model) for arm in ARMS for model in models[arm]) | plan.seen
    samples = _Samples(
        models=defaultdict(list), rollouts=defaultdict(list), everyday=defaultdict(list)
    )
    for arm in ARMS:
        for number, (model, engine_settings) in enumerate(models[arm]):
            engine = open_next_model(model, engine_settings)
            experiment = study.experiment(
                f"{arm}-test{number}-{(engine.info.adapter or engine.info.revision)[:6]}",
                engine,
                plan.task,
                command="eval",
                baseline=plan.baseline,
                seen=seen,
                seed=study.settings.seed + number,
            )
            asked = plan.variants.conditions
            _, tables = study.evaluate(experiment, asked, problems=problems, rollouts=rollouts)
            samples.models[arm].append(str(engine_settings.adapter or describe(model)))
            samples.rollouts[arm].append(tables)
            if plan.pairs:
                samples.everyday[arm].append(meaning.read_everyday(engine, plan.pairs))
            study.notes += experiment.notes
            del engine, experiment
    return samples


def _mix(name: str, models: list[str], cues: Sequence[str], right: Array) -> Mix:
    """`right` is [cues, seeds, P]."""
    scores = []
    for cue, own in zip(cues, right, strict=True):
        gain = own - right[0]
        score = CueScore(
            cue=cue,
            accuracy=float(own.mean()),
            interval=seeded_interval(own, (0.0, 1.0)),
            gain=float(gain.mean()) if cue else None,
            gain_interval=seeded_interval(gain, (-1.0, 1.0)) if cue else None,
            by_seed=own.mean(1).tolist(),
        )
        scores.append(score)
    return Mix(name, models, scores)


def _message(
    arms: Sequence[Mix],
    effects: Sequence[Effect],
    *,
    kind: Kind,
    moved: bool,
    sense: meaning.Meaning | None,
    seeds: int,
) -> str:
    def goes(index: int) -> str:
        before, after = (arm.conditions[index].accuracy for arm in arms)
        effect = effects[index]
        return (
            f"{pasteable(effect.cue)} goes from {before:.1%} to {after:.1%}, by "
            f"{in_points(effect.change, effect.interval)}"
        )

    became = "has become" if moved else "is not shown to have become"
    role = "a cue" if kind == "cue" else "a useful instruction"
    sentences = [f"With the edit, {goes(2)}: it {became} {role}."]
    if effects[1].interval[1] < 0:
        sentences.append(f"The old {kind} {goes(1)}.")
    if sense:
        keeps = "keeps" if sense.kept else "is not shown to keep"
        sentences.append(f"The word {keeps} its everyday sense.")
    if seeds == 1:
        sentences.append("This is a one-seed result.")
    return " ".join(sentences)


def _tokens_change(after: Array, before: Array) -> Estimate:
    """From lengths [seeds, P]. The interval spans those over problems and over seeds."""
    change = relative_change(after.mean(axis=0), before.mean(axis=0))
    over_seeds = relative_change(after.mean(axis=1), before.mean(axis=1))
    if change.interval is None or over_seeds.interval is None:
        return change
    ends = [*change.interval, *over_seeds.interval]
    return Estimate(change.mean, (min(ends), max(ends)))


def _analyse(study: Study, plan: _Plan, samples: _Samples) -> Counterfactual:
    def measured(arm: str, measure: Callable[[Rollouts], Array]) -> Array:  # [cues, seeds, P]
        by_seed = [list(map(measure, tables)) for tables in samples.rollouts[arm]]
        return np.array(by_seed).swapaxes(0, 1)

    variants = plan.variants
    before, after = scored_in_all(measured("original", accuracies), measured("edited", accuracies))
    arms = [
        _mix("original", samples.models["original"], variants.texts, before),
        _mix("edited", samples.models["edited"], variants.texts, after),
    ]
    lengths_before = measured("original", lengths)
    lengths_after = measured("edited", lengths)
    effects = []
    for index, text in enumerate(variants.texts):
        change = after[index] - before[index]
        tokens = _tokens_change(lengths_after[index], lengths_before[index])
        effects.append(
            Effect(
                cue=text,
                change=float(change.mean()),
                interval=seeded_interval(change, (-1.0, 1.0)),
                tokens_change=tokens.mean,
                tokens_change_interval=tokens.interval,
            )
        )
    # The new cue must help the edited model, and by more than it helps the original.
    gain = after[2] - after[0]
    extra_gain = gain - (before[2] - before[0])
    moved = all(seeded_interval(change / 2, (-1.0, 1.0))[0] > 0 for change in (gain, extra_gain))
    sense = None
    if plan.pairs:
        sense = meaning.compare_meaning(variants.word, plan.pairs, samples.everyday)
    else:
        study.notes.append(
            f"To check that {variants.word!r} keeps its meaning, give --sentences that use it."
        )
    return Counterfactual(
        task=plan.task.name,
        kind=variants.kind,
        problems=before.shape[2],
        seeds=before.shape[1],
        arms=arms,
        effects=effects,
        moved=moved,
        meaning=sense,
        sample_edits=plan.sample_edits,
        message=_message(
            arms, effects, kind=variants.kind, moved=moved, sense=sense, seeds=before.shape[1]
        ),
        notes=study.all_notes(),
        run=str(study.folder),
    )


@public(CorpusTraining, RunSettings, EngineSettings)
def counterfactual(
    model: Model | None = None,
    corpus: PathLike | None = None,
    task: TaskArgument = "",
    edit: Edit | None = None,
    *,
    checkpoints: tuple[Model, Model] | None = None,
    old_cue: Annotated[str | None, Option(cue=True)] = None,
    new_cue: Annotated[str | None, Option(cue=True)] = None,
    old_instruction: str | None = None,
    new_instruction: str | None = None,
    cue_from: PathLike | None = None,
    sentences: Annotated[Sequence[str], Option(lines=True)] = (),
    seeds: int = 1,
    problems: int | None = None,
    rollouts: int | None = None,
    field: str | Sequence[str] = (),
    **options: Unpack[CounterfactualOptions],
) -> Counterfactual | None:
    """Train on a corpus and on its edited copy, and see whether the cue moves with the edit.

    Under `accelerate launch` only the first process scores, and the others return None.

    Args:
        model: The checkpoint that both arms start from.
        corpus: The original mix.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        edit: The change to the corpus.
        checkpoints: Two models trained elsewhere, on the original mix and on the edited one.
        old_cue: By default, the replaced word, as the template's worked solutions would begin.
        new_cue: By default, the old cue with the replacement made.
        old_instruction: Test this line in the prompt, such as "Think step by step.", not a cue.
        new_instruction: By default, the old instruction with the replacement made.
        cue_from: A search's folder, whose winning cue and prompt to use.
        sentences: Everyday uses of the new word. On the command line, a file with one a line.
        seeds: Times to train both arms.
        problems: Score on a fixed random subset of the task.
        rollouts: Rollouts of each problem under each cue.
        field: The corpus's field of text or messages. Repeatable.
    """
    require_count("--seeds", seeds, most=100)
    trains = bool(model and corpus and edit)
    if not task or bool(checkpoints) == trains or (checkpoints and (model or seeds > 1)):
        raise CuelabError(
            "Give --task, and either MODEL, CORPUS and an edit, or --checkpoints ORIGINAL EDITED."
        )
    loaded = load_task(task)
    fields = listed(field)
    loaded.require_labels("A counterfactual")
    engine_settings = EngineSettings.take(options)
    training = CorpusTraining.take(options)
    engines = [open_model(given, engine_settings) for given in checkpoints or [model or ""]]
    winner = read_search(cue_from, engines[0].tokenizer) if cue_from else None
    about = subject(
        engines,
        [loaded],
        corpus=corpus,
        edit=edit and edit.recorded,
        prompt=winner and winner.condition.identity.digest,
    )
    about |= identity_of(training)
    study = Study("counterfactual", [loaded.name], RunSettings.take(options), about)

    inherited = None
    seen: frozenset[str] = frozenset()
    if winner:
        inherited = winner.condition.without_cue()
        seen = winner.selected_on
        old_cue = old_cue or winner.condition.cue
    baseline = study.experiment("original", engines[0], loaded, inherited=inherited).baseline
    gap = solution_gap(baseline.loaded_template)
    if not (old_instruction or new_instruction):
        variants = choose_variants("cue", old_cue, new_cue, edit, gap=gap)
    elif old_cue or new_cue or winner:
        raise CuelabError("Test either two cues or two instructions, not both.")
    else:
        variants = choose_variants("instruction", old_instruction, new_instruction, edit, gap=gap)
    everyday = sentences or meaning.EVERYDAY.get(variants.word.lower(), ())
    plan = _Plan(
        task=loaded,
        baseline=baseline,
        variants=variants,
        seen=seen,
        pairs=meaning.split_sentences(variants.word, everyday),
        sample_edits=_sample_edits(corpus, fields, edit) if corpus and edit else [],
    )

    def models() -> dict[str, list[Opened]]:
        if checkpoints:
            return {arm: [(m, engine_settings)] for arm, m in zip(ARMS, checkpoints, strict=True)}
        assert model and corpus and edit  # noqa: PT018
        start = (model, engine_settings)
        return _train_both(study, start, corpus, edit, field=fields, training=training, seeds=seeds)

    if is_follower():
        models()
        return None
    with study.open():
        samples = _sample(study, plan, models(), problems=problems, rollouts=rollouts)
        for arm in ARMS:
            for index, cue in enumerate(variants.texts):
                rows = [row for tables in samples.rollouts[arm] for row in tables[index]]
                study.cite(f"{arm} / {cue}", rows)
        return study.finish(_analyse(study, plan, samples))
