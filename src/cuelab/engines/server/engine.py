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
from functools import partial
from itertools import islice
from pathlib import PurePath
from queue import SimpleQueue
from typing import Any, TypeVar

from cuelab.core.errors import CuelabError
from cuelab.core.types import Completion, Request, Sampling
from cuelab.engines.protocol import Ids
from cuelab.engines.server.dialects import Call, LlamaCpp
from cuelab.engines.server.identity import Identity, identify
from cuelab.engines.server.transport import Server, Transport
from cuelab.engines.source import ModelSource
from cuelab.engines.stops import Stops, seed_for_rest

Item = TypeVar("Item")
Result = TypeVar("Result")

log = logging.getLogger(__name__)

_DEFAULT_CONCURRENCY = 256
_MAX_LOGPROBS = 20
# The seconds for which a request may keep failing, at first contact and in the middle of a run.
_FIRST_PATIENCE = 5.0
_PATIENCE = 600.0
_BASE_TIMEOUT = 120.0  # seconds for one request, plus one for each token that it may generate


def _require_one_model(identities: list[Identity]) -> None:
    kinds = set()
    for identity in identities:
        kinds.add((identity.dialect.name, identity.dialect.model, PurePath(identity.root).name))
    if len(kinds) > 1:
        raise CuelabError(f"The servers must be of one kind, with one model: {sorted(kinds)}.")


def _default_concurrency(identity: Identity) -> int:
    if identity.slots:
        return 2 * identity.slots  # so that a request is waiting whenever a slot comes free
    return _DEFAULT_CONCURRENCY


class ServerEngine:
    """An `Engine` on servers that all hold the source's model. They are checked at once.

    `concurrency` bounds the requests to each server, and `timeout` is the seconds allowed for one.
    """

    def __init__(
        self,
        source: ModelSource,
        urls: list[str],
        *,
        served_model: str | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
    ) -> None:
        self.tokenizer = source.tokenizer
        self._timeout = timeout
        self._vocabulary = max(len(self.tokenizer), source.config.get_text_config().vocab_size)
        self.transport = Transport(urls, patience=_FIRST_PATIENCE)
        weakref.finalize(self, self.transport.close)

        identities = []
        for server in self.transport.servers:
            identifying = identify(self.transport, server, source, served_model)
            identity = self.transport.start(identifying).result()
            server.slots = concurrency or _default_concurrency(identity)
            identities.append(identity)
        _require_one_model(identities)
        self.transport.patience = _PATIENCE
        self._max_in_flight = sum(server.slots for server in self.transport.servers)

        self.dialect = identities[0].dialect
        on_laptop = isinstance(self.dialect, LlamaCpp)
        self.info = replace(
            source.info,
            engine=f"{self.dialect.name} server ({PurePath(identities[0].root).name})",
            dtype="the server's",
            context=min(identity.context or source.info.context for identity in identities),
            accelerated=not on_laptop,
            queues_ahead=not on_laptop,
        )
        self._fixed_seed_urls: list[str] | None = None  # known after `prepare`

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
        while True:
            max_tokens = remaining.max_tokens - len(remaining.resumed)
            call = self.dialect.complete(
                prompt=(*remaining.prompt, *remaining.resumed),
                max_tokens=max_tokens,
                seed=seed_for_rest(remaining),
                sampling=sampling,
                stops=stops,
            )
            call = replace(call, read=partial(self._read_valid_ids, call.read))
            new_tokens = await self._send(call, max_tokens=max_tokens, only=only)
            result = stops.settle(remaining, new_tokens)
            if isinstance(result, Completion):
                return replace(result, request=request)
            remaining = result

    def _read_valid_ids(self, read: Callable[[Any], list[int]], reply: Any) -> list[int]:
        ids = read(reply)
        if not ids or min(ids) < 0 or max(ids) >= self._vocabulary:
            raise ValueError("no tokens, or ids outside the vocabulary")
        return ids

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
        sampling = Sampling(temperature=1.5, top_p=1.0)
        stops = Stops(self.tokenizer, self.info.end_ids, sampling)
        prompt = self.tokenizer.encode_prompt("Some words at random:")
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
