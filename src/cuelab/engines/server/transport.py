"""HTTP to a pool of servers that hold the same model: sharing the load, and trying again.

Each request goes to the least loaded server that has a free slot. After a failure that server rests
for an exponentially growing time, and the request goes to whichever is ready next. No reply is
returned before the server's `ModelWatch` has agreed to it.
"""

import asyncio
import json
import logging
import os
import random
import ssl
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from threading import Thread
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from cuelab.core.errors import CuelabError, first_line
from cuelab.engines.server.cards import model_facts, served_models
from cuelab.engines.server.errors import Looping, Refused, RequestFailed
from cuelab.engines.server.proxies import is_loopback, proxy_for
from cuelab.engines.server.watch import ModelWatch
from cuelab.text.escapes import escape

__all__ = ["KEY_VARIABLE", "Server", "Transport", "parse_url", "served_models"]

T = TypeVar("T")

KEY_VARIABLE = "CUELAB_API_KEY"
_MAX_REPLY_BYTES = 2**28
_MAX_BACKOFF = 30.0  # seconds between tries, unless the server asks for longer
_MAX_PAUSE = 3600.0  # seconds that a server may ask for
_UNKNOWN_PATH = b'{"error":"Unexpected endpoint'  # how LM Studio says 404, with status 200
_LOOPING = b"token repeat limit reached"
# What a reader raises on a reply that does not have the form that it expects.
_UNUSABLE_REPLY = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Server:
    """One server of the pool, and how it has been doing."""

    url: str  # without /v1
    version: str = "/v1"  # what comes before OpenAI's endpoints; "" if the URL already has it
    slots: int = 1  # most requests in flight
    in_flight: int = 0
    failures: int = 0  # in a row
    rests_until: float = 0.0
    watch: ModelWatch | None = None

    def url_of(self, path: str) -> str:
        if path.startswith("/v1/"):
            return self.url + self.version + path.removeprefix("/v1")
        return self.url + path


