import random

import numpy as np
import pytest
import torch
from support import models

from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.engines.embedded.plain import PlainRunner


@pytest.mark.parametrize("path", ["kernels", "torch", "plain"])
def test_batched_states_are_those_of_transformers(path):
    model = models.tiny("llama", num_hidden_layers=4)
    engine = EmbeddedEngine.from_model(model, models.byte_tokenizer(), kernels=path == "kernels")
    if path == "plain":
        engine.runner = PlainRunner(model)
    rng = random.Random(0)

    def tokens(count):
        return rng.choices(range(models.VOCABULARY), k=count)

    prompt = tokens(70)
    pairs = [(prompt, tokens(count)) for count in (1, 9, 400, 300)]
    pairs += [pairs[1], ([], tokens(5)), (prompt[:20], prompt[20:])]
    found = dict(engine.batched_states(iter(pairs), 0.75))

    assert sorted(found) == list(range(len(pairs)))
    for index, (context, rest) in enumerate(pairs):
        with torch.no_grad():
            output = model(torch.tensor([context + rest]), output_hidden_states=True)
        expected = output.hidden_states[3][0, len(context) :]
        np.testing.assert_allclose(found[index], expected, atol=1e-3)
    [scores] = engine.score([(prompt, prompt[:3])])  # The passes that ended early left no trace.
    assert scores == pytest.approx(
        models.continuation_logprobs(model, prompt, prompt[:3]), abs=1e-3
    )
