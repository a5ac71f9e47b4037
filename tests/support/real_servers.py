"""Start real servers on loopback."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def program(name):
    """For the checks in tests/real, which are run on purpose and so do not skip."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert path, f"{name} is not on PATH"
    return path


def wait_until(is_true, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.5)


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


def _stop(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(20)
    process.kill()
    process.wait()


@contextmanager
def running(command, log, *, is_ready, environment=None):
    with log.open("ab") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, env=os.environ | (environment or {})
        )
    try:
        wait_until(lambda: process.poll() is not None or is_ready(), command[0])
        assert process.poll() is None, f"The server did not start:\n{log.read_text()[-2000:]}"
        yield process
    finally:
        _stop(process)


class RealServer:
    """An inference server, which a test may kill and start again."""

    def __init__(self, command, log):
        [port] = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self._log = log
        self._command = [*command, "--host", "127.0.0.1", "--port", port]
        self._stack = ExitStack()

    def start(self):
        starting = running(self._command, self._log, is_ready=lambda: answers(f"{self.url}/health"))
        self._process = self._stack.enter_context(starting)
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    def stop(self):
        self._stack.close()
