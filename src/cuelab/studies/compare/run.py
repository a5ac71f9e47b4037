"""`cuelab compare`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.stats import Array
from cuelab.core.types import Cue, Problem
from cuelab.core.wording import counted
from cuelab.engines.load import Model, open_model
from cuelab.engines.protocol import Inspectable, require_inspectable
from cuelab.evaluation.conditions import NO_CUE
from cuelab.evaluation.found import Trained, read_search, read_training
from cuelab.evaluation.options import Options
from cuelab.evaluation.sampler import Sampler
from cuelab.evaluation.scores import Rollouts
from cuelab.evaluation.setup import Setup
from cuelab.io.files import PathLike
from cuelab.studies.checkpoints import describe, study_folder
from cuelab.studies.compare import arms, predictions
from cuelab.studies.compare.result import (
    Comparison,
    ExampleResponse,
    OpeningChange,
    Recovery,
)
from cuelab.tasks import Task
from cuelab.tasks.templates import Template
from cuelab.text.escapes import pasteable

log = logging.getLogger(__name__)

_CHOOSING = 30  # problems
_CANDIDATES = 4  # openings that gained most
_EXAMPLES = 3
_LIMIT = 4096  # tokens, on a GPU


def _open_pair(
    base: Model, tuned: Model, options: Mapping[str, Any]
) -> tuple[Inspectable, Inspectable]:
    if options.get("adapter") or options.get("revision"):
        raise CuelabError("Give an adapter's folder as TUNED, and a revision as MODEL@REVISION.")
    own = {**options, "engine": options.get("engine") or "embedded"}
    first, second = (require_inspectable(open_model(m, own), "A comparison") for m in (base, tuned))
    if first is second:
        raise CuelabError("BASE and TUNED are the same engine. Load each.")
    if first.tokenizer.backend.get_vocab() != second.tokenizer.backend.get_vocab():
        raise CuelabError(
            f"{describe(base)} and {describe(tuned)} have different tokenizers, so the same token "
            "ids mean different text and their predictions cannot be compared. Compare their "
            "accuracies with `cuelab eval`."
        )
    return first, second


def _untrained(
    pool: list[Problem], trained: Trained, template: Template
) -> tuple[list[Problem], list[str]]:
    """The problems that training never saw, and notes."""
    kept = [problem for problem in pool if problem.id not in trained.problems]
    if len(kept) < 3 <= len(pool):
        raise CuelabError("The tuned model was trained on these problems. Give another --task.")
    which = "the one" if template == trained.template else "not the one"
    notes = [f"The prompt is {which} that training used."]
    if left_out := len(pool) - len(kept):
        notes.append(f"Left out {counted(left_out, 'problem')} that training used.")
    return kept, notes


def _predictions(
    engines: tuple[Inspectable, Inspectable],
    sampler: Sampler,
    problems: Sequence[Problem],
    rollouts: Rollouts,
    most: int,
) -> tuple[list[Array], list[ExampleResponse]]:
    log.info("Comparing predictions along %d responses.", len(problems))
    values, examples = [], list[ExampleResponse]()
    for problem, row in zip(problems, rollouts, strict=True):
        prompt, response = sampler.prompter.ids(problem), sampler.run.read(row[0]).token_ids[:most]
        found, views = predictions.divergences(
            *engines, prompt, response, shown=len(examples) < _EXAMPLES
        )
        values.append(found)
        examples += [ExampleResponse(problem.text, views)] * bool(views)
    return values, examples


def _message(
    openings: Sequence[OpeningChange],
    share: float | None,
    length: int,
    cue: str | None,
    recovered: Sequence[Recovery],
) -> str:
    said = "No opening's probability is shown to have changed."
    risen = [opening for opening in openings if opening.interval[0] > 0]
    for top in (risen or [opening for opening in openings[::-1] if opening.interval[1] < 0])[:1]:
        said = f"The opening {pasteable(top.opening)} went from {top.base:.1%} to {top.tuned:.1%}."
    if share is not None:
        said += f" The first {length} tokens hold {share:.0%} of the divergence."
    if not recovered or cue is None:
        return said
    if (first := recovered[0]).share is None or not first.interval:
        return f"{said} The tuned model is not shown to be better: there is no gain to recover."
    span = f"95% interval {first.interval[0]:.0%} to {first.interval[1]:.0%}"
    return f"{said} On the base, {pasteable(cue)} recovers {first.share:.0%} of the gain ({span})."


def compare(
    base: Model,
    tuned: Model,
    task: Task,
    cues: Sequence[str] = (),
    *,
    cue_from: PathLike | None = None,
    problems: int = 100,
    rollouts: int = 4,
    opening_tokens: int = 2,
    positions: int = 256,
    engine_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Comparison:
    """Compare a model with a trained version of it, on the base model's prompts.

    The cue is the best, on other problems, of `cues`, a search's winner, or else the openings that
    gained most. A checkpoint of `train` brings its prompt, and its problems are left out.
    Predictions are compared at the first `positions` of each response.
    """
    counts = {
        "problems": problems,
        "rollouts": rollouts,
        "opening-tokens": opening_tokens,
        "positions": positions,
    }
    for name, value in counts.items():
        require_count(f"--{name}", value, most=100_000)
    settings, engines = Options(**options), _open_pair(base, tuned, engine_options or {})
    found = read_search(cue_from, engines[0].tokenizer) if cue_from else None
    trained = read_training(describe(tuned))
    if settings.join == "text":
        raise CuelabError(
            "A comparison forces openings as token ids, so --join text does not apply."
        )
    earlier, as_ids = found or trained, replace(settings, join="ids")
    setups = [
        Setup(e, [task], as_ids, _LIMIT, earlier.template if earlier else None) for e in engines
    ]
    # Both see the same ids, even if training changed the chat template.
    if setups[0].template.chat and not engines[0].tokenizer.backend.chat_template:
        setups[0].prompter = setups[1].prompter
    setups[1].prompter, setups[1].limit = setups[0].prompter, setups[0].limit
    prompter, typed = setups[0].prompter, listed(cues)
    given = [prompter.condition(text).cue for text in typed if text] + (
        [found.cue] if found else []
    )

    pool = setups[0].unseen(task)
    pool = [problem for problem in pool if not found or problem.id not in found.selected_on]
    notes: list[str] = []
    if trained:
        pool, notes = _untrained(pool, trained, setups[0].template)
    spare = 0 if len(given) == 1 else min(_CHOOSING, len(pool) // 3)
    choosing, chosen = pool[len(pool) - spare :], pool[: len(pool) - spare][:problems]
    if len(chosen) < 2 or not (spare or len(given) == 1):
        raise CuelabError(f"{task.name} has too few problems to choose a cue and to test it.")
    for setup in setups:
        setup.check_room(chosen + choosing, [prompter.condition(cue) for cue in [*given, NO_CUE]])

    names = [describe(base), describe(tuned)]
    identity = names, task.name, repr(engine_options), str(cue_from)
    with study_folder("compare", [task.name], settings, *identity) as run, ExitStack() as stack:
        for setup, name in zip(setups, ("base", "tuned"), strict=True):
            setup.options = replace(setup.options, out=run.path / name)
        old, new = (stack.enter_context(s.open("compare", chosen + choosing)) for s in setups)
        for sampler in (old, new):
            sampler.progress.plan("Sampling")
        prompts = [prompter.ids(problem) for problem in chosen]
        openings = predictions.opening_changes(*engines, prompts, given)
        tables = {
            "base": arms.after_cue(old, chosen, rollouts),
            "tuned": arms.after_cue(new, chosen, rollouts),
        }
        tables["base_after_tuned"] = arms.after_openings(
            old, new, chosen, tables["tuned"], opening_tokens
        )
        tables["tuned_after_base"] = arms.after_openings(
            new, old, chosen, tables["base"], opening_tokens
        )

        gained = [
            Cue(o.opening, tuple(o.token_ids)) for o in openings[:_CANDIDATES] if o.change > 0
        ]
        cue, recovered = None, []
        if candidates := given or gained:
            cue = arms.best_cue(old, choosing, rollouts, candidates)
            cued = tables["base_after_cue"] = arms.after_cue(old, chosen, rollouts, cue)
            recovered = [
                arms.recovery(k, tables["base"], cued, tables["tuned"])
                for k in sorted({1, rollouts})
            ]
        values, examples = _predictions(engines, new, chosen, tables["tuned"], positions)
        by_position = predictions.by_position(values)
        share, share_interval = predictions.opening_share(values, opening_tokens)

        if len(candidates) > 1:
            notes.append(f"The cue was the best of {len(candidates)} on {spare} other problems.")

        result = Comparison(
            base=names[0],
            tuned=names[1],
            task=task.name,
            problems=len(chosen),
            openings=openings,
            kl_by_position=by_position,
            opening_share=share,
            opening_share_interval=share_interval,
            examples=examples,
            swap={name: arms.arm(table, tables["base"]) for name, table in tables.items()},
            opening_tokens=opening_tokens,
            cue=cue.text if cue else None,
            recovered=recovered,
            message=_message(
                openings,
                share,
                opening_tokens,
                cue.text if cue else None,
                recovered,
            ),
            notes=notes,
            generated_tokens=old.generated_tokens + new.generated_tokens,
            run=str(run.path),
        )
        run.write_table("kl_by_position", map(asdict, by_position))
        run.write_result(result.to_dict())
        return result
