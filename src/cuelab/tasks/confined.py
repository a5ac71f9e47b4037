"""Runs inside the sandbox: sets the limits that bubblewrap does not, then one program.

As a script it reads [program, tests, token, seconds], and writes the token if the tests return.
It imports only the standard library, to start quickly.
"""

import ctypes
import errno
import json
import os
import platform
import resource
import struct
import sys

MEMORY, FILE = 2**30, 2**24  # bytes
_CLONE3, _CLONE_THREAD = 435, 0x10000
# The audit number of each architecture, its clone call, and fork, vfork and shmget.
_CALLS = {"x86_64": (0xC000003E, 56, (57, 58, 29)), "aarch64": (0xC00000B7, 220, (194,))}


def forbid_processes() -> None:
    """With a seccomp filter, since the kernel does not hold root to RLIMIT_NPROC."""
    architecture, clone, others = _CALLS[platform.machine()]
    load, if_equal, if_at_least, if_bits, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | errno.ENOSYS)
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse]
    steps += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # the x32 calls
    steps += [step for call in (*others, _CLONE3) for step in ((if_equal, 0, 1, call), refuse)]
    steps += [(if_equal, 1, 0, clone), allow, (load, 0, 0, 16), (if_bits, 1, 0, _CLONE_THREAD)]
    steps += [refuse, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    if ctypes.CDLL(None).prctl(22, 2, program, 0, 0):  # PR_SET_SECCOMP, SECCOMP_MODE_FILTER
        raise OSError("seccomp is not available")


def main() -> None:
    program, tests, token, seconds = json.load(sys.stdin)
    limits = {resource.RLIMIT_AS: MEMORY, resource.RLIMIT_FSIZE: FILE, resource.RLIMIT_NOFILE: 64}
    for name, most in (limits | {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds}).items():
        resource.setrlimit(name, (most, most))
    forbid_processes()
    report = os.dup(1)
    os.dup2(2, 1)  # what the program prints is thrown away
    os.write(report, b"ready ")
    names = {"__name__": "solution"}
    exec(program, names)
    exec(tests, names)
    os.write(report, token.encode())
    os._exit(0)


if __name__ == "__main__":
    main()
