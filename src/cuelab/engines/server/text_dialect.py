"""Between the engine's ids and a service's text.

A prompt's ids are decoded and sent as text or as a conversation. The reply becomes one id for each
token that the service counted (see `cuelab.text.pieces`), so lengths, caps and pauses are in the
model's own tokens.
"""

from dataclasses import replace
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.types import Sampling
from cuelab.engines.protocol import Ids, NoProbabilities
from cuelab.engines.server.backend import Call
from cuelab.engines.server.chats import Prefill, pack, unpack
from cuelab.engines.server.services import Draw, Generated, Service
from cuelab.engines.stops import Stops
from cuelab.text.pieces import END_ID, TextTokenizer, piece_id, split_evenly

_OPEN_ENDED = "Some words at random:"


def _with_thinking(generated: Generated) -> Generated:
    """Put back the thinking that a service took out of the text."""
    if not generated.reasoning:
        return generated
    text = f"<think>{generated.reasoning}"
    if generated.text or generated.stopped:
        text += f"</think>{generated.text}"
    return replace(generated, text=text, reasoning="")


def _ids_of(generated: Generated, max_tokens: int) -> list[int]:
    count = generated.tokens
    if not 0 <= count <= 2 * max_tokens + 16:
        raise CuelabError(
            f"The service counted {count:,} tokens where {max_tokens:,} was the most."
        )
    if generated.stopped:
        count -= 1  # the last one is the end
    elif count + 1 == max_tokens and generated.text and generated.pieces is None:
        count += 1  # LM Studio counts one too few at the limit
    if generated.text:
        count = max(count, 1)

    pieces = list(generated.pieces or ())
    if "".join(pieces) == generated.text and len(pieces) <= count:
        pieces += [""] * (count - len(pieces))  # the tokens of a stop string, which was cut off
    else:
        pieces = split_evenly(generated.text, count)
    ids = list(map(piece_id, pieces))
    if generated.stopped:
        ids.append(END_ID)
    return ids


class TextDialect:
    """`prefill` says how conversations are continued, if they are sent as such."""

    retokenises = False

    def __init__(
        self,
        service: Service,
        tokenizer: TextTokenizer,
        *,
        prefill: Prefill | None,
        takes_plain_text: bool,
    ) -> None:
        self.service = service
        self.model = service.model
        self.tokenizer = tokenizer
        self._prefill = prefill
        self._takes_plain_text = takes_plain_text

    def open_ended_prompt(self) -> tuple[int, ...]:
        if self._takes_plain_text:
            return self.tokenizer.encode(_OPEN_ENDED)
        question = {"role": "user", "content": "Write some words at random."}
        return self.tokenizer.encode(pack([question], {}) + _OPEN_ENDED)

    def complete(
        self, prompt: Ids, max_tokens: int, seed: int, sampling: Sampling, stops: Stops
    ) -> Call:
        if sampling.ignore_eos:
            raise CuelabError("A service that takes only text cannot go on past an end token.")
        draw = Draw(
            max_tokens=max_tokens,
            seed=seed,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stop=stops.strings,
        )
        text = self.tokenizer.decode(prompt)
        if conversation := unpack(text):
            return self._chat(*conversation, draw=draw)
        call = self.service.complete(text, draw)

        def read(reply: Any) -> list[int]:
            ids = _ids_of(_with_thinking(call.read(reply)), max_tokens)
            if not ids:  # after a shorter reply than was asked for, the engine asks for the rest
                raise CuelabError("The service's context is full. Lower --max-tokens.")
            return ids

        return replace(call, read=read)

    def _chat(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], start: str, *, draw: Draw
    ) -> Call:
        prefill = self._prefill
        assert prefill is not None, "no conversation is packed for a service that takes none"
        call = self.service.chat(messages, variables, draw, prefill=start, style=prefill.style)

        def read(reply: Any) -> list[int]:
            generated = call.read(reply)
            if start and generated.reasoning:
                raise CuelabError(
                    "The service thought before it went on with the cue, so the cue did not open "
                    "the response. Switch its thinking off."
                )
            generated = replace(generated, text=prefill.new_text(generated.text, start))
            ids = _ids_of(_with_thinking(generated), draw.max_tokens)
            if not generated.stopped and len(ids) < draw.max_tokens:
                raise CuelabError(
                    f"The service cut a response at {len(ids):,} tokens, by a limit of its own. "
                    "Lower --max-tokens to that."
                )
            return ids

        return replace(call, read=read)

    def next_tokens(self, prompt: Ids, k: int) -> Call:
        raise NoProbabilities("A service that takes only text gives no next-token probabilities.")

    def score(self, prompt: Ids, continuation: Ids) -> Call:
        raise NoProbabilities("A service that takes only text cannot score given tokens.")
