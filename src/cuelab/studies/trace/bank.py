"""The bank: hidden states of excerpts from a corpus, stored so that every cue can use them.

A corpus has one folder, which is named after its files' versions and the fields that are read. It
holds the sample of excerpts, which serves every model; each model's states of those excerpts; and
what was counted for each cue. So a new cue costs one pass over the text and no work for the model,
and a new model costs no pass.
"""

import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import msgspec
import numpy as np

from cuelab.core.errors import CuelabError, require_between, require_count
from cuelab.core.hashing import digest
from cuelab.core.settings import Settings, setting
from cuelab.core.stats import Array
from cuelab.core.wording import counted
from cuelab.corpus.excerpts import Excerpt
from cuelab.corpus.output import read_json, write_json
from cuelab.corpus.shards import Shard
from cuelab.corpus.survey import Survey, SurveyJob, Workers, survey_corpus
from cuelab.engines.protocol import BatchesStates, Ids
from cuelab.io.files import PathLike, file_errors
from cuelab.io.stores import Place, create_file, locate
from cuelab.runs.run import folder_name
from cuelab.studies.trace.windows import WINDOW, window_states, windows

log = logging.getLogger(__name__)

_VERSION = 1  # Raise it when equal settings stop giving equal excerpts, counts or states.
_CONTEXT = 64  # tokens that the model reads before an excerpt
_WINDOWS = 4  # in an excerpt
_CPU_SIZE = 2000  # documents
_GPU_SIZE = 12_000
_LOG_EVERY = 60  # seconds


@dataclass(frozen=True, kw_only=True)
class BankSettings(Settings):
    """The bank of hidden states."""

    bank: PathLike = setting("runs/banks", "The folder in which banks are kept.", identity=False)
    bank_size: int | None = setting(
        None, "Documents in the bank, shared equally among the sources (2,000 on a CPU, or 12,000)."
    )
    depth: float = setting(0.75, "The share of the layers after which hidden states are read.")
    neighbours: int = setting(10, "Nearest states in the bank to count for each one of a response.")

    def __post_init__(self) -> None:
        require_count("--bank-size", self.bank_size, least=2, most=10**6)
        require_between("--depth", self.depth, 0, 1, above=True)
        require_count("--neighbours", self.neighbours, most=1000)

    def size_for(self, engine: BatchesStates) -> int:
        if self.bank_size:
            return self.bank_size
        if engine.info.accelerated:
            return _GPU_SIZE
        return _CPU_SIZE


@dataclass(frozen=True, kw_only=True)
class Bank:
    """N states, each of one window in one of the `excerpts`."""

    excerpts: list[Excerpt]
    states: Array  # [N, H]
    owners: Array  # [N]: the index of each state's excerpt
    spans: Array  # [N, 2]: its characters in that excerpt's `before` and `text`, joined
    encoded_tokens: int = 0  # in this call


@dataclass(frozen=True, kw_only=True)
class _Encoded:
    """An excerpt as the model reads it. `spans` are the characters of its windows."""

    owner: int
    context: Ids
    tokens: Ids
    spans: list[tuple[int, int]]


def _encode(engine: BatchesStates, excerpt: Excerpt, owner: int) -> _Encoded | None:
    """None if the excerpt has no token to read."""
    ids, offsets = engine.tokenizer.encode_spans(excerpt.before + excerpt.text)
    start_token = engine.tokenizer.encode_prompt("")
    first = sum(end <= len(excerpt.before) for _, end in offsets)
    if not start_token:
        # The state at position 0 is an attention sink, and is much the same for every text.
        first = max(first, 1)
    context = [*start_token, *ids[max(first - _CONTEXT, 0) : first]]
    room = engine.info.context - len(context)
    tokens = ids[first : first + min(_WINDOWS * WINDOW, room)]
    if not tokens:
        return None
    spans = []
    for window in windows(len(tokens)):
        spans.append((offsets[first + window.start][0], offsets[first + window.stop - 1][1]))
    return _Encoded(owner=owner, context=context, tokens=tokens, spans=spans)


