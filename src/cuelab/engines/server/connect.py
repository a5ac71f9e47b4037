"""Find out what is at a URL, and open an engine on it by the most exact path that it offers.

Token ids are sent where the server takes them and the model's tokenizer can be had. Otherwise text
is. A service is known by what it answers and not by its host, so it may be behind a gateway.
"""

import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from cuelab.core.errors import CuelabError
from cuelab.engines.server.backend import Backend, Call
from cuelab.engines.server.cards import Card, list_cards, llama_cpp_limits
from cuelab.engines.server.dialects import DIALECTS
from cuelab.engines.server.engine import ServerEngine
from cuelab.engines.server.errors import Refused
from cuelab.engines.server.identity import identify
from cuelab.engines.server.ollama import Ollama, read_tags
from cuelab.engines.server.services import SERVICES, LlamaCpp, Service
from cuelab.engines.server.text_path import choose_card, open_text_path
from cuelab.engines.server.transport import Server, Transport
from cuelab.engines.source import ModelSource, find_model

T = TypeVar("T")

log = logging.getLogger(__name__)

_FIRST_PATIENCE = 5.0  # seconds for which a request may keep failing at first contact
_TIMEOUT = 60.0  # seconds
_LOADING_TIMEOUT = 600.0  # a service may load the model at the first request


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """The model that the user named. `api` is auto, tokens, text or chat."""

    name: str
    revision: str | None
    adapter: str | None
    served_model: str | None
    api: str

    @cached_property
    def source(self) -> ModelSource:
        return find_model(self.name, self.adapter, self.revision)

    @property
    def served_name(self) -> str:
        if self.served_model:
            return self.served_model
        if self.revision:
            return f"{self.name}@{self.revision}"  # as LM Studio names a quantisation
        return self.name


class _Contact:
    """The first requests to one server. They are sent from the caller's thread, and waited for."""

    def __init__(self, transport: Transport, server: Server, wanted: Wanted) -> None:
        self._transport = transport
        self._server = server
        self._wanted = wanted
        self._ask = partial(transport.call, seconds=_TIMEOUT, only=server)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self._transport.start(work).result()

    def _send(self, call: Call) -> Any:
        return self._wait(self._ask(call.path, call.body, call.read, seconds=_LOADING_TIMEOUT))

    def _optional(self, ask: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
        """None if the server lacks the endpoint."""
        try:
            return self._wait(ask())
        except Refused as refusal:
            if refusal.is_about_the_account:
                raise
            return None

    def _cards(self) -> list[Card]:
        for version in ("/v1", ""):
            self._server.version = version
            if cards := self._optional(partial(list_cards, self._ask)):
                return cards
        self._server.version = "/v1"
        return []

    def _ollama_cards(self) -> list[Card] | None:
        try:
            return self._wait(self._transport.call_once("/api/tags", read_tags, self._server))
        except CuelabError:
            return None

    def _kind(self) -> tuple[type[Service], list[Card]]:
        try:
            cards = self._cards()
        except CuelabError:
            if self._ollama_cards() == []:
                message = f"Ollama at {self._server.url} has no model. Run `ollama pull` first."
                raise CuelabError(message) from None
            raise
        owners = {str(card.get("owned_by")) for card in cards}
        if cards and all(str(card["id"]).startswith("accounts/") for card in cards):
            owners = {"fireworks"}
        # A gateway lists the models of several owners, and has an interface of its own.
        if len(owners) == 1 and (kind := SERVICES.get(owners.pop())):
            return kind, cards
        if ollama_cards := self._ollama_cards():
            return Ollama, ollama_cards
        return Service, cards

    def _by_tokens(self, cards: list[Card]) -> Backend | None:
        """None if the tokenizer cannot be had or the server takes no ids, and text will do."""
        wanted = self._wanted
        url = self._server.url
        try:
            source = wanted.source
        except CuelabError as error:
            if wanted.api == "tokens" or wanted.adapter or wanted.revision:
                raise
            try:
                choose_card(cards, wanted.served_name, url=url, is_vouched=False)
            except CuelabError as not_served:
                raise CuelabError(f"{error} {not_served}") from None
            log.warning("%s So there is no tokenizer, and %s gets text.", error, url)
            return None
        identifying = identify(
            self._ask, url=url, cards=cards, source=source, served_model=wanted.served_model
        )
        return self._wait(identifying)

    def _by_text(self, kind: type[Service], cards: list[Card]) -> Backend:
        wanted = self._wanted
        url = self._server.url
        if wanted.adapter:
            raise CuelabError("A service that takes only text has no --adapter. Name its model.")
        is_vouched = bool(wanted.served_model)
        card: Card = {"id": wanted.served_name}
        # Hosted services do not list every model that they serve.
        if cards and not (is_vouched and (kind.is_hosted or kind is Service)):
            card = choose_card(cards, wanted.served_name, url=url, is_vouched=is_vouched)
        service = kind(str(card["id"]))
        if "remote_host" in card:  # Ollama passes the requests on to its cloud
            service.is_hosted = True
        if kind is LlamaCpp:
            _, service.concurrency = self._wait(llama_cpp_limits(self._ask))
        facts = self._wait(service.facts(self._ask)) if cards else None
        if service.is_hosted or self._transport.may_charge:
            log.info("Checking what %s can do, which generates at most 100 tokens.", url)
        chat_only = wanted.api == "chat"
        return open_text_path(service, self._send, url=url, facts=facts, chat_only=chat_only)

    def backend(self) -> Backend:
        kind, cards = self._kind()
        api = self._wanted.api
        is_known = any(card.get("owned_by") in DIALECTS for card in cards)
        may_take_ids = bool(cards) and (is_known or kind is Service)
        if api == "tokens" or (api == "auto" and may_take_ids):
            if cards and (backend := self._by_tokens(cards)):
                return backend
            if api == "tokens":
                raise CuelabError(f"{self._server.url} takes no token ids. Leave out --api.")
        return self._by_text(kind, cards)


def _open(
    transport: Transport, wanted: Wanted, *, concurrency: int | None, timeout: float | None
) -> ServerEngine:
    backends = []
    for server in transport.servers:
        backend = _Contact(transport, server, wanted).backend()
        server.slots = concurrency or backend.concurrency
        server.watch = backend.watch or server.watch
        backends.append(backend)
    kinds = {(b.info.engine, b.dialect.model, b.info.revision) for b in backends}
    if len(kinds) > 1:
        raise CuelabError(f"The servers must be of one kind, with one model: {sorted(kinds)}.")
    info = replace(
        backends[0].info,
        context=min(backend.info.context for backend in backends),
        may_charge=backends[0].info.may_charge or transport.may_charge,
    )
    return ServerEngine(transport, dialect=backends[0].dialect, info=info, timeout=timeout)


def connect(
    urls: list[str], wanted: Wanted, *, concurrency: int | None, timeout: float | None
) -> ServerEngine:
    """Every server is checked at once. `concurrency` bounds the requests to each."""
    transport = Transport(urls, patience=_FIRST_PATIENCE)
    try:
        return _open(transport, wanted, concurrency=concurrency, timeout=timeout)
    except BaseException:
        transport.close()
        raise
