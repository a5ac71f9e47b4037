"""The memory and the threads that the CPU kernels take."""

import subprocess
import sys

import joblib
import psutil
import pytest
import torch
from support import models

import cuelab
from cuelab import Request, Sampling
from cuelab.engines.embedded.cpu import mapped, threads
from cuelab.engines.embedded.cpu.threads import Usage

PAIR = ((5, 6, 7), (8, 9))


@pytest.fixture
def engine_on_files(tmp_path, monkeypatch):
    if not mapped._system_reports_writes():
        pytest.skip("this system does not say which mapped pages were written to")
    monkeypatch.setattr(mapped, "_MIN_BYTES", 0)
    folder = models.save(models.tiny("llama", intermediate_size=2048), tmp_path / "model")
    return cuelab.load_engine(folder, engine="embedded", dtype="float32", device="cpu")


def resident_share(file):
    mappings = psutil.Process().memory_maps()
    return sum(entry.rss for entry in mappings if entry.path == str(file)) / file.stat().st_size


def test_weights_from_a_file_are_resident_only_as_their_packed_copy(engine_on_files, tmp_path):
    file = tmp_path / "model" / "model.safetensors"
    [scores] = engine_on_files.score([PAIR])
    engine_on_files.runner.swaps.current()
    assert resident_share(file) < 0.1
    expected = models.continuation_logprobs(engine_on_files.model, *PAIR)
    assert resident_share(file) > 0.9
    assert scores == pytest.approx(expected, abs=1e-4)


def test_a_write_to_weights_from_a_file_is_kept_and_followed(engine_on_files):
    [before] = engine_on_files.score([PAIR])
    weight = engine_on_files.model.model.layers[0].mlp.down_proj.weight
    for _ in range(2):
        weight.data[:64].mul_(-2)
        expected = models.continuation_logprobs(engine_on_files.model, *PAIR)
        [after] = engine_on_files.score([PAIR])
        assert after == pytest.approx(expected, abs=1e-4)
        assert after != pytest.approx(before, abs=1e-2)
        assert models.continuation_logprobs(engine_on_files.model, *PAIR) == expected
        before = after


@pytest.mark.parametrize(
    ("busy", "own", "spare"),
    [(2.0, 2.0, 2), (2.0, 1.8, 2), (2.0, 1.5, 1), (2.0, 1.0, 1), (1.0, 1.0, 2), (0.0, 1.0, 3)],
    ids=["alone", "a little", "a shared core", "a core", "it ended", "no counters"],
)
def test_cores_are_left_to_other_processes(busy, own, spare):
    start = Usage(cpus=2, clock=10.0, busy=7.0, own=3.0)
    end = Usage(cpus=2, clock=11.0, busy=7.0 + busy, own=3.0 + own)
    assert end.spare_cpus_since(start) == spare


def test_a_real_busy_process_is_seen():
    start = threads._usage()
    script = "import time\nwhile time.process_time() < 0.3: pass"
    subprocess.run([sys.executable, "-c", script], check=True)
    end = threads._usage()
    assert (end.busy - start.busy) - (end.own - start.own) > 0.15


@pytest.fixture
def two_threads():
    original = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original)


@pytest.mark.usefixtures("two_threads")
def test_sampling_follows_the_load_with_the_same_rollouts(monkeypatch):
    model = models.family("qwen3_5_text")
    seen = []
    model.register_forward_pre_hook(lambda *_: seen.append(torch.get_num_threads()))
    engine = cuelab.engine_from_model(model, models.byte_tokenizer())
    engine.prepare()
    monkeypatch.setattr(threads, "_INTERVAL", 0)
    requests = [Request((5, 6), seed, 6, logprobs=True) for seed in range(8)]

    def sample(*spare):
        loads = iter(spare)
        monkeypatch.setattr(Usage, "spare_cpus_since", lambda *_: next(loads))
        seen.clear()
        return list(engine.sample(requests, Sampling(1, ignore_eos=True)))

    assert sample(*[8] * 6) == sample(2, 1, 0, 2, 2, 1)
    assert seen == [2, 1, 1, 2, 2, 1]
    assert torch.get_num_threads() == 2


@pytest.mark.usefixtures("two_threads")
def test_a_container_s_limit_bounds_the_threads(tiny_folder, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the least of this and the cgroup's
    assert joblib.cpu_count() == 1
    cuelab.load_engine(tiny_folder, engine="embedded", device="cpu")
    assert torch.get_num_threads() == 1
