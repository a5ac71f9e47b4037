"""The hidden states of many sequences, at the speed of prefill.

The sequences go through the same scheduler and kernels as prompts do, so a shared prefix is
computed once. Each pass ends at the layer that is wanted, and computes no logits.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from cuelab.core.stats import Array
from cuelab.engines.embedded.paged import PagedRunner
from cuelab.engines.embedded.scheduler import Job
from cuelab.engines.protocol import Ids


def paged_states(
    runner: PagedRunner, pairs: Iterable[tuple[Ids, Ids]], depth: float
) -> Iterator[tuple[int, Array]]:
    """Each pair's index and the states [T, H] of its second part, as soon as it is finished."""
    jobs = (
        Job(tokens=[*context, *rest], read_from=len(context), tokens_left=0, owner=index)
        for index, (context, rest) in enumerate(pairs)
    )
    rows_of: dict[int, list[Array]] = defaultdict(list)
    for output, readers in runner.run(jobs, depth=depth):
        states = output.float().cpu().numpy()  # [B, H]
        for row, job in readers:
            rows_of[job.owner].append(states[row])
            job.mark_read()
            if job.done:
                yield job.owner, np.stack(rows_of.pop(job.owner))
