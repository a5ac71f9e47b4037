"""Run a job on every shard: in this process, in several, or on one of datatrove's executors.

A file is the unit of work, and a job is a picklable function of one shard. So the same job runs
unchanged on a laptop and on a Slurm or Ray cluster.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeVar

from cuelab.core.errors import CuelabError, require_choice, require_count
from cuelab.corpus import slurm
from cuelab.corpus.shards import Shard
from cuelab.io.stores import Place

T = TypeVar("T")
EXECUTORS = ("local", "slurm", "ray")
_LEAST_FOR_PROCESSES = 2**24  # bytes; for less, starting processes costs more than it saves
_MOST_TASKS = 1000


def on_each(job: Callable[[Shard], T], shards: Sequence[Shard], workers: int | None) -> Iterator[T]:
    """The job's result for each shard, in order."""
    from joblib import Parallel, cpu_count, delayed

    require_count("--workers", workers, most=1024)
    if workers is None:
        workers = 1
        if sum(shard.size for shard in shards) > _LEAST_FOR_PROCESSES:
            workers = cpu_count()
    # Unlike multiprocessing, joblib does not run the caller's script again in each worker.
    pool = Parallel(n_jobs=min(workers, max(len(shards), 1)), return_as="generator", batch_size=1)
    return iter(pool(map(delayed(job), shards)))


@dataclass(frozen=True)
class _PipelineStep:
    """A job as a step of a datatrove pipeline. Each task takes its share of the shards."""

    job: Callable[[Shard], Any]
    shards: Sequence[Shard]

    def __call__(self, data: Any, rank: int = 0, world_size: int = 1) -> None:
        for shard in self.shards[rank::world_size]:
            self.job(shard)


def check_executor(executor: str) -> None:
    require_choice("--executor", executor, EXECUTORS)
    if executor == "slurm" and not shutil.which("sbatch"):
        raise CuelabError("--executor slurm needs sbatch, which is not on PATH.")
    modules = ["datatrove"]
    if executor == "ray":
        modules.append("ray")
    for module in modules:
        if not find_spec(module):
            raise CuelabError(
                f"--executor {executor} needs {module}. In cuelab's folder: pip install "
                f"'.[{module}]'"
            )


def on_datatrove(
    job: Callable[[Shard], Any],
    shards: Sequence[Shard],
    executor: str,
    workers: int | None,
    logs: Place,
    arguments: Mapping[str, Any],
) -> None:
    """Run the job on an executor, which also gets `arguments`. Slurm only queues the job."""
    from datatrove import executor as executors

    if not workers and executor == "local":
        workers = os.cpu_count()
    settings = {
        "tasks": min(len(shards), _MOST_TASKS),
        "workers": workers or -1,  # -1 is no limit.
        "logging_dir": str(logs),
        **arguments,
        # datatrove's record of finished tasks ignores what the job was, so it is not used.
        "skip_completed": False,
    }
    if executor == "slurm":
        settings = slurm.default_settings(settings) | settings
    executor_class = getattr(executors, f"{executor.title()}PipelineExecutor")
    try:
        pipeline = executor_class([_PipelineStep(job, shards)], **settings)
    except TypeError as error:
        raise CuelabError(
            f"The {executor} executor needs other --executor-arg values: {error}"
        ) from error
    if executor == "slurm":
        slurm.submit(pipeline, logs)
    else:
        pipeline.run()
