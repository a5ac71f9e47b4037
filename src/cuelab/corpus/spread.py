"""Do a job on every shard: in this process, in several, or on one of datatrove's executors."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeVar

from cuelab.core.errors import CuelabError, require_choice, require_count
from cuelab.corpus.shards import Shard

T = TypeVar("T")
EXECUTORS = ("local", "slurm", "ray")
_SMALL = 2**24  # bytes, for which starting processes is not worth it


def on_each(job: Callable[[Shard], T], shards: Sequence[Shard], workers: int | None) -> Iterator[T]:
    """In order. A file is the unit of work."""
    from joblib import Parallel, cpu_count, delayed

    require_count("--workers", workers, most=1024)
    usual = cpu_count() if sum(shard.size for shard in shards) > _SMALL else 1
    # Unlike multiprocessing, joblib does not run the caller's script again in each worker.
    pool = Parallel(min(workers or usual, max(len(shards), 1)), return_as="generator", batch_size=1)
    return iter(pool(map(delayed(job), shards)))


@dataclass(frozen=True)
class _Step:
    job: Callable[[Shard], Any]
    shards: Sequence[Shard]

    def __call__(self, data: Any, rank: int = 0, world_size: int = 1) -> None:
        for shard in self.shards[rank::world_size]:
            self.job(shard)


def check_executor(executor: str) -> None:
    require_choice("--executor", executor, EXECUTORS)
    for module in ("datatrove", *(["ray"] if executor == "ray" else [])):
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
    logs: str,
    arguments: Mapping[str, Any],
) -> None:
    """Slurm only queues the job. datatrove's record of finished tasks ignores what the job was,
    so it is not used."""
    from datatrove import executor as executors

    kind = getattr(executors, f"{executor.title()}PipelineExecutor")
    usual = os.cpu_count() if executor == "local" else -1
    settings = {"tasks": min(len(shards), 1000), "workers": workers or usual, "logging_dir": logs}
    try:
        made = kind([_Step(job, shards)], **settings | {**arguments, "skip_completed": False})
    except TypeError as error:
        raise CuelabError(
            f"The {executor} executor needs other --executor-arg values: {error}"
        ) from error
    made.run()
