"""What a trace reports."""

from dataclasses import dataclass

from cuelab.core.stats import Interval
from cuelab.core.types import Result


@dataclass(frozen=True, slots=True, kw_only=True)
class Quotation:
    """A `passage` of the corpus, with the text just `before` and `after` it."""

    source: str
    file: str
    line: int  # in Parquet, the row
    before: str
    passage: str
    after: str


@dataclass(frozen=True, slots=True, kw_only=True)
class OpeningCount:
    """How many texts of one kind open with the cue's words, out of the `total` of that kind."""

    count: int
    total: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Uses:
    """Where the cue's words open texts in one source, and what follows them.

    Attributes:
        typical: They open texts here at least twice as often as in the rest of the corpus, and the
            exact interval of that ratio lies above 1.
        reasoning: The share of these uses that reasoning follows, by the rule of `corpus count`.
        continuations: The commonest next three words, each with its count.
    """

    documents: OpeningCount
    paragraphs: OpeningCount
    traces: OpeningCount
    typical: bool
    reasoning: float | None
    continuations: list[tuple[str, int]]
    examples: list[Quotation]

    @property
    def count(self) -> int:
        return self.documents.count + self.paragraphs.count + self.traces.count


@dataclass(frozen=True, slots=True, kw_only=True)
class TracedSource:
    """One source's share of the nearest neighbours of the responses' hidden states.

    Attributes:
        shift: Its `share` after the cue, less its `baseline_share` with no cue.
        control_shift: Its `share`, less its `control_share`, which is the mean over the controls.
        established: The shift is at least 0.03, and lies above 0 against no cue and against the
            controls, by intervals that are corrected for the number of sources.
        documents: In the whole corpus.
        states: In the bank.
    """

    name: str
    shift: float
    interval: Interval
    share: float
    baseline_share: float
    control_share: float
    control_shift: float
    control_interval: Interval
    established: bool
    documents: int
    states: int
    uses: Uses


@dataclass(frozen=True, slots=True, kw_only=True)
class WindowShift:
    """The shift toward one source, in the window of the responses that ends after `tokens`."""

    tokens: int
    problems: int  # on which a cued response reaches this window
    shift: float
    interval: Interval


@dataclass(frozen=True, slots=True, kw_only=True)
class NearDocument(Quotation):
    """A document that the cue moves responses toward, with its passage that matches best.

    Attributes:
        response: The part of a cued response that is nearest to the passage.
        similarity: The cosine between the two.
        share: Of all the nearest neighbours after the cue, those that lie in this document.
        baseline_share: The same with no cue.
    """

    response: str
    similarity: float
    share: float
    baseline_share: float


@dataclass(frozen=True, kw_only=True)
class Trace(Result):
    """Which source in a corpus a cue leads back to.

    Attributes:
        opening: The cue's words, as they were looked for in the corpus.
        source: The source that is named. Its shift is established, and the words are typical of it.
        sources: All of them, the largest shift first.
        duration: The shift along the responses, toward `duration_source`. That is the source which
            is named, or else the first.
        lasts: The tokens from the start for which that shift's interval stays above 0.
        command: The `cuelab counterfactual` command that would test the link.
        encoded_tokens: Of the corpus, in this call. It is 0 if a stored bank was used.
    """

    model: str
    corpus: str
    task: str
    cue: str
    opening: str | None
    controls: list[str]
    problems: int
    rollouts: int
    source: str | None
    sources: list[TracedSource]
    duration_source: str
    duration: list[WindowShift]
    lasts: int
    documents: list[NearDocument]
    command: str | None
    message: str
    notes: list[str]
    bank: str
    encoded_tokens: int
    generated_tokens: int
    run: str
