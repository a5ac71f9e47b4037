"""`cuelab probe`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, require_count
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Grade, Problem, Result
from cuelab.engines import Engine
from cuelab.engines.load import Model, open_model
from cuelab.evaluation.evaluate import evaluate
from cuelab.evaluation.options import Options
from cuelab.evaluation.setup import Setup
from cuelab.grading.response import Response
from cuelab.io.files import PathLike
from cuelab.runs.run import folder_name
from cuelab.studies.checkpoints import describe, named, study_folder
from cuelab.studies.probe.alarms import alarms_in, continue_pairs
from cuelab.studies.probe.detection import Detection, change, detect
from cuelab.studies.probe.sites import Sites, find_sites
from cuelab.tasks import Task
from cuelab.text.lexicon import Marker, choose_markers, row_names
from cuelab.traces.responses import Fields
from cuelab.traces.sources import open_source


@dataclass(frozen=True, slots=True)
class Probed:
    name: str
    model: str
    problems: int  # with a trace that could take an error
    markers: dict[str, Detection]
    change: dict[str, tuple[float, Interval]] | None  # from the first checkpoint


@dataclass(frozen=True)
class Probe(Detection, Result):
    """The figures at the top are of the last checkpoint, and of all the markers together."""

    word: str
    checkpoints: list[Probed]
    message: str
    notes: list[str]
    generated_tokens: int
    run: str


class NothingToProbe(CuelabError):
    """No right trace had a place for an error."""


class _Ungraded:
    """Continuations stop after two sentences, so there is no answer to grade."""

    kind, identity, waits = "math", "none", False

    def grade(self, problem: Problem, response: Response) -> Grade:
        return Grade(answer=None, score=0.0)


@dataclass
class _Prober:
    task: Task | None
    traces: PathLike | None
    fields: Fields
    markers: tuple[Marker, ...]
    problems: int
    attempts: int
    rollouts: int
    min_sentences: int
    continuation_tokens: int
    options: Options
    generated_tokens: int = 0

    def sites(self, engine: Engine, out: Path) -> Sites:
        if self.task and not self.traces:
            options = vars(replace(self.options, out=out))
            done = evaluate(
                engine, self.task, problems=self.problems, rollouts=self.attempts, **options
            )
            self.generated_tokens += done.generated_tokens
        source = open_source(self.traces or out, self.fields)
        known = self.task.problems if self.task else ()
        return find_sites(source, known, self.min_sentences, self.problems, self.options.seed)

    def alarms(self, engine: Engine, sites: Sites, out: Path) -> tuple[Array, list[dict[str, Any]]]:
        """[P, 2, G, markers] for the pairs that fit in the context, and a row for each pair."""
        problems = tuple(pair.problem for pair in sites.pairs)
        name = self.task.name if self.task else "traces"
        task = Task(name=name, problems=problems, grader=_Ungraded())
        options = replace(self.options, out=out, max_tokens=self.continuation_tokens)
        setup = Setup(engine, [task], options, self.continuation_tokens)
        room, prompter = setup.info.context - self.continuation_tokens, setup.prompter
        pairs = [
            pair
            for pair in sites.pairs
            if len(prompter.ids(pair.problem, prompter.condition(pair.corrupted).cue)) < room
        ]
        if not pairs:
            raise CuelabError(f"No trace leaves room for {self.continuation_tokens} more tokens.")
        # Which problems have a pair is an outcome, and more may join when the run is extended.
        with setup.open("probe", problems, task=name) as sampler:
            texts = continue_pairs(sampler, pairs, self.rollouts)
            self.generated_tokens += sampler.generated_tokens
        fired = alarms_in(texts, self.markers).reshape(len(pairs), 2, self.rollouts, -1)
        rows = [
            {"problem": pair.problem.id, "old": pair.old, "new": pair.new, "edit": pair.edit}
            | {"corrupted": prompter.condition(pair.corrupted).id}
            | {"clean": prompter.condition(pair.clean).id}
            | dict(zip(("hits", "false_alarms"), alarms[..., -1].sum(1).tolist(), strict=True))
            for pair, alarms in zip(pairs, fired, strict=True)
        ]
        return fired, rows


def _message(word: str, name: str, found: Detection) -> str:
    if found.d_prime is None or not (interval := found.intervals["d_prime"]):
        tries = f"{2 * found.continuations:,} continuations"
        return f"At {name}, {word} never follows in {tries}, so d′ is undefined."
    low, high = interval
    does = "follows errors more" if low > 0 else "follows errors less" if high < 0 else None
    finding = f"{does} than it follows right steps" if does else "is not shown to follow errors"
    figures = f"d′ {found.d_prime:.2f} (95% interval {low:.2f} to {high:.2f})"
    fired = found.hits + found.false_alarms
    rare = f" It fired in only {fired} continuations, so d′ says little." * (fired < 10)
    return f"At {name}, {word} {finding}: {figures}.{rare}"


def probe(
    models: Model | Sequence[Model] | Mapping[str, Model],
    task: Task | None = None,
    *,
    traces: PathLike | None = None,
    words: str | Sequence[str] = (),
    problems: int = 300,
    attempts: int = 4,
    rollouts: int = 4,
    min_sentences: int = 6,
    continuation_tokens: int = 300,
    fields: Fields | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Probe:
    """Test whether markers follow an injected error, for one model or several in order.

    Each model tries each problem `attempts` times for a right trace, unless `traces` is a run
    or log that holds them. Each copy is continued `rollouts` times. Without `words`, the markers
    are the whole lexicon. `options` are the fields of `Options`.
    """
    given, settings, markers = named(models), Options(**options), choose_markers(words)
    if not given or any(len(several) > 1 for several in given.values()):
        raise CuelabError("Give at least one model, and each its own name.")
    if not (task or traces):
        raise CuelabError("Give --task for the model to solve, or right --traces to use.")
    counts = problems, attempts, rollouts, min_sentences, continuation_tokens
    names = "problems", "attempts", "rollouts", "min-sentences", "continuation-tokens"
    for option, value in zip(names, counts, strict=True):
        require_count(f"--{option}", value, most=100_000)
    prober = _Prober(task, traces, fields or Fields(), markers, *counts, settings)
    for [model] in given.values():
        open_model(model, engine_options)  # a mistyped name is found before any is sampled

    identity = [describe(model) for [model] in given.values()]
    more = identity, task and task.name, str(traces), repr(engine_options), counts
    checkpoints, notes, table = list[Probed](), [], list[dict[str, Any]]()
    first: dict[str, Array] = {}
    with study_folder("probe", list(given), settings, *more) as run:
        for name, [model] in given.items():
            engine = open_model(model, engine_options)
            sites = prober.sites(engine, run.path / folder_name([name, "traces"]))
            notes.append(
                f"{name}: of {sites.problems} problems, {sites.right} have a right trace, and "
                f"{len(sites.pairs)} one of {min_sentences} or more sentences and a number."
            )
            if sites.pairs:
                fired, rows = prober.alarms(engine, sites, run.path / folder_name([name, "pairs"]))
                by_problem = {
                    row["problem"]: a[..., -1] for row, a in zip(rows, fired, strict=True)
                }
                found = {word: detect(fired[..., n]) for n, word in enumerate(row_names(markers))}
                moved = change(first, by_problem) if first else None
                checkpoints.append(Probed(name, engine.info.model, len(rows), found, moved))
                first, table = first or by_problem, table + [{"checkpoint": name} | r for r in rows]
            del engine
        if not checkpoints:
            raise NothingToProbe(
                f"Nothing to probe. {' '.join(notes)} Raise --problems or --attempts, lower "
                "--min-sentences, or supply --traces."
            )
        word, last = row_names(markers)[-1], checkpoints[-1]
        result = Probe(
            **vars(last.markers[word]),
            word=word,
            checkpoints=checkpoints,
            message=_message(
                "a marker" if markers[1:] else repr(word), last.name, last.markers[word]
            ),
            notes=notes,
            generated_tokens=prober.generated_tokens,
            run=str(run.path),
        )
        run.write_table("pairs", table)
        run.write_result(result.to_dict())
        return result
