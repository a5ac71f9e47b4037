"""`cuelab lineage`: a cue's probability and gain, and a marker's use, at each stage of a model."""

from collections.abc import Iterator, Mapping, Sequence

from cuelab.core.wording import counted
from cuelab.report.blocks import (
    Block,
    Cell,
    Chart,
    Finding,
    Note,
    OnPage,
    Passages,
    Point,
    Table,
    View,
)
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import count, number, points, rate, share
from cuelab.report.parts.markers import FORMS_NOTE, form_cells, in_context, rate_cells, rate_note
from cuelab.report.parts.scores import TOKENS_CHANGE, tokens_change
from cuelab.report.registry import view
from cuelab.studies.lineage.result import CueLineage, Lineage, Stage
from cuelab.text.escapes import pasteable

_Staged = list[tuple[Stage, RolloutSet]]


def _with_rollouts(stages: Sequence[Stage], context: Context, benchmark: str = "") -> _Staged:
    """Each stage is shown beside the one before it. A stage that is from logs has no rollouts."""
    staged: _Staged = []
    earlier = None
    for stage in stages:
        name = f"{benchmark} / {stage.name}" if benchmark else stage.name
        earlier = context.cited(name, beside=earlier)
        staged.append((stage, earlier))
    return staged


def _rates(title: str, staged: _Staged, note: str) -> Table:
    rows: list[dict[str, Cell]] = []
    for stage, rollouts in staged:
        rows.append(
            {
                "stage": stage.name,
                "accuracy": share(stage.accuracy, stage.accuracy_interval, rollouts),
                "all tokens": count(stage.tokens, rollouts),
                **rate_cells(stage.marker, rollouts),
                "by seed": ", ".join(str(rate(value)) for value in stage.per_1k_by_seed),
            }
        )
    return Table(title, rows, note=note)


def _forms(staged: _Staged) -> Table:
    rows = []
    for stage, rollouts in staged:
        if stage.marker.count:
            row: dict[str, Cell] = {"stage": stage.name, **form_cells(stage.marker)}
            row["opens"] = share(stage.marker.initial, stage.initial_interval, rollouts)
            row["Word,"] = share(stage.marker.canonical, stage.canonical_interval, rollouts)
            rows.append(row)
    return Table("Forms", rows, note=FORMS_NOTE)


def _drift(result: Lineage) -> Table:
    """It is measured on a sample of the occurrences, so no set of rollouts is its own."""
    rows: list[dict[str, Cell]] = []
    for stage in result.stages:
        if stage.drift and stage.name != result.rl_from:
            rows.append(
                {
                    "stage": stage.name,
                    "occurrences": count(stage.drift.occurrences),
                    "tokens of context": count(stage.drift.window),
                    "divergence": number(stage.drift.divergence, stage.drift.interval, decimals=3),
                    "noise floor": number(stage.drift.floor, decimals=3),
                    "p": number(stage.drift.p_value, decimals=3),
                }
            )
    return Table(f"Drift in usage from {result.rl_from}, in bits", rows)


def _charts(result: Lineage, lines: Mapping[str, _Staged]) -> Iterator[Chart]:
    rates: dict[str, list[Point]] = {}
    accuracies: dict[str, list[Point]] = {}
    for name, staged in lines.items():
        rates[name] = []
        accuracies[name] = []
        for stage, rollouts in staged:
            use = stage.marker
            rates[name].append(Point(stage.name, rate(use.per_1k, use.interval, rollouts)))
            accuracy = share(stage.accuracy, stage.accuracy_interval, rollouts)
            accuracies[name].append(Point(stage.name, accuracy))
    yield Chart(
        title=f"The rate of {result.word!r}",
        style="lines",
        x="Stage",
        y="Per 1,000 tokens",
        series=rates,
        levels={"threshold": rate(result.threshold)},
        half=True,
    )
    yield Chart(
        title="Accuracy", style="lines", x="Stage", y="Accuracy", series=accuracies, half=True
    )


