"""Time a whole command."""

import subprocess
import time
from contextlib import suppress

import psutil


def timed(line):
    """Seconds, and the most memory of any of its processes in GB."""
    began, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, line)), **quiet)
    watched = psutil.Process(process.pid)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, *(p.memory_info().rss for p in [watched, *watched.children(True)]))
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
    assert process.returncode == 0, line
    return time.perf_counter() - began, peak / 1e9
