"""Power sampling (arXiv 2510.14901): Metropolis-Hastings towards p(response) ** alpha."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from cuelab.core.types import Completion, Finish, Request, Sampling
from cuelab.engines import Engine
from cuelab.studies.compare.arms import after_cue
from cuelab.studies.routes.course import Course, Outcome, each

_CHAINS = 128  # at once


@dataclass
class _Chain:
    request: Request
    rng: random.Random
    tokens: tuple[int, ...] = ()
    finish: Finish = "length"
    weights: list[float] = field(default_factory=list)  # alpha log p - log q, for each token
    spent: int = 0


class PowerSampler:
    """An engine whose rollouts come from the sharpened distribution."""

    def __init__(
        self,
        engine: Engine,
        alpha: float,
        steps: int,
        block: int,
        spend: Callable[[Request, int], None],
    ) -> None:
        self._engine, self._alpha, self._steps, self._block, self._spend = (
            engine,
            alpha,
            steps,
            block,
            spend,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def _propose(
        self, chains: Sequence[_Chain], length: int, sampling: Sampling, *, extend: bool
    ) -> None:
        """Redraw each chain from a random cut, or extend it, up to `length` tokens."""
        requests = []
        for chain in chains:
            cut = len(chain.tokens) if extend else chain.rng.randrange(len(chain.tokens))
            prompt, most = chain.request.prompt, min(length, chain.request.max_tokens)
            requests.append(
                Request(prompt, chain.rng.getrandbits(63), most, chain.tokens[:cut], chain, True)
            )
        done = list(self._engine.sample(requests, sampling))
        pairs = [
            ((*c.request.prompt, *c.request.resumed), c.token_ids[len(c.request.resumed) :])
            for c in done
        ]
        for new, scores in zip(done, self._engine.score(pairs), strict=True):
            chain, cut = new.request.tag, len(new.request.resumed)
            weights = [self._alpha * p - q for p, q in zip(scores, new.logprobs, strict=False)]
            chain.spent += len(weights)
            # A response of another length would be cut here with another chance.
            odds = (
                sum(weights)
                - sum(chain.weights[cut:])
                + math.log(max(len(chain.tokens), 1) / len(new.token_ids))
            )
            if extend or chain.rng.random() < math.exp(min(odds, 0)):
                chain.tokens, chain.finish, chain.weights[cut:] = new.token_ids, new.finish, weights

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        pending, proposal = iter(requests), replace(sampling, temperature=1 / self._alpha, top_p=1)
        while chains := [_Chain(r, random.Random(r.seed)) for r in islice(pending, _CHAINS)]:
            length = 0
            while chains:
                length += self._block
                for step in range(self._steps + 1):
                    self._propose(chains, length, proposal, extend=not step)
                ended = [c.finish == "stop" or length >= c.request.max_tokens for c in chains]
                for chain in (c for c, is_over in zip(chains, ended, strict=True) if is_over):
                    self._spend(chain.request, chain.spent)
                    yield Completion(chain.request, chain.tokens, chain.finish)
                chains = [c for c, is_over in zip(chains, ended, strict=True) if not is_over]


def low_temperature(course: Course) -> Outcome:
    temperature = 1 / course.efforts.power
    with course.sampler("low-temperature", temperature=temperature, top_p=1) as sampler:
        return replace(course.answer(sampler), detail=f"at {temperature:g}")


def power_sampling(course: Course) -> Outcome:
    efforts = course.efforts

    def spend(request: Request, tokens: int) -> None:
        problem, _, sample = request.tag[0]
        sampler.run.add_row("spent", {"problem": problem.id, "sample": sample, "tokens": tokens})

    engine: Any = PowerSampler(
        course.engine, efforts.power, efforts.power_steps, efforts.block, spend
    )
    settings = {"power": [efforts.power, efforts.power_steps, efforts.block]}
    with course.sampler("power", engine, settings=settings, temperature=1, top_p=1) as sampler:
        sampler.run.write_table("spent", sampler.run.table("spent"))
        rollouts = after_cue(sampler, course.test, max(1, course.rollouts // 4))
        spent = {
            (row["problem"], row["sample"]): row["tokens"] for row in sampler.run.table("spent")
        }
        tokens = sum(spent[record.problem, record.sample] for row in rollouts for record in row)
        return replace(each(sampler.run, rollouts), tokens=tokens, detail=f"α = {efforts.power:g}")
