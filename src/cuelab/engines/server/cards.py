"""What a server says about the model that it holds.

/v1/models lists a *card* for each model. A card's name is whatever the server was told to use, so
two models can have the same one. The *facts* here add all else that can tell them apart: the path
of the weights, the base under an adapter, and the size.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.engines.server.errors import Refused

# Sends a request to one server. It takes a path, a body or None, and a reader of the JSON reply.
Ask = Callable[[str, Any, Callable[[Any], Any]], Awaitable[Any]]
Card = dict[str, Any]
Facts = dict[str, Any]  # by a name that fits in an error message

# These kinds of server give the path of their weights at an endpoint of their own.
_PATH_ENDPOINTS = {"llamacpp": "/props", "sglang": "/model_info"}
_FORMAT_SUFFIX = re.compile(r"([-_.:](gguf|latest|bf16|fp?16|fp?32|i?q\d\w*))+$")


def _cards_in(listing: Any) -> list[Card]:
    if isinstance(listing, list):  # only Together's is a bare list, and it names no owner
        return [card | {"owned_by": "together"} for card in listing]
    return listing["data"]


def served_models(listing: Any) -> list[tuple[str, str]]:
    """The name and the root of each model in a reply to /v1/models."""
    return [(str(card["id"]), root_of(card)) for card in _cards_in(listing)]


def normalised(name: str) -> str:
    """Org/Name-1B, its path in the Hub's cache, name:1b and name-1b-f16.gguf all give name1b."""
    in_hub_cache = re.search(r"models--[^/]+?--([^/]+)/snapshots", name)
    last_part = re.split(r"[/\\]", name.rstrip("/"))[-1]
    if in_hub_cache:
        last_part = in_hub_cache[1]
    return re.sub(r"[^a-z0-9]", "", _FORMAT_SUFFIX.sub("", last_part.lower()))


def not_served(cards: list[Card], wanted: str, *, url: str, is_vouched: bool) -> CuelabError:
    """The error for a model that no card names. It lists the nearest names."""

    def likeness(card: Card) -> float:
        return SequenceMatcher(a=normalised(root_of(card)), b=normalised(wanted)).ratio()

    offered = []
    for card in sorted(cards, key=likeness, reverse=True)[:10]:
        name = str(card["id"])
        if root_of(card) == name:
            offered.append(repr(name))
        else:
            offered.append(f"{name!r} from {root_of(card)!r}")
    message = f"{url} serves {', '.join(offered)}, not {wanted}."
    if not is_vouched:
        message += " If one of these is that model, name it with --served-model."
    return CuelabError(message)


def root_of(card: Card) -> str:
    """The weights behind a served name, as far as the card tells."""
    return str(card.get("root") or card["id"])


def base_card(card: Card, cards: list[Card]) -> Card:
    """The card of an adapter's base model, and otherwise the card itself."""
    for other in cards:
        if other["id"] == card.get("parent"):
            return other
    return card


async def list_cards(ask: Ask) -> list[Card]:
    def read(listing: Any) -> list[Card]:
        # A router may list nothing while the server behind it restarts, so this is tried again.
        if not served_models(listing):
            raise ValueError("it serves no model")
        return _cards_in(listing)

    return await ask("/v1/models", None, read)


def _card_that_answers(name: str, cards: list[Card]) -> Card | None:
    for card in cards:
        if str(card["id"]) == name:
            return card
    if len(cards) == 1:
        return cards[0]  # some servers with one model ignore the name in a request
    return None


async def model_facts(ask: Ask, *, name: str, cards: list[Card] | None = None) -> Facts:
    """Facts about the model that answers requests for this name. `cards` saves listing them."""
    cards = cards or await list_cards(ask)
    card = _card_that_answers(name, cards)
    if card is None:
        return {"name": "not listed"}
    facts: Facts = {
        "name": str(card["id"]),
        "root": root_of(card),
        "base model": root_of(base_card(card, cards)),
    }
    if isinstance(card.get("meta"), dict):  # llama.cpp's
        facts["number of parameters"] = card["meta"].get("n_params")
        facts["size in bytes"] = card["meta"].get("size")
    endpoint = _PATH_ENDPOINTS.get(card.get("owned_by", ""))
    if endpoint:
        with suppress(Refused):  # an older server, or a gateway in front of it, may lack it
            facts["path"] = await ask(endpoint, None, lambda reply: reply.get("model_path"))
    return facts


async def llama_cpp_limits(ask: Ask) -> tuple[int, int]:
    """The context of one slot, and enough requests that one is waiting whenever a slot is free."""

    def read(reply: Any) -> tuple[int, int]:
        return reply["default_generation_settings"]["n_ctx"], 2 * reply["total_slots"]

    return await ask("/props", None, read)
