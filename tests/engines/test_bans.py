"""Sampling under a ban, against a tiny model's exact distribution."""

import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support import models
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

import cuelab
from cuelab.core.types import Request, Sampling
from cuelab.engines.bans import VLLM_PROCESSOR, ban_argument, require_ban_kept
from cuelab.engines.embedded.draw import draw_with_torch
from cuelab.text.ban import word_ban

PIECES = ["<end>", "a", "▁", "W", "ay", "Wa", "y", "▁way", "▁ways", "ys", "way", "y▁"]
PROMPT = (1, 2)
LENGTH = 3


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The folder, and the model as the oracle. Its few tokens spell "way" in many ways."""
    backend = Tokenizer(BPE({piece: token for token, piece in enumerate(PIECES)}, []))
    backend.decoder = decoders.Replace("▁", " ")
    folder = tmp_path_factory.mktemp("small")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    model = models.tiny("llama", vocab_size=len(PIECES), hidden_size=256, intermediate_size=256)
    model.save_pretrained(folder)
    return folder, model


def exact(model, sampling, *, banned):
    """The probability of every response, and the log-probability of each token before top-p."""
    found = {(): (1.0, ())}
    for _ in range(LENGTH):
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT + ids for ids in found])).logits[:, -1].double()
        longer = {}
        for (ids, (chance, logprobs)), row in zip(found.items(), logits, strict=True):
            for token in range(len(PIECES) if banned else 0):
                text = "".join(PIECES[t] for t in (*ids, token)).replace("▁", " ")
                if re.search(r"\bway\b", text, re.IGNORECASE):
                    row[token] = -torch.inf
            weights = (row / sampling.temperature).softmax(0)
            ranked = weights.argsort(descending=True)
            above = weights[ranked].cumsum(0) - weights[ranked]
            nucleus = ranked[(above < sampling.top_p) & (weights[ranked] > 0)]
            for token in nucleus.tolist():
                share = float(weights[token] / weights[nucleus].sum())
                longer[(*ids, token)] = (chance * share, (*logprobs, float(weights[token].log())))
        found = longer
    return found


def check_distribution(engine, model, sampling, samples, tolerance=1e-4):
    """Requests with and without the ban alternate, so that they share rows of logits."""
    ban = word_ban(("way",), engine.tokenizer)
    requests = []
    for seed in range(2 * samples):
        own_ban = ban if seed % 2 else None
        requests.append(Request(PROMPT, 7919 * seed, LENGTH, logprobs=True, ban=own_ban))
    done = list(engine.sample(requests, sampling))
    expected = {banned: exact(model, sampling, banned=banned) for banned in (False, True)}
    ruled_out = expected[False].keys() - expected[True].keys()
    assert sum(expected[False][ids][0] for ids in ruled_out) > 0.1
    for banned, chances in expected.items():
        own = [c for c in done if (c.request.ban is not None) == banned]
        counts = Counter(c.token_ids for c in own)
        assert counts.keys() <= chances.keys()
        common = [ids for ids in chances if chances[ids][0] * samples >= 5]
        seen = [counts[ids] for ids in common]
        wanted = [chances[ids][0] * samples for ids in common]
        assert len(common) > 15
        test = chisquare([*seen, samples - sum(seen)], [*wanted, samples - sum(wanted)])
        assert test.pvalue > 0.001
        if sampling.top_p == 1:
            errors = [np.subtract(c.logprobs, chances[c.token_ids][1]) for c in own]
            assert np.abs(errors).max() < tolerance


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_the_embedded_engine_samples_the_exact_masked_distribution(small, top_p):
    folder, model = small
    engine = cuelab.load_engine(folder, engine="embedded", dtype="float32")
    check_distribution(engine, model, Sampling(0.8, top_p, ignore_eos=True), samples=4000)


@pytest.mark.parametrize("runner", ["0", "1"])
def test_real_vllm_samples_the_exact_masked_distribution(small, runner, monkeypatch):
    pytest.importorskip("vllm", reason="vLLM is not installed; see `make test-vllm`")
    from vllm.triton_utils import HAS_TRITON

    from cuelab.engines.source import find_model
    from cuelab.engines.vllm import VllmEngine

    if runner == "1" and not HAS_TRITON:
        pytest.skip("vLLM's second model runner needs Triton")
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", runner)
    folder, model = small
    arguments = {"max_model_len": 64, "enforce_eager": True}
    engine = VllmEngine(find_model(str(folder)), "float32", arguments, training=True)
    try:
        for top_p in (1.0, 0.9):
            sampling = Sampling(0.8, top_p, ignore_eos=True)
            check_distribution(engine, model, sampling, samples=1000, tolerance=0.02)
    finally:
        engine.release()


def test_real_vllm_loads_the_processor_for_its_second_runner(small):
    """That runner needs a GPU, so its steps are played here: prefill, decoding and preemption."""
    second = pytest.importorskip("vllm.v1.worker.gpu.sample.logits_processor")
    from vllm import SamplingParams

    folder = str(small[0])
    ban = word_ban(("way",), cuelab.load_engine(folder, engine="embedded").tokenizer)
    tokens = torch.tensor([[1] * 7, [*PROMPT, 3, 1, 9, 2, 5]])  # by slot; "a Ways Wa"
    unused = dict.fromkeys(["device", "max_num_reqs", "vocab_size", "prompt_len", "prefill_len"])
    states = SimpleNamespace(all_token_ids=SimpleNamespace(gpu=tokens), total_len=None, **unused)
    model = SimpleNamespace(tokenizer=folder, tokenizer_revision=None, revision=None)
    [processor] = second.build_custom_logits_processors(
        SimpleNamespace(model_config=model), states, False, [VLLM_PROCESSOR]
    )
    banned = SamplingParams(extra_args=ban_argument(Request(PROMPT, 0, 9, ban=ban)))
    processor.validate_params(banned)

    def masked_after(position):
        slots = torch.tensor([1, 0])
        context = second.LogitsContext(
            expanded_idx_mapping=slots,
            idx_mapping=slots,
            idx_mapping_np=slots.numpy(),
            expanded_local_pos=torch.zeros(2),
            input_ids=tokens[slots, position],
            pos=torch.tensor([position, position]),
            seq_lens_upper_bound_np=np.array([position + 1, position + 1]),
        )
        processor.apply_staged_writes()
        logits = processor.apply(torch.zeros(2, len(PIECES)), context)
        assert logits[1].isfinite().all()
        return logits[0].isinf().nonzero()[:, 0].tolist()

    assert not processor.add_request(0, SamplingParams())
    for positions in ([0, 1, 2, 3, 4, 5, 6], [0, 3, 6]):
        assert processor.add_request(1, banned)
        for position in positions:
            state = ban.start(PROMPT, tokens[1, len(PROMPT) : position + 1].tolist())
            assert masked_after(position) == ban.masked(state).tolist()
    processor.add_request(1, SamplingParams())
    assert masked_after(6) == []


def test_the_draw_for_gpus_never_takes_a_masked_token():
    logits = torch.zeros(3000, 6)
    logits[:, [0, 3, 5]] = -torch.inf
    seeds = np.arange(3000, dtype=np.uint64) * 7919
    for top_p in (1.0, 0.9):
        drawn = draw_with_torch(logits, seeds, np.zeros_like(seeds), Sampling(0.7, top_p))
        assert set(drawn.tolist()) == {1, 2, 4}


def test_a_sampler_that_ignores_the_ban_is_caught(small):
    tokenizer = cuelab.load_engine(small[0], engine="embedded").tokenizer
    request = Request(PROMPT, 0, 9, resumed=(3,), ban=word_ban(("way",), tokenizer))
    require_ban_kept(request, [1, 9], engine="It")  # "Ways"
    with pytest.raises(cuelab.CuelabError, match="does not apply the ban"):
        require_ban_kept(request, [1, 6], engine="It")
