"""`cuelab audit score`: compare each rater with the people's consensus.

Agreement item by item, as Cohen's kappa measures it, does not show that a judge's rates are right:
a few errors in a large stratum can reverse a trend. So each rater's weighted rates and trend are
estimated too. A reversal is claimed only if the intervals of both trends exclude zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
from cuelab.studies.audit.label_table import from_table
from cuelab.studies.audit.labels import MISSING, NO, YES, Labels, from_folder
from cuelab.studies.audit.questions import load_question

CONSENSUS = "consensus"
_KAPPA_DRAWS = 2000


@dataclass(frozen=True, slots=True)
class Item:
    """A labelled sentence on which a trend depends."""

    item: str
    group: str
    stratum: str
    weight: float  # its share of the group's rate
    label: bool
    sentence: str


@dataclass(frozen=True, slots=True)
class Dispute:
    """An item of the sample that one rater labelled yes and another no."""

    item: str
    group: str
    stratum: str
    sentence: str
    labels: dict[str, bool]  # of each person and judge that gave one


@dataclass(frozen=True, slots=True)
class Rates:
    """The rate of yes in each group, and the trend between two of them."""

    rates: dict[str, float | None]
    intervals: dict[str, Interval]
    trend: float | None  # the later group's rate less the earlier one's
    trend_interval: Interval | None


@dataclass(frozen=True)
class Rater:
    """One rater's rates on the sample, and its agreement with the people."""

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
    full_set: Rates | None  # a judge's rates on all the sentences that it labelled
    corrected: Rates | None  # those rates, corrected by the people's labels


@dataclass(frozen=True)
class Audit(Result):
    """A scored audit. `reversed` names the judges whose trend has the opposite sign to people's."""

    items: int
    between: tuple[str, str] | None
    raters: dict[str, Rater]
    reversed: list[str]
    effective_sizes: dict[str, float]
    heaviest: dict[str, float]  # the largest share of a group's rate that one item carries
    message: str
    notes: list[str]
    run: str | None = None  # the audit's folder
    question: str | None = None  # a table of labels does not say
    disputes: list[Dispute] = field(default_factory=list)


def majority_vote(labels: Labels) -> tuple[Array, int]:
    """The people's consensus, and the number of ties, which count as no."""
    votes = np.array(list(labels.people.values())).reshape(-1, len(labels.cell))  # [people, N]
    yes = (votes == YES).sum(axis=0)
    no = (votes == NO).sum(axis=0)
    consensus = np.where(yes > no, YES, NO)
    consensus[yes + no == 0] = MISSING
    return consensus, int(((yes == no) & (yes > 0)).sum())


def _kappa(given: Array, consensus: Array) -> tuple[float | None, Interval | None]:
    """Cohen's kappa on the items that both labelled, with a percentile bootstrap interval."""
    both = (given != MISSING) & (consensus != MISSING)
    if not both.any():
        return None, None
    first = given[both]
    second = consensus[both]
    kappa = strata.kappa(first, second)
    if np.isnan(kappa):
        return None, None
    picks = np.random.default_rng(0).integers(len(first), size=(_KAPPA_DRAWS, len(first)))
    low, high = np.nanquantile(strata.kappa(first[picks], second[picks]), [0.025, 0.975])
    return float(kappa), (float(low), float(high))


