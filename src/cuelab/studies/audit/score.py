"""`cuelab audit score`: each rater against the people's consensus."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np

from cuelab.core import strata
from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_choice
from cuelab.core.settings import Option, public
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Result
from cuelab.core.wording import counted, in_points
from cuelab.io.files import PathLike
from cuelab.studies.audit.draw import open_audit
from cuelab.studies.audit.estimates import Design, Estimate
from cuelab.studies.audit.labels import MISSING, NO, YES, Labels, from_folder, from_table

CONSENSUS = "consensus"


@dataclass(frozen=True, slots=True)
class Item:
    item: str
    group: str
    stratum: str
    weight: float  # its share of the group's rate
    label: bool
    sentence: str


@dataclass(frozen=True, slots=True)
class Rates:
    """By group."""

    rates: dict[str, float | None]
    intervals: dict[str, Interval]
    trend: float | None  # the later group's rate less the earlier one's
    trend_interval: Interval | None


@dataclass(frozen=True)
class Rater:
    kind: str  # person, consensus or judge
    rates: dict[str, float | None]
    intervals: dict[str, Interval]
    trend: float | None
    trend_interval: Interval | None
    labelled: int  # of the sample's items
    coverage: float
    kappa: float | None
    kappa_interval: Interval | None
    hangs_on: list[Item]  # with the other label on all of these, its trend would be gone
    full_set: Rates | None  # a judge's, on all the sentences that it labelled
    corrected: Rates | None  # that, corrected by the people's labels


@dataclass(frozen=True)
class Audit(Result):
    items: int
    between: tuple[str, str] | None
    raters: dict[str, Rater]
    reversed: list[str]
    effective_sizes: dict[str, float]
    heaviest: dict[str, float]  # the largest share of a group's rate that one item carries
    message: str
    notes: list[str]
    run: str | None = None  # the audit's folder


def _consensus(labels: Labels) -> tuple[Array, list[str]]:
    votes = np.array([*labels.people.values()]).reshape(-1, len(labels.cell))
    yes, no = (votes == YES).sum(0), (votes == NO).sum(0)
    ties = int(((yes == no) & (yes > 0)).sum())
    note = f"The people are tied on {counted(ties, 'item')}. A tie counts as no, as unsure does."
    return np.where(yes + no == 0, MISSING, yes > no), [note] * bool(ties)


def _kappa(given: Array, people: Array) -> tuple[float | None, Interval | None]:
    both = (given > MISSING) & (people > MISSING)
    first, second = given[both], people[both]
    if not both.any() or np.isnan(value := strata.kappa(first, second)):
        return None, None
    picks = np.random.default_rng(0).integers(len(first), size=(2000, len(first)))
    low, high = np.nanquantile(strata.kappa(first[picks], second[picks]), [0.025, 0.975])
    return float(value), (float(low), float(high))


def _rates(estimates: dict[str, Estimate], between: tuple[str, str] | None) -> Rates:
    trend = interval = None
    if between:
        before, after = (estimates[group] for group in between)
        if before.rate is not None and after.rate is not None:
            trend = round(after.rate - before.rate, 12)
            interval = strata.difference_interval(before.bounds, after.bounds)
    rates = {group: estimate.rate for group, estimate in estimates.items()}
    return Rates(
        rates, {g: estimate.interval for g, estimate in estimates.items()}, trend, interval
    )


def _opposite(first: float | None, second: float | None) -> bool:
    return (first or 0) * (second or 0) < 0


def _excludes_zero(interval: Interval | None) -> bool:
    return interval is not None and (interval[0] > 0 or interval[1] < 0)


def _message(
    audit: dict[str, Rater],
    people: str | None,
    between: tuple[str, str] | None,
    reversing: list[str],
) -> str:
    if not people:
        return "No person's labels are here, so no judge has been checked."
    rater = audit[people]
    if not between or rater.trend is None or not rater.trend_interval:
        return "There is no trend to check: that needs two groups, with a label in every stratum."
    sure = (
        ""
        if _excludes_zero(rater.trend_interval)
        else ", which these labels cannot tell from no change"
    )
    moved = in_points(rater.trend, rater.trend_interval)
    said = f"From {between[0]} to {between[1]}, the people's rate moves by {moved}{sure}."
    if not reversing:
        judged = any(r.kind == "judge" and r.trend is not None for r in audit.values())
        return f"{said} No judge's estimate has the opposite sign." if judged else said
    for name in reversing:
        if _excludes_zero(rater.trend_interval) and _excludes_zero(audit[name].trend_interval):
            said += f" {name} reverses the trend."
        else:
            said += (
                f" The estimate of {name} has the opposite sign, but these labels cannot "
                "establish a reversal."
            )
    return said


def _score(labels: Labels, between: Sequence[str] | None) -> Audit:
    design, (people, notes) = Design(labels), _consensus(labels)
    for group in between or ():
        require_choice("group", group, design.groups)
    ends = between or design.groups
    pair = (ends[0], ends[-1]) if ends[0] != ends[-1] else None
    several = len(labels.people) > 1
    reference = CONSENSUS if several else next(iter(labels.people), None)

    def rates(given: Array) -> Rates:
        return _rates({group: design.estimate(given, group) for group in design.groups}, pair)

    theirs = rates(people).trend

    def rate(kind: str, whole: Array) -> Rater:
        given = np.where(labels.sampled, whole, MISSING)
        own, weights = rates(given), design.weights(given)
        allowed = given != people if _opposite(own.trend, theirs) else given > MISSING
        decisive = design.decisive(given, pair, allowed) if pair and own.trend else []
        further = (whole > MISSING).sum() > (given > MISSING).sum()
        fixed = {
            g: design.corrected(whole, people, g) for g in design.groups if further and reference
        }
        labelled = int((given > MISSING).sum())
        return Rater(
            kind,
            own.rates,
            own.intervals,
            own.trend,
            own.trend_interval,
            labelled,
            labelled / int(labels.sampled.sum()),
            *(
                _kappa(given, people)
                if kind == "judge" or (several and kind == "person")
                else (None, None)
            ),
            [
                Item(
                    labels.items[n],
                    *labels.cells[int(labels.cell[n])],
                    float(weights[n]),
                    bool(given[n]),
                    labels.sentences[n],
                )
                for n in decisive
            ],
            rates(whole) if further else None,
            _rates(fixed, pair) if fixed else None,
        )

    raters = {name: rate("person", given) for name, given in labels.people.items()}
    raters |= {CONSENSUS: rate(CONSENSUS, people)} if several else {}
    raters |= {name: rate("judge", given) for name, given in labels.judges.items()}
    if not raters:
        raise CuelabError("There are no labels yet. Use `cuelab audit label` and `judge`.")
    reversing = [name for name in labels.judges if _opposite(raters[name].trend, theirs)]
    items = int(labels.sampled.sum())
    notes += [
        f"{name} has a readable label for {rater.labelled} of {items} items; the rest are left out."
        for name, rater in raters.items()
        if rater.labelled < items
    ]
    weights = design.weights(people if reference else np.where(labels.sampled, NO, MISSING))
    by_group = {g: own for g in design.groups if (own := weights[design.rows_of(g)]).any()}
    return Audit(
        items=items,
        between=pair,
        raters=raters,
        reversed=reversing,
        effective_sizes={group: strata.effective_size(own) for group, own in by_group.items()},
        heaviest={group: float(own.max()) for group, own in by_group.items()},
        message=_message(raters, reference, pair, reversing),
        notes=[*labels.notes, *notes],
    )


@public()
def score_audit(
    audit: PathLike,
    *,
    humans: Annotated[str | Sequence[str], Option("--human")] = (),
    between: tuple[str, str] | None = None,
) -> Audit:
    """Compare each judge's rates and trend with the people's.

    Args:
        audit: The audit's folder, or a table of item, group, stratum, stratum_size and raters.
        humans: A table's column of a person's labels, if its name does not begin with "human".
            Repeatable.
        between: The two groups whose trend matters. By default, the first and the last.
    """
    path = Path(audit).expanduser()
    if not path.is_dir():
        return _score(from_table(path, listed(humans)), between)
    run = open_audit(path)
    result = replace(_score(from_folder(run), between), run=str(run.path))
    run.write_result(result.to_dict())
    return result
