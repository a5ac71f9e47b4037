"""A tally's rates, verdicts and forms."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.stats import Array, Interval
from cuelab.core.wording import counted
from cuelab.traces import tally as t
from cuelab.traces.tally import Example, Tally

THRESHOLD = 0.05  # per 1,000 tokens
_CARRIED = 0.25  # of a count, by looping responses

Verdict = Literal["present", "absent", "too few tokens"]


@dataclass(frozen=True, slots=True)
class MarkerUse:
    """Rates are per 1,000 tokens, and None where tokens are not known."""

    count: int
    per_1k: float | None
    interval: Interval | None  # the wider of the next two
    poisson_interval: Interval | None
    problem_interval: Interval | None
    verdict: Verdict | None
    tokens_needed: int | None  # in all, to reach a verdict if the rate holds
    initial: float | None  # the share that opens its sentence
    canonical: float | None  # the share that is capitalised and followed by a comma
    initial_count: int
    canonical_count: int
    chains: int
    chains_per_1k: float | None  # occurrences
    sentence_words: float | None  # in the sentences that it opens
    in_maths: int  # not counted
    looping_responses: int
    looping_share: float  # of the count
    carried_by_loops: bool
    per_1k_without_loops: float | None
    examples: list[Example]


@dataclass(frozen=True)
class Usage:
    texts: int
    problems: int
    tokens: int | None
    accuracy: float | None
    accuracy_interval: Interval | None
    markers: dict[str, MarkerUse]


def cluster_sums(tally: Tally, cluster: Array, size: int, figure: int = t.COUNT) -> Array:
    """[clusters, markers]."""
    width = len(tally.names)
    cells = cluster[tally.response] * width + tally.marker
    return np.bincount(cells, tally.figures[:, figure], size * width).reshape(size, width)


def _accuracy(tally: Tally, cluster: Array) -> tuple[float | None, Interval | None]:
    graded = tally.correct >= 0
    if not graded.any():
        return None, None
    sizes, right = np.bincount(cluster[graded]), np.bincount(cluster[graded], tally.correct[graded])
    shares, sizes = right[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0]
    return float(right.sum() / sizes.sum()), stats.mean_interval(shares, sizes=sizes)


def _share(part: float, whole: float, scale: int = 1) -> float | None:
    return float(scale * part / whole) if whole else None


def _verdict(
    count: int, tokens: int, spread: Interval | None, wider: Interval, threshold: float
) -> tuple[Verdict, int | None]:
    if wider[0] >= threshold or wider[1] < threshold:
        return "present" if wider[0] >= threshold else "absent", None
    rate, needed = 1000 * count / tokens, rates.tokens_needed(count, tokens, threshold)
    if needed and wider is spread:  # whose reach shrinks with the root of the number of problems
        reach = wider[rate < threshold] - rate
        needed = max(needed, math.ceil(tokens * (reach / (threshold - rate)) ** 2))
    return "too few tokens", needed


def measure(tally: Tally, threshold: float = THRESHOLD, *, examples: bool = True) -> Usage:
    cluster, problems = rates.clusters(tally.problem)
    size = int(cluster.max()) + 1
    tokens = int(tally.tokens.sum(dtype=np.int64)) if tally.tokens.min() >= 0 else 0
    counts = rates.resampled(cluster_sums(tally, cluster, size))
    draws = rates.quotient(1000 * counts.T, rates.resampled(np.bincount(cluster, tally.tokens)))

    def use(marker: int) -> MarkerUse:
        mine = tally.marker == marker
        figures = tally.figures[mine]
        total, loops = figures.sum(0, np.int64).tolist(), figures[:, t.LOOPING] > 0
        count, looped = total[t.COUNT], int(figures[loops, t.COUNT].sum())
        poisson = over_problems = wider = verdict = needed = None
        if tokens:
            wider = poisson = rates.poisson_interval(count, tokens)
            over_problems = rates.percentiles(np.nan_to_num(draws[marker]), size)
            if over_problems and np.ptp(over_problems) > np.ptp(poisson):
                wider = over_problems
            verdict, needed = _verdict(count, tokens, over_problems, wider, threshold)
        calm = tokens and tokens - int(tally.tokens[tally.response[mine][loops]].sum())
        return MarkerUse(
            count=count,
            per_1k=_share(count, tokens, 1000),
            interval=wider,
            poisson_interval=poisson,
            problem_interval=over_problems,
            verdict=verdict,
            tokens_needed=needed,
            initial=_share(total[t.INITIAL], count),
            canonical=_share(total[t.CANONICAL], count),
            initial_count=total[t.INITIAL],
            canonical_count=total[t.CANONICAL],
            chains=total[t.CHAINS],
            chains_per_1k=_share(total[t.CHAINS], count, 1000),
            sentence_words=_share(total[t.INITIAL_WORDS], total[t.INITIAL]),
            in_maths=total[t.IN_MATHS],
            looping_responses=total[t.LOOPING],
            looping_share=_share(looped, count) or 0.0,
            carried_by_loops=looped > _CARRIED * count,
            per_1k_without_loops=_share(count - looped, calm, 1000),
            examples=tally.examples[tally.names[marker]] if examples else [],
        )

    markers = {name: use(index) for index, name in enumerate(tally.names)}
    accuracy, interval = _accuracy(tally, cluster)
    return Usage(len(tally.problem), problems, tokens or None, accuracy, interval, markers)


def cautions(name: str, use: MarkerUse) -> list[str]:
    found = []
    if use.carried_by_loops:
        without = use.per_1k_without_loops
        found.append(
            f"{use.looping_share:.0%} of the count of {name!r} is in "
            f"{counted(use.looping_responses, 'looping response')}."
            + ("" if without is None else f" Without loops the rate is {without:.3g}.")
        )
    if use.in_maths > use.count / 20:
        found.append(
            f"{use.in_maths:,} more of {name!r} stand inside maths or between two dollar signs, "
            "and are not counted."
        )
    return found
