"""What the rest of cuelab asks of a model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cuelab.core.errors import CuelabError
from cuelab.core.identity import Identity, identity_of
from cuelab.core.stats import Array
from cuelab.core.types import Completion, Request, Sampling
from cuelab.text.tokenizer import Tokenizer

Ids = Sequence[int]


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What is known of a model and its engine before any weights load."""

    model: str
    revision: str  # the Hub commit, or a digest of local weights
    context: int  # most tokens in a prompt and its continuation
    end_ids: tuple[int, ...]
    adapter: str | None = None  # a digest of its files
    engine: str = "custom"
    dtype: str = "unknown"
    accelerated: bool = False  # chooses between laptop-sized and published defaults
    queues_ahead: bool = False  # it asks again for requests that ran dry, and has room to spare
    has_files: bool = False  # it was opened from a folder or the Hub, and can be again
    adapter_folder: str | None = None
    model_end_ids: tuple[int, ...] = ()  # those that the model's own configs name
    bans: bool = False  # it applies a request's `ban` exactly
    resumes: bool = True  # it can go on with a paused rollout
    may_charge: bool = False  # it is a remote service, so a job's size is announced first
    notes: tuple[str, ...] = ()  # what a reader of its results should know

    @property
    def identity(self) -> Identity:
        """What tells this model's rollouts from another's."""
        names = ("model", "revision", "adapter", "engine", "dtype", "end_ids")
        return identity_of(**{name: getattr(self, name) for name in names})

    def require_bans(self) -> None:
        if not self.bans:
            raise CuelabError(
                f"The {self.engine} engine cannot mask tokens at each step, which --ban needs. "
                "The embedded engine can, and so can vLLM in this process, without speculative "
                "decoding or logits processors of your own."
            )

    def check(self, request: Request) -> None:
        assert request.thinking is None, "this request must go through `sample_with_controls`"
        if request.ban is not None:
            self.require_bans()
        if not request.prompt or request.max_tokens <= len(request.resumed):
            raise CuelabError("A request needs a prompt, and room for at least one new token.")
        if len(request.prompt) + request.max_tokens > self.context:
            raise CuelabError(
                f"A prompt of {len(request.prompt):,} tokens and {request.max_tokens:,} more do "
                f"not fit in the {self.context:,}-token context of {self.model}."
            )


class NoProbabilities(CuelabError):
    """The engine can sample, but cannot give next-token probabilities."""


class Engine(Protocol):
    """Takes and returns token ids. No setting applies that the caller did not pass."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    def prepare(self) -> None:
        """Load what is slow to load. The methods below do so themselves if need be."""

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        """One completion a request, as each finishes.

        Requests are drawn as room comes free, so there may be millions. Those that share a
        prefix should be neighbours. Closing the iterator abandons what is in progress.
        """

    def next_tokens(self, prompts: Sequence[Ids], k: int) -> list[list[tuple[int, float]]]:
        """Each prompt's k likeliest next tokens and untempered log-probabilities, best first."""

    def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[list[float]]:
        """For each prompt and continuation, the log-probability of every continuation token."""


@runtime_checkable
class Inspectable(Engine, Protocol):
    """What only a model in this process can give."""

    def hidden_states(self, ids: Ids, depth: float) -> Array:
        """[T, D] after this share of the layers, rounded."""

    def distributions(self, prompt: Ids, rest: Ids) -> Iterator[Array]:
        """Log-probabilities [T, V], in pieces, after the prompt and after each token of `rest`."""

    def steered(self, vector: Array, depth: float) -> AbstractContextManager[None]:
        """Meanwhile the vector is added to those hidden states, at every position."""

    def perturbed(self, seed: int, sigma: float) -> AbstractContextManager[None]:
        """Meanwhile every weight has this much normal noise."""


@runtime_checkable
class BatchesStates(Engine, Protocol):
    """A model in this process that gives many sequences' hidden states at the speed of prefill."""

    def batched_states(
        self, pairs: Iterable[tuple[Ids, Ids]], depth: float
    ) -> Iterator[tuple[int, Array]]:
        """For each context and the tokens after it: its index, and those tokens' states [T, D].

        They come as each finishes. A context may be empty, and the tokens after it may not.
        """


def require_inspectable(engine: Engine, purpose: str) -> Inspectable:
    if not isinstance(engine, Inspectable):
        raise CuelabError(f"{purpose} needs the model in this process: use --engine embedded.")
    return engine
