"""The engine on inference servers.

Each rollout is one request with its own seed, and a bounded number of them are in flight. A server
is trusted only to produce tokens: cuelab checks that its seeds work, and applies its own stopping
rules to every reply.
"""

import logging
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.types import Completion, Request, Sampling, TokenMask
from cuelab.engines.protocol import EngineInfo, Ids
from cuelab.engines.server.backend import Call, Dialect
from cuelab.engines.server.dialects import LlamaCpp
from cuelab.engines.server.errors import Looping
from cuelab.engines.server.transport import Server, Transport
from cuelab.engines.stops import Stops, seed_for_rest

Item = TypeVar("Item")
Result = TypeVar("Result")

log = logging.getLogger(__name__)

_MAX_LOGPROBS = 20
_PATIENCE = 600.0  # seconds for which a request may keep failing in the middle of a run
_BASE_TIMEOUT = 120.0  # seconds for one request, plus one for each token that it may generate
_MASKED_AT_ONCE = 3  # tokens; a ban's mask seldom stays the same for longer


def _drawn_under_the_right_mask(
    tokens: list[int], ban: TokenMask, state: str
) -> tuple[list[int], str]:
    """A request has one mask, so its tokens count only until the ban calls for another.

    Returns those tokens, and the ban's state after them.
    """
    sent = ban.masked(state)
    for count, token in enumerate(tokens, start=1):
        state = ban.after(state, token)
        if not np.array_equal(ban.masked(state), sent):
            return tokens[:count], state
    return tokens, state


class ServerEngine:
    """An `Engine` on servers that all hold one model. `connect` opens it.

    `timeout` is the seconds allowed for one request.
    """

    def __init__(
        self, transport: Transport, *, dialect: Dialect, info: EngineInfo, timeout: float | None
    ) -> None:
        self.transport = transport
        self.dialect = dialect
        self.info = info
        self.tokenizer = dialect.tokenizer
        self._timeout = timeout
        self._max_in_flight = sum(server.slots for server in transport.servers)
        self._fixed_seed_urls: list[str] | None = None  # known after `prepare`
        transport.patience = _PATIENCE
        # A service's tokenizer asks it for chat templates, and may outlive the engine.
        last_user = self.tokenizer if self.tokenizer.is_text else self
        weakref.finalize(last_user, transport.close)

    async def _send(self, call: Call, *, max_tokens: int = 1, only: Server | None = None) -> Any:
        seconds = self._timeout or _BASE_TIMEOUT + max_tokens
        return await self.transport.call(
            path=call.path, body=call.body, read=call.read, seconds=seconds, only=only
        )

    async def _complete(
        self, request: Request, sampling: Sampling, stops: Stops, only: Server | None = None
    ) -> Completion:
        """If the server stops early by a limit of its own, it is asked for the rest."""
        remaining = request
        at_once = request.max_tokens
        ban = request.ban
        state = ""
        if ban is not None:
            at_once = _MASKED_AT_ONCE
            state = ban.start(request.prompt, request.resumed)
        while True:
            max_tokens = min(at_once, remaining.max_tokens - len(remaining.resumed))
            call = self.dialect.complete(
                prompt=(*remaining.prompt, *remaining.resumed),
                max_tokens=max_tokens,
                seed=seed_for_rest(remaining),
                sampling=sampling,
                stops=stops,
            )
            if ban is not None:
                assert isinstance(self.dialect, LlamaCpp), "no other server says that it bans"
                call = self.dialect.with_mask(call, ban.masked(state).tolist())
            try:
                new_tokens = await self._send(call, max_tokens=max_tokens, only=only)
            except Looping:
                if max_tokens == 1:
                    raise
                at_once = max_tokens // 2  # with the same seed, this gives its first part
                continue
            if ban is not None:
                new_tokens, state = _drawn_under_the_right_mask(new_tokens, ban, state)
            result = stops.settle(remaining, new_tokens)
            if isinstance(result, Completion):
                return replace(result, request=request)
            remaining = result

    def _as_completed(
        self, work: Callable[[Item], Coroutine[Any, Any, Result]], items: Iterable[Item]
    ) -> Iterator[Result]:
        """The result of `work` on each item, as they finish, with a bounded number in flight."""
        waiting = iter(items)
        running: set[Future[Result]] = set()
        finished: SimpleQueue[Future[Result]] = SimpleQueue()
        try:
            while True:
                for item in islice(waiting, self._max_in_flight - len(running)):
                    future = self.transport.start(work(item))
                    running.add(future)
                    future.add_done_callback(finished.put)
                if not running:
                    return
                future = finished.get()
                running.remove(future)
                yield future.result()
        finally:
            for future in running:
                future.cancel()

    def prepare(self) -> None:
        if self._fixed_seed_urls is not None:
            return
        fixed_seed_urls = []
        for server in self.transport.servers:
            first, again, second, third = self._try_seeds(server, seeds=(1, 1, 2, 3))
            if first != again:
                log.warning("%s does not repeat a seed's rollout. Results stay valid.", server.url)
            elif first == second == third:
                fixed_seed_urls.append(server.url)
        if self.dialect.retokenises:
            log.warning("The server returns no token ids, so its text is tokenised again here.")
        self._fixed_seed_urls = fixed_seed_urls

    def _try_seeds(self, server: Server, seeds: Sequence[int]) -> list[tuple[int, ...]]:
        """A short rollout for each seed, from a prompt that could go on in many ways."""
        temperature = 1.5
        if self.tokenizer.is_text:
            temperature = 1.0  # the most that Together takes
        sampling = Sampling(temperature=temperature, top_p=1.0)
        stops = Stops(self.tokenizer, self.info.end_ids, sampling)
        prompt = self.dialect.open_ended_prompt()
        rollouts = []
        for seed in seeds:
            request = Request(prompt=prompt, seed=seed, max_tokens=8)
            future = self.transport.start(self._complete(request, sampling, stops, only=server))
            rollouts.append(future.result().token_ids)
        return rollouts

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        self.prepare()
        if self._fixed_seed_urls and sampling.temperature:
            raise CuelabError(
                f"{self._fixed_seed_urls[0]} gives the same text for every seed, so its rollouts "
                "would be copies. Restart it without a fixed seed or forced greedy decoding."
            )
        stops = Stops(self.tokenizer, self.info.end_ids, sampling)

        def complete(request: Request) -> Coroutine[Any, Any, Completion]:
            self.info.check(request)
            return self._complete(request, sampling, stops)

        yield from self._as_completed(complete, requests)

    def _send_all(self, calls: Sequence[Call]) -> list[Any]:
        """The calls' results, in their order."""

        async def send(index: int) -> tuple[int, Any]:
            return index, await self._send(calls[index])

        results: list[Any] = [None] * len(calls)
        for index, result in self._as_completed(send, range(len(calls))):
            results[index] = result
        return results

    def next_tokens(self, prompts: Sequence[Ids], k: int) -> list[list[tuple[int, float]]]:
        if k > _MAX_LOGPROBS:
            raise CuelabError(
                f"A server gives at most {_MAX_LOGPROBS} next tokens, not {k}. "
                "Full distributions need --engine embedded."
            )
        return self._send_all([self.dialect.next_tokens(prompt, k) for prompt in prompts])

    def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[list[float]]:
        return self._send_all([self.dialect.score(*pair) for pair in pairs])
