"""Which fields of a log hold the model's text, and what goes with it."""

from collections.abc import Collection, Sequence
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


_RESPONSES = _names(
    "response responses completion completions output outputs generation generations "
    "generated_text model_output model_response full_model_response message_content resps "
    "predictions reply messages message conversation conversations trace"
)
_WEAKER = ("text", "content")  # also the names of other things
_THINKING = _names(
    "thinking reasoning reasoning_content message_thinking reasonings thought thoughts "
    "chain_of_thought cot"
)
_PROMPTS = _names("prompt full_prompt question problem input query instruction arg_0 model_input")
# What stands inside these was given to the model.
_GIVEN = {*_PROMPTS, *_names("doc arguments info metadata examples fewshot request reward_model")}
_PROBLEM_IDS = _names("problem_id question_id prompt_id doc_hash doc_id task_id")
_TOKENS = _names(
    "completion_tokens output_tokens response_tokens generated_tokens tokens_completion "
    "completion_token_ids completion_ids output_token_ids output_ids response_ids token_ids "
    "tokens num_tokens n_tokens token_count"
)
_CORRECT = _names("correct is_correct acc accuracy exact_match em score scores reward")
HEADERS = (*_RESPONSES, *_WEAKER, *_THINKING, *_PROMPTS)


class NoText(CuelabError):
    """These rows hold no response, though later ones may."""


@dataclass(frozen=True, slots=True)
class Layout:
    texts: list[FieldPath]  # the parts of one response, thinking first
    tokens: FieldPath | None
    unseen_tokens: FieldPath | None  # of reasoning that the log may not show
    prompt: FieldPath | None
    problem: FieldPath | None
    correct: FieldPath | None
    finish: FieldPath | None
    cue: FieldPath | None
    by: list[FieldPath]
    examples: set[Turn]


class _Survey:
    def __init__(self, rows: Sequence[Any], where: str) -> None:
        self.rows, self.where, self.fields = rows, where, survey(rows)
        self.textual = [
            path
            for path, values in self.fields.items()
            if any(v and (isinstance(v, str) or (is_chat(v) and model_text(v))) for v in values)
        ]

    def listed(self, paths: Collection[FieldPath]) -> str:
        return ", ".join([dotted(path) for path in paths][:30]) or "none"

    def named(self, typed: str, option: str) -> FieldPath:
        found = matching(self.fields, typed)
        if len(found) == 1:
            return found[0]
        what = "several fields" if found else "no field"
        raise (NoText if option == "--field" and not found else CuelabError)(
            f"{self.where} has {what} called {typed!r}. "
            f"Give {option} one of: {self.listed(found or self.fields)}."
        )

    def called(self, names: Sequence[str], among: Collection[FieldPath]) -> list[FieldPath]:
        """In the order of the names."""
        found = [path for path in among if plain_name(path[-1]) in names]
        return sorted(found, key=lambda path: (names.index(plain_name(path[-1])), len(path)))

    def own(self, paths: Collection[FieldPath]) -> list[FieldPath]:
        return [path for path in paths if _GIVEN.isdisjoint(map(plain_name, path[:-1]))]

    def distinct(self, paths: Sequence[FieldPath]) -> list[FieldPath]:
        """Without those that only repeat an earlier one."""
        texts = {tuple(map(model_text, column(self.rows, p).values)): p for p in reversed(paths)}
        return [path for path in paths if path in texts.values()]

    def text_fields(self) -> tuple[list[FieldPath], list[FieldPath]]:
        """The candidates for the thinking, and for the response."""
        own = self.own(self.textual)
        thinking = self.called(_THINKING, own)
        inner = [p for p in self.called(_WEAKER, own) if {*map(plain_name, p)} & {*_RESPONSES}]
        responses = (
            [*self.called(_RESPONSES, own), *inner]
            or self.called(_WEAKER, own)
            or self.called(("answer", "final_answer") if thinking else (), own)
        )
        # A conversation that ends with the user's turn is the prompt, if there is another candidate.
        answered = [path for path in responses if not all(map(awaits_reply, self.fields[path]))]
        return thinking, self.distinct(answered or responses)


def find_layout(rows: Sequence[Any], where: str, fields: Fields, by: Sequence[str]) -> Layout:
    """From a sample of a file's rows."""
    seen = _Survey(rows, where)
    thinking, responses = seen.text_fields()
    texts = list(dict.fromkeys(seen.named(name, "--field") for name in fields.names()))
    if not texts and (len(responses) > 1 or not (thinking or responses)):
        what = "several fields could" if responses else "no field has a name that is known to"
        raise (CuelabError if responses else NoText)(
            f"In {where}, {what} hold the model's text. "
            f"Choose with --field from: {seen.listed([*thinking, *responses] or seen.textual)}."
        )
    if wrong := [path for path in texts if path not in seen.textual]:
        raise CuelabError(f"In {where}, {dotted(wrong[0])} holds no text of the model's.")
    texts = texts or [*thinking, *responses]

    def choose(typed: str | None, option: str, usual: Sequence[FieldPath]) -> FieldPath | None:
        return seen.named(typed, option) if typed else next(iter(usual), None)

    def first(*names: str) -> FieldPath | None:
        return next(iter(seen.called(names, own)), None)

    own = [path for path in seen.own(seen.fields) if path not in texts]
    countable = [p for p in own if all(str(v or 0).strip()[:1].isdigit() for v in seen.fields[p])]
    # A stored count is of the whole response, so it does not fit a part of one.
    is_whole = {*thinking, *responses} <= {*texts}
    chats = [path for path in texts if any(map(is_chat, seen.fields[path]))]
    prompts = seen.called(_PROMPTS, [path for path in seen.fields if path not in texts]) + chats
    # A field that is the same in every row is an instruction, and tells no problems apart.
    prompts.sort(key=lambda path: len(set(map(str, seen.fields[path]))) == 1)
    return Layout(
        texts=texts,
        tokens=choose(
            fields.tokens_field, "--tokens-field", seen.called(_TOKENS, countable) * is_whole
        ),
        unseen_tokens=None if thinking or fields.tokens_field else first("reasoning_tokens"),
        prompt=next(iter(prompts), None),
        problem=choose(fields.problem_field, "--problem-field", seen.called(_PROBLEM_IDS, own)),
        correct=choose(fields.correct_field, "--correct-field", seen.called(_CORRECT, own)),
        finish=first("finish", "finish_reason", "stop_reason"),
        cue=first("cue") if texts == [("text",)] else None,
        by=[seen.named(name, "--by") for name in by],
        examples=worked_examples(v for path in chats for v in column(rows, path).values),
    )
