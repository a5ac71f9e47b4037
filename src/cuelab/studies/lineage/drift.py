"""Measure whether a marker comes to be used in other contexts than before.

One model, the encoder, reads every stage's responses, and its hidden state at each occurrence
stands for that occurrence's context. The states of all stages are clustered together by k-means. A
stage's drift is the Jensen-Shannon divergence between its shares of the clusters and the base's.
"""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cuelab.core import rates
from cuelab.core.stats import Array, Interval
from cuelab.engines.protocol import Inspectable
from cuelab.studies.lineage.contexts import embed
from cuelab.studies.lineage.result import Drift
from cuelab.text.lexicon import Marker
from cuelab.traces.responses import Source

log = logging.getLogger(__name__)

LEAST = 20  # occurrences at a stage
_MOST_CLUSTERS = 8
_PERMUTATIONS = 999
_BOOTSTRAP_DRAWS = 1000
_HALVINGS = 50


def cluster(vectors: Array, seed: int) -> tuple[Array, int]:
    """The k-means labels and their number, for the k from 2 to 8 with the best silhouette."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    distinct = len(np.unique(vectors.round(4), axis=0))
    most = min(_MOST_CLUSTERS, distinct, len(vectors) - 1)
    if most < 2:
        return np.zeros(len(vectors), int), 1
    state = random.Random(seed).getrandbits(32)
    fits = []
    for k in range(2, most + 1):
        fits.append(KMeans(k, n_init=10, random_state=state).fit_predict(vectors))
    best = max(fits, key=lambda labels: silhouette_score(vectors, labels))
    return best, int(best.max()) + 1


@dataclass(frozen=True, slots=True)
class _Clustered:
    """One stage's occurrences, each with its cluster and the response that it is from."""

    labels: Array
    responses: Array
    clusters: int

    def counts(self, which: Array | slice = slice(None)) -> Array:
        return np.bincount(self.labels[which], minlength=self.clusters)

    def shares(self) -> Array:
        return self.counts() / len(self.labels)

    def counts_by_response(self) -> Array:
        """As [responses, clusters]."""
        distinct = dict.fromkeys(self.responses.tolist())
        return np.array([self.counts(self.responses == response) for response in distinct])

    def resampled_counts(self, rng: np.random.Generator) -> Array:
        return rng.multinomial(len(self.labels), self.shares(), size=_BOOTSTRAP_DRAWS)


def _noise_floor(base: _Clustered, rng: np.random.Generator) -> float:
    """The mean divergence between random halves of the base, which is what chance alone gives."""
    between_halves = []
    for _ in range(_HALVINGS):
        first, second = np.array_split(rng.permutation(len(base.labels)), 2)
        between_halves.append(rates.jensen_shannon(base.counts(first), base.counts(second)))
    return float(np.mean(between_halves))


def _bootstrap_interval(
    base: _Clustered, stage: _Clustered, divergence: float, rng: np.random.Generator
) -> Interval:
    draws = rates.jensen_shannon(base.resampled_counts(rng), stage.resampled_counts(rng))
    low, high = np.quantile(draws, [0.025, 0.975])
    # Resampling biases a divergence upwards, so the lower end could lie above the estimate.
    return float(min(low, divergence)), float(high)


def _permutation_test(base: _Clustered, stage: _Clustered, rng: np.random.Generator) -> float:
    """The p-value of the divergence. It permutes whole responses, not single occurrences."""
    of_base = base.counts_by_response()
    pooled = np.concatenate([of_base, stage.counts_by_response()])  # [responses, clusters]
    base_counts = [of_base.sum(axis=0)]  # The observed split comes first.
    for _ in range(_PERMUTATIONS):
        as_base = rng.permutation(len(pooled))[: len(of_base)]
        base_counts.append(pooled[as_base].sum(axis=0))
    splits = np.array(base_counts)
    draws = rates.jensen_shannon(splits, pooled.sum(axis=0) - splits)
    return float((draws >= draws[0] - 1e-12).mean())


def _cluster_stages(
    embedded: Mapping[str, tuple[Array, Array]], seed: int
) -> dict[str, _Clustered]:
    labels, clusters = cluster(np.concatenate([vectors for vectors, _ in embedded.values()]), seed)
    stages = {}
    start = 0
    for name, (vectors, responses) in embedded.items():
        end = start + len(vectors)
        stages[name] = _Clustered(labels=labels[start:end], responses=responses, clusters=clusters)
        start = end
    return stages


def divergences(
    embedded: Mapping[str, tuple[Array, Array]], base: str, seed: int
) -> dict[str, Drift]:
    """Each stage's drift from `base`. `embedded` has what `embed` gave for each stage."""
    rng = np.random.default_rng(seed)
    stages = _cluster_stages(embedded, seed)
    floor = _noise_floor(stages[base], rng)
    drifts = {}
    for name, stage in stages.items():
        divergence = 0.0
        interval = (0.0, 0.0)
        p_value = 1.0
        if name != base:
            divergence = float(rates.jensen_shannon(stages[base].counts(), stage.counts()))
            interval = _bootstrap_interval(stages[base], stage, divergence, rng)
            p_value = _permutation_test(stages[base], stage, rng)
        drifts[name] = Drift(
            occurrences=len(stage.labels),
            divergence=divergence,
            interval=interval,
            floor=floor,
            p_value=p_value,
            shares=stage.shares().tolist(),
        )
    return drifts


def measure_drift(
    encoder: Inspectable,
    stages: Mapping[str, Sequence[Source]],
    base: str,
    markers: tuple[Marker, ...],
    size: int,
    seed: int,
    window: int,
) -> dict[str, Drift]:
    """The drift of each stage that has enough occurrences. It is empty if the base has too few."""
    embedded = {}
    for name in dict.fromkeys([base, *stages]):
        log.info("Encoding the occurrences at %s.", name)
        vectors, responses = embed(encoder, stages[name], markers, size, seed, window)
        if len(responses) >= LEAST:
            embedded[name] = (vectors, responses)
        elif name == base:
            return {}
    drifts = divergences(embedded, base, seed)
    return {name: replace(drift, window=window) for name, drift in drifts.items()}
