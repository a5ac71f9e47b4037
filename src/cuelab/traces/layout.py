"""Work out which fields of a log hold the model's text, and which go with it.

Every tool names its fields differently, so a sample of the rows is searched for the usual names.
Where that leaves any doubt about the model's text, the user is asked to choose. Counting the wrong
field would give a wrong number with no sign of it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.io.chats import is_chat
from cuelab.io.rows import plain_name
from cuelab.traces.messages import Turn, awaits_reply, model_text, worked_examples
from cuelab.traces.paths import FieldPath, column, dotted, matching, survey
from cuelab.traces.responses import Fields


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Each list of names is in order of preference.
_RESPONSES = _names(
    "response responses completion completions output outputs generation generations "
    "generated_text model_output model_response full_model_response message_content resps "
    "predictions reply messages message conversation conversations trace"
)
_GENERIC = ("text", "content")  # These also name things other than responses.
_ANSWERS = ("answer", "final_answer")  # These name the reference, unless beside a thinking field.
_THINKING = _names(
    "thinking reasoning reasoning_content message_thinking reasonings thought thoughts "
    "chain_of_thought cot"
)
_PROMPTS = _names("prompt full_prompt question problem input query instruction arg_0 model_input")
_ALPACA = ("instruction", "input")  # In that format, these two make one prompt.
_CHATS = ("messages", "conversation", "conversations")
_SYSTEM = ("system", "system_prompt", "system_message")
_PROBLEM_IDS = _names("problem_id question_id prompt_id doc_hash doc_id task_id")
_TOKENS = _names(
    "completion_tokens output_tokens response_tokens generated_tokens tokens_completion "
    "completion_token_ids completion_ids output_token_ids output_ids response_ids token_ids "
    "tokens num_tokens n_tokens token_count"
)
_CORRECT = _names("correct is_correct acc accuracy exact_match em score scores reward")
_FINISH = ("finish", "finish_reason", "stop_reason")
# What is nested in these fields describes the task.
_ABOUT_THE_TASK = _names("doc arguments info metadata examples fewshot reward_model")
# What is nested in these fields was not written by the model.
_INPUTS = (*_PROMPTS, *_ABOUT_THE_TASK, "request")

HEADERS = (*_RESPONSES, *_GENERIC, *_THINKING, *_PROMPTS)


class NoText(CuelabError):
    """These rows hold no response, though later ones may."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """Where a log keeps each thing. None stands for what it lacks."""

    texts: list[FieldPath]  # the parts of one response, thinking first
    tokens: FieldPath | None
    hidden_tokens: FieldPath | None  # the count of reasoning that the log may not show
    prompt: FieldPath | None  # what tells the problems apart, which may be one of `texts`
    context: list[FieldPath]  # what came before the response: a chat, or the parts of a prompt
    system: FieldPath | None
    problem: FieldPath | None
    correct: FieldPath | None
    finish: FieldPath | None
    cue: FieldPath | None
    by: list[FieldPath]
    examples: set[Turn]  # worked examples in the chats


def is_thinking_field(path: FieldPath) -> bool:
    return plain_name(path[-1]) in _THINKING


def _called(names: Sequence[str], paths: Iterable[FieldPath]) -> list[FieldPath]:
    """The paths that end in one of these names: by the names' order, and then shallowest first."""
    found = [path for path in paths if plain_name(path[-1]) in names]
    return sorted(found, key=lambda path: (names.index(plain_name(path[-1])), len(path)))


def _first_called(names: Sequence[str], paths: Iterable[FieldPath]) -> FieldPath | None:
    return next(iter(_called(names, paths)), None)


def _is_inside(path: FieldPath, parents: Collection[str]) -> bool:
    return not set(map(plain_name, path[:-1])).isdisjoint(parents)


def _outside(parents: Collection[str], paths: Iterable[FieldPath]) -> list[FieldPath]:
    return [path for path in paths if not _is_inside(path, parents)]


def _listing(paths: Iterable[FieldPath]) -> str:
    return ", ".join(list(map(dotted, paths))[:30]) or "none"


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (is_chat(value) and bool(model_text(value)))


def _is_count(value: Any) -> bool:
    return str(value or 0).strip()[:1].isdigit()


class _Sample:
    """The fields of some rows of a log. `where` names the log in messages."""

    def __init__(self, rows: Sequence[Any], where: str) -> None:
        self.rows = rows
        self.where = where
        self.values = survey(rows)
        self.with_text = [path for path, held in self.values.items() if any(map(_is_text, held))]

    def holds_chats(self, path: FieldPath) -> bool:
        return any(map(is_chat, self.values[path]))

    def holds_counts(self, path: FieldPath) -> bool:
        return all(map(_is_count, self.values[path]))

    def holds_answers(self, path: FieldPath) -> bool:
        return not all(map(awaits_reply, self.values[path]))

    def is_constant(self, path: FieldPath) -> bool:
        return len(set(map(str, self.values[path]))) == 1

    def named(self, typed: str, option: str) -> FieldPath:
        """The one field that the user means by the value of an option."""
        found = matching(self.values, typed)
        if len(found) == 1:
            return found[0]
        advice = f"Give {option} one of: {_listing(found or self.values)}."
        if found:
            raise CuelabError(f"{self.where} has several fields called {typed!r}. {advice}")
        message = f"{self.where} has no field called {typed!r}. {advice}"
        if option == "--field":
            raise NoText(message)
        raise CuelabError(message)

    def named_or(self, typed: str | None, option: str, usual: FieldPath | None) -> FieldPath | None:
        if typed:
            return self.named(typed, option)
        return usual

    def without_copies(self, paths: Sequence[FieldPath]) -> list[FieldPath]:
        """The fields whose texts do not just repeat those of an earlier field."""
        first_with: dict[tuple[str | None, ...], FieldPath] = {}
        for path in paths:
            texts = tuple(map(model_text, column(self.rows, path).values))
            first_with.setdefault(texts, path)
        return list(first_with.values())


