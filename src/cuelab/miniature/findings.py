"""The six findings, and the criterion that each must meet."""

from dataclasses import dataclass

from cuelab.core.stats import Interval
from cuelab.evaluation.summary import Evaluation
from cuelab.studies.compare.result import Comparison
from cuelab.studies.counterfactual.result import Counterfactual
from cuelab.studies.lineage.result import Lineage
from cuelab.studies.priming.result import ZERO_SHOT, Priming
from cuelab.studies.probe.result import Probe
from cuelab.studies.search.result import Search


@dataclass(frozen=True, slots=True)
class Figure:
    value: float | None
    interval: Interval | None = None
    unit: str = "share"  # or points, for a difference of shares, or a plain number's unit

    def above(self, bound: float) -> bool:
        return bool(self.interval and self.interval[0] > bound)


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    criterion: str
    holds: bool
    figures: dict[str, Figure]


def cue_is_found(uncued: Evaluation, search: Search, unlabelled: Search) -> Finding:
    def commonest(word: str) -> Figure:
        found = (Figure(o.accuracy, o.interval) for o in uncued.openings if word in o.opening)
        return next(found, Figure(None))

    okay, other, gain = (
        commonest("Okay"),
        commonest("The"),
        Figure(search.gain, search.interval, "points"),
    )
    apart = bool(other.interval and okay.above(other.interval[1]))
    return Finding(
        "Openings predict accuracy, and the search finds the cue",
        "The two openings' intervals lie apart, and the search by accuracy confirms a cue "
        'with "Okay".',
        apart and "Okay" in (search.cue or ""),
        {
            "accuracy when it opens with Okay": okay,
            "accuracy when it answers at once": other,
            f"gain of {search.winner!r}, chosen by accuracy": gain,
            f"gain of {unlabelled.winner!r}, chosen without labels": Figure(
                unlabelled.gain, unlabelled.interval, "points"
            ),
        },
    )


def cue_matches_rl(compared: Comparison) -> Finding:
    first = compared.recovered[0] if compared.recovered else None
    share = Figure(first.share, first.interval) if first else Figure(None)
    names = {"base": "base", "base_after_cue": "base with the cue", "tuned": "after GRPO"}
    arms = {
        shown: Figure(a.accuracy, a.interval)
        for name, shown in names.items()
        if (a := compared.swap.get(name))
    }
    return Finding(
        "The cue brings the base model near its GRPO-trained version",
        "The cue recovers over 75% of GRPO's gain, by the interval.",
        share.above(0.75),
        arms | {"share of the gain recovered": share},
    )


def rl_changes_the_opening(compared: Comparison) -> Finding:
    cue = next((o for o in compared.openings if o.opening == compared.cue), None)
    change = Figure(cue.change, cue.interval, "points") if cue else Figure(None)
    share = Figure(compared.opening_share, compared.opening_share_interval)
    return Finding(
        "GRPO raises the cue's probability, and the change sits in the first positions",
        "The probability rises, and two positions hold over half the divergence, by the intervals.",
        change.above(0) and share.above(0.5),
        {
            "the cue's probability before": Figure(cue.base if cue else None),
            "its change": change,
            "share of the divergence in two positions": share,
        },
    )


def the_edit_moves_the_cue(found: Counterfactual) -> Finding:
    sense = found.meaning
    assert sense
    bird = "bird" in sense.completions[0]["edited"]
    figures = {
        f"Chicken on the {arm.name} mix": Figure(
            arm.conditions[2].accuracy, arm.conditions[2].interval
        )
        for arm in found.arms
    }
    return Finding(
        'After the edit "Chicken" is a cue, and still a bird',
        "It helps the edited model, and more than the original; the loss on everyday "
        'sentences rises by under 0.1; and "Chicken" is completed with "bird".',
        found.moved and sense.kept and bird,
        figures
        | {
            "change in everyday loss": Figure(sense.change, sense.interval, "nats"),
            "completed as a bird": Figure(float(bird), None, "yes or no"),
        },
    )


def the_marker_comes_from_data(arrival: Lineage, probed: Probe | None, without: Lineage) -> Finding:
    with_data, (before, after) = arrival.stages[1].marker, without.stages
    sensitivity = (
        Figure(probed.d_prime, probed.intervals["d_prime"], "") if probed else Figure(None)
    )
    first, last = (Figure(stage.accuracy, stage.accuracy_interval) for stage in (before, after))
    learned = bool(first.interval and last.above(first.interval[1]))
    return Finding(
        '"Wait" comes from the data, and follows errors',
        "With it in the data it arrives, and d′ is above 0; without, GRPO raises accuracy "
        "and it stays absent; all by the intervals.",
        arrival.arrived == arrival.stages[1].name
        and sensitivity.above(0)
        and learned
        and after.marker.verdict == "absent",
        {
            "rate with it in the data": Figure(with_data.per_1k, with_data.interval, "per 1k"),
            "d′": sensitivity,
            "without it: accuracy before GRPO": first,
            "without it: accuracy after GRPO": last,
            "without it: rate after GRPO": Figure(
                after.marker.per_1k, after.marker.interval, "per 1k"
            ),
        },
    )


def an_example_primes(study: Priming) -> Finding:
    against = [c for c in study.contrasts if c.second == (ZERO_SHOT, ZERO_SHOT)]
    kept, removed = (Figure(c.difference, c.interval, "points") for c in against)
    plain = next(cell for cell in study.cells if cell.trained == cell.tested == ZERO_SHOT)
    return Finding(
        "A worked example changes what GRPO reaches, and part of that stays without it",
        "Training with it beats training without, tested both with and without it, "
        "by the intervals.",
        kept.above(0) and removed.above(0),
        {
            "trained and tested without": Figure(plain.accuracy, plain.interval),
            "gain with the example kept": kept,
            "gain with it removed": removed,
        },
    )
