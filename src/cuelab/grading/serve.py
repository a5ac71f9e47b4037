"""A worker's side: answer one JSON line at a time.

It ends itself when one answer takes too long, even inside C code or with its parent gone.
"""

import faulthandler
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MEMORY = 2**31  # bytes


def serve(answer: Callable[..., Any], ready: Callable[[], Any]) -> None:
    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a Ctrl-C here would look like a time-out
    with suppress(ImportError, ValueError):  # Windows has no limits, and macOS refuses this one
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    replies = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)  # what a grader prints is no reply
    print(json.dumps(bool(ready())), file=replies)
    for line in sys.stdin:
        question, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)
        verdict = answer(*question)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(bool(verdict)), file=replies)
