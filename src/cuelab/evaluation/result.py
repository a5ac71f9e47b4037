"""What every command that samples reports, beside its own findings."""

from dataclasses import dataclass

from cuelab.core.types import Result


@dataclass(frozen=True, kw_only=True)
class RunResult(Result):
    """`generated_tokens` and `sampling_seconds` are this call's: stored rollouts do not count."""

    model: str
    task: str
    kind: str | None = None  # of answer; results of format 1 do not say
    template: str
    max_tokens: int
    notes: list[str]
    generated_tokens: int
    sampling_seconds: float
    run: str
