"""The sampler's distribution, and the scheduler's sharing and memory."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from support import models
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.core.hashing import seed_of
from cuelab.engines.embedded.draw import draw, draw_with_torch
from cuelab.engines.embedded.pages import PAGE, pages_for
from cuelab.engines.embedded.scheduler import Job, Scheduler

DRAWS = 20_000
SEEDS = [seed_of(n) for n in range(DRAWS)]


def by_kernel(logits, seeds, positions, sampling):
    return draw(logits[None], [0] * DRAWS, seeds, positions, sampling)


def by_torch(logits, seeds, positions, sampling):
    streams = np.array(seeds, np.uint64), np.array(positions, np.uint64)
    return draw_with_torch(logits.expand(DRAWS, -1), *streams, sampling).tolist()


def assert_follows(tokens, chances):
    counts, expected = np.bincount(tokens, minlength=len(chances)), chances.double().numpy()
    assert not counts[expected == 0].any()
    expected = expected / expected.sum() * len(tokens)
    common = expected >= 5
    rare = [[x[~common].sum()] if expected[~common].sum() else [] for x in (counts, expected)]
    assert chisquare([*counts[common], *rare[0]], [*expected[common], *rare[1]]).pvalue > 1e-4


@pytest.mark.parametrize("method", [by_kernel, by_torch])
@pytest.mark.parametrize(("temperature", "top_p"), [(0.6, 0.95), (1, 1), (1.5, 0.5), (2, 0.1)])
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_exact_top_p_distribution(method, temperature, top_p, varying):
    logits = 2 * torch.randn(601, generator=torch.Generator().manual_seed(0))
    logits[[3, 600]] = torch.tensor([-torch.inf, 5.0])
    tempered = TemperatureLogitsWarper(float(temperature))(None, logits[None])
    streams = (SEEDS, [0] * DRAWS) if varying == "seed" else ([1] * DRAWS, range(DRAWS))
    tokens = method(logits, *streams, Sampling(temperature, top_p))
    assert_follows(tokens, TopPLogitsWarper(top_p)(None, tempered).softmax(-1)[0])


@pytest.mark.parametrize("method", [by_kernel, by_torch])
def test_ties_at_the_edge_of_the_nucleus_are_cut(method):
    tokens = method(torch.zeros(300), SEEDS, [0] * DRAWS, Sampling(1, 0.105))
    assert_follows(tokens, (torch.arange(300) < 32) / 32)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_are_an_error(temperature):
    with pytest.raises(CuelabError, match="not finite"):
        draw(torch.tensor([[0.0, torch.nan, 1.0]]), [0], [0], [0], Sampling(temperature))


def test_two_token_rollouts_follow_the_joint_distribution(tiny_engine):
    """Rollouts that share a branch must still draw independently."""
    requests = [Request((5, 6), seed, 2) for seed in SEEDS[:4000]]
    done = tiny_engine.sample(requests, Sampling(0.2, 0.9, ignore_eos=True))

    def chances(ids):
        logits = models.logprobs(tiny_engine.model, ids)[-1:] / 0.2
        return TopPLogitsWarper(0.9)(None, logits).softmax(-1)[0]

    first = chances((5, 6))
    joint = torch.stack([p * chances((5, 6, t)) if p else first * 0 for t, p in enumerate(first)])
    assert_follows([c.token_ids[0] * len(first) + c.token_ids[1] for c in done], joint.flatten())


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_the_generation_config_changes_nothing(kind):
    """With flat logits, nearly every token must appear, although the config says top_k=1."""
    model = models.tiny(kind, vocab_size=200, tie_word_embeddings=False)
    model.get_output_embeddings().weight.data.zero_()
    model.generation_config.update(do_sample=True, top_k=1, suppress_tokens=list(range(100)))
    engine = cuelab.engine_from_model(model, models.byte_tokenizer())
    done = engine.sample([Request((5,), s, 20) for s in SEEDS[:100]], Sampling(1, 1, (), True))
    assert len({token for c in done for token in c.token_ids}) > 190


def test_each_distinct_prefix_is_computed_once(tiny_engine):
    examples = tuple(range(10, 110))
    prompts = [(*examples, *[p] * 21, 7, c) for p in range(20, 60) for c in (200, 201, 202)]
    requests = [Request(p, seed_of(p, n), 6) for p in prompts for n in range(8)]
    tiny_engine.prepare()
    before = tiny_engine.runner.computed
    done = list(tiny_engine.sample(requests, Sampling(0.3, ignore_eos=True)))
    sequences = [(*c.request.prompt, *c.token_ids) for c in done]
    prefixes = {s[:end] for s in sequences for end in range(1, len(s))}
    assert tiny_engine.runner.computed - before == len(prefixes)


def test_rollouts_do_not_depend_on_the_batch_or_the_memory(tiny_folder, tiny_engine):
    requests = [
        Request((5,) * (1 + n % 40), SEEDS[n], 10 + 7 * (n % 20), tag=n) for n in range(300)
    ]

    def run(engine, part):
        return {c.request.tag: c.token_ids for c in engine.sample(part, Sampling(1))}

    roomy = run(tiny_engine, requests)
    tight = cuelab.load_engine(tiny_folder, dtype="float32", device="cpu", memory=0.0006)
    assert run(tight, requests) == roomy
    assert tight.runner.cache.nbytes <= 600_000
    assert run(tiny_engine, requests[77:78]) == {77: roomy[77]}
    resumed = Request(requests[79].prompt, SEEDS[79], requests[79].max_tokens, roomy[79][:3], 79)
    assert run(tiny_engine, [resumed]) == {79: roomy[79]}


def test_a_budget_too_small_for_one_rollout_is_an_error(tiny_folder):
    engine = cuelab.load_engine(tiny_folder, engine="embedded", memory=0.0001)
    with pytest.raises(CuelabError, match="--memory"):
        list(engine.sample([Request((5,), 0, 400)], Sampling()))


def drive(jobs, pages, rows, prefill, states=0):
    """Run a scheduler with a cache that stores each slot's whole prefix, and check every read."""
    scheduler = Scheduler(
        iter(jobs), pages=pages, max_rows=rows, max_prefill=prefill, states=states
    )
    absorbed = {}  # the tokens that each recurrent state has taken in
    cache = {}
    steps = []
    while step := scheduler.step():
        batch, readers = step
        for source, target in batch.copies:
            cache.update({target * PAGE + i: cache.get(source * PAGE + i) for i in range(PAGE)})
        cache.update(zip(batch.slots.tolist(), batch.tokens.tolist(), strict=True))
        absorbed.update({target: absorbed[source] for source, target in batch.state_copies})
        absorbed.update(dict.fromkeys(batch.new_state_slots().tolist(), ()))
        assert len({slot for *_, slot in batch.runs}) == len(batch.runs)
        context = {}
        for start, length, slot in batch.runs.tolist():
            for token in range(start, start + length):
                absorbed[slot] += (batch.tokens[token],)
                context[token] = list(absorbed[slot])
        for row, job in readers:
            token = batch.logit_rows[row]
            table = batch.page_tables[batch.table_starts[token] :]
            seen = [
                cache[table[i // PAGE] * PAGE + i % PAGE] for i in range(batch.positions[token] + 1)
            ]
            assert seen == job.tokens
            assert not states or context[token] == job.tokens
            job.append(seed_of(job.owner, len(job.tokens)) % 10 == 0)
            job.done = job.tokens_left == 0 or len(job.tokens) - job.initial_length == job.owner[1]
        steps.append(len(readers))
    assert len(scheduler.pool.ref_counts) <= pages
    assert scheduler.pool.free == pages
    assert len(scheduler.states.ref_counts) <= states
    assert scheduler.states.free == states
    return steps


@settings(max_examples=100)
@given(
    specs=st.lists(
        st.tuples(st.integers(1, 50), st.lists(st.integers(0, 1), max_size=20), st.integers(1, 70)),
        min_size=1,
        max_size=30,
    ),
    spare=st.integers(0, 30),
    rows=st.integers(1, 12),
    prefill=st.integers(1, 64),
    states=st.just(0) | st.integers(1, 16),
)
def test_the_scheduler_finishes_every_job_with_the_right_context(
    specs, spare, rows, prefill, states
):
    prompts = [[3] * shared + own for shared, own, _ in specs]
    jobs = [
        Job(tokens=p, read_from=len(p) - 1, tokens_left=70, owner=(n, specs[n][2]))
        for n, p in enumerate(prompts)
    ]
    drive(jobs, pages_for(max(map(len, prompts)) + 70) + spare, rows, prefill, states)
    assert [len(job.tokens) - job.initial_length for job in jobs] == [
        length for _, _, length in specs
    ]


def test_finished_rows_are_replaced_by_waiting_ones():
    jobs = [
        Job(tokens=[n], read_from=0, tokens_left=60, owner=(n, 1 + n * 37 % 60)) for n in range(400)
    ]
    steps = drive(jobs, 1000, 16, 64)
    assert Counter(steps)[16] > 0.9 * len(steps)
