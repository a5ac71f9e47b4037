"""Python inside bubblewrap: no network, none of the user's files or environment."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from cuelab.core.errors import CuelabError

_SYSTEM = ("/usr", "/lib", "/lib64", "/bin", "/etc/ld.so.cache", "/etc/alternatives")
BROKEN = (
    "The sandbox did not start. It needs Linux on x86-64 or ARM64, on which "
    "`bwrap --unshare-all --ro-bind / / true` works."
)
_SCRATCH = 2**26  # bytes


def sandboxed_python(purpose: str, *arguments: str) -> list[str]:
    """The command. It can read Python and its packages, and write only to a scratch /tmp."""
    if not (bwrap := shutil.which("bwrap")):
        raise CuelabError(
            f"{purpose}, so it runs only inside bubblewrap, which needs Linux. "
            "Install it: apt install bubblewrap"
        )
    package = Path(__file__).parents[1]
    libraries = [sysconfig.get_path(name) for name in ("purelib", "platlib")]
    shared = [*_SYSTEM, sys.prefix, sys.base_prefix, *libraries, str(package)]
    environment = {
        "HOME": "/tmp",
        "PYTHONPATH": os.pathsep.join([*libraries, str(package.parent)]),
        "OMP_NUM_THREADS": "1",
    }
    return [
        *(bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--clearenv"),
        *("--cap-drop", "ALL", "--dev", "/dev", "--size", str(_SCRATCH), "--tmpfs", "/tmp"),
        *(word for path in dict.fromkeys(shared) for word in ("--ro-bind-try", path, path)),
        *(word for pair in environment.items() for word in ("--setenv", *pair)),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"),
        *(sys.executable, "-P", "-B", *arguments),
    ]
