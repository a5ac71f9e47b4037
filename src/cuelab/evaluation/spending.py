"""Say how much a job can use of a service that may charge, before it is used.

A command that knows a bound for its whole job gives it first. Whatever the sampler is asked for
beyond that is announced as it comes, so no rollout is sampled unannounced.
"""

import logging
from collections.abc import Sequence

from cuelab.core.wording import counted
from cuelab.evaluation.cells import Cell, CellMaker, key_of
from cuelab.runs.log import Key

log = logging.getLogger(__name__)

_MEASURED = 64  # prompts


class Spending:
    """It is silent for an engine that cannot charge."""

    def __init__(self, maker: CellMaker) -> None:
        self._maker = maker
        self._allowed = 0  # rollouts that have been announced
        self._asked: set[Key] = set()

    def announce(self, rollouts: int, like: Sequence[Cell]) -> None:
        """At most this many more rollouts will be sampled, with prompts like those of the cells."""
        if not self._maker.info.may_charge:
            return
        prompter = self._maker.prompter
        measured = like[:: max(1, len(like) // _MEASURED)]
        length = sum(len(prompter.ids(cell.problem, cell.condition)) for cell in measured)
        unit = "character" if prompter.tokenizer.is_text else "token"
        log.warning(
            "This asks the service to generate at most %s: %s of up to %s each. It also reads a "
            "prompt of about %s for each.",
            counted(rollouts * self._maker.limit, "token"),
            counted(rollouts, "rollout"),
            counted(self._maker.limit, "token"),
            counted(round(length / len(measured)), unit),
        )
        self._allowed += rollouts

    def before_sampling(self, cells: Sequence[Cell]) -> None:
        if not self._maker.info.may_charge:
            return
        self._asked.update(map(key_of, cells))
        if len(self._asked) > self._allowed:
            self.announce(len(self._asked) - self._allowed, cells)
