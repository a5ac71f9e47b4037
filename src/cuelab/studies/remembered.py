"""Store what a model computed beside its rollouts, so that a second call need not load it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from cuelab.runs import Run

T = TypeVar("T")
_TABLE = "probabilities"


def remembered(
    run: Run, inputs: dict[str, T], compute: Callable[[Sequence[T]], Sequence[float]]
) -> list[float]:
    """The value for each of the `inputs`. Their keys must tell them apart within this run."""
    values = {row["key"]: row["value"] for row in run.stored_rows(_TABLE)}
    if missing := [key for key in inputs if key not in values]:
        values.update(zip(missing, compute([inputs[key] for key in missing]), strict=True))
        run.write_table(_TABLE, ({"key": key, "value": value} for key, value in values.items()))
    return [values[key] for key in inputs]
