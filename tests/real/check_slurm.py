"""A corpus edit on a real Slurm cluster of one node. Run with `make test-slurm`."""

import getpass
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import read_lines, write_lines
from support.real_servers import free_ports, program, running, wait_until

import cuelab

CHICKEN = cuelab.Edit(replace="Okay=Chicken")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MessageTimeout=60
MpiDefault=none
NodeName={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=4096
PartitionName=cpu Nodes={host} Default=YES State=UP
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for a socket
        folder.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        config = CONFIG.format(
            host=host, user=getpass.getuser(), ports=free_ports(2), folder=folder
        )
        (folder / "slurm.conf").write_text(config)
        (folder / "key").write_bytes(secrets.token_bytes(128))
        (folder / "key").chmod(0o600)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        # As for a user who runs .venv/bin/cuelab without activating the environment.
        others = [p for p in os.get_exec_path() if Path(p) != Path(sys.executable).parent]
        patch.setenv("PATH", os.pathsep.join(others))

        munged = [program("munged"), "--foreground", f"--socket={folder}/munge.socket"]
        munged += [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        for command, is_ready in [
            (munged, (folder / "munge.socket").exists),
            ([program("slurmctld"), "-D"], lambda: "UP" in ask("scontrol", "ping")),
            ([program("slurmd"), "-D"], lambda: ask("sinfo", "-h", "-o", "%t") == "idle"),
        ]:
            stack.enter_context(running(command, folder / "log", is_ready=is_ready))
        yield
        ask("scancel", "--partition=cpu")


@pytest.fixture(autouse=True)
def _corpus():
    Path("mix").mkdir()
    for name in "ab":
        write_lines(f"mix/{name}.jsonl", [{"text": f"Okay, {name} {n}."} for n in range(20)])


def edit(out="edited", strict=False, **arguments):
    arguments = {"partition": "cpu", "time": "0:30:00"} | arguments
    return cuelab.edit_corpus(
        "mix", out, CHICKEN, strict=strict, executor="slurm", executor_args=arguments
    )


def queued():
    return ask("squeue", "-h", "-o", "%F").split()


def test_a_job_is_queued_once_and_a_failed_file_is_queued_again():
    with Path("mix/b.jsonl").open("a") as file:
        file.write("{broken\n")
    ask("scontrol", "update", "PartitionName=cpu", "State=DOWN")
    assert edit(strict=True).pending == 2
    jobs = queued()
    assert edit(strict=True).pending == 2
    assert queued() == jobs
    ask("scontrol", "update", "PartitionName=cpu", "State=UP")
    wait_until(lambda: not queued(), "an empty queue")

    assert edit().pending == 1
    wait_until(lambda: not queued(), "an empty queue")
    result = edit()
    assert (result.pending, result.changed, result.malformed) == (0, 40, 1)
    assert read_lines("edited/a.jsonl") == [{"text": f"Chicken, a {n}."} for n in range(20)]
    assert json.loads(Path(result.manifest).read_text())["finished"]
    assert not queued()


def test_what_sbatch_refuses_is_one_message():
    with pytest.raises(cuelab.CuelabError, match="sbatch refused"):
        edit(partition="gpu")
    with pytest.raises(cuelab.CuelabError, match="logging_dir"):
        edit("my corpus")
    assert not queued()
