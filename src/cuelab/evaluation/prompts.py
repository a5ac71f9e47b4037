"""Complete a condition for a model, and turn it and a problem into the ids that the model sees."""

import re
from dataclasses import replace
from datetime import date
from pathlib import PurePath
from typing import Any

from cuelab.core.conditions import Condition, Example
from cuelab.core.errors import CuelabError, require_choice, require_count
from cuelab.core.types import Problem, Sampling
from cuelab.engines import EngineInfo
from cuelab.engines.thinking import WAIT
from cuelab.tasks.examples import EXAMPLES, load_examples
from cuelab.tasks.templates import load_template, render_prompt, thinking_under
from cuelab.text.ban import BannedPhrases, banned_words
from cuelab.text.chat_thinking import thinking_settings
from cuelab.text.escapes import pasteable
from cuelab.text.thinking import first_opening, opened_by
from cuelab.text.tokenizer import Tokenizer

_CACHED = 1024  # prompts
# These are arguments of transformers' `apply_chat_template`, and no template's own variables.
_RESERVED_SETTINGS = ("add_generation_prompt", "conversation", "messages", "tokenize")
_BASE_NAME = re.compile(r"\b(?:base|pt|pretrained)\b")
_INSTRUCT_NAME = re.compile(r"\b(?:instruct|chat|it|sft|dpo|think|thinking|distill)\b")


def is_instruct(info: EngineInfo, tokenizer: Tokenizer) -> bool:
    """Whether the model was tuned to its chat template. Some base models ship one too.

    Where its name does not say, a tuned model is one that stops at the token that ends a turn.
    """
    if not tokenizer.chat_template:
        return False
    name = PurePath(info.model).name.lower().replace("_", "-")
    if _INSTRUCT_NAME.search(name):
        return True
    if _BASE_NAME.search(name):
        return False
    own_ends = info.model_end_ids or (tokenizer.backend.eos_token_id,)
    return tokenizer.turn_end_id is None or tokenizer.turn_end_id in own_ends


def _examples(condition: Condition, kind: str) -> tuple[Example, ...]:
    examples: list[Example] = []
    for given in condition.examples or ():
        examples += load_examples(given) if isinstance(given, str) else [given]
    if condition.examples is None and condition.loaded_template.name == "few-shot":
        built_in = {"number": "math", "custom": "math", "gym": "math"}.get(kind, kind)
        if built_in not in EXAMPLES:
            raise CuelabError(f"There are no built-in {kind} examples. Give --example FILE.")
        examples += EXAMPLES[built_in]
    return tuple(examples)


def _with_checked_controls(condition: Condition) -> Condition:
    require_count("--think-budget", condition.think_budget, least=0)
    require_count("--think-longer", condition.think_longer, least=0, most=1000)
    if not condition.ban:
        return condition
    words = banned_words(condition.ban)
    if condition.think_longer and BannedPhrases(words).find(WAIT):
        raise CuelabError(f'--think-longer forces "{WAIT}", which the same condition bans.')
    return replace(condition, ban=words)


def _chat_settings(condition: Condition, tokenizer: Tokenizer) -> dict[str, Any]:
    if not condition.loaded_template.chat:
        if condition.thinking is not None:
            raise CuelabError("--thinking is a setting of the chat template. Add --template chat.")
        return {}
    settings = dict(condition.chat_settings or {})
    for name in _RESERVED_SETTINGS:
        if name in settings:
            raise CuelabError(f"cuelab sets {name} itself, so it cannot be a chat setting.")
    if condition.thinking is not None:
        if not isinstance(condition.thinking, bool):
            require_choice("--thinking", condition.thinking, ("on", "off"))
        settings |= thinking_settings(tokenizer, on=condition.thinking in (True, "on"))
    if "strftime_now" in tokenizer.chat_template:
        settings.setdefault("date", date.today().isoformat())
    else:
        settings.pop("date", None)
    return settings


def _opens_thinking(condition: Condition, tokenizer: Tokenizer) -> bool | None:
    """None where there is nothing to open. A cue may hold a header of its own."""
    header = thinking_under(condition, tokenizer).header
    if not header:
        return None
    cue = (condition.cue or "").lstrip()
    first_tag = re.match(r"\s*(<[^<>]+>)", header)
    if first_opening(cue) or (first_tag and cue.startswith(first_tag[1])):
        return False
    return condition.open_thinking is not False


