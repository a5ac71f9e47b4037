"""What every engine must do, against plain transformers in float32."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from scipy.stats import chisquare
from support import SMOL, models, stored
from support.mock_server import MockServer
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopPLogitsWarper

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.core.hashing import seed_of
from cuelab.engines.stops import Stops

GREEDY = Sampling(0, 1, ignore_eos=True)
TEXTS = ["The", "Ada has 12 apples and buys 3 more. How many apples does she have now?\nAnswer:"]


@dataclass
class Subject:
    engine: Any
    oracle: Any
    tolerance: float  # in log-probability
    name: str

    def ids(self, text):
        return self.engine.tokenizer.encode(text)

    def sample(self, requests, sampling):
        """In the order of the requests."""
        done = {id(c.request): c for c in self.engine.sample(iter(requests), sampling)}
        assert len(done) == len(requests)
        return [done[id(request)] for request in requests]


@pytest.fixture(
    scope="module",
    params=[
        "embedded",
        "cuda",
        "mock-vllm",
        "mock-sglang",
        "llama.cpp",
        "real_vllm",
        "real_vllm-server",
    ],
)
def subject(request, tiny_folder):
    name, get = request.param, request.getfixturevalue
    if name.startswith("mock"):
        with closing(MockServer(get("tiny_engine"), "tiny-llama", name[5:])) as server:
            oracle = AutoModelForCausalLM.from_pretrained(tiny_folder)
            yield Subject(cuelab.load_engine(tiny_folder, engine=server.url), oracle, 1e-4, name)
        return
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        engine = cuelab.load_engine(tiny_folder, engine="embedded", dtype="float32", device="cuda")
        yield Subject(engine, AutoModelForCausalLM.from_pretrained(tiny_folder), 1e-4, name)
        return
    if name == "real_vllm":
        pytest.importorskip("vllm", reason="vLLM is not installed; see `make test-vllm`")
        arguments = {"max_model_len": 512, "enforce_eager": True}
        engine = cuelab.load_engine(SMOL, engine="vllm", dtype="float32", engine_args=arguments)
    elif name == "embedded":
        engine = cuelab.load_engine(SMOL, engine="embedded", dtype="float32")
    else:
        server = get("llama_server" if name == "llama.cpp" else "vllm_server")
        engine = cuelab.load_engine(SMOL, engine=server.url)
    yield Subject(engine, get("smol"), 0.05 if name == "llama.cpp" else 1e-3, name)
    if name == "real_vllm":
        engine.llm.llm_engine.engine_core.shutdown()


def test_greedy_tokens_match_with_mixed_lengths(subject):
    requests = [Request(subject.ids(text), 0, 12) for text in TEXTS]
    for done in subject.sample(requests, GREEDY):
        assert (len(done.token_ids), done.finish) == (12, "length")
        regret = models.greedy_regret(subject.oracle, done.request.prompt, done.token_ids)
        assert regret <= subject.tolerance


def test_next_tokens_match(subject):
    prompts = [subject.ids(text) for text in TEXTS]
    for prompt, top in zip(prompts, subject.engine.next_tokens(prompts, 16), strict=True):
        expected = models.logprobs(subject.oracle, prompt)[-1]
        ids, values = zip(*top, strict=True)
        assert values == pytest.approx(expected[list(ids)].tolist(), abs=subject.tolerance)
        assert values == pytest.approx(expected.topk(16).values.tolist(), abs=subject.tolerance)


def test_scores_do_not_depend_on_order_or_a_warm_cache(subject):
    """A prefix cache must not drop or change the log-probabilities of given tokens."""
    prefix = subject.ids(TEXTS[1] * 3)[:40]
    pairs = [(prefix, subject.ids(cue)) for cue in (".\n\nOkay", " So the")]
    if subject.name == "llama.cpp":
        with pytest.raises(CuelabError, match="cannot score"):
            subject.engine.score(pairs)
        return
    for order in (pairs, pairs[::-1], pairs):
        for pair, values in zip(order, subject.engine.score(order), strict=True):
            expected = models.continuation_logprobs(subject.oracle, *pair)
            assert values == pytest.approx(expected, abs=subject.tolerance)


def test_seeds_give_distinct_repeatable_rollouts(subject):
    """A group's rollouts differ from each other and from another seed's, and come again."""

    def group(seed):
        requests = [Request(subject.ids("The"), seed_of(seed, n), 8) for n in range(8)]
        return [done.token_ids for done in subject.sample(requests, Sampling(1, 1, (), True))]

    first, again, other = group(7), group(7), group(8)
    assert len(set(first)) == 8
    assert not set(first) & set(other)
    # llama.cpp's rounding depends on what shares a batch, which can tip a later draw.
    assert sum(a == b for a, b in zip(first, again, strict=True)) >= (
        1 if subject.name == "llama.cpp" else 8
    )


def test_temperature_comes_before_top_p_and_nothing_else_applies(subject):
    """A default top-k or min-p, or another order, would empty the nucleus's tail."""
    prompt, draws = subject.ids("The"), 400
    logits = models.logprobs(subject.oracle, prompt)[-1:]
    chances = TopPLogitsWarper(0.7)(None, TemperatureLogitsWarper(0.8)(None, logits)).softmax(-1)[0]
    ranked = chances.argsort(descending=True)[: int((chances > 0).sum())]
    assert len(ranked) > 80
    bins = (5 * (chances[ranked].cumsum(0) - 1e-6)).long().clamp(max=4)
    bin_of = dict(zip(ranked.tolist(), bins.tolist(), strict=True))
    requests = [Request(prompt, seed_of(n), 1) for n in range(draws)]
    tokens = [done.token_ids[0] for done in subject.sample(requests, Sampling(0.8, 0.7))]
    counts = Counter(bin_of.get(token) for token in tokens)
    assert counts.pop(None, 0) <= (4 if subject.name == "llama.cpp" else 0)  # at the very edge
    expected = torch.zeros(5).index_add_(0, bins, chances[ranked]).double()
    expected *= counts.total() / expected.sum()
    assert chisquare([counts[b] for b in range(5)], expected).pvalue > 1e-3


