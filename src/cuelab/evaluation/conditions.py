"""What the model sees, as token ids."""

from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache

from cuelab.core.hashing import digest
from cuelab.core.types import Cue, Problem
from cuelab.tasks.templates import Template
from cuelab.text.escapes import pasteable
from cuelab.text.tokenizer import Tokenizer

NO_CUE = Cue("", ())


@dataclass(frozen=True)
class Condition:
    """A template with its worked examples, and the cue that opens the response."""

    template: Template
    cue: Cue

    @cached_property
    def id(self) -> str:
        shown = {k: v for k, v in asdict(self.template).items() if k not in ("name", "reading")}
        return digest(shown, self.cue.token_ids)[:12]


class Prompter:
    """Joins a template's prompt for each problem to a cue, by one rule."""

    def __init__(self, tokenizer: Tokenizer, template: Template, join: str) -> None:
        self.tokenizer, self.template, self.join = tokenizer, template, join
        self._render = lru_cache(256)(lambda text: template.render(Problem(text), tokenizer))
        # A chat template writes whatever start token its model needs.
        self._encode = lru_cache(256)(
            tokenizer.encode if template.chat else tokenizer.encode_prompt
        )

    def condition(self, cue: str | Cue) -> Condition:
        if isinstance(cue, str):
            cue = Cue(cue, self.tokenizer.encode_continuation(cue))
        return Condition(self.template, cue)

    def ids(self, problem: Problem, cue: Cue = NO_CUE) -> tuple[int, ...]:
        prompt = self._render(problem.text)
        if self.join == "text":
            return self._encode(prompt + cue.text)
        return self._encode(prompt) + cue.token_ids

    def opens_thinking(self, problem: Problem) -> bool:
        return self._render(problem.text).rstrip().endswith("<think>")

    def cautions(self, problem: Problem, cue: Cue) -> list[str]:
        """Ways in which a cue may not be what its author meant."""
        prompt, shown, found = self._render(problem.text), pasteable(cue.text), []
        if cue.text.endswith(" "):
            found.append(
                f"The cue {shown} ends in a space. Tokenizers attach a space to the next word, so "
                "models rarely see one alone. It is sent as given."
            )
        if self.opens_thinking(problem) and cue.text.lstrip().startswith("<think>"):
            found.append(f"The template already opens <think>, so the cue {shown} doubles it.")
        if self._encode(prompt + cue.text) != self._encode(prompt) + cue.token_ids:
            used = "tokenised them together" if self.join == "text" else "kept them apart"
            found.append(
                f"Tokenised with the prompt, the cue {shown} gives other tokens than alone. "
                f"This run {used} (--join {self.join})."
            )
        return found
