"""What a comparison reports."""

from dataclasses import dataclass

from cuelab.core.stats import Interval
from cuelab.core.types import Result


@dataclass(frozen=True, slots=True)
class OpeningChange:
    """Its probability, averaged over problems."""

    opening: str
    token_ids: list[int]
    base: float
    tuned: float
    change: float
    interval: Interval


@dataclass(frozen=True, slots=True)
class Position:
    """Divergences in nats between next-token predictions, on the tuned model's responses."""

    position: int
    responses: int  # that reach it
    kl: float  # KL(base || tuned)
    interval: Interval | None
    reverse_kl: float


@dataclass(frozen=True, slots=True)
class TokenView:
    """One token of a response, with both models' predictions for its place."""

    token: str
    kl: float
    base: list[tuple[str, float]]  # the likeliest tokens in its place, and their probabilities
    tuned: list[tuple[str, float]]


@dataclass(frozen=True, slots=True)
class ExampleResponse:
    """One response, with both models' likeliest tokens at each position."""

    problem: str
    tokens: list[TokenView]


@dataclass(frozen=True, slots=True)
class Arm:
    """One model after one kind of opening."""

    accuracy: float | None
    interval: Interval | None
    gain: float | None  # over the base model alone
    gain_interval: Interval | None
    capped: float
    tokens_change: float | None = None  # as a share of the base model's tokens
    tokens_change_interval: Interval | None = None


@dataclass(frozen=True, slots=True)
class Recovery:
    """`share` of the tuned model's gain that the cue gets; None unless that gain is established."""

    k: int  # of pass@k
    base: float
    cued: float
    tuned: float
    share: float | None
    interval: Interval | None


@dataclass(frozen=True, slots=True)
class UpdateMode:
    """One singular direction of a weight update, as it acts where the model chooses its opening.

    Each token has its logit along that direction, in standard deviations over the vocabulary.
    """

    share: float  # of the update's squared Frobenius norm
    raises: list[tuple[str, float]]
    lowers: list[tuple[str, float]]


@dataclass(frozen=True, slots=True)
class ReadOut:
    """The update to the output projection of the last layer's MLP, read through the unembedding."""

    weight: str  # the module's name
    modes: list[UpdateMode]  # the largest first


@dataclass(frozen=True)
class Comparison(Result):
    """What differs between a base model and its tuned version."""

    base: str
    tuned: str
    task: str
    problems: int
    openings: list[OpeningChange]  # the largest gain first
    kl_by_position: list[Position]
    opening_share: float | None  # of the summed divergence, in the opening's positions
    opening_share_interval: Interval | None
    examples: list[ExampleResponse]
    swap: dict[str, Arm]  # base, tuned, base_after_tuned, tuned_after_base, and base_after_cue
    opening_tokens: int
    cue: str | None
    recovered: list[Recovery]
    message: str
    notes: list[str]
    generated_tokens: int
    run: str
    update: ReadOut | None = None
