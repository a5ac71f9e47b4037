"""Calls between the tests' process and the program's. Only plain data crosses.

A value arrives as a new object of a built-in type, so its comparisons are Python's own. Anything
else stays where it is, and arrives as a `Remote`, which equals nothing but itself.

It runs inside the sandbox, and imports only the standard library.
"""

from __future__ import annotations

import builtins
import json
import operator

TYPE_CHECKING = False  # importing `typing` would take a third of a program's time
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import IO, Any

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# What the tests may do with an object of the program's. The program may only call the tests'.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    "bool": bool,
    "len": len,
    "iter": iter,
    "next": next,
}


class Remote:
    """An object that lives in the other process."""

    _bridge: Bridge
    _handle: int

    def __init__(self, bridge: Bridge, handle: int) -> None:
        vars(self).update(_bridge=bridge, _handle=handle)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._bridge.ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._bridge.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._bridge.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._bridge.ask("getitem", self, key)

    def __bool__(self) -> bool:
        return self._bridge.ask("bool", self) is True

    def __len__(self) -> int:
        return self._bridge.ask("len", self)

    def __iter__(self) -> Iterator[Any]:
        return self._bridge.ask("iter", self)

    def __next__(self) -> Any:
        return self._bridge.ask("next", self)


def _update_in_place(original: Any, changed: Any) -> None:
    """A function may change its arguments, and a test may look at them afterwards."""
    if type(original) is not type(changed) or original == changed:
        return
    if isinstance(original, list):
        original[:] = changed
    elif isinstance(original, dict | set):
        original.clear()
        original.update(changed)


class Bridge:
    """One end of a pair of pipes. It performs only the `allowed` operations for the other end."""

    def __init__(self, incoming: IO[str], outgoing: IO[str], allowed: tuple[str, ...]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._allowed = allowed
        self._own: list[Any] = []  # by handle
        self._handles: dict[int, int] = {}  # by id
        self._remotes: dict[int, Remote] = {}

    def _encode(self, value: Any) -> Any:
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, Remote):
            return ["yours", value._handle]
        if isinstance(value, int):
            return ["int", hex(value)]  # decimal text has a limit on its length
        if isinstance(value, complex):
            return ["complex", [value.real, value.imag]]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if type(value).__name__ in ("Fraction", "Decimal"):
            return [type(value).__name__, str(value)]
        if isinstance(value, dict):
            return ["dict", [[self._encode(k), self._encode(v)] for k, v in value.items()]]
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return [name, [self._encode(item) for item in value]]
        if id(value) not in self._handles:
            self._handles[id(value)] = len(self._own)
            self._own.append(value)
        return ["mine", self._handles[id(value)]]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        tag, content = data
        match tag:
            case "yours":
                return self._own[content]
            case "mine":
                return self._remotes.setdefault(content, Remote(self, content))
            case "int":
                return int(content, 16)
            case "complex":
                return complex(*content)
            case "bytes":
                return bytes.fromhex(content)
            case "Fraction":
                return __import__("fractions").Fraction(content)
            case "Decimal":
                return __import__("decimal").Decimal(content)
            case "dict":
                return {self._decode(key): self._decode(value) for key, value in content}
        return _SEQUENCES[tag](map(self._decode, content))

    def send(self, *message: Any) -> None:
        self._outgoing.write(json.dumps(self._encode(message)) + "\n")
        self._outgoing.flush()

    def receive(self) -> Any:
        """The next message that is not a request. Requests are answered meanwhile."""
        while line := self._incoming.readline():
            kind, *content = self._decode(json.loads(line))
            if kind not in OPERATIONS:
                return kind, *content
            if kind not in self._allowed:
                raise SystemExit
            try:
                result = OPERATIONS[kind](*content)
                self.send("returned", result, content[1] if kind == "call" else ())
            except Exception as error:
                built_in = next(c for c in type(error).__mro__ if c.__module__ == "builtins")
                self.send("raised", built_in.__name__, str(error)[:200])
        raise SystemExit  # the other process has gone, which no `except Exception` may hide

    def ask(self, operation: str, *operands: Any) -> Any:
        self.send(operation, *operands)
        kind, result, detail = self.receive()
        if kind == "raised":
            error = getattr(builtins, result)
            raise error(detail) if issubclass(error, Exception) else SystemExit
        if operation == "call":
            for original, changed in zip(operands[1], detail, strict=True):
                _update_in_place(original, changed)
        return result
