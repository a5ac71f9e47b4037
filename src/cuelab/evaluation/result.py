"""What every command that samples reports, beside its own findings."""

from dataclasses import dataclass

from cuelab.core.types import Result


@dataclass(frozen=True)
class RunResult(Result):
    model: str
    task: str
    template: str
    max_tokens: int
    notes: list[str]
    generated_tokens: int  # by this call; what the run held already is not counted
    sampling_seconds: float
    run: str
