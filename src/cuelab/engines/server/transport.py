"""HTTP to a pool of servers that hold the same model: sharing the load, and trying again."""

import asyncio
import json
import logging
import os
import random
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from threading import Thread
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from cuelab.core.errors import CuelabError, first_line
from cuelab.text.escapes import escape

T = TypeVar("T")
KEY_VARIABLE = "CUELAB_API_KEY"
_MAX_REPLY = 2**28  # bytes
_LONGEST_WAIT = 30.0  # between tries, unless the server asks for longer

log = logging.getLogger(__name__)


class Refused(CuelabError):
    """The server answered that it will not do this, so there is no use in asking again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Failed(Exception):
    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


@dataclass(eq=False)
class Server:
    url: str  # without /v1
    slots: int = 1  # most requests in flight
    models: Any = None  # what it served when it was checked
    busy: int = 0
    failures: int = 0  # in a row
    resume_at: float = 0.0
    was_down: bool = False


def parse_url(text: str) -> str:
    try:
        parts = urlsplit(text.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise CuelabError("A server's URL must be like http://localhost:8000.")
    if parts.username or parts.password or parts.query:
        raise CuelabError(f"Keep credentials and queries out of the URL; set {KEY_VARIABLE}.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    path = path.removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def served_models(listing: Any) -> list[tuple[str, str]]:
    """The id and the root of each model in a reply to /v1/models."""
    return [(str(card["id"]), str(card.get("root") or card["id"])) for card in listing["data"]]


def _retry_after(header: str | None) -> float | None:
    with suppress(ValueError, TypeError):
        return float(header or "")
    with suppress(ValueError, TypeError):
        return parsedate_to_datetime(header or "").timestamp() - time.time()
    return None


class Transport:
    """Requests run on a thread of their own, so they go on while the caller grades and stores."""

    def __init__(self, urls: list[str], patience: float) -> None:
        self.servers = [Server(url) for url in dict.fromkeys(map(parse_url, urls))]
        self.patience = patience  # seconds for which one request may keep failing
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CuelabError(f"{KEY_VARIABLE} holds characters that a header cannot.")
        self._loop, self._changed = asyncio.new_event_loop(), asyncio.Condition()
        self._thread = Thread(target=self._loop.run_forever, name="cuelab-http", daemon=True)
        self._thread.start()
        self._session = self.start(self._open()).result()

    async def _open(self) -> aiohttp.ClientSession:
        # aiohttp reads no proxy from the environment, so the key goes to the named servers only.
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        self.start(self._session.close()).add_done_callback(
            lambda _: self._loop.call_soon_threadsafe(self._loop.stop)
        )
        with suppress(RuntimeError):  # collected on the loop's own thread
            self._thread.join(5)
            self._loop.close()

    def _safe(self, text: str) -> str:
        """A server's words, fit for a message."""
        return escape((text.replace(self._key, "[key]") if self._key else text).strip()[:300])

    async def _once(
        self, server: Server, path: str, body: Any, read: Callable[[Any], T], seconds: float
    ) -> T:
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                server.url + path,
                json=body,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=10),
            ) as response:
                data = bytearray()
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > _MAX_REPLY:
                        raise CuelabError(f"{server.url} sent a reply of over 256 MiB.")
        except TimeoutError as error:
            raise _Failed(f"no reply in {seconds:.0f} s") from error
        except aiohttp.ClientError as error:
            server.was_down = True
            raise _Failed(self._safe(first_line(error))) from None
        status = response.status
        if status == 200:
            try:
                return read(json.loads(data))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise _Failed(f"an unusable reply ({self._safe(repr(error))})") from None
        said = f"HTTP {status}: {self._safe(data.decode(errors='replace'))}"
        if status in (408, 429) or (status >= 500 and status != 501):
            raise _Failed(said, _retry_after(response.headers.get("Retry-After")))
        hint = f" Set {KEY_VARIABLE} to its key." if status in (401, 403) else ""
        hint += " Redirects are not followed; give the final URL." if status < 400 else ""
        raise Refused(f"{server.url}{path} refused the request ({said}).{hint}", status)

    async def _take(self, servers: list[Server], give_up_at: float) -> Server:
        """The least loaded server that is not resting."""
        async with self._changed:
            while True:
                now = time.monotonic()
                free = [s for s in servers if s.busy < s.slots]
                if ready := [server for server in free if server.resume_at <= now]:
                    server = min(ready, key=lambda s: (s.failures, s.busy / s.slots))
                    server.busy += 1
                    return server
                if min(server.resume_at for server in servers) > max(give_up_at, now + 3600):
                    raise CuelabError(f"{servers[0].url} asks for a pause of over an hour.")
                rest = min((server.resume_at - now for server in free), default=None)
                with suppress(TimeoutError):
                    async with asyncio.timeout(rest):
                        await self._changed.wait()

    async def _give_back(self, server: Server, everyone: bool) -> None:
        server.busy -= 1
        async with self._changed:
            self._changed.notify(10**9 if everyone else 1)

    async def call(
        self,
        path: str,
        body: Any,
        read: Callable[[Any], T],
        seconds: float,
        only: Server | None = None,
    ) -> T:
        """`read` takes the JSON apart; a reply that it cannot is a failure like any other."""
        give_up_at = float("inf")
        while True:
            server = await self._take([only] if only else self.servers, give_up_at)
            began, changed = time.monotonic(), True
            try:
                if server.was_down and server.models:
                    models = await self._once(server, "/v1/models", None, served_models, seconds)
                    if not set(server.models) <= set(models):
                        raise CuelabError(f"{server.url} came back with another model.")
                    server.was_down = False
                result = await self._once(server, path, body, read, seconds)
                changed, server.failures = server.failures > 0, 0
                return result
            except _Failed as failure:
                now = time.monotonic()
                self._rest(server, failure, began)
                give_up_at = min(give_up_at, now + self.patience)
                if now >= give_up_at:
                    raise CuelabError(f"{server.url}{path} keeps failing: {failure}") from None
                seconds *= 2 if now - began >= seconds else 1  # it may only be slow
            finally:
                await self._give_back(server, changed)

    def _rest(self, server: Server, failure: _Failed, began: float) -> None:
        now = time.monotonic()
        if began >= server.resume_at:  # requests that fail together count once
            server.failures += 1
            backoff = min(_LONGEST_WAIT, 0.1 * 2 ** min(server.failures, 10))
            server.resume_at = now + backoff * random.uniform(0.5, 1)
            if server.failures == 3:
                log.warning("%s is failing (%s). Trying again.", server.url, failure)
        server.resume_at = max(server.resume_at, now + (failure.wait or 0))