def build_bank(engine: BatchesStates, excerpts: list[Excerpt], depth: float) -> Bank:
    log.info("Building the bank, from %s.", counted(len(excerpts), "document"))
    encoded = []
    for owner, excerpt in enumerate(excerpts):
        if entry := _encode(engine, excerpt, owner):
            encoded.append(entry)
    if not encoded:
        raise CuelabError("The corpus has no document of more than one token.")

    states: dict[int, Array] = {}
    logged = time.monotonic()
    pairs = ((entry.context, entry.tokens) for entry in encoded)
    for index, pooled in window_states(engine, pairs, depth):
        states[index] = pooled.astype(np.float16)
        if time.monotonic() - logged > _LOG_EVERY:
            logged = time.monotonic()
            log.info("The bank has %d of its %d documents.", len(states), len(encoded))

    owners = []
    spans = []
    for entry in encoded:
        owners += [entry.owner] * len(entry.spans)
        spans += entry.spans
    return Bank(
        excerpts=excerpts,
        states=np.concatenate([states[index] for index in range(len(encoded))]),
        owners=np.array(owners),
        spans=np.array(spans),
        encoded_tokens=sum(len(entry.context) + len(entry.tokens) for entry in encoded),
    )


class BankFolder:
    """All that is stored of one corpus. Each file's name holds all that it depends on."""

    def __init__(
        self,
        root: PathLike,
        corpus: PathLike,
        shards: Sequence[Shard],
        *,
        fields: Sequence[str],
        by: str | None,
        size: int,
        seed: int,
    ) -> None:
        place = locate(corpus)
        versions = [(shard.name, shard.version) for shard in shards]
        name = f"{folder_name([place.name])}-{digest(_VERSION, str(place), versions, fields, by)}"
        if not locate(root).is_local:
            raise CuelabError(f"--bank must be a folder on a disk, not {root}.")
        self.path = Path(root).expanduser() / name
        self._place = locate(self.path)
        self._shards = shards
        self._sample_name = f"{size}-seed{seed}"
        self._sample = self._place / f"sample-{self._sample_name}.json"
        self._job = SurveyJob(
            fields=fields,
            by=by,
            opening=None,
            sample_size=size,
            seed=seed,
            corpus_bytes=sum(shard.size for shard in shards),
            folder=self._place,
        )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Traces of several cues may start together, and only one should build the bank."""
        lock = filelock.FileLock(self.path / ".lock")
        with file_errors("write", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                log.info("Waiting for another process that is writing to %s.", self.path)
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _run_survey(self, opening: str | None, workers: Workers, counts: Place) -> None:
        """The sample is drawn in the same pass, unless it is stored already."""
        receipts = self._place / f"receipts-{digest(opening)}-{self._sample_name}"
        job = replace(self._job, opening=opening, folder=receipts)
        has_sample = self._sample.exists()
        if has_sample:
            job = replace(job, sample_size=0)
        log.info("Reading the corpus's %s.", counted(len(self._shards), "file"))
        survey = survey_corpus(job, self._shards, workers)

        sample = []
        for name in sorted(survey.sources):
            sample += survey.sources[name].sample
            survey.sources[name].sample = []
        if not has_sample:
            write_json(self._sample, msgspec.to_builtins(sample))
        write_json(counts, msgspec.to_builtins(survey))
        shutil.rmtree(receipts.path)

    def survey(self, opening: str | None, workers: Workers) -> Survey:
        """Where these words open the corpus's texts. It is read only if that is not stored."""
        counts = self._place / f"counts-{digest(opening)}.json"
        with self._locked():
            if not (counts.exists() and self._sample.exists()):
                self._run_survey(opening, workers, counts)
        return msgspec.convert(read_json(counts), Survey)

    def bank(self, engine: BatchesStates, depth: float) -> Bank:
        """This model's states of the sample that `survey` has drawn."""
        excerpts = msgspec.convert(read_json(self._sample), list[Excerpt])
        model = digest(engine.info.identity.digest, float(depth))
        place = self._place / f"states-{self._sample_name}-{model}.npz"
        with self._locked():
            if not place.exists():
                bank = build_bank(engine, excerpts, depth)
                with create_file(place) as file:
                    np.savez(file, states=bank.states, owners=bank.owners, spans=bank.spans)
                return bank
        log.info("Using the bank in %s.", self.path)
        with np.load(place.path) as stored:
            return Bank(
                excerpts=excerpts,
                states=stored["states"],
                owners=stored["owners"],
                spans=stored["spans"],
            )
