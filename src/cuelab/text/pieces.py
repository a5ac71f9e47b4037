"""Stand in for a tokenizer, where a service takes and returns only text.

The rest of cuelab stores, counts, cuts and resumes rollouts as token ids. So text gets ids that
need no vocabulary: an id is a piece of text, with its UTF-8 bytes read as one number. A prompt has
one id for each character. A response has one for each token that the service counted, so its length
is the service's own.
"""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.text.tokenizer import Tokenizer, require_characters

# Turns messages and the chat template's variables into a prompt.
RenderChat = Callable[[list[dict[str, str]], Mapping[str, Any]], str]

END_ID = 0  # a service does not say which end token or stop string it met
_END_TEXT = "<stop>"
_LEAD = b"\x01"  # keeps a piece's leading zero bytes, and gives the empty piece an id
_LONGEST_PIECE = 1024  # bytes
# Where tokenizers tend to split: before a word, and around each digit, sign or other character.
_LIKELY_TOKEN = re.compile(r" ?[A-Za-z]{1,12}| ?[^\s\d]|\s{1,16}(?!\S)|.", re.DOTALL)


def piece_id(piece: str) -> int:
    data = piece.encode(errors="replace")
    if len(data) > _LONGEST_PIECE:
        raise ValueError(f"a token of {len(data):,} bytes")
    return int.from_bytes(_LEAD + data)


def _piece(token: int) -> str:
    if token == END_ID:
        return _END_TEXT
    data = token.to_bytes((token.bit_length() + 7) // 8)
    return data[len(_LEAD) :].decode(errors="replace")


def split_evenly(text: str, count: int) -> list[str]:
    """Exactly `count` pieces, for a service that gives its tokens' number and not their bounds.

    Words stay whole. So a piece may hold several of them, or be empty.
    """
    words = _LIKELY_TOKEN.findall(text)
    pieces = [""] * count
    for index, word in enumerate(words):
        pieces[index * count // len(words)] += word
    return pieces


class TextTokenizer(Tokenizer):
    """`render` is None if the service has no chat template for the model.

    `template` is that template's source, if the service shows it. `no_plain_text` is the reason,
    if the service takes nothing but conversations.
    """

    is_text = True
    turn_end_id = None

    def __init__(
        self, *, render: RenderChat | None, template: str = "", no_plain_text: str | None = None
    ) -> None:
        self._template = template
        self.special_ids = frozenset([END_ID])
        self._render = render
        self._no_plain_text = no_plain_text

    def __getattr__(self, name: str) -> Any:
        if name == "backend":
            raise CuelabError("This needs the model's tokenizer, and the service takes only text.")
        raise AttributeError(name)

    def __len__(self) -> int:
        return sys.maxsize

    def encode(self, text: str) -> tuple[int, ...]:
        require_characters(text)
        return tuple(map(piece_id, text))

    def encode_prompt(self, text: str) -> tuple[int, ...]:
        if self._no_plain_text:
            raise CuelabError(self._no_plain_text)
        return self.encode(text)  # the service adds any start token

    def encode_continuation(self, text: str) -> tuple[int, ...]:
        return self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(_piece, ids))

    def decode_continuation(self, ids: Sequence[int]) -> str:
        return self.decode(ids)

    def defuse(self, text: str) -> str:
        """The model's special tokens are unknown, so this breaks up the usual forms of them."""
        return re.sub(r"<(?=[|\uff5c]|/?s>|\w+_of_turn>)|\[(?=/?INST\])", r"\g<0> ", text)

    @property
    def chat_template(self) -> str:
        if self._render is None:
            return ""
        return self._template or "the service's"

    def render_chat(
        self,
        messages: list[dict[str, str]],
        variables: Mapping[str, Any] | None = None,
        *,
        open_turn: bool = True,
    ) -> str:
        if self._render is None:
            raise CuelabError(
                "The service has no chat template for this model. Choose another --template."
            )
        if not open_turn:
            raise CuelabError("A service cannot render a finished conversation.")
        variables = dict(variables or {})
        variables.pop("date", None)  # a service writes its own, which is part of its revision
        return self._render(messages, variables)
