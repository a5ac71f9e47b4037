"""Two ways to force a cue after a conversation, without the model's chat template at hand.

Some servers say what their template writes. The cue then follows that text, as on any engine. The
others get the cue as a *prefill*: a last message of the assistant's, for the model to go on with.
Many services accept such a message and then close it or drop it, so that the cue is stored with a
response that never followed it. That is tested before any rollout.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.engines.server.backend import Call
from cuelab.engines.server.errors import Refused
from cuelab.engines.server.services import Draw, Generated, Messages, PrefillStyle, Service

Send = Callable[[Call], Any]  # waits for the reply

_SLOT = "CUELABSLOT"
_MOST_FRAMES = 4096
_CONVERSATION = "\ufdd0"  # a code point that Unicode keeps for a program's own use

# The model would not open its answer like this, so a repeat of it is the service's. And no new
# message would begin with what has to come next, which is a comma, or a space and a number.
_QUESTION = [{"role": "user", "content": "Count from 41 to 60."}]
_PREFILL = "Right, off we go then: 41, 42, 43, 44"
_PROBE = Draw(max_tokens=6)


class ServerTemplate:
    """Renders conversations through a server.

    Problems differ only in the last message. So the server renders the frame around that once, and
    the first problem that is put into a frame checks that the template leaves the message alone.
    """

    def __init__(self, service: Service, send: Send) -> None:
        self._service = service
        self._send = send
        self._frames: dict[str, str | None] = {}  # None where the check failed

    def ask(self, messages: Messages, variables: Mapping[str, Any]) -> str | None:
        """None if the server does not say."""
        call = self._service.render(messages, variables)
        if call is None:
            return None
        return self._send(call)

    def _rendered(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        text = self.ask(messages, variables)
        if text is None:
            raise CuelabError("The server has stopped saying what its chat template writes.")
        return text

    def __call__(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        *earlier, last = messages
        core = last["content"].strip()  # templates may trim the white space around it
        if not core or core.startswith("<") or "think" in core.partition("/")[2]:
            return self._rendered(messages, variables)  # templates look for such switches
        with_slot = [*earlier, last | {"content": last["content"].replace(core, _SLOT)}]
        key = json.dumps([with_slot, variables], sort_keys=True, default=str)
        if frame := self._frames.get(key):
            return frame.replace(_SLOT, core)

        text = self._rendered(messages, variables)
        if key not in self._frames and len(self._frames) < _MOST_FRAMES:
            frame = self._rendered(with_slot, variables)
            self._frames[key] = None
            if frame.count(_SLOT) == 1 and frame.replace(_SLOT, core) == text:
                self._frames[key] = frame
        return text


def pack(messages: Messages, variables: Mapping[str, Any]) -> str:
    """A conversation as a prompt of one line. Whatever follows that line is the prefill."""
    conversation = {"messages": messages, "variables": dict(variables)}
    return f"{_CONVERSATION}{json.dumps(conversation, ensure_ascii=False)}\n"


def unpack(prompt: str) -> tuple[Messages, dict[str, Any], str] | None:
    """The messages, the variables and the prefill. None if the prompt is plain text."""
    if not prompt.startswith(_CONVERSATION + '{"messages": '):
        return None
    line, _, prefill = prompt.removeprefix(_CONVERSATION).partition("\n")
    conversation = json.loads(line)
    return conversation["messages"], conversation["variables"], prefill


@dataclass(frozen=True, slots=True, kw_only=True)
class Prefill:
    """How a service was found to take a prefill."""

    style: PrefillStyle
    echoes: bool  # its reply begins with the prefill
    trims: bool  # it drops the white space at the end of the prefill

    def new_text(self, text: str, prefill: str) -> str:
        if not self.echoes:
            return text
        for echo in (prefill, prefill.rstrip(), prefill.lstrip(), prefill.strip()):
            if text.startswith(echo):
                return text.removeprefix(echo)
        raise CuelabError(f"The service changed the prefill {prefill[:60]!r} in its reply.")


def _try_style(service: Service, send: Send, style: PrefillStyle) -> Prefill | str:
    def go_on(prefill: str) -> Generated:
        return send(service.chat(_QUESTION, {}, _PROBE, prefill=prefill, style=style))

    first = go_on(_PREFILL)
    if first.reasoning:
        return "it thinks before it goes on with a prefill, so a cue would not open the response"
    if not first.text.removeprefix(_PREFILL).startswith(","):
        return f"it ignores a prefill: after {_PREFILL!r} it wrote {first.text[:60]!r}"
    if not go_on(f"{_PREFILL},").text.removeprefix(f"{_PREFILL},").startswith(" "):
        return "it trims the space that follows a prefill, so words would run together"
    return Prefill(
        style=style,
        echoes=first.text.startswith(_PREFILL),
        trims=go_on(f"{_PREFILL}\n\n").prompt_tokens == first.prompt_tokens,
    )


def probe_prefill(service: Service, send: Send) -> Prefill | str:
    """How the service takes a prefill, or else a clause that says what it does wrong."""
    faults = []
    for style in service.prefill_styles:
        try:
            found = _try_style(service, send, style)
        except Refused as refusal:
            if refusal.is_about_the_account:
                raise
            found = f"it takes no prefill. {str(refusal).removesuffix('.')}"
        if isinstance(found, Prefill):
            return found
        faults.append(found)
    return faults[0]
