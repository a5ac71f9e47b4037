"""Prompt templates, and the text that a condition makes of a problem.

A cue follows a template's last character directly, so endings matter.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cuelab.core.conditions import AnswerExtraction, Condition, Template
from cuelab.core.errors import CuelabError, suggest
from cuelab.core.types import Message, Problem
from cuelab.io.files import read_text
from cuelab.text.chat_thinking import ChatThinking, chat_thinking
from cuelab.text.tokenizer import Tokenizer

_SLOT = "{problem}"
# How a base model starts a problem of its own.
_NEXT_PROBLEM = ("\nProblem:", "\nQuestion:", "\nProblem 2", "\nQuestion 2", "\nExample 2")
_NEXT_TURN = "\nUser:"
# What follows a function and its helpers.
_AFTER_CODE = ("\nif __name__", "\nprint(", "\nassert ", '\n"""')


def _plain_template(name: str, text: str, extraction: AnswerExtraction) -> Template:
    """It stops at a new line that starts another problem, or this template again."""
    stop = list(_NEXT_PROBLEM)
    opening = text.partition(_SLOT)[0].strip().split("\n")[0][:40].rstrip()
    if len(opening) > 1 and f"\n{opening}" not in stop:
        stop.insert(2, f"\n{opening}")
    return Template(name=name, text=text, stop=tuple(stop), extraction=extraction)


_BUILT_IN = (
    _plain_template(
        "rlzero",
        "Work through the problem below one step at a time.\n"
        "End with a line of the form Answer: followed by your result.\n\n"
        "{problem}\n\n"
        'Be sure that the result stands on a last line of its own, after "Answer:"',
        AnswerExtraction(prefer="line"),
    ),
    _plain_template(
        "boxed",
        "Problem: {problem}\n"
        "Reason one step at a time, then write the result inside \\boxed{}.\n"
        "Solution:",
        AnswerExtraction(prefer="box"),
    ),
    _plain_template("qa", "Question: {problem}\nAnswer:", AnswerExtraction(lenient=True)),
    _plain_template("few-shot", "Problem: {problem}\n\nSolution:", AnswerExtraction(lenient=True)),
    Template(name="code", text=_SLOT, stop=_AFTER_CODE, extraction=AnswerExtraction(runs_on=False)),
    Template(
        name="chat", text=_SLOT, chat=True, extraction=AnswerExtraction(lenient=True, runs_on=False)
    ),
)
TEMPLATES = {template.name: template for template in _BUILT_IN}


def load_template(source: str) -> Template:
    """A built-in one by name, a file, or the template's own text."""
    names = {name.replace("-", ""): template for name, template in TEMPLATES.items()}
    if template := names.get(re.sub("[-_]", "", source.lower())):
        return template
    if _SLOT in source:
        return _plain_template("custom", source, AnswerExtraction(lenient=True))
    path = Path(source).expanduser()
    if not path.is_file():
        hint = f"{suggest(source, TEMPLATES)} Or give a file that holds {_SLOT}."
        raise CuelabError(f"Unknown --template {source!r}. {hint}")
    text = read_text(path).removesuffix("\n")  # editors add one
    if _SLOT not in text:
        raise CuelabError(f"The template {path} must hold {_SLOT} where the problem goes.")
    return _plain_template(path.name, text, AnswerExtraction(lenient=True))


def default_template(kind: str, *, is_instruct: bool) -> Template:
    """`rlzero` asks for working, which suits maths and not a label or a name."""
    if is_instruct:
        return TEMPLATES["chat"]
    if kind == "code":
        return TEMPLATES["code"]
    if kind in ("choice", "label", "text", "judged text"):
        return TEMPLATES["qa"]
    return TEMPLATES["rlzero"]


def stopping_at_next_turn(template: Template, problems: Iterable[Problem]) -> Template:
    """A plain template shows earlier turns as a transcript, which a model would go on with."""
    has_turns = any(turn.role != "system" for problem in problems for turn in problem.history)
    if template.chat or not has_turns or _NEXT_TURN in template.stop:
        return template
    return replace(template, stop=(_NEXT_TURN, *template.stop))


def solution_gap(template: Template) -> str:
    """What goes between the prompt and a worked solution."""
    if template.name == "code":
        return "\n"
    if template.chat or template.text[-1].isspace():
        return ""
    if template.text.endswith('"'):
        return ".\n\n"
    return " "


def _filled(condition: Condition, text: str, hint: str) -> str:
    template = condition.loaded_template
    if template.name == "code":
        # Tokenizers join a newline to the indent after it, so a bare one would end the function.
        comments = [f"# {line}" for line in (condition.instruction or "").splitlines()]
        lines = [*comments, text.rstrip()]
    else:
        lines = [text, *filter(None, [hint, condition.instruction])]
    return template.text.replace(_SLOT, "\n".join(lines))


def conversation(condition: Condition, problem: Problem) -> list[Message]:
    """The system message, the worked examples, the problem's earlier turns, and the problem."""
    systems = [turn.content for turn in problem.history if turn.role == "system"]
    system = "\n\n".join(filter(None, [condition.system, *systems]))
    messages = [Message("system", system)] if system else []
    for example in condition.loaded_examples:
        messages.append(Message("user", _filled(condition, example.problem, problem.hint)))
        messages.append(Message("assistant", example.solution))
    messages += [turn for turn in problem.history if turn.role != "system"]
    return [*messages, Message("user", _filled(condition, problem.text, problem.hint))]


def _as_plain_text(condition: Condition, problem: Problem) -> str:
    """For a base model. A problem's earlier turns become a transcript inside the problem."""
    earlier = [turn for turn in problem.history if turn.role != "system"]
    if earlier:
        turns = [*earlier, Message("user", problem.text)]
        problem = Problem(
            "\n".join(f"{turn.role.title()}: {turn.content}" for turn in turns),
            history=tuple(turn for turn in problem.history if turn.role == "system"),
            hint=problem.hint,
        )
    *before, last = conversation(condition, problem)
    gap = solution_gap(condition.loaded_template)
    text = ""
    for message in before:
        text += message.content + (gap if message.role == "user" else "\n\n")
    return text + last.content


def thinking_under(condition: Condition, tokenizer: Tokenizer) -> ChatThinking:
    if not condition.loaded_template.chat:
        return ChatThinking()
    return chat_thinking(tokenizer, condition.chat_settings)


def response_header(condition: Condition, tokenizer: Tokenizer) -> str:
    """What follows the chat template's own text to open the thinking, such as "<think>\\n"."""
    if not condition.open_thinking:
        return ""
    return thinking_under(condition, tokenizer).header


def render_prompt(condition: Condition, problem: Problem, tokenizer: Tokenizer) -> str:
    """The prompt up to where the response begins, without the cue."""
    if not condition.loaded_template.chat:
        return _as_plain_text(condition, problem)
    messages = conversation(condition, problem)
    prompt = tokenizer.render_chat(
        [{"role": message.role, "content": message.content} for message in messages],
        condition.chat_settings,
    )
    return prompt + response_header(condition, tokenizer)
