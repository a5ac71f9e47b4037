"""The settings of everything that samples: the baseline prompt, the sampling, and the folder."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from cuelab.core.arguments import listed
from cuelab.core.conditions import Condition
from cuelab.core.errors import require_choice, require_count
from cuelab.core.settings import Option, Settings, setting
from cuelab.core.types import Sampling
from cuelab.engines.load import EngineOptions
from cuelab.io.files import PathLike

PROMPT_FIELDS = ("template", "example", "system", "thinking", "chat_settings", "join")


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Prompt and sampling."""

    template: PathLike | None = setting(
        None,
        "The text around each problem: chat, qa, few-shot, rlzero, boxed, code, or a file that "
        "holds {problem}. An instruct model gets chat by default, and a base model one that suits "
        "the kind of answer.",
    )
    example: str | Sequence[str] = setting(
        (),
        "Worked examples to show before the problem: the built-in math, choice or countdown, or a "
        "file with a solution column. Repeatable.",
    )
    system: str | None = setting(None, "The system message.")
    thinking: Literal["on", "off"] | None = setting(
        None, "Whether a model thinks, if its chat template has a switch for that."
    )
    chat_settings: Mapping[str, Any] | None = setting(
        None,
        "NAME=VALUE for the chat template, such as reasoning_effort=low. Repeatable.",
        option=Option("--chat-setting", pairs=True),
    )
    join: Literal["ids", "text"] | None = setting(
        None,
        "How a cue joins the prompt. ids (the default) appends its token ids to the prompt's, and "
        "text tokenises the two together.",
    )
    answers: Literal["stated", "lenient"] | None = setting(
        None,
        'stated counts only an answer that is marked as one, such as by a box or "the answer is". '
        "lenient otherwise takes the last thing that could be one. The template sets the default.",
        identity=False,
    )
    include_seen: bool = setting(
        False,
        "Also score the problems that trained the model or chose the prompt. This overestimates "
        "accuracy.",
        identity=False,
    )
    max_tokens: int | None = setting(
        None,
        "The length limit of a response, in tokens. The default is 1,024 on a CPU, and far more "
        "on a GPU.",
    )
    temperature: float = setting(0.6, "The sampling temperature. 0 is greedy.")
    top_p: float = setting(
        0.95, "Sample from the likeliest tokens that make up this much probability."
    )
    seed: int = setting(0, "The seed of every random choice.")
    ignore_eos: bool = setting(
        False, "Ignore the model's end-of-text token, so that every rollout runs to --max-tokens."
    )
    out: PathLike | None = setting(
        None,
        "The run's folder. The default is under ./runs, named after the settings.",
        identity=False,
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "example", tuple(map(os.fspath, listed(self.example))))
        require_count("--max-tokens", self.max_tokens)
        require_count("--seed", self.seed, 0, 2**63)
        require_choice("--join", self.join or "ids", ("ids", "text"))
        require_choice("--answers", self.answers or "stated", ("stated", "lenient"))
        Sampling(self.temperature, self.top_p)  # which checks them
        object.__setattr__(self, "temperature", float(self.temperature))
        object.__setattr__(self, "top_p", float(self.top_p))

    @property
    def prompt(self) -> Condition:
        """What the user asked of the baseline."""
        return Condition(
            template=None if self.template is None else os.fspath(self.template),
            examples=tuple(self.example) or None,
            system=self.system,
            thinking=self.thinking,
            chat_settings=self.chat_settings or None,
            join=self.join,
        )

    def without_prompt(self) -> Self:
        """For an inner run, whose whole baseline is given to it."""
        defaults = {entry.name: entry.default for entry in fields(RunSettings)}
        return replace(self, **{name: defaults[name] for name in PROMPT_FIELDS})  # type: ignore[arg-type]


class RunOptions(EngineOptions, total=False):
    """The fields of `RunSettings` and `EngineSettings`, as keyword arguments."""

    template: PathLike | None
    example: str | Sequence[str]
    system: str | None
    thinking: Literal["on", "off"] | None
    chat_settings: Mapping[str, Any] | None
    join: Literal["ids", "text"] | None
    answers: Literal["stated", "lenient"] | None
    include_seen: bool
    max_tokens: int | None
    temperature: float
    top_p: float
    seed: int
    ignore_eos: bool
    out: PathLike | None
