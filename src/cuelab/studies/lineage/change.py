"""Say what training did to a marker, by comparing the tallies of a model's stages.

Two things are reported: the first stage at which the marker is present, and the ratio of its rate
at the end to its rate where RL began. Every verdict rests on an interval. "Coined" means that the
rate crossed the threshold, and "multiplied" that it only rose.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.stats import Array, Interval
from cuelab.studies.lineage.result import Finding, Stage, Verdict
from cuelab.traces.tally import CANONICAL, COUNT, INITIAL, Tally, joined
from cuelab.traces.usage import MarkerUse, cluster_sums, measure

_RL_NAME = re.compile(r"(?<![a-z])(rl\w{0,4}|grpo|ppo|dapo|zero)(?![a-z])", re.IGNORECASE)
_STUDIED = -1  # A tally's last marker is its only one, or else all of them pooled.


def default_start(names: Sequence[str]) -> tuple[str, bool]:
    """The stage before the first that is named like RL, and whether there is such a stage."""
    for before, name in pairwise(names):
        if _RL_NAME.search(name.replace("_", " ")):
            return before, True
    return names[0], False


def _share_interval(tally: Tally, figure: int) -> Interval | None:
    """An interval over problems, for the share of occurrences that this figure counts."""
    cluster, _ = rates.clusters(tally.problem)
    size = int(cluster.max()) + 1
    counts = cluster_sums(tally, cluster, size)[:, _STUDIED]
    in_form = cluster_sums(tally, cluster, size, figure)[:, _STUDIED]
    used = counts > 0
    if not used.any():
        return None
    return stats.mean_interval(in_form[used] / counts[used], sizes=counts[used])


def _per_1k(tally: Tally) -> float:
    count = tally.figures[tally.marker == len(tally.names) - 1, COUNT].sum()
    return float(1000 * count / tally.tokens.sum())


def describe_stage(
    name: str, sources: list[str], by_seed: Sequence[Tally], threshold: float
) -> Stage:
    whole = joined(list(by_seed))
    usage = measure(whole, threshold)
    per_1k_by_seed = []
    if len(by_seed) > 1:
        per_1k_by_seed = list(map(_per_1k, by_seed))
    return Stage(
        name=name,
        sources=sources,
        texts=usage.texts,
        problems=usage.problems,
        tokens=usage.tokens or 0,
        accuracy=usage.accuracy,
        accuracy_interval=usage.accuracy_interval,
        marker=usage.markers[whole.names[_STUDIED]],
        initial_interval=_share_interval(whole, INITIAL),
        canonical_interval=_share_interval(whole, CANONICAL),
        per_1k_by_seed=per_1k_by_seed,
    )


def _counts_and_tokens(tally: Tally, cluster: Array, size: int) -> Array:
    """The sums of each cluster, as [clusters, (count, tokens)]."""
    counts = cluster_sums(tally, cluster, size)[:, _STUDIED]
    tokens = np.bincount(cluster, weights=tally.tokens, minlength=size)
    return np.stack([counts, tokens], axis=1)


def _ratio_of_rates(old: Array, new: Array) -> Array:
    """Both arguments are [..., (count, tokens)]."""
    return rates.quotient(new[..., 0] * old[..., 1], old[..., 0] * new[..., 1])


def rate_ratio(before: Tally, after: Tally) -> tuple[float, Interval]:
    """The later rate over the earlier one, and its interval.

    That spans both the exact Poisson interval and a paired cluster bootstrap over problems.
    """
    cluster, _ = rates.clusters(np.concatenate([before.problem, after.problem]))
    size = int(cluster.max()) + 1
    cluster_before, cluster_after = np.split(cluster, [len(before.problem)])
    old = _counts_and_tokens(before, cluster_before, size)
    new = _counts_and_tokens(after, cluster_after, size)
    old_total = old.sum(axis=0)
    new_total = new.sum(axis=0)

    low, high = rates.ratio_interval(tuple(old_total), tuple(new_total))
    draws = _ratio_of_rates(rates.resampled(old), rates.resampled(new))
    if bootstrap := rates.percentiles(draws, size):
        low = min(low, max(bootstrap[0], 0.0))
        high = max(high, bootstrap[1])
    return float(_ratio_of_rates(old_total, new_total)), (low, high)


def _arrival(word: str, stages: Sequence[Stage], threshold: float) -> tuple[str | None, str]:
    """The first stage that is shown to have the marker, and a sentence that says so."""
    verdicts = [stage.marker.verdict for stage in stages]
    if "present" not in verdicts:
        unsure = [stage.name for stage in stages if stage.marker.verdict != "absent"]
        if unsure:
            return None, f"No stage is shown to have {word}; {', '.join(unsure)}: too few tokens."
        return None, f"At every stage {word} stays under {threshold:g} per 1k."

    first = verdicts.index("present")
    name = stages[first].name
    if first == 0:
        return name, f"{name} already has {word}."
    earlier = stages[first - 1].name
    if verdicts[first - 1] == "absent":
        return name, f"{word} arrived between {earlier} and {name}."
    sentence = f"{word} is first shown at {name}, but {earlier} has too few tokens to rule it out."
    return name, sentence


def _verdict(old: MarkerUse, new: MarkerUse, ratio_interval: Interval, threshold: float) -> Verdict:
    assert old.interval
    assert new.interval
    crossed_threshold = (old.per_1k or 0) < threshold <= (new.per_1k or 0)
    if crossed_threshold and new.interval[0] > old.interval[1]:
        return "coined"
    low, high = ratio_interval
    if low > 1:
        return "multiplied"
    if high < 1:
        return "reduced"
    return "no detectable change"


def _figures_in_words(old: MarkerUse, new: MarkerUse, ratio: float, interval: Interval) -> str:
    words = f"{old.per_1k:.3g} to {new.per_1k:.3g} per 1k"
    if math.isfinite(ratio):
        words += f", {ratio:.3g} times"
    if not (old.count or new.count):
        return words
    low, high = interval
    if math.isfinite(high):
        return f"{words} (95% interval of the ratio: {low:.3g} to {high:.3g})"
    return f"{words} (95% interval of the ratio: {low:.3g} or more)"


def _if_finite(value: float) -> float | None:
    if math.isfinite(value):
        return value
    return None


def find_change(
    word: str,
    stages: Sequence[Stage],
    tallies: Mapping[str, Tally],
    start: str,
    is_rl: bool,
    threshold: float,
) -> Finding:
    """Compare the last stage with `start`. `is_rl` says that the training between them is RL."""
    base = next(stage for stage in stages if stage.name == start)
    final = stages[-1]
    ratio, interval = rate_ratio(tallies[base.name], tallies[final.name])
    verdict = _verdict(base.marker, final.marker, interval, threshold)
    arrived, arrival = _arrival(word, stages, threshold)

    subject = "RL" if is_rl else "training"
    verb: str = verdict
    if verdict == "no detectable change":
        verb = "made no detectable change to"
    figures = _figures_in_words(base.marker, final.marker, ratio, interval)
    return Finding(
        stages=list(stages),
        arrived=arrived,
        verdict=verdict,
        ratio=_if_finite(ratio),
        ratio_interval=(interval[0], _if_finite(interval[1])),
        message=f"{arrival} From {base.name} to {final.name}, {subject} {verb} it: {figures}.",
    )