def test_a_stop_string_ends_the_rollout_at_the_token_that_completes_it(subject):
    """The stop string here spans two tokens, and ends inside the second."""
    tokenizer, request = subject.engine.tokenizer, Request(subject.ids(TEXTS[1]), 0, 24)
    [free] = subject.sample([request], GREEDY)
    pieces = [tokenizer.decode([token]) for token in free.token_ids]
    text = tokenizer.decode(free.token_ids)
    last = next(
        i
        for i in range(2, len(pieces))
        if pieces[i - 1]
        and pieces[i]
        and (joined := pieces[i - 1] + pieces[i][0]).isascii()
        and text.index(joined) == len(tokenizer.decode(free.token_ids[: i - 1]))
    )
    sampling = Sampling(0, 1, (pieces[last - 1] + pieces[last][0],))
    [stopped] = subject.sample([request], sampling)
    assert (stopped.token_ids, stopped.finish) == (free.token_ids[: last + 1], "stop")
    read = Stops(tokenizer, (), sampling).read(stopped.token_ids)
    assert read == (tokenizer.decode(free.token_ids[: last - 1]), sampling.stop[0])


def test_the_end_token_stops_a_rollout_unless_ignored(subject):
    ends = subject.engine.info.end_ids
    prompt = subject.ids("That is all. Thank you for reading, and goodbye!")
    length = 40 if subject.name.startswith(("mock", "cuda")) else 2  # those have a random model
    requests = [Request(prompt, seed_of(n), length) for n in range(48)]
    done = subject.sample(requests, Sampling(1, 1))
    ended = [c for c in done if c.finish == "stop"]
    assert ended
    assert all(c.token_ids[-1] in ends and not set(c.token_ids[:-1]) & set(ends) for c in ended)
    assert all(len(c.token_ids) == c.request.max_tokens for c in done if c.finish == "length")
    longer = [Request(prompt, c.request.seed, c.request.max_tokens + 3) for c in ended]
    through = subject.sample(longer, Sampling(1, 1, ignore_eos=True))
    assert all((len(c.token_ids), c.finish) == (c.request.max_tokens, "length") for c in through)
    assert any(set(c.token_ids) & set(ends) for c in through)


def test_a_paused_rollout_goes_on_where_it_was(subject):
    prompt = subject.ids(TEXTS[1])
    [start] = subject.sample([Request(prompt, 0, 5)], GREEDY)
    [rest] = subject.sample([Request(prompt, 0, 11, start.token_ids)], GREEDY)
    assert (len(rest.token_ids), rest.token_ids[:5]) == (11, start.token_ids)
    assert models.greedy_regret(subject.oracle, prompt, rest.token_ids) <= subject.tolerance


def test_an_abandoned_call_leaves_the_engine_usable(subject):
    requests = [Request(subject.ids("The"), n, 2 + 4 * n) for n in range(6)]
    stream = subject.engine.sample(requests, Sampling(ignore_eos=True))
    next(stream)
    stream.close()
    assert len(subject.sample(requests[:2], GREEDY)) == 2


def test_a_request_beyond_the_context_is_refused(subject):
    with pytest.raises(CuelabError, match="context"):
        subject.sample([Request((5, 6), 0, subject.engine.info.context)], GREEDY)


def test_search_then_eval(subject):
    task = cuelab.load_task("word-problems")
    small = cuelab.Task("small", task.problems[:8], task.grader)
    sizes = {"problems": 2, "rollouts": 2, "max_tokens": 8, "template": "qa"}
    found = cuelab.find_cue(
        subject.engine,
        small,
        "\nAnswer: 7\nSo",  # which answers, whatever the model goes on with
        nominees=3,
        known=False,
        select="accuracy",
        exhaustive=True,
        out="found",
        **sizes,
    )
    masses = [c.probability for c in found.candidates if c.source == "beam"]
    assert len(masses) == 3
    assert all(0 < mass < 1 and math.isfinite(mass) for mass in masses)
    result = cuelab.evaluate(subject.engine, small, cue_from="found", out="scored", **sizes)
    assert [c.cue_ids for c in result.conditions] == [[], found.winner_ids]
    assert result.generated_tokens == sum(len(row["token_ids"]) for row in stored("scored"))
