"""Text to token ids and back, with nothing added, trimmed or tidied on the way."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from cuelab.core.errors import CuelabError, first_line

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def require_characters(text: str) -> None:
    if half := re.search("[\ud800-\udfff]", text):
        raise CuelabError(f"A cue or problem holds {half[0]!a}, which is not a character.")


class Tokenizer:
    """Wraps a transformers tokenizer."""

    is_text = False  # its ids are pieces of text and not the model's; see `pieces`

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.special_ids = frozenset(backend.all_special_ids) | {
            token_id for token_id, token in backend.added_tokens_decoder.items() if token.special
        }

    def __len__(self) -> int:
        return len(self.backend)

    def encode(self, text: str) -> tuple[int, ...]:
        require_characters(text)
        return tuple(self.backend.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(
            list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return text

    @cached_property
    def _start(self) -> tuple[int, ...]:
        """The tokens that the tokenizer puts before any text: a BOS, or none."""
        full = self.backend.encode("a", add_special_tokens=True)
        return tuple(full[: full.index(self.encode("a")[0])])

    def encode_prompt(self, text: str) -> tuple[int, ...]:
        """With the model's start token exactly once, even if the text begins with it."""
        ids = self.encode(text)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    @cached_property
    def _anchor(self) -> tuple[tuple[int, ...], int]:
        ids = self.encode("a")
        return ids, len(self.decode(ids))

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """What ids add after other text. Decoded alone, SentencePiece drops a leading space."""
        anchor, length = self._anchor
        return self.decode((*anchor, *ids))[length:]

    def encode_continuation(self, text: str) -> tuple[int, ...]:
        """Ids that add exactly `text`. Encoded alone, SentencePiece adds a leading space."""
        for before in ("", "\n", "0", "§"):
            ids = self.encode(before + text)[len(self.encode(before)) :]
            if self.decode_continuation(ids) == text:
                return ids
        raise CuelabError(f"The model's tokenizer cannot write {text!r} exactly.")

    def defuse(self, text: str) -> str:
        """With a space put into each special token, so that quoted text cannot end a turn."""
        for token in self._specials:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    @cached_property
    def _specials(self) -> list[str]:
        return [text for token in self.special_ids if len(text := self.decode([token])) > 1]

    def encode_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the characters that each covers."""
        encoded = self.backend(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], encoded["offset_mapping"]

    @property
    def chat_template(self) -> str:
        """The source of the model's chat templates, or "" if it has none."""
        template = self.backend.chat_template or ""
        return template if isinstance(template, str) else "".join(template.values())

    @cached_property
    def turn_end_id(self) -> int | None:
        """The special token with which the chat template closes the assistant's last turn."""
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "REPLY"}]
        try:
            closing = self.render_chat(messages, open_turn=False).partition("REPLY")[2]
        except CuelabError:
            return None
        return next((token for token in self.encode(closing) if token in self.special_ids), None)

    def render_chat(
        self,
        messages: list[dict[str, str]],
        variables: Mapping[str, Any] | None = None,
        *,
        open_turn: bool = True,
    ) -> str:
        """The conversation, and then the opening of the assistant's turn.

        `variables` go to the template. One called `date` is the day that it takes for today.
        """
        from jinja2 import TemplateError

        if not self.chat_template:
            raise CuelabError("This model has no chat template. Choose another --template.")
        variables = dict(variables or {})
        if "date" in variables:
            # transformers passes no function to a template, so its calls become their results.
            day = datetime.fromisoformat(str(variables.pop("date")))
            variables["chat_template"] = _TODAY.sub(
                lambda call: json.dumps(day.strftime(call[2])), self.backend.get_chat_template()
            )
        try:
            return self.backend.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=open_turn, **variables
            )
        except TemplateError as error:
            raise CuelabError(f"The model's chat template refused: {first_line(error)}") from error
