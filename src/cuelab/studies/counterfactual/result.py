"""What a counterfactual reports."""

from dataclasses import dataclass

from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.studies.counterfactual.meaning import Meaning
from cuelab.studies.counterfactual.variants import Kind


@dataclass(frozen=True, slots=True)
class CueScore:
    """One cue's accuracy in one arm."""

    cue: str
    accuracy: float
    interval: Interval
    gain: float | None  # over no cue, on the same model
    gain_interval: Interval | None
    by_seed: list[float]


@dataclass(frozen=True, slots=True)
class Mix:
    """One arm: the models that were trained on the original corpus, or on the edited one."""

    name: str  # original or edited
    models: list[str]  # by seed
    conditions: list[CueScore]  # no cue, the old one and the new one


@dataclass(frozen=True, slots=True)
class Effect:
    """The edited model's accuracy less the original's, under one cue."""

    cue: str
    change: float
    interval: Interval
    tokens_change: float | None = None  # as a share of the original model's tokens
    tokens_change_interval: Interval | None = None


@dataclass(frozen=True)
class Counterfactual(Result):
    """Whether the effect of a cue moved with an edit of the corpus.

    If the `kind` is instruction, every `cue` in it holds an instruction's text.
    """

    task: str
    problems: int
    seeds: int
    arms: list[Mix]
    effects: list[Effect]
    moved: bool  # the new cue helps the edited model, and more than it helps the original
    meaning: Meaning | None
    sample_edits: list[tuple[str, str]]
    message: str
    notes: list[str]
    run: str
    kind: Kind = "cue"
