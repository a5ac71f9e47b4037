"""Prompt templates. A cue follows a template's last character directly, so endings matter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cuelab.core.errors import CuelabError, suggest
from cuelab.core.types import Problem
from cuelab.grading.response import Reading
from cuelab.io.files import read_text
from cuelab.tasks.examples import EXAMPLES, Example, load_examples
from cuelab.text.tokenizer import Tokenizer

_SLOT = "{problem}"


@dataclass(frozen=True, slots=True)
class Template:
    name: str
    text: str
    reading: Reading
    chat: bool = False
    system: str | None = None
    examples: tuple[Example, ...] = ()

    @property
    def stop(self) -> tuple[str, ...]:
        """A new line that starts another problem, or this template again."""
        if self.chat:
            return ()
        if self.name == "code":
            return ("\nif __name__", "\nprint(", "\nassert ", '\n"""')
        opening = self.text.partition(_SLOT)[0].strip().split("\n")[0][:40].rstrip()
        repeat = [f"\n{opening}"] if len(opening) > 1 else []
        return tuple(dict.fromkeys(["\nProblem:", "\nQuestion:", *repeat]))

    @property
    def gap(self) -> str:
        """What goes between the prompt and a worked solution."""
        if self.name == "code":
            return "\n"
        if self.chat or self.text[-1].isspace():
            return ""
        return ".\n\n" if self.text.endswith('"') else " "

    def render(self, problem: Problem, tokenizer: Tokenizer) -> str:
        def filled(text: str) -> str:
            # Tokenizers join a newline to the indent after it, so a bare one ends the function.
            return self.text.replace(_SLOT, text.rstrip() if self.name == "code" else text)

        turns, question = (
            [(filled(e.problem), e.solution) for e in self.examples],
            filled(problem.text),
        )
        if self.chat:
            messages = [{"role": "system", "content": self.system}] if self.system else []
            for asked, solution in turns:
                messages.append({"role": "user", "content": asked})
                messages.append({"role": "assistant", "content": solution})
            return tokenizer.render_chat([*messages, {"role": "user", "content": question}])
        return "".join(f"{asked}{self.gap}{solution}\n\n" for asked, solution in turns) + question


TEMPLATES = {
    template.name: template
    for template in (
        Template(
            "rlzero",
            "Work through the problem below one step at a time.\n"
            "End with a line of the form Answer: followed by your result.\n\n"
            "{problem}\n\n"
            'Be sure that the result stands on a last line of its own, after "Answer:"',
            Reading(prefer="line"),
        ),
        Template(
            "boxed",
            "Problem: {problem}\n"
            "Reason one step at a time, then write the result inside \\boxed{}.\n"
            "Solution:",
            Reading(prefer="box"),
        ),
        Template("qa", "Question: {problem}\nAnswer:", Reading(lenient=True)),
        Template("few-shot", "Problem: {problem}\n\nSolution:", Reading(lenient=True)),
        Template("code", _SLOT, Reading(runs_on=False)),
        Template("chat", _SLOT, Reading(lenient=True, runs_on=False), chat=True),
    )
}


def _from_file(source: str) -> Template:
    path = Path(source).expanduser()
    if not path.is_file():
        hint = f"{suggest(source, TEMPLATES)} Or give a file that holds {_SLOT}."
        raise CuelabError(f"Unknown --template {source!r}. {hint}")
    text = read_text(path).removesuffix("\n")  # editors add one
    if _SLOT not in text:
        raise CuelabError(f"The template {path} must hold {_SLOT} where the problem goes.")
    return Template(path.name, text, Reading(lenient=True))


def load_template(
    source: str, kind: str = "math", examples: Sequence[str] = (), system: str | None = None
) -> Template:
    names = {name.replace("-", ""): template for name, template in TEMPLATES.items()}
    template = names.get(re.sub("[-_]", "", source.lower())) or _from_file(source)
    if system is not None and not template.chat:
        raise CuelabError("--system needs --template chat.")
    shown = tuple(example for name in examples for example in load_examples(name))
    if template.name == "few-shot" and not (
        shown := shown or EXAMPLES.get(kind.replace("number", "math"), ())
    ):
        raise CuelabError(f"There are no built-in {kind} examples. Give --example FILE.")
    return replace(template, system=system, examples=shown)
