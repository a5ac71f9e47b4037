"""Queue a job on Slurm through datatrove, and never while its last one is still there.

The same command both queues a job and, run again, collects its results. A task reads its work from
a file in the log folder when it starts, so a second job would change the work of the first.
"""

import logging
import os
import shlex
import subprocess
import sysconfig
from collections.abc import Mapping
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.corpus.output import read_json, write_json
from cuelab.io.stores import Place

log = logging.getLogger(__name__)


def default_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Tasks find datatrove's launcher in this environment, even if it was never activated."""
    settings = {"job_name": "cuelab", "qos": None}  # datatrove asks for a QOS that may not exist
    if not any(given.get(name) for name in ("condaenv", "venv_path")):
        settings["env_command"] = (
            f'export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"'
        )
    return settings


def _is_in_the_queue(job: str) -> bool:
    listed = subprocess.run(
        ["squeue", "--noheader", "--format=%i", f"--jobs={job}"], capture_output=True, text=True
    )
    # Slurm forgets a job some minutes after its end.
    if listed.returncode and "Invalid job id" not in listed.stderr:
        raise CuelabError(
            f"Cannot tell whether Slurm's job {job} has ended: {listed.stderr.strip()}"
        )
    return bool(listed.stdout.strip())


def submit(executor: Any, logs: Place) -> None:
    """`executor` is datatrove's. The job's id is kept in `logs`."""
    folder = executor.logging_dir.path
    if shlex.quote(folder) != folder:  # datatrove writes it into a shell script as it is
        raise CuelabError(
            f"Slurm's logs cannot be in {folder!r}, which has a space or another special "
            "character. Give a plain path with --executor-arg logging_dir=FOLDER."
        )
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # datatrove would take this process for its own task
        raise CuelabError("--executor slurm cannot be used inside an array job.")

    record = logs / "slurm-job.json"
    if record.exists():
        job = str(read_json(record)["job"])
        if _is_in_the_queue(job):
            log.warning("Slurm's job %s is still queued or running, so no other is queued.", job)
            return
        log.warning("Slurm's job %s left files undone. Its logs are in %s.", job, folder)

    # datatrove would queue a job that merges its statistics, and waits for ever if a task fails.
    executor.launch_merge_stats = _do_nothing
    try:
        executor.run()
    except subprocess.CalledProcessError as error:
        raise CuelabError(
            "sbatch refused the job, for the reason above. Check each --executor-arg."
        ) from error
    write_json(record, {"job": executor.job_id})


def _do_nothing() -> None:
    pass