def _form_charts(result: Lineage, staged: _Staged) -> Iterator[Chart]:
    opens = []
    canonical = []
    drifts = []
    floors = {}
    for stage, rollouts in staged:
        use = stage.marker
        opens.append(Point(stage.name, share(use.initial, stage.initial_interval, rollouts)))
        canonical.append(
            Point(stage.name, share(use.canonical, stage.canonical_interval, rollouts))
        )
        if stage.drift and stage.name != result.rl_from:
            divergence = number(stage.drift.divergence, stage.drift.interval, decimals=3)
            drifts.append(Point(stage.name, divergence))
            floors["noise floor"] = number(stage.drift.floor, decimals=3)
    yield Chart(
        title="The forms that it takes",
        style="lines",
        x="Stage",
        y="Share of occurrences",
        series={"opens its sentence": opens, "capital and comma": canonical},
        half=True,
    )
    yield Chart(
        title=f"Drift from {result.rl_from}",
        style="bars",
        x="Stage",
        y="Bits",
        series={"divergence": drifts},
        levels=floors,
        half=True,
    )


def _cue_blocks(followed: CueLineage, context: Context) -> Iterator[Block]:
    name = pasteable(followed.cue)
    rows: list[dict[str, Cell]] = []
    series: dict[str, list[Point]] = {"probability": [], "gain": []}
    for at in followed.stages:
        plain = context.cited(f"{name} / {at.stage} / plain", f"{at.stage}, no cue")
        cued = context.cited(f"{name} / {at.stage} / cued", f"{at.stage}, {name}", beside=plain)
        probability = share(at.probability, at.probability_interval)
        gain = points(at.gain, at.gain_interval, cued)
        rows.append(
            {
                "stage": at.stage,
                "probability": probability,
                "no cue": share(at.accuracy, rollouts=plain),
                "with the cue": share(at.cued_accuracy, rollouts=cued),
                "gain": gain,
                TOKENS_CHANGE: tokens_change(at, cued),
            }
        )
        series["probability"].append(Point(at.stage, probability))
        series["gain"].append(Point(at.stage, gain))
    yield Table(
        f"{name} at each stage, on {counted(followed.stages[0].problems, 'problem')}",
        rows,
        note="The probability is that of opening with the cue unprompted, at temperature 1.",
    )
    chart = Chart(
        title=f"The probability of {name}, and the gain from forcing it",
        style="lines",
        x="Stage",
        y="Probability or gain",
        series=series,
    )
    yield OnPage(lambda: [chart])


def _indices(result: Lineage) -> Table:
    """They come from labels on sentences, so no set of rollouts is theirs."""
    rows: list[dict[str, Cell]] = []
    for found in result.indices:
        rows.append(
            {
                "labels by": found.rater,
                "stage": found.stage,
                "marked": count(found.marked),
                "labelled": count(found.marked_labels),
                "P(revision | marker)": share(
                    found.revision_given_marker, found.revision_given_marker_interval
                ),
                "P(marker | revision)": share(
                    found.marker_given_revision, found.marker_given_revision_interval
                ),
            }
        )
    note = "marked: the sentences that hold the marker. labelled: those of them with a label."
    return Table(f"Sentences with {result.word!r}, and sentences that revise", rows, note=note)


@view("lineage")
def lineage(result: Lineage, context: Context) -> View:
    whole = _with_rollouts(result.stages, context)
    uses = [stage.marker for stage in result.stages]
    lines = {}
    by_benchmark: list[Block] = []
    for name, found in result.benchmarks.items():
        lines[name] = _with_rollouts(found.stages, context, name)
        by_benchmark += [
            _rates(f"{result.word!r} on {name}", lines[name], ""),
            Note(found.message),
        ]
        uses += [stage.marker for stage in found.stages]

    def on_page() -> Iterator[Block]:
        yield from _charts(result, lines or {result.word: whole})
        yield from _form_charts(result, whole)
        passages = []
        for stage in result.stages:
            passages += [in_context(stage.name, example) for example in stage.marker.examples]
        yield Passages("In context", passages)

    title = f"{result.word!r} at each stage"
    if result.benchmarks:
        title += ", on all benchmarks"
    finding = result.message
    about_cues: list[Block] = []
    if result.cues:  # They are what was asked for, so they come first.
        finding = " ".join(followed.message for followed in result.cues)
        for followed in result.cues:
            about_cues += _cue_blocks(followed, context)
        about_cues.append(Finding(result.message))
    return View(
        title="Lineage",
        finding=finding,
        subject=" → ".join(stage.name for stage in result.stages),
        caveats=result.notes,
        blocks=[
            *about_cues,
            _rates(title, whole, rate_note(uses, result.threshold)),
            *by_benchmark,
            _indices(result),
            OnPage(on_page),
            _forms(whole),
            _drift(result),
        ],
        other_runs=[source for stage in result.stages for source in stage.sources],
    )
