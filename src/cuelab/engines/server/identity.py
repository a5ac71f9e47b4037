"""Find out what a server is, and make sure that it serves the model that the user named.

cuelab sends token ids from the named model's tokenizer, and records that model in the run. A server
with another model would answer all the same, so its name, size and tokenizer are checked first.
"""

import logging
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.engines.server.cards import (
    Ask,
    Card,
    Facts,
    base_card,
    list_cards,
    model_facts,
    root_of,
)
from cuelab.engines.server.dialects import DIALECTS, Generic, LlamaCpp, OpenAI
from cuelab.engines.server.errors import Refused
from cuelab.engines.server.transport import Server, Transport
from cuelab.engines.server.watch import ModelWatch
from cuelab.engines.source import ModelSource

log = logging.getLogger(__name__)

_TIMEOUT = 60.0  # seconds
_TEST_TEXT = "Okay, so $\\frac{3}{4}$ of the 1,250 naïve café owners said: wait.\n\nAnswer: 938"
_FORMAT_SUFFIX = re.compile(r"([-_.](gguf|bf16|fp?16|fp?32|i?q\d\w*))+$")
_NO_SUCH_ENDPOINT = (404, 405, 501)


@dataclass(frozen=True, slots=True, kw_only=True)
class Identity:
    """What one server turned out to be."""

    dialect: OpenAI
    root: str  # the weights behind the served name
    context: int | None
    slots: int | None  # how many requests it works on at once, if it says


def _normalised(name: str) -> str:
    """Org/Name-1B, its path in the Hub's cache and name-1b-f16.gguf all give name1b."""
    in_hub_cache = re.search(r"models--[^/]+?--([^/]+)/snapshots", name)
    last_part = re.split(r"[/\\]", name.rstrip("/"))[-1]
    if in_hub_cache:
        last_part = in_hub_cache[1]
    without_tag = last_part.lower().split(":")[0]
    return re.sub(r"[^a-z0-9]", "", _FORMAT_SUFFIX.sub("", without_tag))


def _choose_card(
    cards: list[Card], source: ModelSource, *, served_model: str | None, url: str
) -> Card:
    wanted = str(source.adapter or source.name)
    for card in cards:
        if served_model is not None:
            matches = str(card["id"]) == served_model
        else:
            same_kind = bool(card.get("parent")) == bool(source.adapter)
            matches = same_kind and _normalised(root_of(card)) == _normalised(wanted)
        if matches:
            return card

    offered = []
    for card in cards[:10]:
        name = str(card["id"])
        if root_of(card) == name:
            offered.append(repr(name))
        else:
            offered.append(f"{name!r} from {root_of(card)!r}")
    message = f"{url} serves {', '.join(offered)}, not {served_model or wanted}."
    if not served_model:
        message += " If one of these is that model, name it with --served-model."
    raise CuelabError(message)


def _require_same_size(card: Card, source: ModelSource, *, url: str) -> None:
    served_size = (card.get("meta") or {}).get("n_embd")  # only llama.cpp says
    own_size = getattr(source.config.get_text_config(), "hidden_size", served_size)
    if served_size is not None and served_size != own_size:
        raise CuelabError(f"{url} serves a model of another size than {source.name}.")


async def _tokenize_test_text(ask: Ask, dialect: OpenAI) -> Any:
    """The server's ids for the text, or None if it has no such endpoint."""
    call = dialect.tokenize(_TEST_TEXT)
    try:
        return await ask(call.path, call.body, call.read)
    except Refused as refusal:
        if refusal.status in _NO_SUCH_ENDPOINT:
            return None
        raise


def _require_same_tokenizer(ids: Any, source: ModelSource, *, url: str) -> None:
    """The text may be split differently, since only ids are sent. They must mean the same."""
    tokenizer = source.tokenizer
    are_known = all(isinstance(token, int) and 0 <= token < len(tokenizer) for token in ids)
    if not are_known or tokenizer.decode(ids).strip() != _TEST_TEXT:
        raise CuelabError(f"{url} has another tokenizer than {source.name}.")


def _tokenizer_facts(ids: Any) -> Facts:
    if ids is None:
        return {}
    return {"tokenizer's fingerprint": digest(ids)}


async def _describe(ask: Ask, *, dialect: OpenAI) -> Facts:
    """The same facts that `identify` collects, as they are now."""
    facts = await model_facts(ask, name=dialect.model)
    if facts["name"] == dialect.model:
        facts |= _tokenizer_facts(await _tokenize_test_text(ask, dialect))
    return facts


def _read_llama_cpp_limits(reply: Any) -> tuple[int, int]:
    return reply["default_generation_settings"]["n_ctx"], reply["total_slots"]


async def identify(
    transport: Transport, server: Server, source: ModelSource, served_model: str | None
) -> Identity:
    """Check a server, and set the watch that holds it to this model from now on."""
    ask = partial(transport.call, seconds=_TIMEOUT, only=server)
    cards = await list_cards(ask)
    card = _choose_card(cards, source, served_model=served_model, url=server.url)
    _require_same_size(card, source, url=server.url)
    dialect_class = DIALECTS.get(card.get("owned_by", ""), Generic)
    dialect = dialect_class(
        model=str(card["id"]), tokenizer=source.tokenizer, is_adapter=bool(card.get("parent"))
    )
    facts = await model_facts(ask, name=dialect.model, cards=cards)

    context = base_card(card, cards).get("max_model_len")
    slots = None
    if isinstance(dialect, LlamaCpp):
        context, slots = await ask("/props", None, _read_llama_cpp_limits)

    ids = await _tokenize_test_text(ask, dialect)
    if ids is None:
        log.warning("%s has no /tokenize, so only its model's name is checked.", server.url)
    else:
        _require_same_tokenizer(ids, source, url=server.url)

    server.watch = ModelWatch(
        server.url,
        describe=partial(_describe, dialect=dialect),
        facts=facts | _tokenizer_facts(ids),
    )
    return Identity(dialect=dialect, root=root_of(card), context=context, slots=slots)
