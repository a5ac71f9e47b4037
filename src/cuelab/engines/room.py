"""What a study tells an engine about memory: how long its sequences get, and when it is done.

Only engines that hold a model in this process care. This module imports no torch.
"""

from typing import Protocol, runtime_checkable

from cuelab.core.errors import CuelabError


class DoesNotFit(CuelabError):
    """The job needs more memory than there is. The message says what would fit."""


@runtime_checkable
class HoldsModel(Protocol):
    """An engine whose weights and KV cache are in this machine's memory."""

    def expect(self, tokens: int) -> None:
        """A prompt and its rollout may have this many tokens. It counts when the model loads."""

    def release(self) -> None:
        """Give the GPU's memory back. The model loads again if it is used again."""


def expect_tokens(engine: object, tokens: int) -> None:
    if isinstance(engine, HoldsModel):
        engine.expect(tokens)
