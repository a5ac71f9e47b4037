"""Sample on only as many threads as there are cores to spare.

A step is hundreds of short parallel regions, and OpenMP's threads spin between them. If one thread
must share its core with another process, all the others spin until it has had its turn, in every
region. One thread fewer is then several times faster. So the engine watches how much of the CPU
others use, and leaves them that many cores. The kernels' results do not depend on the threads.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch

T = TypeVar("T")

_INTERVAL = 0.2  # seconds between looks; the system counts CPU time in hundredths
# A core is left to others once they use this much of it. One that also runs a spinning thread of
# ours gives them only a half.
_BUSY_SHARE = 0.4


def respect_cpu_quota() -> None:
    """torch starts a thread for each of the host's cores, even in a container that has fewer."""
    if torch.get_num_threads() == 1:
        return
    from joblib import cpu_count

    quota = cpu_count()
    if torch.get_num_threads() > quota:
        torch.set_num_threads(quota)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Running totals in seconds, for the CPUs that this process may run on."""

    cpus: int
    clock: float
    busy: float  # of all those CPUs together
    own: float  # of all this process's threads together

    def spare_cpus_since(self, earlier: "Usage") -> int:
        others = (self.busy - earlier.busy) - (self.own - earlier.own)
        return int(self.cpus - others / (self.clock - earlier.clock) + _BUSY_SHARE)


def _usage() -> Usage:
    times = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        if max(allowed) < len(times):  # a container may show fewer CPUs than it numbers
            times = [times[cpu] for cpu in allowed]
    return Usage(
        cpus=len(times),
        clock=time.monotonic(),
        busy=sum(cpu.user + cpu.system + getattr(cpu, "nice", 0.0) for cpu in times),
        own=time.process_time(),
    )


class SpareThreads:
    """Follows the load of the machine from step to step, and from call to call."""

    def __init__(self) -> None:
        self._latest = _usage()
        self._spare = self._latest.cpus

    def _count(self, *, most: int) -> int:
        if time.monotonic() - self._latest.clock >= _INTERVAL:
            usage = _usage()
            self._spare = usage.spare_cpus_since(self._latest)
            self._latest = usage
        return max(1, min(most, self._spare))

    def during(self, steps: Iterator[T]) -> Iterator[T]:
        """Set the threads for each step, to at most torch's own number, and restore that after."""
        original = torch.get_num_threads()
        current = original
        try:
            for step in steps:
                count = self._count(most=original)
                if count != current:
                    torch.set_num_threads(count)
                    current = count
                yield step
        finally:
            if current != original:
                torch.set_num_threads(original)
