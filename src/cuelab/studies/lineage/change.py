"""Compare the tallies of a model's stages."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.stats import Array, Interval
from cuelab.studies.lineage.result import Finding, Stage, Verdict
from cuelab.traces import tally as t
from cuelab.traces.tally import Tally
from cuelab.traces.usage import cluster_sums, measure

_RL = re.compile(r"(?<![a-z])(rl\w{0,4}|grpo|ppo|dapo|zero)(?![a-z])", re.IGNORECASE)


def default_start(names: Sequence[str]) -> tuple[str, bool]:
    """The stage before the first that is named like RL, and whether there is one."""
    for before, name in pairwise(names):
        if _RL.search(name.replace("_", " ")):
            return before, True
    return names[0], False


def _form_interval(tally: Tally, figure: int) -> Interval | None:
    cluster, _ = rates.clusters(tally.problem)
    size = int(cluster.max()) + 1
    counts, having = (cluster_sums(tally, cluster, size, f)[:, -1] for f in (t.COUNT, figure))
    used = counts > 0
    return (
        stats.mean_interval(having[used] / counts[used], sizes=counts[used]) if used.any() else None
    )


def describe_stage(
    name: str, sources: list[str], by_seed: Sequence[Tally], threshold: float
) -> Stage:
    whole = t.joined(list(by_seed))
    usage = measure(whole, threshold)
    totals = [
        (p.figures[p.marker == len(p.names) - 1, t.COUNT].sum(), p.tokens.sum()) for p in by_seed
    ]
    return Stage(
        name=name,
        sources=sources,
        texts=usage.texts,
        problems=usage.problems,
        tokens=usage.tokens or 0,
        accuracy=usage.accuracy,
        accuracy_interval=usage.accuracy_interval,
        marker=usage.markers[whole.names[-1]],
        initial_interval=_form_interval(whole, t.INITIAL),
        canonical_interval=_form_interval(whole, t.CANONICAL),
        per_1k_by_seed=[float(1000 * k / n) for k, n in totals] if len(by_seed) > 1 else [],
    )


def rate_ratio(before: Tally, after: Tally) -> tuple[float, Interval]:
    """The interval spans both the exact one and a bootstrap that keeps problems paired."""
    cluster, _ = rates.clusters(np.concatenate([before.problem, after.problem]))
    size = int(cluster.max()) + 1

    def sums(tally: Tally, own: Array) -> Array:  # [clusters, (count, tokens)]
        counts = cluster_sums(tally, own, size)[:, -1]
        return np.stack([counts, np.bincount(own, tally.tokens, size)], 1)

    old, new = (
        sums(before, cluster[: len(before.problem)]),
        sums(after, cluster[len(before.problem) :]),
    )
    low, high = rates.ratio_interval(*(tuple(part.sum(0)) for part in (old, new)))

    def ratio(old: Array, new: Array) -> Array:
        return rates.quotient(new[..., 0] * old[..., 1], old[..., 0] * new[..., 1])

    spread = rates.percentiles(ratio(rates.resampled(old), rates.resampled(new)), size)
    if spread:
        low, high = min(low, max(spread[0], 0.0)), max(high, spread[1])
    return float(ratio(old.sum(0), new.sum(0))), (low, high)


def _arrival(word: str, stages: Sequence[Stage], threshold: float) -> tuple[str | None, str]:
    verdicts = [stage.marker.verdict for stage in stages]
    if "present" not in verdicts:
        unsure = [stage.name for stage in stages if stage.marker.verdict != "absent"]
        if unsure:
            return None, f"No stage is shown to have {word}; {', '.join(unsure)}: too few tokens."
        return None, f"At every stage {word} stays under {threshold:g} per 1k."
    first = verdicts.index("present")
    name, earlier = stages[first].name, stages[first - 1].name
    if first == 0:
        return name, f"{name} already has {word}."
    if verdicts[first - 1] == "absent":
        return name, f"{word} arrived between {earlier} and {name}."
    return (
        name,
        f"{word} is first shown at {name}, but {earlier} has too few tokens to rule it out.",
    )


def find_change(
    word: str,
    stages: Sequence[Stage],
    tallies: Mapping[str, Tally],
    start: str,
    is_rl: bool,
    threshold: float,
) -> Finding:
    base, final = next(stage for stage in stages if stage.name == start), stages[-1]
    ratio, (low, high) = rate_ratio(tallies[base.name], tallies[final.name])
    old, new = base.marker, final.marker
    assert old.interval
    assert new.interval
    crossed = (old.per_1k or 0) < threshold <= (new.per_1k or 0)
    verdict: Verdict = (
        "multiplied" if low > 1 else "reduced" if high < 1 else "no detectable change"
    )
    if crossed and new.interval[0] > old.interval[1]:
        verdict = "coined"
    arrived, arrival = _arrival(word, stages, threshold)
    did = "made no detectable change to" if verdict == "no detectable change" else verdict
    span = f"{low:.3g} to {high:.3g}" if math.isfinite(high) else f"{low:.3g} or more"
    times = f", {ratio:.3g} times" if math.isfinite(ratio) else ""
    figures = f"{old.per_1k:.3g} to {new.per_1k:.3g} per 1k{times}"
    if old.count or new.count:
        figures += f" (95% interval of the ratio: {span})"
    agent = "RL" if is_rl else "training"
    return Finding(
        stages=list(stages),
        arrived=arrived,
        verdict=verdict,
        ratio=ratio if math.isfinite(ratio) else None,
        ratio_interval=(low, high if math.isfinite(high) else None),
        message=f"{arrival} From {base.name} to {final.name}, {agent} {did} it: {figures}.",
    )
