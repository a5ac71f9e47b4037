"""The options of everything that samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from cuelab.core.arguments import listed
from cuelab.core.errors import require_choice, require_count
from cuelab.core.types import Sampling
from cuelab.tasks.templates import Template, load_template


@dataclass(frozen=True, kw_only=True)
class Options:
    template: str | None = None
    """rlzero (the default), boxed, qa, few-shot, chat, code, or a file that holds {problem}."""
    example: Sequence[str] = ()
    """Worked examples to show first: math, choice, countdown, or a file. Repeatable."""
    system: str | None = None
    """The system message, with --template chat."""
    join: Literal["ids", "text"] | None = None
    """Append the cue's ids to the prompt's (the default), or tokenise the two as one text."""
    answers: Literal["stated", "lenient"] | None = None
    """Count only stated answers, or fall back on the last number. The template sets the default."""
    max_tokens: int | None = None
    """Most tokens in a rollout. The default suits the machine."""
    temperature: float = 0.6
    """0 is greedy."""
    top_p: float = 0.95
    """Sample from the likeliest tokens that make up this much probability."""
    seed: int = 0
    """Sets every random choice."""
    ignore_eos: bool = False
    """Run every rollout to --max-tokens."""
    out: Path | None = None
    """The run's folder. The default is under ./runs, named after the settings."""

    def __post_init__(self) -> None:
        require_count("--max-tokens", self.max_tokens)
        require_count("--seed", self.seed, 0, 2**63)
        require_choice("--join", self.join or "ids", ("ids", "text"))
        require_choice("--answers", self.answers or "stated", ("stated", "lenient"))
        self.sampling()

    def sampling(self, stop: tuple[str, ...] = ()) -> Sampling:
        return Sampling(float(self.temperature), float(self.top_p), stop, self.ignore_eos)

    def load_template(self, kind: str, inherited: Template | None = None) -> Template:
        examples = listed(self.example)
        if inherited and self.template is None:
            asked = load_template("chat" if inherited.chat else "qa", kind, examples, self.system)
            system, shown = asked.system or inherited.system, asked.examples or inherited.examples
            template = replace(inherited, system=system, examples=shown)
        else:
            name = str(self.template or ("code" if kind == "code" else "rlzero"))
            template = load_template(name, kind, examples, self.system)
        if self.answers:
            reading = replace(template.reading, lenient=self.answers == "lenient")
            template = replace(template, reading=reading)
        return template