def _text_candidates(sample: _Sample) -> tuple[list[FieldPath], list[FieldPath]]:
    """The fields that could hold the thinking, and those that could hold the response."""
    written = _outside(_INPUTS, sample.with_text)
    thinking = _called(_THINKING, written)
    generic = _called(_GENERIC, written)

    responses = _called(_RESPONSES, written)
    for path in generic:
        if _is_inside(path, _RESPONSES):  # such as outputs.text
            responses.append(path)
    if not responses:
        responses = generic
    if not responses and thinking:
        responses = _called(_ANSWERS, written)

    # A chat that ends with the user's turn is the prompt, if there is another candidate.
    answered = list(filter(sample.holds_answers, responses))
    return thinking, sample.without_copies(answered or responses)


def _named_texts(sample: _Sample, names: Sequence[str]) -> list[FieldPath]:
    texts = list(dict.fromkeys(sample.named(name, "--field") for name in names))
    for path in texts:
        if path not in sample.with_text:
            raise CuelabError(f"In {sample.where}, {dotted(path)} holds no text of the model's.")
    return texts


def _usual_texts(
    sample: _Sample, thinking: list[FieldPath], responses: list[FieldPath]
) -> list[FieldPath]:
    texts = thinking + responses
    advice = f"Choose with --field from: {_listing(texts or sample.with_text)}."
    if len(responses) > 1:
        raise CuelabError(
            f"In {sample.where}, several fields could hold the model's text. {advice}"
        )
    if not texts:
        raise NoText(
            f"In {sample.where}, no field has a name that is known to hold the model's text. "
            f"{advice}"
        )
    return texts


def _most_telling(sample: _Sample, prompts: list[FieldPath]) -> FieldPath | None:
    """A field that is the same in every row is an instruction, so any other is preferred."""
    return min(prompts, key=sample.is_constant, default=None)


def _context_fields(sample: _Sample, others: list[FieldPath]) -> list[FieldPath]:
    """A chat is preferred to a plain prompt, which often repeats one of its turns."""
    chats = filter(sample.holds_chats, _outside(_ABOUT_THE_TASK, others))
    if chat := _first_called((*_CHATS, *_PROMPTS), chats):
        return [chat]
    prompt = _most_telling(sample, _called(_PROMPTS, others))
    if prompt is None:
        return []
    if plain_name(prompt[-1]) in _ALPACA:
        siblings = [path for path in others if path[:-1] == prompt[:-1]]
        return _called(_ALPACA, siblings)
    return [prompt]


def _examples_in(rows: Sequence[Any], chats: list[FieldPath]) -> set[Turn]:
    values = []
    for path in chats:
        values.extend(column(rows, path).values)
    return worked_examples(values)


def find_layout(rows: Sequence[Any], where: str, fields: Fields, by: Sequence[str]) -> Layout:
    """The layout of a log, from a sample of its rows and the fields that the user named."""
    sample = _Sample(rows, where)
    thinking, responses = _text_candidates(sample)
    texts = _named_texts(sample, fields.names()) or _usual_texts(sample, thinking, responses)
    chats = list(filter(sample.holds_chats, texts))
    others = [path for path in sample.values if path not in texts]
    outputs = _outside(_INPUTS, others)

    # A stored count is of the whole response, so it does not fit a part of one.
    tokens = None
    if {*thinking, *responses} <= {*texts}:
        tokens = _first_called(_TOKENS, filter(sample.holds_counts, outputs))
    hidden_tokens = None
    if not thinking and not fields.tokens_field:
        hidden_tokens = _first_called(["reasoning_tokens"], outputs)
    # The rollouts of a cuelab run keep the forced opening apart from the text.
    cue = None
    if texts == [("text",)]:
        cue = _first_called(["cue"], outputs)
    problem = _first_called(_PROBLEM_IDS, outputs)
    correct = _first_called(_CORRECT, outputs)

    return Layout(
        texts=texts,
        tokens=sample.named_or(fields.tokens_field, "--tokens-field", tokens),
        hidden_tokens=hidden_tokens,
        prompt=_most_telling(sample, _called(_PROMPTS, others) + chats),
        context=_context_fields(sample, others),
        system=_first_called(_SYSTEM, _outside(_ABOUT_THE_TASK, others)),
        problem=sample.named_or(fields.problem_field, "--problem-field", problem),
        correct=sample.named_or(fields.correct_field, "--correct-field", correct),
        finish=_first_called(_FINISH, outputs),
        cue=cue,
        by=[sample.named(name, "--by") for name in by],
        examples=_examples_in(rows, chats),
    )
