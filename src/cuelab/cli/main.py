"""The entry point: logging, and the exit codes."""

import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence

from cuelab.core.arguments import is_follower
from cuelab.core.errors import CuelabError, without_controls


class _Messages(logging.Handler):
    """Looks up standard error each time, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(without_controls(record.getMessage()), file=sys.stderr, flush=True)


def _config_place(arguments: Sequence[str]) -> int | None:
    for place, word in enumerate(arguments):
        if word.partition("=")[0] == "--config":
            return place
    return None


def _with_command(arguments: Sequence[str]) -> list[str]:
    """`cuelab --config FILE` runs the command that the file names."""
    from cuelab.cli.config import read_config

    location = arguments[0].partition("=")[2] or "".join(arguments[1:2])
    if not location:
        raise CuelabError("--config needs a file, or the folder of a run.")
    config = read_config(location)
    if not config.command:
        raise CuelabError(
            f"{config.path} names no command. Add a line such as `command: eval`, or type the "
            "command before --config."
        )
    return [*config.command.split(), *arguments]


def run(arguments: Sequence[str]) -> int:
    from cyclopts import CycloptsError

    from cuelab.cli.app import build_app  # only once `main` has set up the process

    logger = logging.getLogger("cuelab")
    handler = _Messages()
    logger.addHandler(handler)
    logger.setLevel(logging.ERROR if is_follower() else logging.INFO)
    try:
        place = _config_place(arguments)
        if place == 0:
            arguments = _with_command(arguments)
        app = build_app(has_config=place is not None)
        app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
    except (CuelabError, CycloptsError) as error:
        print(without_controls(f"cuelab: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ncuelab: stopped. Run the same command to go on.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0


def _skip_the_last_collection() -> None:
    if "vllm" not in sys.modules:  # whose bindings would report what is left as leaks
        gc.freeze()


def main() -> None:
    # Importing torch and transformers makes many objects that stay. By default the collector
    # would go through them again and again, and once more on the way out.
    gc.set_threshold(100_000)
    atexit.register(_skip_the_last_collection)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is a Ctrl-C
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 141
    sys.exit(status)
