"""Sampling within the memory that there is. A CPU runs the GPU's runner here."""

import gc
import sys

import psutil
import pytest
import torch
from support import models

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.engines import load
from cuelab.engines.embedded import page_store
from cuelab.engines.embedded.engine import EmbeddedEngine

SAMPLING = Sampling(1, 1, ignore_eos=True)
REQUESTS = [Request((5, 6, 7 + seed % 3), seed, 20 + seed) for seed in range(12)]


def engine_on(model):
    return EmbeddedEngine.from_model(model, models.byte_tokenizer(), kernels=False)


def rollouts(engine):
    return {done.request.seed: done.token_ids for done in engine.sample(REQUESTS, SAMPLING)}


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text"])
def test_the_cache_grows_and_shrinks_and_no_rollout_changes(kind, monkeypatch, caplog):
    engine = engine_on(models.family(kind))
    expected = rollouts(engine)
    sizes = []
    resized = page_store._resized

    def resized_within_limit(layer, pages):
        if pages > 12:
            raise torch.OutOfMemoryError
        sizes.append(pages)
        return resized(layer, pages)

    monkeypatch.setattr(page_store, "_FIRST_BYTES", 0)
    monkeypatch.setattr(page_store, "_resized", resized_within_limit)
    assert rollouts(engine) == expected
    assert "ran out of memory" in caplog.text
    assert sizes[0] < max(sizes)
    assert sizes[-1] == engine.runner.cache.store.allocated == 0


def test_memory_that_never_suffices_is_an_error(monkeypatch):
    engine = engine_on(models.tiny("llama"))
    engine.prepare()

    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine.runner.cache.store, "begin", fail)
    with pytest.raises(CuelabError, match="ran out of memory"):
        rollouts(engine)


def test_the_next_model_displaces_a_study_s_own_and_not_the_user_s(tiny_folder, monkeypatch):
    released = []
    monkeypatch.setattr(EmbeddedEngine, "release", lambda engine: released.append(engine))
    settings = load.EngineSettings(engine="embedded")
    users = load.open_model(cuelab.load_engine(tiny_folder, engine="embedded"))
    own = load.open_model(tiny_folder, settings)
    load.open_next_model(tiny_folder, settings)
    assert own in released
    assert users not in released


def test_an_adapter_on_a_layer_that_the_model_never_calls_is_refused(tiny_folder, monkeypatch):
    from peft.tuners.lora import Linear

    models.save_adapter(tiny_folder, "adapter", scale=1e-30)
    cuelab.load_engine("adapter", engine="embedded").prepare()
    monkeypatch.setattr(Linear, "forward", lambda layer, inputs: layer.base_layer(inputs))
    with pytest.raises(CuelabError, match="ignores the adapter"):
        cuelab.load_engine("adapter", engine="embedded").prepare()


@pytest.mark.skipif(sys.platform != "linux", reason="sets a limit of Linux")
def test_a_limit_on_address_space_gives_a_smaller_cache(tiny_folder):
    import resource

    list(cuelab.load_engine(tiny_folder, device="cpu").sample(REQUESTS[:1], SAMPLING))
    engine = cuelab.load_engine(tiny_folder, device="cpu")
    gc.collect()  # or else the first cache would be freed under the limit
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, before[1]))
    try:
        assert len(rollouts(engine)) == len(REQUESTS)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert engine.runner.cache.nbytes < 10**9 / 2
