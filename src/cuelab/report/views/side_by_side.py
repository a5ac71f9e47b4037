"""Several runs on one task, with paired differences.

Runs are on one task if they hold the same problems with the same references, whatever the task is
called. Every set of held-out rollouts is set against one baseline, on just the problems that the
two share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cuelab.core.wording import counted
from cuelab.evaluation.scores import (
    accuracies,
    agreements,
    estimate,
    lengths,
    paired_change,
    relative_change,
    scored_in_all,
)
from cuelab.report.blocks import Cell, Chart, OnPage, Point, Table, View
from cuelab.report.context import OpenRuns
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import Figure, count, points, share
from cuelab.report.parts.scores import TOKENS_CHANGE, in_percent
from cuelab.report.wording import describe_sampling, short_name
from cuelab.runs.log import Record

_LEAST_SHARED = 2  # problems


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """One set of one run's rollouts."""

    run: str
    label: str
    by_problem: dict[str, list[Record]]

    def shared_with(self, other: "_Entry") -> list[str]:
        return [problem for problem in self.by_problem if problem in other.by_problem]

    def on(self, problems: Sequence[str]) -> list[list[Record]]:
        return [self.by_problem[problem] for problem in problems]

    def rollouts(self, problems: Sequence[str], beside: RolloutSet | None = None) -> RolloutSet:
        records = [record for row in self.on(problems) for record in row]
        return RolloutSet(label=self.label, find=lambda: records, beside=beside)

    @property
    def has_scores(self) -> bool:
        return any(record.score is not None for row in self.by_problem.values() for record in row)


def _groups(entries: Sequence[_Entry]) -> list[list[_Entry]]:
    """Each entry joins the first baseline that it shares problems with, or else becomes one."""
    groups: list[list[_Entry]] = []
    for entry in entries:
        for group in groups:
            if len(entry.shared_with(group[0])) >= _LEAST_SHARED:
                group.append(entry)
                break
        else:
            groups.append([entry])
    return [group for group in groups if len({entry.run for entry in group}) > 1]


def _compared(entry: _Entry, baseline: _Entry, measure: str) -> dict[str, Figure]:
    problems = entry.shared_with(baseline)
    by_problem = accuracies if measure == "accuracy" else agreements
    after, before = scored_in_all(by_problem(entry.on(problems)), by_problem(baseline.on(problems)))
    theirs = baseline.rollouts(problems)
    ours = entry.rollouts(problems, beside=theirs)
    own = estimate(after)
    difference = paired_change(after, before)
    figures = {
        "problems": count(len(after)),
        measure: share(own.mean, own.interval, ours),
        "baseline": share(estimate(before).mean, rollouts=theirs),
        "difference": points(difference.mean, difference.interval, ours),
    }
    own_lengths = lengths(entry.on(problems))
    longer = relative_change(own_lengths, lengths(baseline.on(problems)))
    figures["tokens"] = count(float(own_lengths.mean()), ours)
    figures[TOKENS_CHANGE] = in_percent(longer.mean, longer.interval, ours)
    return figures


def _sampling(group: Sequence[_Entry], runs: OpenRuns) -> Table:
    """A row for each way in which a run sampled."""
    rows: list[dict[str, Cell]] = []
    for entry in group:
        record = next(iter(entry.by_problem.values()))[0]
        run = runs.run_of(record)
        row: dict[str, Cell] = {
            "run": entry.run,
            "model": short_name(run.settings["model"]),
            "adapter": run.settings["adapter"],
            "sampling": describe_sampling(run, run.manifest.conditions[record.condition]),
        }
        if row not in rows:
            rows.append(row)
    return Table("How each was sampled", rows)


def _finding(differences: Mapping[str, Figure], baseline: str, measure: str) -> str:
    higher = []
    lower = []
    for label, difference in differences.items():
        if difference.interval and difference.interval[0] > 0:
            higher.append(label)
        elif difference.interval and difference.interval[1] < 0:
            lower.append(label)
    finding = (
        f"Of {counted(len(differences), 'comparison')} with the baseline ({baseline}), {measure} "
        f"is shown to be higher in {len(higher)} and lower in {len(lower)}."
    )
    if higher:
        best = max(higher, key=lambda label: differences[label].value or 0)
        finding += f" The largest gain is {differences[best].in_words()}, for {best}."
    return finding


def _view(group: Sequence[_Entry], runs: OpenRuns) -> View:
    baseline, *others = group
    measure = "accuracy" if baseline.has_scores else "agreement"
    rows: list[dict[str, Cell]] = []
    differences = {}
    for entry in others:
        figures = _compared(entry, baseline, measure)
        rows.append({"run and condition": entry.label, **figures})
        differences[entry.label] = figures["difference"]
    chart = Chart(
        title=f"Paired differences from {baseline.label}",
        style="bars",
        x="Run and condition",
        y=f"Difference in {measure}, in points",
        series={"difference": [Point(label, figure) for label, figure in differences.items()]},
    )
    note = (
        "Each row uses only the problems that it shares with the baseline. Each model counts "
        "tokens with its own tokenizer."
    )
    sampling = _sampling(group, runs)
    caveats = []
    if len({row["sampling"] for row in sampling.rows}) > 1:
        caveats.append(
            "They were not all sampled alike, so a difference may come from the template, the "
            "temperature or the length limit."
        )
    if len(others) > 1:
        caveats.append("The intervals are not corrected for the number of comparisons.")
    return View(
        title="Side by side",
        finding=_finding(differences, baseline.label, measure),
        caveats=caveats,
        blocks=[
            Table(f"Against {baseline.label}", rows, note=note),
            sampling,
            OnPage(lambda: [chart]),
        ],
    )


def side_by_side(views: Mapping[str, View], runs: OpenRuns) -> list[View]:
    """One view for each task that several of these runs share. They are given by name."""
    entries = []
    for name, own in views.items():
        for rollouts in own.held_out:
            if rollouts.records:
                by_problem = runs.by_problem(rollouts.records)
                label = f"{name}: {rollouts.label}"
                entries.append(_Entry(run=name, label=label, by_problem=by_problem))
    return [_view(group, runs) for group in _groups(entries)]
