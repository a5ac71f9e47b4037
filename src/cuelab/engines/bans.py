"""How a ban reaches a sampler in another process, and the check that it was applied there."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cuelab.core.errors import CuelabError
from cuelab.core.types import Request

VLLM_PROCESSOR = "cuelab.engines.vllm_ban:BanProcessor"
_KEY = "cuelab_ban"


class BanArgument(NamedTuple):
    """`state` is the ban's after the `prompt_length` tokens that the sampler is given."""

    words: tuple[str, ...]
    state: str
    prompt_length: int


def ban_argument(request: Request) -> dict[str, Any] | None:
    """For vLLM's `extra_args`. A state may hold half a character, so it goes as bytes in hex."""
    if request.ban is None:
        return None
    state = request.ban.start(request.prompt, request.resumed).encode(errors="surrogateescape")
    prompt_length = len(request.prompt) + len(request.resumed)
    return {_KEY: [list(request.ban.words), state.hex(), prompt_length]}


def read_ban_argument(extra_args: Mapping[str, Any] | None) -> BanArgument | None:
    if not extra_args or _KEY not in extra_args:
        return None
    words, state, prompt_length = extra_args[_KEY]
    state = bytes.fromhex(state).decode(errors="surrogateescape")
    return BanArgument(words=tuple(words), state=state, prompt_length=prompt_length)


def require_ban_kept(request: Request, new_tokens: Sequence[int], *, engine: str) -> None:
    ban = request.ban
    if ban is None:
        return
    state = ban.start(request.prompt, request.resumed)
    for token in new_tokens:
        masked = ban.masked(state)
        place = masked.searchsorted(token)
        if place < len(masked) and masked[place] == token:
            raise CuelabError(
                f"{engine} sampled a token that --ban rules out, so it does not apply the ban. Use "
                "--engine embedded."
            )
        state = ban.after(state, token)
