"""The settings of a search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.core.settings import Settings, setting
from cuelab.evaluation.settings import RunOptions

Selection = Literal["all", "accuracy", "agreement", "entropy"]
Goal = Literal["accuracy", "shorter"]

PARTS = ("template", "instruction", "examples", "cue")  # in the order of the stages
CONTROLS = "controls"  # bans and thinking budgets
SCREENED = 30  # problems, as published
NOMINATING = 100
CONFIRMING = 480  # rollouts


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The search."""

    goal: Goal = setting(
        "accuracy", "accuracy looks for the largest gain, and shorter for the fewest tokens."
    )
    max_loss: float = setting(
        0.05, "With --goal shorter, the most accuracy that may be lost. 0.05 is five points."
    )
    vary: str | Sequence[str] = setting(
        (),
        "Which part of the prompt to search: cue, instruction, examples, template, or all for the "
        "best whole prompt. Repeatable. The default is cue. With --goal shorter it is cue, "
        "instruction and controls, which are bans and thinking budgets.",
    )
    budget: int | None = setting(
        None,
        "The most rollouts to spend on choosing. By default it is about 1,000 for the cues, and "
        "less when one is clearly best. The confirmation comes on top.",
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
    nominees: int = setting(20, "How many of the model's own likeliest openings to try as cues.")
    known: bool = setting(
        True, "Also try cuelab's built-in cues and instructions. --no-known leaves them out."
    )
    problems: int | None = setting(
        None,
        "The most problems that may be used to choose the winner. The default is 400, or 30 with "
        "--exhaustive.",
    )
    rollouts: int = setting(16, "The most rollouts of one candidate on one problem.")
    confirm_size: int | None = setting(
        None,
        "How many rollouts test the winner on unseen problems (480; with --goal shorter, 960). "
        "The baseline gets as many.",
    )
    min_gain: float = setting(
        0.1,
        "The smallest gain that you care about; 0.1 is ten points. If the gain is shown to be "
        "smaller, and may be zero, the verdict is no_gain.",
    )

    def __post_init__(self) -> None:
        asked = [part.strip().lower() for text in listed(self.vary) for part in text.split(",")]
        for part in asked:
            require_choice("--vary", part, (*PARTS, CONTROLS, "all"))
        parts = tuple(part for part in PARTS if part in asked or "all" in asked)
        require_choice("--goal", self.goal, ("accuracy", "shorter"))
        if not self.is_for_shorter and CONTROLS in asked:
            raise CuelabError("--vary controls is for --goal shorter. Give a --ban of your own.")
        if self.is_for_shorter and not asked:
            parts = ("instruction", "cue", CONTROLS)
        elif self.is_for_shorter and {"all", CONTROLS} & set(asked):
            parts = (*parts, CONTROLS)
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
        require_between("--max-loss", self.max_loss, 0, 1, above=True)
        if self.is_for_shorter and (self.exhaustive or self.select not in ("all", "accuracy")):
            raise CuelabError("--goal shorter chooses by labels: drop --select and --exhaustive.")
        if self.exhaustive and self.budget:
            raise CuelabError(
                "--exhaustive gives every candidate every rollout, so it has no --budget."
            )

    @property
    def is_for_shorter(self) -> bool:
        return self.goal == "shorter"

    @property
    def is_published(self) -> bool:
        """Whether the candidates are nominated as in the cue paper."""
        return self.exhaustive or self.select == "entropy"

    @property
    def confirming(self) -> int:
        """The rollouts of each prompt in the confirmation. A small search has a small one."""
        usual = min(CONFIRMING, (self.problems or SCREENED) * self.rollouts)
        if self.is_for_shorter:  # to rule out a small loss takes more than to show a large gain
            usual *= 2
        return self.confirm_size or usual


class SearchOptions(RunOptions, total=False):
    """With the fields of `SearchSettings`."""

    goal: Goal
    max_loss: float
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
