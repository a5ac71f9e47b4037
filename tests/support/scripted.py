"""An engine whose responses a test writes, on sums whose answers the script can work out."""

import math
import random
import re

from cuelab import Problem, load_task
from cuelab.core.types import Completion
from cuelab.engines import EngineInfo
from cuelab.engines.stops import Stops
from cuelab.text.tokenizer import Tokenizer
from support.models import byte_tokenizer


def sums(count, first=0):
    class Sums:
        def problems(self):
            return [Problem(f"What is {n} + 100?", n + 100) for n in range(first, first + count)]

    return load_task(Sums)


def answering(accuracies, default=0.4):
    """A script that is right with a chance that depends on the cue."""

    def script(cue, truth, rng):
        right = rng.random() < accuracies.get(cue, default)
        return f"\nAnswer: {truth if right else truth + rng.randint(1, 30)}"

    return script


class ScriptedEngine:
    """`script(cue, right answer, rng)` writes a response."""

    def __init__(self, script, openings=(), **info):
        self.tokenizer = Tokenizer(byte_tokenizer())
        self.info = EngineInfo(
            **{"model": "scripted", "revision": "1", "context": 4096, "end_ids": (0, 1)} | info
        )
        self.script, self.openings, self.requests = script, openings, []

    def prepare(self):
        pass

    def respond(self, prompt, rng):
        cue = re.split(
            r'\nAnswer:|after "Answer:"|Solution:', prompt[prompt.rindex("What is") :], maxsplit=1
        )[1]
        truth = int(re.findall(r"What is (\d+)", prompt)[-1]) + 100
        return self.script(cue, truth, rng)

    def complete(self, request, sampling):
        self.requests.append(request)
        text = self.respond(self.tokenizer.decode(request.prompt), random.Random(request.seed))
        ids = [*self.tokenizer.encode(text), 0]
        stops = Stops(self.tokenizer, self.info.end_ids, sampling)
        result = stops.settle(request, ids[len(request.resumed) :])
        assert isinstance(result, Completion)
        return result

    def prompts(self):
        return [self.tokenizer.decode(request.prompt) for request in self.requests]

    def sample(self, requests, sampling):
        """Shortest first, as real engines finish."""
        done = [self.complete(request, sampling) for request in requests]
        yield from sorted(done, key=lambda completion: len(completion.token_ids))

    def next_tokens(self, prompts, k):
        ids = [self.tokenizer.encode(text)[0] for text in self.openings]
        return [
            [(t, math.log(0.5) * (rank + 1)) for rank, t in enumerate(ids)][:k] for _ in prompts
        ]


CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class PromptedEngine(ScriptedEngine):
    """`script(whole prompt, rng)` writes a response, to any task under any template."""

    def __init__(self, script, chat_template=None, openings=(), **info):
        super().__init__(script, openings, **info)
        self.tokenizer = Tokenizer(byte_tokenizer(chat_template=chat_template))

    def respond(self, prompt, rng):
        return self.script(prompt, rng)


def truth_of(prompt):
    """Of the last of `sums` in a prompt."""
    return int(re.findall(r"What is (\d+)", prompt)[-1]) + 100


class ThinkingEngine(PromptedEngine):
    """`script(prompt, response so far, rng)` writes the rest, so it can go on from forced text."""

    def complete(self, request, sampling):
        self.info.check(request)
        self.requests.append(request)
        prompt, so_far = map(self.tokenizer.decode, (request.prompt, request.resumed))
        rest = self.script(prompt, so_far, random.Random(request.seed))
        stops = Stops(self.tokenizer, self.info.end_ids, sampling)
        return stops.settle(request, [*self.tokenizer.encode(rest), 0])
