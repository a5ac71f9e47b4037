"""What a view may draw on, beside its result."""

from dataclasses import dataclass, field

from cuelab.report.page.blocks import Level
from cuelab.report.page.markup import Markup
from cuelab.report.page.rollouts import Library
from cuelab.runs import Run


@dataclass(frozen=True, slots=True)
class Context:
    run: Run | None  # where the result is stored
    own: list[int]  # that run's number in the library
    library: Library
    markup: Markup
    trained_levels: list[Level] = field(default_factory=list)  # on the same task

    def inside(self, pattern: str) -> list[int]:
        return self.library.inside(self.run, pattern)
