import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import models

import cuelab
from cuelab.studies.compare.readout import read_update

TOKENIZER = models.byte_tokenizer()
PROMPTS = [TOKENIZER.encode(f"Question: What is {n}?\nAnswer:") for n in range(3)]


def read(base, tuned):
    notes = []
    engines = [cuelab.engine_from_model(model, TOKENIZER) for model in (base, tuned)]
    return read_update(*engines, PROMPTS, notes), notes


def with_adapter(kind, dtype, targets, rank, **overrides):
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=targets, fan_in_fan_out=kind == "gpt2"
    )
    return get_peft_model(models.tiny(kind, **overrides).to(dtype), config)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("llama", torch.float32), ("llama", torch.bfloat16), ("olmo2", torch.float32)],
)
def test_the_tokens_are_those_whose_odds_the_adapter_really_moves(kind, dtype, sign):
    """The adapter writes one token's unembedding less another's. Which of them rises depends on
    the sign of its input too, so the model's own predictions are the oracle."""
    base = models.tiny(kind).to(dtype)
    tuned = with_adapter(kind, dtype, ["down_proj"], rank=1)
    [okay], [apples] = TOKENIZER.encode("Okay"), TOKENIZER.encode(" apples")
    projection = tuned.get_base_model().model.layers[-1].mlp.down_proj
    unembedding = base.lm_head.weight.data.float()
    projection.lora_B.default.weight.data[:, 0] = sign * (unembedding[okay] - unembedding[apples])

    [mode] = read(base, tuned)[0].modes
    change = sum(
        models.logprobs(tuned, ids)[-1] - models.logprobs(base, ids)[-1] for ids in PROMPTS
    )
    fallen, risen = sorted([okay, apples], key=lambda token: change[token])
    assert mode.share == pytest.approx(1, abs=1e-4)
    assert mode.raises[0][0] == TOKENIZER.decode([risen])
    assert mode.lowers[0][0] == TOKENIZER.decode([fallen])


@pytest.mark.parametrize("merged", [False, True])
def test_the_modes_are_those_of_numpys_svd(merged):
    base = models.tiny("llama")
    tuned = with_adapter("llama", torch.float32, ["down_proj", "q_proj"], rank=6)
    projection = tuned.get_base_model().model.layers[-1].mlp.down_proj
    projection.lora_B.default.weight.data.normal_(std=0.1)
    left, values, _ = np.linalg.svd(projection.get_delta_weight("default").detach().numpy())
    found, _ = read(base, tuned.merge_and_unload() if merged else tuned)

    assert found.weight == "model.layers.1.mlp.down_proj"
    shares = values**2 / (values**2).sum()
    assert [mode.share for mode in found.modes] == pytest.approx(shares[:4], abs=1e-4)
    unembedding = (base.lm_head.weight * base.model.norm.weight).detach().numpy()
    logits = unembedding[: len(TOKENIZER)] @ left[:, 1]
    extreme = np.abs(logits - logits.mean()).max() / logits.std(ddof=1)
    second = found.modes[1]
    assert max(second.raises[0][1], -second.lowers[0][1]) == pytest.approx(extreme, rel=1e-3)


def test_gpt2s_transposed_weights_are_read_the_right_way_round():
    base, tuned = models.tiny("gpt2"), models.tiny("gpt2")
    [okay] = TOKENIZER.encode("Okay")
    tuned.transformer.h[-1].mlp.c_proj.weight.data += 0.01 * base.lm_head.weight.data[okay]
    [mode] = read(base, tuned)[0].modes
    assert "Okay" in (mode.raises[0][0], mode.lowers[0][0])


def test_an_adapter_that_leaves_that_weight_alone_gets_a_note():
    found, [note] = read(models.tiny("llama"), with_adapter("llama", torch.float32, ["q_proj"], 2))
    assert found is None
    assert "has not changed" in note