def parse_url(text: str) -> str:
    """A server's root, from that or from the URL of one of its OpenAI endpoints."""
    try:
        parts = urlsplit(text.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise CuelabError("A server's URL must be like http://localhost:8000.")
    if parts.username or parts.password or parts.query:
        raise CuelabError(f"Keep credentials and queries out of the URL; set {KEY_VARIABLE}.")
    path = parts.path.rstrip("/")
    for suffix in ("/completions", "/chat", "/v1", "/beta"):
        path = path.removesuffix(suffix)
    return f"{parts.scheme}://{parts.netloc}{path}"


def _retry_after(header: str) -> float | None:
    """Seconds to wait. The header gives either those or a date."""
    with suppress(ValueError, TypeError):
        return float(header)
    with suppress(ValueError, TypeError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return None


class Transport:
    """Requests run on a thread of their own, so they go on while the caller grades and stores.

    `patience` is the number of seconds for which one request may keep failing.
    """

    def __init__(self, urls: list[str], patience: float) -> None:
        self.servers = [Server(url) for url in dict.fromkeys(map(parse_url, urls))]
        self.patience = patience
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CuelabError(f"{KEY_VARIABLE} holds characters that a header cannot.")
        self._proxies = {server.url: proxy_for(server.url) for server in self.servers}
        self._slot_freed = asyncio.Condition()
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="cuelab-http", daemon=True)
        self._thread.start()
        self._session = self.start(self._open_session()).result()

    async def _open_session(self) -> aiohttp.ClientSession:
        tls: ssl.SSLContext | bool = True
        if any(server.url.startswith("https:") for server in self.servers):
            tls = ssl.create_default_context()  # which reads SSL_CERT_FILE
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls))

    @property
    def may_charge(self) -> bool:
        """Whether a server is on another machine, or is given a key."""
        return bool(self._key) or not all(is_loopback(server.url) for server in self.servers)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine on the transport's thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        closed = self.start(self._session.close())
        closed.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        # The garbage collector may call this on the loop's own thread, which cannot join itself.
        with suppress(RuntimeError):
            self._thread.join(timeout=5)
            self._loop.close()

    async def call(
        self,
        path: str,
        body: Any,
        read: Callable[[Any], T],
        seconds: float,
        only: Server | None = None,
    ) -> T:
        """POST the body, or GET if it is None, and return what `read` makes of the JSON reply.

        A reply that `read` cannot take apart is a failure like any other. Each try may take
        `seconds`, and goes to any server unless one is given as `only`.
        """
        servers = [only] if only else self.servers
        give_up_at = float("inf")
        while True:
            server = await self._take_slot(servers, give_up_at)
            began_at = time.monotonic()
            health_changed = True
            try:
                result = await self._watched_request(server, path, body, read, seconds=seconds)
                health_changed = server.failures > 0
                server.failures = 0
                return result
            except RequestFailed as failure:
                self._note_failure(server, failure, began_at=began_at)
                now = time.monotonic()
                give_up_at = min(give_up_at, now + self.patience)
                if now >= give_up_at:
                    raise CuelabError(f"{server.url_of(path)} keeps failing: {failure}") from None
                if now - began_at >= seconds:
                    seconds *= 2  # the server may only be slow
            finally:
                await self._release_slot(server, wake_all=health_changed)

    async def call_once(self, path: str, read: Callable[[Any], T], server: Server) -> T:
        """GET an endpoint that the server may lack, whatever it then answers."""
        try:
            return await self._request(server, path, None, read, seconds=30)
        except RequestFailed as failure:
            raise CuelabError(f"{server.url_of(path)} failed: {failure}") from None

    async def _watched_request(
        self, server: Server, path: str, body: Any, read: Callable[[Any], T], *, seconds: float
    ) -> T:
        """One try. Its checks run in its own slot, so they stay within the server's bound."""
        if server.watch is None and body and "model" in body:
            # Unless the caller has set up a watch, the model that it names must stay the same.
            server.watch = ModelWatch(server.url, partial(model_facts, name=body["model"]))
        ask = partial(self._request, server, seconds=seconds)
        watch = server.watch
        if watch is None:
            return await ask(path, body, read)

        sent_at = await watch.before_request(ask)
        try:
            result = await ask(path, body, read)
        except Looping:
            raise
        except Refused:
            # If another model is the reason for the refusal, that is the clearer error.
            with suppress(RequestFailed, Refused):
                await watch.check(ask)
            raise
        await watch.after_reply(ask, sent_at=sent_at)
        return result

    async def _request(
        self, server: Server, path: str, body: Any, read: Callable[[Any], T], *, seconds: float
    ) -> T:
        # Not a header of the session, which some versions of aiohttp send to a proxy too.
        headers = {}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        url = server.url_of(path)
        try:
            async with self._session.request(
                method="GET" if body is None else "POST",
                url=url,
                json=body,
                headers=headers,
                proxy=self._proxies[server.url],
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=10),
            ) as response:
                data = bytearray()
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > _MAX_REPLY_BYTES:
                        raise CuelabError(f"{server.url} sent a reply of over 256 MiB.")
        except TimeoutError as error:
            raise RequestFailed(f"no reply in {seconds:.0f} s") from error
        except aiohttp.ClientHttpProxyError as error:  # whose text may hold the proxy's password
            raise RequestFailed(f"the proxy answered HTTP {error.status}") from None
        except aiohttp.ClientError as error:
            raise RequestFailed(self._quotable(first_line(error))) from None

        if response.status != 200:
            raise self._error_for(response, data, url=url)
        if data.startswith(_UNKNOWN_PATH):
            raise Refused(f"{url} is not an endpoint of this server.", 404)
        try:
            return read(json.loads(data))
        except _UNUSABLE_REPLY as error:
            raise RequestFailed(f"an unusable reply ({self._quotable(repr(error))})") from None

    def _error_for(
        self, response: aiohttp.ClientResponse, data: bytearray, *, url: str
    ) -> RequestFailed | Refused:
        status = response.status
        description = f"HTTP {status}: {self._quotable(data.decode(errors='replace'))}"
        if _LOOPING in data:
            return Looping(f"{url} dropped a response ({description}).", status)
        if status in (408, 429) or (status >= 500 and status != 501):
            retry_after = _retry_after(response.headers.get("Retry-After", ""))
            return RequestFailed(description, retry_after=retry_after, rate_limited=status == 429)
        message = f"{url} refused the request ({description})."
        if status in (401, 403) and not self._key:
            message += f" Set {KEY_VARIABLE} to its key."
        elif status == 401:
            message += f" Check the key in {KEY_VARIABLE}."
        elif status < 400:
            message += " Redirects are not followed; give the final URL."
        return Refused(message, status)

    def _quotable(self, text: str) -> str:
        """A server's words, shortened and escaped for a message, and without the key."""
        if self._key:
            text = text.replace(self._key, "[key]")
        return escape(text.strip()[:300])

    async def _take_slot(self, servers: list[Server], give_up_at: float) -> Server:
        """Wait for a server that has a free slot and is not resting, and take the best of them."""
        async with self._slot_freed:
            while True:
                now = time.monotonic()
                with_room = [server for server in servers if server.in_flight < server.slots]
                ready = [server for server in with_room if server.rests_until <= now]
                if ready:
                    best = min(ready, key=_failures_and_load)
                    best.in_flight += 1
                    return best

                first_back_at = min(server.rests_until for server in servers)
                if first_back_at > max(give_up_at, now + _MAX_PAUSE):
                    raise CuelabError(f"{servers[0].url} asks for a pause of over an hour.")
                timeout = min((server.rests_until - now for server in with_room), default=None)
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await self._slot_freed.wait()

    async def _release_slot(self, server: Server, *, wake_all: bool) -> None:
        server.in_flight -= 1
        async with self._slot_freed:
            if wake_all:
                self._slot_freed.notify_all()
            else:
                self._slot_freed.notify()

    def _note_failure(self, server: Server, failure: RequestFailed, *, began_at: float) -> None:
        """Put the server's model in doubt, and let the server rest."""
        if server.watch and not failure.rate_limited:
            server.watch.doubt()
        now = time.monotonic()
        if began_at >= server.rests_until:  # requests that fail together count once
            server.failures += 1
            backoff = min(_MAX_BACKOFF, 0.1 * 2 ** min(server.failures, 10))
            server.rests_until = now + backoff * random.uniform(0.5, 1)
            if server.failures == 3:
                log.warning("%s is failing (%s). Trying again.", server.url, failure)
        server.rests_until = max(server.rests_until, now + (failure.retry_after or 0))


def _failures_and_load(server: Server) -> tuple[int, float]:
    return server.failures, server.in_flight / server.slots
