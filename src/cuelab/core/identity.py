"""What must stay the same for stored work to belong with new work.

An identity is a set of named values, made from settings. It leaves out what cannot change a
result, such as memory, time-outs and paths. It knows each value's default, so a setting that is
newer than a stored run neither refuses that run nor renames its folder.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import PurePath
from typing import Any

import msgspec

from cuelab.core.hashing import digest

VERSION = 2  # raise it when equal settings stop meaning equal rollouts


def _as_json(value: Any) -> Any:
    """As it will be once stored and read again."""
    return json.loads(json.dumps(msgspec.to_builtins(value, enc_hook=str)))


def _show(value: Any) -> str:
    text = json.dumps(value)
    if len(text) <= 60:
        return text
    return f"{text[:40]}... ({digest(value)[:6]})"


@dataclass(frozen=True)
class Identity:
    """A value that `defaults` does not list has the default None."""

    values: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)

    def __or__(self, other: "Identity") -> "Identity":
        return Identity(self.values | other.values, self.defaults | other.defaults)

    def _compared(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A local model is known by the digest of its files, so its folder may move."""
        compared = {}
        for name, value in values.items():
            is_folder = name == "model" and isinstance(value, str) and PurePath(value).is_absolute()
            if not is_folder and value != self.defaults.get(name):
                compared[name] = value
        return compared

    @property
    def digest(self) -> str:
        return digest(VERSION, self._compared(self.values))

    def differences(self, stored: Mapping[str, Any]) -> str:
        """Each value that differs, as "temperature 0.6, not 1.0". Empty if there is none."""
        theirs = self._compared(stored)
        ours = self._compared(self.values)
        found = []
        for name in theirs | ours:
            old, new = (values.get(name, self.defaults.get(name)) for values in (theirs, ours))
            if old != new:
                found.append(f"{name.replace('_', '-')} {_show(old)}, not {_show(new)}")
        return "; ".join(found)


def identity_of(*settings: Any, without: Collection[str] = (), **values: Any) -> Identity:
    """From the fields of some dataclasses that can change a result, and from further `values`."""
    found = {}
    defaults = {}
    for given in settings:
        for entry in fields(given):
            if entry.metadata.get("identity", True) and entry.name not in without:
                found[entry.name] = getattr(given, entry.name)
                if entry.default is not MISSING:
                    defaults[entry.name] = entry.default
    return Identity(_as_json(found | values), _as_json(defaults))
