"""Training under a ban and with forced tokens."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.training import Letters, fixed_batch, gradients, make_policy

import cuelab
from cuelab.engines.source import find_model
from cuelab.text.ban import word_ban


def test_the_gradient_is_that_of_the_masked_policy_on_the_tokens_that_it_chose(tiny_folder):
    tokenizer = find_model(str(tiny_folder)).tokenizer
    ban = word_ban(("the", "so", "is", "at", "one"), tokenizer)
    policy, distributed, recipe = make_policy(tiny_folder, temperature=0.7, batch_tokens=20)
    batch = fixed_batch([[1, 0, 0], [0, 1, 1]])
    texts = [" thing is now", " a result so", " Ada", " Go. Go.", " so the sure", " be"]
    spans = [((5, 6),), ((2, 3),), (), (), ((0, 2),), ()]
    items = []
    for item, text, forced in zip(batch.items, texts, spans, strict=True):
        own_ban = None if "Go" in text else ban
        items.append(replace(item, completion=tokenizer.encode(text), ban=own_ban, forced=forced))
    items[0] = replace(
        items[0], forced=((len(items[0].completion) - 2, len(items[0].completion) - 1),)
    )
    batch = replace(batch, items=items, sampled=[[0.0] * len(item.completion) for item in items])
    _, found = gradients(policy, distributed, recipe, batch)

    policy.model.zero_grad()
    advantages = (batch.rewards - batch.rewards.mean(1, keepdims=True)).ravel()
    terms = []
    for item, advantage in zip(items, advantages, strict=True):
        logits = policy.model(torch.tensor([item.prompt + item.completion])).logits[0] / 0.7
        for place, token in enumerate(item.completion):
            if any(start <= place < end for start, end in item.forced):
                continue
            row = logits[len(item.prompt) + place - 1].clone()
            if item.ban:
                row[ban.masked(ban.start(item.prompt, item.completion[:place]))] = -torch.inf
            terms.append(-advantage * row.log_softmax(0)[token])
    torch.stack(terms).mean().backward()
    for name, parameter in policy.trained.items():
        assert parameter.grad.isfinite().all()
        torch.testing.assert_close(found[name], parameter.grad, atol=1e-6, rtol=1e-3)


def test_sampler_and_trainer_agree_under_all_the_controls(tiny_folder):
    words = ["the", "a", "is", "so", "have", "now", "apples", "problem", "step", "time", "sure"]
    controls = {"ban": ",".join(words), "think_budget": 4, "cue": "<think>", "template": "qa"}
    sizes = {"steps": 2, "problems": 3, "max_tokens": 24, "test_problems": 0, "lora_rank": 4}
    task = cuelab.load_task(Letters)
    done = cuelab.train(
        tiny_folder, task, reward="random", kl=0.1, dtype="float32", **controls, **sizes
    )
    assert all(step["mismatch"] < 1e-4 and np.isfinite(step["kl"]) for step in done.steps)
    rollouts = list(cuelab.Run(done.run).rollouts())
    assert sum(rollout.forced[0][0] == 4 for rollout in rollouts if rollout.forced) > 40
    assert not any(re.search(rf"\b({'|'.join(words[2:])})\b", r.text, re.I) for r in rollouts)

    names = [
        prompt.condition for prompt in cuelab.show(done.adapter, task, include_seen=True).prompts
    ]
    assert names[0] == "baseline"
    assert names[1].endswith("think budget 4")
    with pytest.raises(cuelab.CuelabError, match="cannot carry them"):
        cuelab.export(tiny_folder, "word-problems", "exported", **controls)
