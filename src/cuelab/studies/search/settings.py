"""The settings of a search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.core.settings import Settings, setting
from cuelab.evaluation.settings import RunOptions

Selection = Literal["all", "accuracy", "agreement", "entropy"]

PARTS = ("template", "instruction", "examples", "cue")  # in the order of the stages
SCREENED = 30  # problems, as published
NOMINATING = 100
CONFIRMING = 480  # rollouts


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The search."""

    vary: str | Sequence[str] = setting(
        "cue", "What to search: cue, instruction, examples, template or all. Repeatable."
    )
    budget: int | None = setting(
        None,
        "The most rollouts to spend on choosing. By default it is about 1,000 for the cues, and "
        "less when one is clearly best.",
    )
    thorough: bool = setting(
        False, "Spend about three times as much, to find a small gain among similar candidates."
    )
    select: Selection | None = setting(
        None,
        "What to choose by. The default is all the evidence: any labels, and agreement. entropy is "
        "the published score.",
    )
    exhaustive: bool = setting(
        False, "Run the published procedure, in which every candidate gets every rollout."
    )
    nominees: int = setting(20, "The most openings of the model's own to race.")
    known: bool = setting(True, "Race the built-in cues and instructions too.")
    problems: int | None = setting(
        None, "The most problems to choose on (400; with --exhaustive, 30)."
    )
    rollouts: int = setting(16, "The most rollouts of one candidate on one problem.")
    confirm_size: int | None = setting(
        None, "Rollouts of the winner in the confirmation (480). Each other prompt gets as many."
    )
    min_gain: float = setting(
        0.1, "A smaller gain than this counts as none, in the verdict. 0.1 is ten points."
    )

    def __post_init__(self) -> None:
        asked = [part.strip().lower() for text in listed(self.vary) for part in text.split(",")]
        for part in asked:
            require_choice("--vary", part, (*PARTS, "all"))
        parts = tuple(part for part in PARTS if part in asked or "all" in asked)
        object.__setattr__(self, "vary", parts or ("cue",))
        if self.select is None:
            object.__setattr__(self, "select", "entropy" if self.exhaustive else "all")
        require_choice("--select", str(self.select), ("all", "accuracy", "agreement", "entropy"))
        require_count("--budget", self.budget, 4, 1_000_000)
        require_count("--problems", self.problems, 2)
        require_count("--rollouts", self.rollouts, 2 if self.select == "entropy" else 1, 100_000)
        require_count("--nominees", self.nominees, 0, 1000)
        require_count("--confirm-size", self.confirm_size, 2)
        require_between("--min-gain", self.min_gain, 0, 1, above=True)
        if self.exhaustive and self.budget:
            raise CuelabError(
                "--exhaustive gives every candidate every rollout, so it has no --budget."
            )

    @property
    def is_published(self) -> bool:
        """Whether the candidates are nominated as in the cue paper."""
        return self.exhaustive or self.select == "entropy"

    @property
    def confirming(self) -> int:
        """The rollouts of each prompt in the confirmation. A small search has a small one."""
        return self.confirm_size or min(CONFIRMING, (self.problems or SCREENED) * self.rollouts)


class SearchOptions(RunOptions, total=False):
    """With the fields of `SearchSettings`."""

    vary: str | Sequence[str]
    budget: int | None
    thorough: bool
    select: Selection | None
    exhaustive: bool
    nominees: int
    known: bool
    problems: int | None
    rollouts: int
    confirm_size: int | None
    min_gain: float
