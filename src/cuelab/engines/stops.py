"""When a rollout ends, and what its text is.

A rollout ends at an end token, at the token that completes a stop string, or at its cap. Back ends
differ on each of these, so every engine applies the rules here to the tokens that it gets.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import seed_of
from cuelab.core.types import Completion, Finish, Request, Sampling
from cuelab.text.tokenizer import Tokenizer


class Stops:
    """The stopping rules for one model and one `Sampling`.

    `ids` and `strings` are what ends a rollout, and are empty under `ignore_eos`. `end_ids` are
    the model's end tokens in either case.
    """

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int], sampling: Sampling) -> None:
        self._tokenizer = tokenizer
        self.end_ids = list(end_ids)
        self.ids: frozenset[int] = frozenset()
        self.strings: tuple[str, ...] = ()
        if not sampling.ignore_eos:
            self.ids = frozenset(end_ids)
            self.strings = sampling.stop
        # A token holds at least one byte, so no stop string spans more tokens than this.
        self._longest_stop = max((len(stop.encode()) for stop in self.strings), default=0)
        # A token that holds part of a character decodes to U+FFFD.
        self._last_characters = {stop[-1] for stop in self.strings} | {"\ufffd"}
        self._has_last_character: dict[int, bool] = {}  # by token

    def finish(self, tokens: Sequence[int], start: int, max_tokens: int) -> Finish | None:
        """How the last token ends a rollout that begins at tokens[start], or None if it goes on."""
        if tokens[-1] in self.ids:
            return "stop"
        if self.strings and self._completes_stop_string(tokens, start):
            return "stop"
        if len(tokens) - start >= max_tokens:
            return "length"
        return None

    def _completes_stop_string(self, tokens: Sequence[int], start: int) -> bool:
        decode = self._tokenizer.decode_continuation
        last = tokens[-1]
        # Decoding the tail is slow, and only a token with a stop's last character can complete it.
        if last not in self._has_last_character:
            self._has_last_character[last] = not self._last_characters.isdisjoint(decode([last]))
        if not self._has_last_character[last]:
            return False
        begin = max(start, len(tokens) - self._longest_stop)
        tail = decode(tokens[begin:])
        if self._tokenizer.is_text:  # a piece of a service's text may be empty
            wanted = self._longest_stop + len(decode([last]))
            while begin > start and len(tail) < wanted:
                begin -= 1
                tail = decode([tokens[begin]]) + tail
        return any(stop in tail for stop in self.strings)

    def read(self, token_ids: Sequence[int]) -> tuple[str, str | None]:
        """A rollout's text up to its stop, and the end token or stop string, if there is one."""
        decode = self._tokenizer.decode_continuation
        if token_ids and token_ids[-1] in self.ids:
            return decode(token_ids[:-1]), decode(token_ids[-1:])
        text = decode(token_ids)
        found = [(text.index(stop), stop) for stop in self.strings if stop in text]
        if not found:
            return text, None
        position, stop = min(found)
        return text[:position], stop

    def settle(self, request: Request, new: Sequence[int]) -> Completion | Request:
        """Apply these rules to new tokens from a back end that has stopping rules of its own.

        If it ran on, the excess is cut. If it stopped early, the result is a request for the rest.
        """
        if not new:
            raise CuelabError("The engine returned a rollout with no tokens.")
        tokens = list(request.resumed)
        for token in new:
            tokens.append(token)
            finish = self.finish(tokens, start=0, max_tokens=request.max_tokens)
            if finish:
                return Completion(request=request, token_ids=tuple(tokens), finish=finish)
        return replace(request, resumed=tuple(tokens))


def seed_for_rest(request: Request) -> int:
    """Back ends restart their random stream with each request, so a continuation needs its own."""
    if request.resumed:
        return seed_of(request.seed, len(request.resumed))
    return request.seed
