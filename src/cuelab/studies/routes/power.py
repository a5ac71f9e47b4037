"""Power sampling (arXiv 2510.14901): Metropolis-Hastings towards p(response) ** alpha."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from cuelab.core.identity import identity_of
from cuelab.core.types import Completion, Finish, Request, Sampling
from cuelab.engines import Engine
from cuelab.studies.routes.context import Outcome, RouteContext, each

_CHAINS = 128  # at once


@dataclass
class _Chain:
    """One rollout's Markov chain."""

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
        self._engine = engine
        self._alpha = alpha
        self._steps = steps
        self._block = block
        self._spend = spend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def _propose(
        self, chains: Sequence[_Chain], length: int, sampling: Sampling, *, extend: bool
    ) -> None:
        """Redraw each chain from a random cut, or extend it, up to `length` tokens."""
        requests = []
        for chain in chains:
            cut = len(chain.tokens) if extend else chain.rng.randrange(len(chain.tokens))
            request = Request(
                prompt=chain.request.prompt,
                seed=chain.rng.getrandbits(63),
                max_tokens=min(length, chain.request.max_tokens),
                resumed=chain.tokens[:cut],
                tag=chain,
                logprobs=True,
            )
            requests.append(request)
        done = list(self._engine.sample(requests, sampling))
        pairs = [
            ((*c.request.prompt, *c.request.resumed), c.token_ids[len(c.request.resumed) :])
            for c in done
        ]
        for new, scores in zip(done, self._engine.score(pairs), strict=True):
            chain = new.request.tag
            cut = len(new.request.resumed)
            weights = [self._alpha * p - q for p, q in zip(scores, new.logprobs, strict=False)]
            chain.spent += len(weights)
            # A response of another length would be cut here with another chance.
            odds = (
                sum(weights)
                - sum(chain.weights[cut:])
                + math.log(max(len(chain.tokens), 1) / len(new.token_ids))
            )
            if extend or chain.rng.random() < math.exp(min(odds, 0)):
                chain.tokens = new.token_ids
                chain.finish = new.finish
                chain.weights[cut:] = weights

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        pending = iter(requests)
        proposal = replace(sampling, temperature=1 / self._alpha, top_p=1)
        while chains := [_Chain(r, random.Random(r.seed)) for r in islice(pending, _CHAINS)]:
            length = 0
            while chains:
                length += self._block
                for step in range(self._steps + 1):
                    self._propose(chains, length, proposal, extend=not step)
                unfinished = []
                for chain in chains:
                    if chain.finish == "stop" or length >= chain.request.max_tokens:
                        self._spend(chain.request, chain.spent)
                        yield Completion(chain.request, chain.tokens, chain.finish)
                    else:
                        unfinished.append(chain)
                chains = unfinished


def low_temperature(context: RouteContext) -> Outcome:
    temperature = 1 / context.efforts.power
    outcome = each(*context.answer_under(temperature=temperature, top_p=1.0))
    return replace(outcome, detail=f"at {temperature:g}")


def power_sampling(context: RouteContext) -> Outcome:
    """The `spent` table has the tokens of each rollout's rejected proposals too."""
    efforts = context.efforts

    def spend(request: Request, tokens: int) -> None:
        cell = request.tag
        row = {"problem": cell.problem.id, "sample": cell.sample, "tokens": tokens}
        sampler.run.add_row("spent", row)

    engine: Any = PowerSampler(
        context.engine, efforts.power, efforts.power_steps, efforts.block, spend
    )
    identity = identity_of(power=[efforts.power, efforts.power_steps, efforts.block])
    with context.open("power", engine, identity, temperature=1, top_p=1) as (experiment, sampler):
        run = sampler.run
        run.write_table("spent", run.stored_rows("spent"))  # without a torn last line
        rollouts = sampler.table(context.test, experiment.baseline, max(1, context.rollouts // 4))
        spent = {(row["problem"], row["sample"]): row["tokens"] for row in run.table("spent")}
        tokens = [sum(spent[record.problem, record.sample] for record in row) for row in rollouts]
        return replace(each(run, rollouts), spent=np.array(tokens), detail=f"α = {efforts.power:g}")
