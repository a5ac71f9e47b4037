"""Runs inside the sandbox: the program in one process, and its tests in another.

As a script it reads a job as JSON, and writes "ready passed" if the tests return. The program's
process is forked before the job is read, so it never holds the tests or the way to report. It
imports only the standard library, to start quickly.
"""

from __future__ import annotations

import builtins
import ctypes
import errno
import json
import os
import resource
import struct
import sys

MEMORY, FILE = 2**30, 2**24  # bytes

_CLONE3 = 435
_PIDFD_GETFD = 438
_CLONE_THREAD = 0x10000
_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
# The audit number of each architecture, its clone call, and the calls that are refused: fork,
# vfork, shmget, ptrace, process_vm_readv and process_vm_writev.
_CALLS = {
    "x86_64": (0xC000003E, 56, (57, 58, 29, 101, 310, 311)),
    "aarch64": (0xC00000B7, 220, (194, 117, 270, 271)),
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from cuelab.grading.code import bridge
elif __name__ == "__main__":  # as a neighbour, since importing the package takes longer
    sys.path.insert(0, os.path.dirname(__file__))  # noqa: PTH120
    import bridge

    del sys.path[0]


def forbid_processes() -> None:
    """With a seccomp filter, since the kernel does not hold root to RLIMIT_NPROC."""
    architecture, clone, refused = _CALLS[os.uname().machine]
    load = 0x20
    if_equal = 0x15
    if_at_least = 0x35
    if_bits = 0x45
    answer = 0x06
    allow = (answer, 0, 0, 0x7FFF0000)
    refuse = (answer, 0, 0, 0x50000 | errno.ENOSYS)
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse]
    steps += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # the x32 calls
    for call in (*refused, _CLONE3, _PIDFD_GETFD):
        steps += [(if_equal, 0, 1, call), refuse]
    steps += [(if_equal, 1, 0, clone), allow, (load, 0, 0, 16), (if_bits, 1, 0, _CLONE_THREAD)]
    steps += [refuse, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    if ctypes.CDLL(None).prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0):
        raise OSError("seccomp is not available")


def _confine(seconds: int) -> None:
    """Set the limits that bubblewrap does not, and throw away what is printed."""
    limits = {
        resource.RLIMIT_AS: MEMORY,
        resource.RLIMIT_FSIZE: FILE,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: seconds,
    }
    for name, most in limits.items():
        resource.setrlimit(name, (most, most))
    forbid_processes()
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _serve_program(tests: bridge.Bridge) -> NoReturn:
    _, program = tests.receive()
    names: dict[str, Any] = {"__name__": "solution"}
    exec(program, names)
    tests.send("loaded", lambda name: names[name])
    tests.receive()
    raise SystemExit


class _TestNames(dict[str, "Any"]):
    """The tests' built-in names. One that Python lacks is the prompt's, a module or the program's.

    The prompt's helpers are run here, so the program cannot replace them. Few tests use one.
    """

    def __init__(self, prelude: str, from_program: Any) -> None:
        super().__init__(vars(builtins))
        self._prelude = prelude
        self._from_program = from_program
        self._from_prompt: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        if not self._from_prompt:
            exec(self._prelude, self._from_prompt)
        if name in self._from_prompt:
            return self._from_prompt[name]
        if name in sys.stdlib_module_names:
            return __import__(name)
        return self._from_program(name)


def _run_tests(program: bridge.Bridge, job: dict[str, str]) -> None:
    program.send("load", job["program"])
    _, from_program = program.receive()
    names = {
        "__name__": "tests",
        "__builtins__": _TestNames(job["prelude"], from_program),
        job["entry_point"]: from_program(job["entry_point"]),
    }
    exec(job["tests"], names)


def main() -> None:
    seconds = int(sys.argv[1])
    to_program = os.pipe()
    to_tests = os.pipe()
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    child = os.fork()
    incoming, outgoing = (to_tests, to_program) if child else (to_program, to_tests)
    os.close(incoming[1])
    os.close(outgoing[0])
    files = os.fdopen(incoming[0]), os.fdopen(outgoing[1], "w")
    if not child:
        _confine(seconds)
        _serve_program(bridge.Bridge(*files, allowed=tuple(bridge.OPERATIONS)))

    job = json.load(sys.stdin)
    report = os.dup(1)
    _confine(seconds)
    os.write(report, b"ready ")
    try:
        _run_tests(bridge.Bridge(*files, allowed=("call",)), job)
    except SystemExit:
        files[1].close()
        if os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
            os._exit(128 + os.WTERMSIG(status))
        os._exit(1)
    os.write(report, b"passed")
    os._exit(0)


if __name__ == "__main__":
    main()