def complete(condition: Condition, tokenizer: Tokenizer, kind: str) -> Condition:
    """Load what the condition names, and spell its cue. It must have a template."""
    if isinstance(condition.template, str):
        condition = replace(condition, template=load_template(condition.template))
    require_choice("--join", condition.join or "ids", ("ids", "text"))
    Sampling(condition.temperature or 0, condition.top_p or 1)  # which checks them
    condition = _with_checked_controls(condition)
    if tokenizer.is_text:
        condition = replace(condition, join="text")
        if condition.controls_thinking:
            raise CuelabError(
                "--think-budget and --think-longer need the model's own tokens, and this service "
                "takes only text."
            )

    cue = condition.cue
    cue_ids = condition.cue_ids
    if cue_ids is None:
        cue_ids = tokenizer.encode_continuation(cue or "")
    if cue is None:
        cue = tokenizer.decode_continuation(cue_ids)

    condition = replace(
        condition,
        examples=_examples(condition, kind),
        chat_settings=_chat_settings(condition, tokenizer) or None,
        thinking=None,
        cue=cue,
        cue_ids=cue_ids,
        join=condition.join or "ids",
    )
    if condition.controls_thinking and thinking_under(condition, tokenizer).is_off:
        raise CuelabError(
            "--think-budget and --think-longer need a model that thinks, and its chat template has "
            "thinking off. Add --thinking on."
        )
    return replace(condition, open_thinking=_opens_thinking(condition, tokenizer))


def spells_its_cue(condition: Condition, tokenizer: Tokenizer) -> bool:
    """Whether stored cue ids mean the same text to this tokenizer."""
    ids = condition.cue_ids or ()
    if not tokenizer.is_text and max(ids, default=0) >= len(tokenizer):
        return False
    return condition.cue is None or tokenizer.decode_continuation(ids) == condition.cue


class Prompter:
    """Renders and tokenises prompts. Conditions that differ only in their cue share that work."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._prompts: dict[tuple[object, ...], tuple[str, tuple[int, ...]]] = {}

    def _encode(self, text: str, condition: Condition) -> tuple[int, ...]:
        if condition.loaded_template.chat:  # which writes whatever start token its model needs
            return self.tokenizer.encode(text)
        return self.tokenizer.encode_prompt(text)

    def _prompt(self, problem: Problem, condition: Condition) -> tuple[str, tuple[int, ...]]:
        key = (problem.id, condition.prompt_digest)
        found = self._prompts.get(key)
        if found is None:
            if len(self._prompts) >= _CACHED:
                self._prompts.clear()
            text = render_prompt(condition, problem, self.tokenizer)
            found = self._prompts[key] = text, self._encode(text, condition)
        return found

    def text(self, problem: Problem, condition: Condition) -> str:
        """The prompt without the cue."""
        return self._prompt(problem, condition)[0]

    def uncued_ids(self, problem: Problem, condition: Condition) -> tuple[int, ...]:
        return self._prompt(problem, condition)[1]

    def ids(self, problem: Problem, condition: Condition) -> tuple[int, ...]:
        """The prompt and the cue, joined by the condition's rule."""
        text, ids = self._prompt(problem, condition)
        if condition.join == "text" and condition.cue:
            return self._encode(text + condition.cue, condition)
        return ids + (condition.cue_ids or ())

    def cautions(self, problem: Problem, condition: Condition) -> list[str]:
        """Ways in which a condition may not be what its author meant."""
        text, ids = self._prompt(problem, condition)
        cue = condition.cue or ""
        found = []
        for name in (condition.chat_settings or {}).keys() - {"date"}:
            is_known = re.search(rf"\b{re.escape(name)}\b", self.tokenizer.chat_template)
            if not is_known and not self.tokenizer.is_text:  # a service has names of its own
                found.append(f"The chat template has no variable {name}, so it changes nothing.")
        shown = pasteable(cue)
        if cue.endswith(" "):
            found.append(
                f"The cue {shown} ends in a space. Tokenizers attach a space to the next word, so "
                "models rarely see one alone. It is sent as given."
            )
        if (opened := opened_by(text)) and cue.lstrip().startswith(opened):
            found.append(f"The template already opens {opened}, so the cue {shown} doubles it.")
        if self._encode(text + cue, condition) != ids + (condition.cue_ids or ()):
            used = "tokenised them together" if condition.join == "text" else "kept them apart"
            found.append(
                f"Tokenised with the prompt, the cue {shown} gives other tokens than alone. "
                f"This run {used} (--join {condition.join})."
            )
        return found