def _have_opposite_signs(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and first * second < 0


def _excludes_zero(interval: Interval | None) -> bool:
    return interval is not None and (interval[0] > 0 or interval[1] < 0)


def _compared_groups(groups: list[str], between: Sequence[str] | None) -> tuple[str, str] | None:
    """The earlier and the later group of the trend, or None if there is only one."""
    for group in between or ():
        require_choice("group", group, groups)
    ends = between or groups
    if ends[0] == ends[-1]:
        return None
    return ends[0], ends[-1]


class _Scorer:
    """Scores any rater's labels against the people's consensus."""

    def __init__(self, labels: Labels, between: Sequence[str] | None) -> None:
        self._labels = labels
        self._design = Design(labels)
        self.between = _compared_groups(self._design.groups, between)
        self.consensus, self.ties = majority_vote(labels)
        self.people_trend = self._rates(self.consensus).trend

    def _summarise(self, estimates: dict[str, Estimate]) -> Rates:
        trend = None
        trend_interval = None
        if self.between:
            earlier = estimates[self.between[0]]
            later = estimates[self.between[1]]
            if earlier.rate is not None and later.rate is not None:
                trend = round(later.rate - earlier.rate, 12)
                trend_interval = strata.difference_interval(earlier.bounds, later.bounds)
        rates = {}
        intervals = {}
        for group, estimate in estimates.items():
            rates[group] = estimate.rate
            intervals[group] = estimate.interval
        return Rates(rates=rates, intervals=intervals, trend=trend, trend_interval=trend_interval)

    def _rates(self, given: Array) -> Rates:
        design = self._design
        return self._summarise({group: design.estimate(given, group) for group in design.groups})

    def _corrected_rates(self, judged: Array) -> Rates:
        estimates = {}
        for group in self._design.groups:
            estimates[group] = self._design.corrected(judged, self.consensus, group)
        return self._summarise(estimates)

    def _hangs_on(self, given: Array, trend: float | None) -> list[Item]:
        if not self.between or not trend:
            return []
        allowed = given != MISSING
        if _have_opposite_signs(trend, self.people_trend):
            allowed = given != self.consensus  # A reversal can only come from disagreements.
        labels = self._labels
        weights = self._design.weights(given)
        items = []
        for row in self._design.decisive(given, self.between, allowed):
            group, stratum = labels.cells[int(labels.cell[row])]
            items.append(
                Item(
                    item=labels.items[row],
                    group=group,
                    stratum=stratum,
                    weight=float(weights[row]),
                    label=bool(given[row]),
                    sentence=labels.sentences[row],
                )
            )
        return items

    def rater(self, kind: str, everything: Array) -> Rater:
        """`everything` holds the rater's labels, including any beyond the sample."""
        labels = self._labels
        given = np.where(labels.sampled, everything, MISSING)
        labelled = int((given != MISSING).sum())
        rates = self._rates(given)

        kappa = None
        kappa_interval = None
        is_one_of_several = kind == "person" and len(labels.people) > 1
        if kind == "judge" or is_one_of_several:
            kappa, kappa_interval = _kappa(given, self.consensus)

        full_set = None
        corrected = None
        if (everything != MISSING).sum() > labelled:
            full_set = self._rates(everything)
            if labels.people:
                corrected = self._corrected_rates(everything)

        return Rater(
            kind=kind,
            rates=rates.rates,
            intervals=rates.intervals,
            trend=rates.trend,
            trend_interval=rates.trend_interval,
            labelled=labelled,
            coverage=labelled / int(labels.sampled.sum()),
            kappa=kappa,
            kappa_interval=kappa_interval,
            hangs_on=self._hangs_on(given, rates.trend),
            full_set=full_set,
            corrected=corrected,
        )

    def weights_by_group(self) -> dict[str, Array]:
        """The weights of the people's labels or, before there are any, of the whole sample."""
        given = self.consensus
        if not self._labels.people:
            given = np.where(self._labels.sampled, NO, MISSING)
        weights = self._design.weights(given)
        by_group = {}
        for group in self._design.groups:
            in_group = weights[self._design.rows_of(group)]
            if in_group.any():
                by_group[group] = in_group
        return by_group


def _message(
    raters: dict[str, Rater],
    people: Rater | None,
    between: tuple[str, str] | None,
    opposed: list[str],
) -> str:
    """The finding in words. `opposed` names the judges whose trend has the opposite sign."""
    if people is None:
        return "No person's labels are here, so no judge has been checked."
    if not between or people.trend is None or not people.trend_interval:
        return "There is no trend to check: that needs two groups, with a label in every stratum."
    is_established = _excludes_zero(people.trend_interval)
    moved = in_points(people.trend, people.trend_interval)
    if not is_established:
        moved += ", which these labels cannot tell from no change"
    sentences = [f"From {between[0]} to {between[1]}, the people's rate moves by {moved}."]

    for name in opposed:
        if is_established and _excludes_zero(raters[name].trend_interval):
            sentences.append(f"{name} reverses the trend.")
        else:
            sentences.append(
                f"The estimate of {name} has the opposite sign, but these labels cannot "
                "establish a reversal."
            )
    has_judge = any(rater.kind == "judge" and rater.trend is not None for rater in raters.values())
    if has_judge and not opposed:
        sentences.append("No judge's estimate has the opposite sign.")
    return " ".join(sentences)


def _notes(raters: dict[str, Rater], items: int, ties: int) -> list[str]:
    notes = []
    if ties:
        notes.append(
            f"The people are tied on {counted(ties, 'item')}. A tie counts as no, as unsure does."
        )
    for name, rater in raters.items():
        if rater.labelled < items:
            notes.append(
                f"{name} has a readable label for {rater.labelled} of {items} items; "
                "the rest are left out."
            )
    return notes


def _disputes(labels: Labels) -> list[Dispute]:
    raters = labels.people | labels.judges
    disputes = []
    for row in np.flatnonzero(labels.sampled).tolist():
        given = {name: bool(own[row]) for name, own in raters.items() if own[row] != MISSING}
        if len(set(given.values())) < 2:
            continue
        group, stratum = labels.cells[int(labels.cell[row])]
        disputes.append(
            Dispute(
                item=labels.items[row],
                group=group,
                stratum=stratum,
                sentence=labels.sentences[row],
                labels=given,
            )
        )
    return disputes


def _score(labels: Labels, between: Sequence[str] | None) -> Audit:
    scorer = _Scorer(labels, between)
    raters = {name: scorer.rater("person", given) for name, given in labels.people.items()}
    people = next(iter(raters.values()), None)
    if len(labels.people) > 1:
        people = scorer.rater(CONSENSUS, scorer.consensus)
        raters[CONSENSUS] = people
    opposed = []
    for name, given in labels.judges.items():
        raters[name] = scorer.rater("judge", given)
        if _have_opposite_signs(raters[name].trend, scorer.people_trend):
            opposed.append(name)
    if not raters:
        raise CuelabError("There are no labels yet. Use `cuelab audit label` and `judge`.")

    effective_sizes = {}
    heaviest = {}
    for group, weights in scorer.weights_by_group().items():
        effective_sizes[group] = strata.effective_size(weights)
        heaviest[group] = float(weights.max())
    items = int(labels.sampled.sum())
    return Audit(
        items=items,
        between=scorer.between,
        raters=raters,
        reversed=opposed,
        effective_sizes=effective_sizes,
        heaviest=heaviest,
        message=_message(raters, people, scorer.between, opposed),
        notes=[*labels.notes, *_notes(raters, items, scorer.ties)],
        disputes=_disputes(labels),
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
    question = load_question(run.settings["question"]).text
    result = replace(_score(from_folder(run), between), run=str(run.path), question=question)
    run.write_result(result.to_dict())
    return result
