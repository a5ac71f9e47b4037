"""Processes that grade one answer at a time, and may die trying."""

import atexit
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Timer
from typing import Any

from cuelab.core.errors import CuelabError

_GRACE = 5.0  # seconds after which a worker that has not ended itself is killed


class _Worker:
    """One process, which answers one JSON line at a time."""

    def __init__(self, command: list[str]) -> None:
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )

    def reply(self) -> bool | None:
        assert self.process.stdout
        if (line := self.process.stdout.readline(16).strip()) in (b"true", b"false"):
            return line == b"true"
        self.close()
        return None

    def ask(self, question: list[Any], seconds: float) -> bool | None:
        assert self.process.stdin
        deadline = Timer(seconds + _GRACE, self.process.kill)
        deadline.start()
        try:
            with suppress(BrokenPipeError):
                self.process.stdin.write(json.dumps([question, seconds]).encode() + b"\n")
                self.process.stdin.flush()
            return self.reply()
        finally:
            deadline.cancel()

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


class Workers:
    """As many as there are threads that ask. Each runs `cuelab.grading.serve.serve`."""

    def __init__(self, failure: str, command: Callable[[], list[str]]) -> None:
        self._failure = failure
        self._command = command
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        atexit.register(self._close)

    def _close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def ask(self, question: list[Any], seconds: float) -> bool | None:
        """None if the worker ran out of time or memory."""
        worker = None
        with suppress(Empty):
            worker = self._idle.get_nowait()
        if worker is None or worker.process.poll() is not None:
            worker = _Worker(self._command())
            if not worker.reply():
                raise CuelabError(self._failure)
        verdict = worker.ask(question, seconds)
        if verdict is not None:
            self._idle.put(worker)
        return verdict
