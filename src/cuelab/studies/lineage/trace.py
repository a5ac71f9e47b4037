"""`cuelab lineage`."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.engines.load import Model, open_model
from cuelab.engines.protocol import require_inspectable
from cuelab.evaluation.options import Options
from cuelab.studies.checkpoints import describe, is_model, named, study_folder
from cuelab.studies.lineage import drift
from cuelab.studies.lineage.change import default_start, describe_stage, find_change
from cuelab.studies.lineage.result import Drift, Finding, Lineage
from cuelab.studies.lineage.stages import Gatherer, Part, unlike
from cuelab.tasks import Task
from cuelab.text.counting import load_counter
from cuelab.text.lexicon import ANY, Marker, choose_markers
from cuelab.traces.markers import read_source
from cuelab.traces.responses import Fields
from cuelab.traces.tally import Tally, joined
from cuelab.traces.usage import THRESHOLD, cautions

Counted = list[tuple[Part, Tally]]


def _count(parts: Sequence[Part], markers: tuple[Marker, ...], tokenizer: str | None) -> Counted:
    counter, counted = load_counter(os.fspath(tokenizer)) if tokenizer else None, Counted()
    for part in parts:
        whole = read_source(part.source, markers, counter, tokenizer)
        if whole.tokens.min() < 0 or not whole.tokens.any():
            raise CuelabError(
                f"{part.source.name} lacks token counts, so it has no rate. "
                "Name its model with --tokenizer."
            )
        for group, tally in whole.by_group().items():
            counted.append((replace(part, benchmark=part.benchmark or " ".join(group)), tally))
    return counted


def _compare(counted: Counted, word: str, start: str, is_rl: bool, threshold: float) -> Finding:
    seeds: dict[str, dict[int | None, list[Tally]]] = defaultdict(lambda: defaultdict(list))
    sources: dict[str, dict[str, None]] = defaultdict(dict)
    for part, tally in counted:
        seeds[part.stage][part.seed].append(tally)
        sources[part.stage][part.source.name] = None
    by_seed = {name: list(map(joined, parts.values())) for name, parts in seeds.items()}
    stages = [describe_stage(n, list(sources[n]), by_seed[n], threshold) for n in by_seed]
    tallies = {name: joined(parts) for name, parts in by_seed.items()}
    return find_change(word, stages, tallies, start, is_rl, threshold)


def _overlap(counted: Counted, start: str, last: str) -> list[str]:
    before, after = (
        np.unique(np.concatenate([t.problem for part, t in counted if part.stage == name]))
        for name in (start, last)
    )
    if np.array_equal(before, after):
        return []
    shared = len(np.intersect1d(before, after))
    return [
        f"{start} has {len(before):,} problems and {last} has {len(after):,}, of which they share "
        f"{shared:,}. The difference may come from the problems."
    ]


def trace_lineage(
    stages: Mapping[str, Any] | Sequence[Model],
    tasks: Task | Sequence[Task] = (),
    *,
    words: str | Sequence[str] = "wait",
    rl_from: str | None = None,
    seeds: int = 1,
    problems: int | None = None,
    rollouts: int | None = None,
    tokenizer: str | None = None,
    by: str | None = None,
    threshold: float = THRESHOLD,
    encoder: Model | None = None,
    occurrences: int = 500,
    fields: Fields | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Lineage:
    """Follow a marker through stages, in order: each a run, a log, a model, or a list of runs.

    Models are sampled on `tasks`. Several `words` are counted together, and "any" is the lexicon.
    `rl_from` is the stage at which RL began. `by` is the logs' column of benchmarks. `encoder`
    is the model whose hidden states measure drift, by default that of `rl_from`; 0 `occurrences`
    leave drift out. `options` are the fields of `Options`.
    """
    given, settings = named(stages), Options(**options)
    names, tasks = list(given), [tasks] if isinstance(tasks, Task) else list(tasks)
    if len(names) < 2:
        raise CuelabError("A lineage needs at least two stages, in order: base=... rl=...")
    if len({task.name for task in tasks}) < len(tasks):
        raise CuelabError("Two of the tasks have the same name.")
    require_count("--seeds", seeds, most=100)
    require_count("--occurrences", occurrences or None, drift.LEAST, 10_000)
    require_between("--threshold", threshold, 0, 1000, above=True)
    start, is_rl = (rl_from, True) if rl_from else default_start(names)
    require_choice("--rl-from", start, names[:-1])
    markers = choose_markers(() if words in (ANY, [ANY], (ANY,)) else words)
    word = repr(markers[0].name) if len(markers) == 1 else "the set of markers"
    gatherer = Gatherer(
        tasks,
        seeds,
        problems,
        rollouts,
        settings,
        fields or Fields(),
        [by] if by else [],
        engine_options,
    )
    gatherer.check(given)
    encoder = encoder or next(filter(is_model, given[start]), None)
    placed = {k: v for k, v in (engine_options or {}).items() if k in ("dtype", "device")}

    identity = {name: list(map(describe, sources)) for name, sources in given.items()}
    more = identity, [task.name for task in tasks], repr(engine_options)
    with study_folder("lineage", names, settings, *more) as run:
        parts = [
            p for n in names for source in given[n] for p in gatherer.parts(n, source, run.path)
        ]
        counted = _count(parts, markers, tokenizer)
        whole = _compare(counted, word, start, is_rl, threshold)
        notes = [*unlike(parts), *_overlap(counted, start, names[-1])]
        notes += [f"{part.stage}: {note}" for part in parts for note in part.source.notes]
        notes += [
            f"{s.name}: {n}" for s in whole.stages for n in cautions(word.strip("'"), s.marker)
        ]

        benchmarks = {}
        for benchmark in dict.fromkeys(part.benchmark for part, _ in counted if part.benchmark):
            own = [(part, tally) for part, tally in counted if part.benchmark == benchmark]
            if {start, names[-1]} <= {part.stage for part, _ in own} and len(own) < len(counted):
                benchmarks[benchmark] = _compare(own, word, start, is_rl, threshold)

        drifts: dict[str, Drift] = {}
        enough = [stage.name for stage in whole.stages if stage.marker.count >= drift.LEAST]
        if occurrences and encoder and start in enough and len(enough) > 1:
            engine = open_model(encoder, placed | {"engine": "embedded"})
            sources = {name: [p.source for p in parts if p.stage == name] for name in enough}
            inspected = require_inspectable(engine, "Drift")
            drifts = drift.measure_drift(
                inspected, sources, start, markers, occurrences, settings.seed
            )
        if occurrences and len(drifts) < 2:
            lacking = f"{drift.LEAST} occurrences at {start} and at another stage"
            notes.append(
                f"Drift needs {lacking if encoder else f'the model of {start}: --encoder'}."
            )

        stated = [replace(stage, drift=drifts.get(stage.name)) for stage in whole.stages]
        result = Lineage(
            **vars(replace(whole, stages=stated)),
            word=markers[0].name if len(markers) == 1 else ANY,
            threshold=threshold,
            rl_from=start,
            benchmarks=benchmarks,
            notes=list(dict.fromkeys(notes)),
            generated_tokens=gatherer.generated_tokens,
            run=str(run.path),
        )
        run.write_table("stages", map(asdict, result.stages))
        run.write_result(result.to_dict())
        return result
