"""The condition: everything that shapes a rollout apart from the model and the problem.

Cue search, priming and comparing prompts differ only in their conditions. The sampler renders each
prompt from its condition and from nothing else, and a run stores its conditions whole.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

from cuelab.core.identity import Identity, identity_of

Form = Literal["box", "line", "phrase"]


@dataclass(frozen=True, slots=True)
class AnswerExtraction:
    """How a template's responses are read. It changes grades, and no rollout."""

    prefer: Form | None = None  # the form that the prompt asked for; else the latest counts
    lenient: bool = False  # with no stated answer, take the last thing that could be one
    runs_on: bool = True  # the model may go on to a problem of its own


@dataclass(frozen=True, slots=True)
class Example:
    """A worked example."""

    problem: str
    solution: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Template:
    """The text around a problem. With `chat`, that text is the user's turn of a conversation."""

    name: str
    text: str  # holds {problem}
    chat: bool = False
    stop: tuple[str, ...] = ()
    extraction: AnswerExtraction = AnswerExtraction()


@dataclass(frozen=True, kw_only=True)
class Condition:
    """A way to prompt a model. A field that is left out is taken from the run's baseline.

    Attributes:
        name: What results call it. By default, what sets it apart from the baseline.
        template: A built-in template's name, or a file that holds {problem}.
        system: The system message.
        instruction: A line that follows the problem.
        examples: Worked examples: built-in sets or files by name, or `Example`s.
        chat_settings: Variables for the model's chat template, such as `date`.
        thinking: "on" or "off". A run turns it into the chat setting that its model has for this.
        open_thinking: Open the thinking where the chat template leaves that to the model, so that
            a cue goes inside it. That is the default.
        cue: The text that the response is forced to begin with.
        cue_ids: Its tokens, where they are not those that the text would get.
        join: Append the cue's ids to the prompt's, or tokenise the two as one text.
        temperature: In place of the run's.
        top_p: In place of the run's.
        ban: Words that never appear in the response. "markers" stands for the revision markers.
        think_budget: After this many tokens of thinking, it is closed and the model answers.
        think_longer: The end of the thinking is replaced with "Wait", up to this many times.
        chosen_on: Fingerprints of the problems that a search chose it on, which never score it.
        id: Set by the run, which stores rollouts under it.
    """

    name: str = field(default="", compare=False, metadata={"identity": False})
    template: Template | str | None = None
    system: str | None = None
    instruction: str | None = None
    examples: tuple[Example | str, ...] | None = None
    chat_settings: Mapping[str, Any] | None = field(default=None, hash=False)
    thinking: bool | Literal["on", "off"] | None = None
    open_thinking: bool | None = None
    cue: str | None = None
    cue_ids: tuple[int, ...] | None = None
    join: Literal["ids", "text"] | None = None
    temperature: float | None = None
    top_p: float | None = None
    ban: tuple[str, ...] | None = None
    think_budget: int | None = None
    think_longer: int | None = None
    chosen_on: tuple[str, ...] = field(
        default=(), compare=False, repr=False, metadata={"identity": False}
    )
    id: str = field(default="", compare=False, repr=False, metadata={"identity": False})

    def __post_init__(self) -> None:
        for name in ("examples", "ban"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, (getattr(self, name),))
        for name in ("examples", "cue_ids", "ban", "chosen_on"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))

    def over(self, baseline: "Condition") -> "Condition":
        """With the baseline's value in each field that is left out."""
        taken = {
            entry.name: getattr(baseline, entry.name)
            for entry in fields(self)
            if getattr(self, entry.name) is None
        }
        if self.cue is not None:
            taken.pop("cue_ids", None)
        if self.chat_settings and baseline.chat_settings:
            taken["chat_settings"] = {**baseline.chat_settings, **self.chat_settings}
        return replace(self, **taken, id="")

    @property
    def loaded_template(self) -> Template:
        """Of a condition that a run has completed."""
        assert isinstance(self.template, Template)
        return self.template

    @property
    def loaded_examples(self) -> tuple[Example, ...]:
        return tuple(example for example in self.examples or () if isinstance(example, Example))

    @cached_property
    def identity(self) -> Identity:
        """Of a completed condition. An empty field counts as one that is left out."""
        template = self.loaded_template
        found = identity_of(
            self,
            template={"text": template.text, "chat": template.chat},
            stop=template.stop,
            join=self.join or "ids",
            open_thinking=self.open_thinking or None,
            think_longer=self.think_longer or None,
        )
        values = {k: v for k, v in found.values.items() if v not in (None, "", [], {})}
        return Identity(values, {"join": "ids", "stop": [], "examples": []})

    @cached_property
    def prompt_digest(self) -> str:
        """Equal for conditions that differ only in their cue."""
        return self.without_cue().identity.digest

    @property
    def controls_thinking(self) -> bool:
        return self.think_budget is not None or bool(self.think_longer)

    @property
    def has_controls(self) -> bool:
        return bool(self.ban) or self.controls_thinking

    def without_controls(self) -> "Condition":
        return replace(self, name="", ban=None, think_budget=None, think_longer=None, id="")

    def without_cue(self) -> "Condition":
        return replace(self, name="", cue="", cue_ids=(), id="")
