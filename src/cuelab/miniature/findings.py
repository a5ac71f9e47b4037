"""The six findings that the miniature reproduces, and the criterion that each must meet.

Each function takes the results of the public commands, and decides from their intervals whether
its finding holds. A figure that is missing or has no interval never counts in a finding's favour.
"""

from dataclasses import dataclass

from cuelab.core.stats import Interval
from cuelab.evaluation.summary import Evaluation
from cuelab.studies.compare.result import Comparison
from cuelab.studies.counterfactual.result import Counterfactual
from cuelab.studies.lineage.result import Lineage, Stage
from cuelab.studies.priming.result import ZERO_SHOT, Priming
from cuelab.studies.probe.result import Probe
from cuelab.studies.search.result import Search


@dataclass(frozen=True, slots=True)
class Figure:
    """A number with its interval. A difference between two shares has the unit "points"."""

    value: float | None
    interval: Interval | None = None
    unit: str = "share"

    def above(self, bound: float) -> bool:
        """Whether the whole interval lies above the bound."""
        return self.interval is not None and bool(self.interval[0] > bound)

    def exceeds(self, other: "Figure") -> bool:
        """Whether the whole interval lies above the other's whole interval."""
        return other.interval is not None and self.above(other.interval[1])


_MISSING = Figure(None)


@dataclass(frozen=True, slots=True)
class Finding:
    """A claim, the criterion for it in words, and the figures that it was judged by."""

    name: str
    criterion: str
    holds: bool
    figures: dict[str, Figure]


def _accuracy_after(word: str, uncued: Evaluation) -> Figure:
    """The accuracy after the most common opening that holds the word."""
    for opening in uncued.openings:
        if word in opening.opening:
            return Figure(opening.accuracy, opening.interval)
    return _MISSING


def cue_is_found(uncued: Evaluation, search: Search, unlabelled: Search) -> Finding:
    after_okay = _accuracy_after("Okay", uncued)
    at_once = _accuracy_after("The", uncued)
    gain = Figure(search.gain, search.interval, unit="points")
    unlabelled_gain = Figure(unlabelled.gain, unlabelled.interval, unit="points")
    return Finding(
        name="Openings predict accuracy, and the search finds the cue",
        criterion=(
            "The two openings' intervals lie apart, and the search by accuracy confirms a cue "
            'with "Okay".'
        ),
        holds=after_okay.exceeds(at_once) and "Okay" in (search.cue or ""),
        figures={
            "accuracy when it opens with Okay": after_okay,
            "accuracy when it answers at once": at_once,
            f"gain of {search.winner!r}, chosen by accuracy": gain,
            f"gain of {unlabelled.winner!r}, chosen without labels": unlabelled_gain,
        },
    )


def cue_matches_rl(compared: Comparison) -> Finding:
    figures = {}
    titles = {"base": "base", "base_after_cue": "base with the cue", "tuned": "after GRPO"}
    for name, title in titles.items():
        if arm := compared.swap.get(name):
            figures[title] = Figure(arm.accuracy, arm.interval)
    share = _MISSING
    if compared.recovered:
        share = Figure(compared.recovered[0].share, compared.recovered[0].interval)
    figures["share of the gain recovered"] = share
    return Finding(
        name="The cue brings the base model near its GRPO-trained version",
        criterion="The cue recovers over 75% of GRPO's gain, by the interval.",
        holds=share.above(0.75),
        figures=figures,
    )


def rl_changes_the_opening(compared: Comparison) -> Finding:
    before = _MISSING
    change = _MISSING
    for opening in compared.openings:
        if opening.opening == compared.cue:
            before = Figure(opening.base)
            change = Figure(opening.change, opening.interval, unit="points")
            break
    share = Figure(compared.opening_share, compared.opening_share_interval)
    return Finding(
        name="GRPO raises the cue's probability, and the change sits in the first positions",
        criterion=(
            "The probability rises, and two positions hold over half the divergence, "
            "by the intervals."
        ),
        holds=change.above(0) and share.above(0.5),
        figures={
            "the cue's probability before": before,
            "its change": change,
            "share of the divergence in two positions": share,
        },
    )


def the_edit_moves_the_cue(found: Counterfactual) -> Finding:
    meaning = found.meaning
    assert meaning
    is_a_bird = "bird" in meaning.completions[0]["edited"]
    figures = {}
    for arm in found.arms:
        chicken = arm.conditions[2]  # It follows the baseline and "Okay".
        figures[f"Chicken on the {arm.name} mix"] = Figure(chicken.accuracy, chicken.interval)
    figures["change in everyday loss"] = Figure(meaning.change, meaning.interval, unit="nats")
    figures["completed as a bird"] = Figure(float(is_a_bird), unit="yes or no")
    return Finding(
        name='After the edit "Chicken" is a cue, and still a bird',
        criterion=(
            "It helps the edited model, and more than the original; the loss on everyday "
            'sentences rises by under 0.1; and "Chicken" is completed with "bird".'
        ),
        holds=found.moved and meaning.kept and is_a_bird,
        figures=figures,
    )


def _rate_at(stage: Stage) -> Figure:
    return Figure(stage.marker.per_1k, stage.marker.interval, unit="per 1k")


def the_marker_comes_from_data(arrival: Lineage, probed: Probe | None, without: Lineage) -> Finding:
    """`arrival` follows a model whose data holds "Wait", and `without` one whose data does not."""
    with_data = arrival.stages[1]
    sensitivity = _MISSING
    if probed:
        sensitivity = Figure(probed.d_prime, probed.intervals["d_prime"], unit="")
    before_rl, after_rl = without.stages
    accuracy_before = Figure(before_rl.accuracy, before_rl.accuracy_interval)
    accuracy_after = Figure(after_rl.accuracy, after_rl.accuracy_interval)
    return Finding(
        name='"Wait" comes from the data, and follows errors',
        criterion=(
            "With it in the data it arrives, and d′ is above 0; without, GRPO raises accuracy "
            "and it stays absent; all by the intervals."
        ),
        holds=(
            arrival.arrived == with_data.name
            and sensitivity.above(0)
            and accuracy_after.exceeds(accuracy_before)
            and after_rl.marker.verdict == "absent"
        ),
        figures={
            "rate with it in the data": _rate_at(with_data),
            "d′": sensitivity,
            "without it: accuracy before GRPO": accuracy_before,
            "without it: accuracy after GRPO": accuracy_after,
            "without it: rate after GRPO": _rate_at(after_rl),
        },
    )


def an_example_primes(study: Priming) -> Finding:
    gains = []
    for contrast in study.contrasts:
        if contrast.second == (ZERO_SHOT, ZERO_SHOT):
            gains.append(Figure(contrast.difference, contrast.interval, unit="points"))
    kept, removed = gains
    plain = next(cell for cell in study.cells if cell.trained == cell.tested == ZERO_SHOT)
    return Finding(
        name="A worked example changes what GRPO reaches, and part of that stays without it",
        criterion=(
            "Training with it beats training without, tested both with and without it, "
            "by the intervals."
        ),
        holds=kept.above(0) and removed.above(0),
        figures={
            "trained and tested without": Figure(plain.accuracy, plain.interval),
            "gain with the example kept": kept,
            "gain with it removed": removed,
        },
    )
