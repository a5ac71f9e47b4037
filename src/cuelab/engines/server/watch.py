"""Notice when a server comes back from a failure with another model.

A restart shows itself only as an error status, a dropped connection or a time-out. So any such
failure puts the server *in doubt*, and what it says about its model is compared with what it said
at first. One check before the retry would not do: it can reach the old server, while a proxy holds
the retry for the new one. So while there is doubt, a reply is used only after a check that began
when the reply had already arrived. The doubt ends when a request sent after the failure passes
that test.

A server that is not being asked anything can restart without any failure, so it is also checked
after a silence.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

from cuelab.core.errors import CuelabError
from cuelab.engines.server.cards import Ask, Facts
from cuelab.engines.server.errors import Refused, RequestFailed

log = logging.getLogger(__name__)

_SILENCE = 2.0  # seconds


class ModelWatch:
    """Watches one server. `describe` asks it for facts, and `facts` are those that it must keep.

    Without `facts`, the first answer sets them.
    """

    def __init__(
        self, url: str, describe: Callable[[Ask], Awaitable[Facts]], facts: Facts | None = None
    ) -> None:
        self._url = url
        self._describe = describe
        self._facts = facts
        self._can_describe = True
        self._heard_at = time.monotonic()
        self._one_check_at_a_time = asyncio.Lock()

        # Events are ordered by a counter, because a clock could give two of them the same time.
        self._ticks = count(1)
        self._doubted_at = -1  # the latest failure
        self._cleared_at = 0  # the latest end of a doubt
        self._checked_at = 0  # the start of the latest check that passed
        self._failed_check: tuple[int, RequestFailed] | None = None  # with its end

    def doubt(self) -> None:
        """Call this when a request has failed in a way that a restart could explain."""
        self._doubted_at = next(self._ticks)

    async def before_request(self, ask: Ask) -> int:
        """Check the server if need be. Returns the moment of sending, for `after_reply`."""
        if self._facts is None:
            await self._try_first_check(ask)
        elif self._checked_at < self._doubted_at or time.monotonic() - self._heard_at > _SILENCE:
            await self.check(ask)
        return next(self._ticks)

    async def after_reply(self, ask: Ask, *, sent_at: int) -> None:
        """Return only if the reply that has just arrived can be trusted."""
        self._heard_at = time.monotonic()
        if self._facts is None:
            await self._try_first_check(ask)
        if self._facts is None:  # the server works, so it will not answer this later either
            if self._can_describe:
                log.warning("%s lists no models, so a change of model would go unseen.", self._url)
            self._can_describe = False
            return

        if self._doubted_at < self._cleared_at < sent_at:
            return  # there has been no doubt since before the request was sent
        await self.check(ask)
        if self._cleared_at < self._doubted_at < sent_at:
            self._cleared_at = next(self._ticks)

    async def _try_first_check(self, ask: Ask) -> None:
        """A chat endpoint need not list its models, and is still of use if it does not."""
        if self._can_describe:
            with suppress(RequestFailed, Refused):
                await self.check(ask)

    async def check(self, ask: Ask) -> None:
        """Raise unless a check that begins from now on finds the same model.

        Callers that wait together share one check, and its outcome.
        """
        called_at = next(self._ticks)
        async with self._one_check_at_a_time:
            if self._checked_at > called_at:
                return
            if self._failed_check:
                failed_at, failure = self._failed_check
                if failed_at > called_at:
                    raise failure

            began_at = next(self._ticks)
            try:
                facts = await self._describe(ask)
            except RequestFailed as failure:
                self._failed_check = (next(self._ticks), failure)
                raise
            self._require_same(facts)
            self._checked_at = began_at
            self._heard_at = time.monotonic()

    def _require_same(self, facts: Facts) -> None:
        if self._facts is None:
            self._facts = facts
        for name, before in self._facts.items():
            now = facts.get(name, before)
            if now != before:
                self.doubt()  # so that every later request is refused too
                raise CuelabError(
                    f"{self._url} came back with another model: its {name} was {before!r:.200} "
                    f"and is now {now!r:.200}. Start it with the first model, and run the same "
                    "command to go on."
                )
