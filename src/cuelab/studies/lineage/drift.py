"""Measure whether a marker comes to be used in other contexts than before.

One model, the encoder, reads every stage's responses, and its hidden state at each occurrence
stands for that occurrence's context. The states of all stages are clustered together by k-means. A
stage's drift is the Jensen-Shannon divergence between its shares of the clusters and the base's.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cuelab.core import rates
from cuelab.core.stats import Array, Interval, cumcount
from cuelab.core.types import Problem
from cuelab.engines.protocol import Inspectable
from cuelab.studies.lineage.result import Drift
from cuelab.tasks.templates import render_prompt
from cuelab.text.lexicon import Marker, row_names
from cuelab.text.tokenizer import Tokenizer
from cuelab.traces.responses import Responses, Source, problem_hashes
from cuelab.traces.run_source import RunSource
from cuelab.traces.tally import own_occurrences

log = logging.getLogger(__name__)

LEAST = 20  # occurrences at a stage
_CONTEXT = 6144  # tokens
_MOST_CHARACTERS_PER_TOKEN = 8
_DEPTH = 2 / 3  # of the layer whose hidden states are read
_OVERSAMPLING = 4  # Some candidates turn out to lie beyond the context.
_MOST_CLUSTERS = 8
_PERMUTATIONS = 999
_BOOTSTRAP_DRAWS = 1000
_HALVINGS = 50


@dataclass(frozen=True, slots=True)
class _Encoded:
    """A prompt and the start of its response, as the encoder reads them."""

    ids: list[int]
    prompt_length: int
    spans: Array  # [response tokens, (start, end)], in characters of the response

    def positions_of(self, start: int, end: int) -> Array:
        """The positions of the tokens that overlap these characters of the response."""
        overlaps = (self.spans[:, 0] < end) & (self.spans[:, 1] > start)
        return self.prompt_length + np.flatnonzero(overlaps)


def _numbered_batches(sources: Sequence[Source]) -> Iterator[tuple[Source, int, Responses]]:
    """Each batch, with its source and the number of its first response."""
    first = 0
    for source in sources:
        for batch in source.batches():
            yield source, first, batch
            first += len(batch.texts)


def _candidates(
    sources: Sequence[Source], markers: tuple[Marker, ...], reach: int, rng: np.random.Generator
) -> Array:
    """The occurrences within `reach` characters, as rows of (response, start, end).

    They come in random order, but with one from each problem first, then a second from each, and
    so on. A few responses that repeat the marker then cannot fill the sample.
    """
    pooled_marker = len(row_names(markers)) - 1
    rows = []
    problems = []
    for _, first, batch in _numbered_batches(sources):
        _, found = own_occurrences(batch, markers)
        is_wanted = (found.marker == pooled_marker) & ~found.in_maths & (found.end <= reach)
        found = found.where(is_wanted)
        rows.append(np.stack([first + found.text, found.start, found.end], axis=1))
        problems.append(problem_hashes(batch.problems)[found.text])
    shuffle = rng.permutation(sum(map(len, rows)))
    rank_in_problem = cumcount(np.concatenate(problems)[shuffle])
    return np.concatenate(rows)[shuffle][np.argsort(rank_in_problem, kind="stable")]


def _prompt_ids(source: Source, prompt: str | None, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The prompt as the model saw it where that is known, and otherwise as plain text."""
    if not prompt:
        return tokenizer.encode_prompt("")
    if isinstance(source, RunSource):
        baseline = source.run.manifest.baseline
        if baseline and not baseline.loaded_template.chat:
            return tokenizer.encode_prompt(render_prompt(baseline, Problem(prompt), tokenizer))
    return tokenizer.encode_prompt(f"{prompt}\n\n")


def _encode_responses(
    sources: Sequence[Source], candidates: Array, tokenizer: Tokenizer
) -> dict[int, _Encoded]:
    """Each response that holds a candidate, up to the end of its last one."""
    ends: dict[int, int] = defaultdict(int)
    for response, _, end in candidates.tolist():
        ends[response] = max(ends[response], end)
    encoded = {}
    for source, first, batch in _numbered_batches(sources):
        rows = zip(batch.prompts, batch.texts, strict=True)
        for response, (prompt, text) in enumerate(rows, start=first):
            if response in ends:
                prompt_ids = _prompt_ids(source, prompt, tokenizer)
                ids, spans = tokenizer.encode_spans(text[: ends[response]])
                encoded[response] = _Encoded(
                    ids=[*prompt_ids, *ids], prompt_length=len(prompt_ids), spans=np.array(spans)
                )
    return encoded


def _occurrences_that_fit(
    candidates: Array, encoded: Mapping[int, _Encoded], context: int, size: int
) -> dict[int, list[Array]]:
    """The token positions of the first `size` candidates within the context, by response."""
    occurrences = defaultdict(list)
    chosen = 0
    for response, start, end in candidates.tolist():
        positions = encoded[response].positions_of(start, end)
        if len(positions) and positions[-1] < context:
            occurrences[response].append(positions)
            chosen += 1
            if chosen == size:
                break
    return occurrences


def embed(
    encoder: Inspectable,
    sources: Sequence[Source],
    markers: tuple[Marker, ...],
    size: int,
    seed: int,
) -> tuple[Array, Array]:
    """Unit vectors [N, D] for up to `size` occurrences, and the response that each is from."""
    context = min(_CONTEXT, encoder.info.context)
    reach = _MOST_CHARACTERS_PER_TOKEN * context
    rng = np.random.default_rng(seed)
    candidates = _candidates(sources, markers, reach, rng)[: _OVERSAMPLING * size]
    encoded = _encode_responses(sources, candidates, encoder.tokenizer)

    vectors = []
    responses = []
    for response, occurrences in _occurrences_that_fit(candidates, encoded, context, size).items():
        # Attention is causal, so one forward pass serves all of a response's occurrences.
        last = np.concatenate(occurrences).max()
        states = encoder.hidden_states(encoded[response].ids[: last + 1], _DEPTH)
        for positions in occurrences:
            vectors.append(states[positions].mean(axis=0))
            responses.append(response)
    stacked = np.array(vectors)
    norms = np.linalg.norm(stacked, axis=-1, keepdims=True)
    return stacked / norms.clip(min=1e-12), np.array(responses)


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
) -> dict[str, Drift]:
    """The drift of each stage that has enough occurrences. It is empty if the base has too few."""
    embedded = {}
    for name in dict.fromkeys([base, *stages]):
        log.info("Encoding the occurrences at %s.", name)
        vectors, responses = embed(encoder, stages[name], markers, size, seed)
        if len(responses) >= LEAST:
            embedded[name] = (vectors, responses)
        elif name == base:
            return {}
    return divergences(embedded, base, seed)
