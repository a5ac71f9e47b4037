"""The text path: find out what a service can do with text, by trying it.

Nothing here needs the model's tokenizer, or its name on the Hub. The few short requests settle
whether the service continues plain text, whether it says what its chat template writes, and else
whether it honours a prefill. What it cannot do is refused when a run first asks for it, which is
while the run is planned.
"""

from collections.abc import Mapping
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.engines.protocol import EngineInfo
from cuelab.engines.server.backend import Backend
from cuelab.engines.server.cards import Card, Facts, normalised, not_served
from cuelab.engines.server.chats import Prefill, Send, ServerTemplate, pack, probe_prefill
from cuelab.engines.server.errors import Refused
from cuelab.engines.server.ollama import Ollama
from cuelab.engines.server.services import Draw, Messages, Service
from cuelab.engines.server.text_dialect import TextDialect
from cuelab.engines.server.watch import ModelWatch
from cuelab.text.pieces import END_ID, RenderChat, TextTokenizer

# Without a tokenizer no prompt can be measured, so the service is left to refuse one.
_UNKNOWN_CONTEXT = 2**30
_BARE_PROMPT = 3  # the most tokens in a prompt of one letter; any chat template makes it more
_GREETING = [{"role": "user", "content": "Hi"}]


def choose_card(cards: list[Card], name: str, *, url: str, is_vouched: bool) -> Card:
    """The card of that very name, and otherwise the only one that spells it in another way."""
    for card in cards:
        if str(card["id"]) in (name, f"{name}:latest"):
            return card
    alike = [card for card in cards if normalised(str(card["id"])) == normalised(name)]
    if len(alike) != 1 or is_vouched:
        raise not_served(cards, name, url=url, is_vouched=is_vouched)
    return alike[0]


def _plain_text_fault(service: Service, send: Send) -> str | None:
    """Why the service cannot continue a text as it is, or None if it can."""
    try:
        generated = send(service.complete("a", Draw(max_tokens=1)))
    except Refused as refusal:
        if refusal.is_about_the_account:
            raise
        return str(refusal)
    if (generated.prompt_tokens or 0) > _BARE_PROMPT:
        return "The service puts a template of its own around a plain prompt."
    return None


def _written_greeting(template: ServerTemplate) -> str | None:
    try:
        return template.ask(_GREETING, {})
    except Refused:
        return None


def _chat_fault(service: Service, send: Send) -> Refused | None:
    try:
        send(service.chat(_GREETING, {}, Draw(max_tokens=1)))
    except Refused as refusal:
        if refusal.is_about_the_account:
            raise
        return refusal
    return None


def _as_conversations(service: Service, prefill: Prefill | str, *, advice: str) -> RenderChat:
    def render(messages: Messages, variables: Mapping[str, Any]) -> str:
        if isinstance(prefill, str):
            raise CuelabError(f"No cue can be forced through this service: {prefill}. {advice}")
        service.chat_fields(variables)  # which refuses those that it cannot pass on
        return pack(messages, variables)

    return render


def _notes(service: Service, prefill: Prefill | str | None) -> tuple[str, ...]:
    note = f"The {service.name} service got text, so it tokenised each cue with its prompt."
    if isinstance(prefill, Prefill):
        note += " Under the chat template, the cue was an assistant prefill."
        if prefill.trims:
            note += " The service trims the white space at the ends of a prefill."
    note += " Token counts are the service's."
    if not isinstance(service, Ollama):
        note += " Where each token ends is estimated, for openings and for scores at a lower cap."
    if service.caveat:
        note += f" {service.caveat}"
    return (note,)


def open_text_path(
    service: Service, send: Send, *, url: str, facts: Facts | None, chat_only: bool
) -> Backend:
    """`facts` are those of the model, if the service lists it."""
    plain_text_fault: str | None = "--api chat sends nothing but conversations."
    if not chat_only:
        plain_text_fault = _plain_text_fault(service, send)
    takes_plain_text = plain_text_fault is None

    template = ServerTemplate(service, send)
    greeting = _written_greeting(template) if takes_plain_text else None
    render: RenderChat | None = None
    prefill: Prefill | str | None = None
    source = ""
    if greeting is not None:
        if call := service.template_source():
            source = send(call)
        if greeting.strip() != _GREETING[0]["content"]:  # a base model's template adds nothing
            render = template
    elif (refusal := _chat_fault(service, send)) is None:
        prefill = probe_prefill(service, send)
        advice = "Use another service."
        if takes_plain_text:
            advice = "It does continue plain text, under a --template other than chat."
        render = _as_conversations(service, prefill, advice=advice)
        if isinstance(prefill, str) and not takes_plain_text:
            render(_GREETING, {})  # which raises, since nothing at all can be run
    elif not takes_plain_text:
        raise CuelabError(f"{refusal} {plain_text_fault}")

    no_plain_text = None
    if not takes_plain_text:
        no_plain_text = f"{plain_text_fault} Only --template chat can be used."
    dialect = TextDialect(
        service,
        TextTokenizer(render=render, template=source, no_plain_text=no_plain_text),
        prefill=prefill if isinstance(prefill, Prefill) else None,
        takes_plain_text=takes_plain_text,
    )
    path = "chat" if isinstance(prefill, Prefill) else "text"
    info = EngineInfo(
        model=service.model,
        # A template that writes today's date makes another model of it tomorrow.
        revision=digest(facts, greeting),
        context=_UNKNOWN_CONTEXT,
        end_ids=(END_ID,),
        model_end_ids=(END_ID,),
        engine=f"{service.name} service ({path})",
        dtype="the server's",
        may_charge=service.is_hosted,
        resumes=path == "text",
        notes=_notes(service, prefill),
    )
    watch = None
    if facts is not None:
        watch = ModelWatch(url, describe=service.facts, facts=facts)
    return Backend(dialect=dialect, info=info, concurrency=service.concurrency, watch=watch)
