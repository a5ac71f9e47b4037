"""From a cell to an engine's request, and from its completion to a rollout.

Evaluation and training both sample through this, so a condition means the same in each.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cuelab.core.conditions import Condition
from cuelab.core.hashing import seed_of
from cuelab.core.types import (
    Finish,
    Problem,
    Request,
    Rollout,
    Sampling,
    Spans,
    ThinkingControl,
    TokenMask,
)
from cuelab.engines import EngineInfo
from cuelab.engines.stops import Stops
from cuelab.evaluation.prompts import Prompter
from cuelab.evaluation.settings import RunSettings
from cuelab.runs.log import Key
from cuelab.tasks.templates import thinking_under
from cuelab.text.ban import word_ban
from cuelab.text.thinking import FORMATS, opened_by


class Cell(NamedTuple):
    """The place of one rollout in an experiment."""

    problem: Problem
    condition: Condition
    sample: int


def key_of(cell: Cell) -> Key:
    return cell.problem.id, cell.condition.id, cell.sample


def grid(problems: Sequence[Problem], conditions: Sequence[Condition], samples: int) -> list[Cell]:
    """In the order in which neighbours share the most of their prompts."""
    return [
        Cell(problem, condition, sample)
        for problem in problems
        for condition in conditions
        for sample in range(samples)
    ]


class CellMaker:
    """`purpose` sets this run's random streams apart from those of other commands."""

    def __init__(
        self,
        *,
        info: EngineInfo,
        prompter: Prompter,
        settings: RunSettings,
        limit: int,
        purpose: str | None,
    ) -> None:
        self.info = info
        self.prompter = prompter
        self.limit = limit
        self._settings = settings
        self._stream = [settings.seed] if purpose is None else [settings.seed, purpose]
        self._samplings: dict[str, Sampling] = {}  # by condition
        self._stops: dict[Sampling, Stops] = {}

    def sampling(self, condition: Condition) -> Sampling:
        if condition.id not in self._samplings:
            settings = self._settings
            temperature = condition.temperature
            self._samplings[condition.id] = Sampling(
                temperature=settings.temperature if temperature is None else temperature,
                top_p=condition.top_p or settings.top_p,
                stop=condition.loaded_template.stop,
                ignore_eos=settings.ignore_eos,
                pause=self._closing_delimiters() if condition.think_longer else (),
            )
        return self._samplings[condition.id]

    def _closing_delimiters(self) -> tuple[str, ...]:
        """Those that the model's chat template knows come first, as a server takes only a few."""
        template = self.prompter.tokenizer.chat_template
        forms = sorted(FORMATS, key=lambda form: form.opens not in template)
        return tuple(form.closes for form in forms)

    def ban(self, condition: Condition) -> TokenMask | None:
        if not condition.ban:
            return None
        self.info.require_bans()
        return word_ban(condition.ban, self.prompter.tokenizer)

    def room(self, prompt: Sequence[int]) -> int:
        """The most tokens in a rollout after this prompt."""
        return min(self.limit, self.info.context - len(prompt))

    def request(
        self,
        cell: Cell,
        *,
        cap: int | None = None,
        resumed: tuple[int, ...] = (),
        forced: Spans = (),
        logprobs: bool = False,
    ) -> Request:
        """For `sample_with_controls`."""
        condition = cell.condition
        prompt = self.prompter.ids(cell.problem, condition)
        if not self.info.resumes:
            cap = None  # the sampler cuts the whole rollout back to its cap
        thinking = None
        if condition.controls_thinking:
            opened = opened_by(self.prompter.text(cell.problem, condition))
            thinking = ThinkingControl(
                budget=condition.think_budget,
                longer=condition.think_longer or 0,
                prefix=opened + (condition.cue or ""),
                closing=thinking_under(condition, self.prompter.tokenizer).closing,
                room=self.room(prompt),
            )
        return Request(
            prompt=prompt,
            seed=seed_of(*self._stream, *key_of(cell)),
            max_tokens=min(cap or self.limit, self.room(prompt)),
            resumed=resumed,
            tag=cell,
            logprobs=logprobs,
            ban=self.ban(condition),
            thinking=thinking,
            forced=forced,
        )

    def rollout(
        self, cell: Cell, token_ids: tuple[int, ...], finish: Finish, forced: Spans = ()
    ) -> Rollout:
        """Not graded yet. Forced spans are cut to the tokens that are given."""
        length = len(token_ids)
        sampling = self.sampling(cell.condition)
        if sampling not in self._stops:
            self._stops[sampling] = Stops(self.prompter.tokenizer, self.info.end_ids, sampling)
        text, stop = self._stops[sampling].read(token_ids)
        return Rollout(
            problem=cell.problem.id,
            condition=cell.condition.id,
            cue=cell.condition.cue or "",
            sample=cell.sample,
            token_ids=token_ids,
            text=text,
            finish=finish,
            stop=stop,
            forced=tuple((start, min(end, length)) for start, end in forced if start < length),
        )
