"""The token path: make sure that a server holds the model whose tokenizer cuelab has.

cuelab sends token ids from the named model's tokenizer, and records that model in the run. A server
with another model would answer all the same, so its name, size and tokenizer are checked first.
"""

import copy
import logging
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path, PurePath
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Sampling
from cuelab.engines import adapters
from cuelab.engines.server.backend import Backend
from cuelab.engines.server.cards import (
    Ask,
    Card,
    Facts,
    base_card,
    llama_cpp_limits,
    model_facts,
    normalised,
    not_served,
    root_of,
)
from cuelab.engines.server.dialects import DIALECTS, Generic, LlamaCpp, OpenAI
from cuelab.engines.server.errors import Refused
from cuelab.engines.server.watch import ModelWatch
from cuelab.engines.source import ModelSource
from cuelab.engines.stops import Stops

log = logging.getLogger(__name__)

_CONCURRENCY = 256
_TEST_TEXT = "Okay, so $\\frac{3}{4}$ of the 1,250 naïve café owners said: wait.\n\nAnswer: 938"


def _choose_card(
    cards: list[Card], source: ModelSource, *, served_model: str | None, url: str
) -> Card:
    wanted = str(source.adapter or source.name)
    for card in cards:
        if served_model is not None:
            matches = str(card["id"]) == served_model
        else:
            same_kind = bool(card.get("parent")) == bool(source.adapter)
            matches = same_kind and normalised(root_of(card)) == normalised(wanted)
        if matches:
            return card
    raise not_served(cards, served_model or wanted, url=url, is_vouched=bool(served_model))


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
        if refusal.status in (400, 403, 404, 405, 422, 501):  # a gateway may forbid it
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


async def _takes_ids(ask: Ask, dialect: OpenAI) -> bool:
    """Whether a server of no known kind accepts the requests of the token path."""
    sampling = Sampling()
    call = dialect.complete(
        prompt=dialect.tokenizer.encode_prompt("a"),
        max_tokens=1,
        seed=0,
        sampling=sampling,
        stops=Stops(dialect.tokenizer, (), sampling),
    )
    try:
        await ask(call.path, call.body, itemgetter("choices"))
    except CuelabError as error:  # some servers fail on a list of ids, and do not refuse it
        if isinstance(error, Refused) and error.is_about_the_account:
            raise
        return False
    return True


async def _require_adapter_applied(
    ask: Ask, dialect: OpenAI, adapter: Path, *, base: str, url: str
) -> None:
    """A server may list an adapter of which it matched no weight, and answer as the base model."""
    on_base = copy.copy(dialect)
    on_base.model = base
    on_base.is_adapter = False
    scores = []
    for model in (dialect, on_base):
        call = model.score(*adapters.probe(dialect.tokenizer))
        try:
            scores.append(await ask(call.path, call.body, call.read))
        except Refused:
            log.warning(
                "%s gives no scores, so it is not checked that it applies the adapter.", url
            )
            return
    if (adapter / adapters.WEIGHTS).is_file() and adapters.largest_update(adapter):
        adapters.require_effect(scores[0], scores[1], adapter=adapter, engine=url)


async def identify(
    ask: Ask, *, url: str, cards: list[Card], source: ModelSource, served_model: str | None
) -> Backend | None:
    """Check a server. None if it turns out to take no token ids."""
    card = _choose_card(cards, source, served_model=served_model, url=url)
    _require_same_size(card, source, url=url)
    dialect_class = DIALECTS.get(card.get("owned_by", ""), Generic)
    dialect = dialect_class(
        model=str(card["id"]),
        tokenizer=source.tokenizer,
        is_adapter=bool(card.get("parent")),
        vocabulary=max(len(source.tokenizer), source.config.get_text_config().vocab_size),
    )
    if dialect_class is Generic and not await _takes_ids(ask, dialect):
        return None
    facts = await model_facts(ask, name=dialect.model, cards=cards)

    if source.adapter and card.get("parent"):
        await _require_adapter_applied(ask, dialect, source.adapter, base=card["parent"], url=url)

    context = base_card(card, cards).get("max_model_len")
    concurrency = _CONCURRENCY
    on_laptop = isinstance(dialect, LlamaCpp)
    if on_laptop:
        context, concurrency = await llama_cpp_limits(ask)

    ids = await _tokenize_test_text(ask, dialect)
    if ids is None:
        log.warning("%s has no /tokenize, so only its model's name is checked.", url)
    else:
        _require_same_tokenizer(ids, source, url=url)

    info = replace(
        source.info,
        engine=f"{dialect.name} server ({PurePath(root_of(card)).name})",
        dtype="the server's",
        context=context or source.info.context,
        accelerated=not on_laptop,
        queues_ahead=not on_laptop,
        bans=isinstance(dialect, LlamaCpp),
    )
    describe = partial(_describe, dialect=dialect)
    return Backend(
        dialect=dialect,
        info=info,
        concurrency=concurrency,
        watch=ModelWatch(url, describe=describe, facts=facts | _tokenizer_facts(ids)),
    )
