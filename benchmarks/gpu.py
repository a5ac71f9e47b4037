"""Speed and memory on one GPU, with random weights in the shapes of published models.

    python benchmarks/gpu.py [sampling] [fit]

`sampling` compares the embedded engine with transformers' `generate`. `fit` runs commands with
their defaults under a cap on the GPU's memory, and fails if any runs out of it. Nothing is
downloaded. A model is left out if the GPU is too small for it.
"""

import argparse
import gc
import json
import logging
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

import cuelab
from cuelab import Request, Sampling

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.models import byte_tokenizer
from support.shapes import GPU_BYTES, published

TEMPERATURE = 0.6
TOP_P = 0.95


def random_model(name):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(published(name), dtype=torch.bfloat16).eval()


def whole_tokenizer(size):
    """The tests' tokenizer, with a made-up word for each further token of the model."""
    settings = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    vocabulary = settings["model"]["vocab"]
    for token in range(len(vocabulary), size):
        vocabulary[f"word{token}"] = token
    backend = Tokenizer.from_str(json.dumps(settings))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def clear_gpu():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def timed(function):
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = function()
    torch.cuda.synchronize()
    return result, time.perf_counter() - began


def search_prompts(*, problems, cues=8, rollouts=8, length=200):
    """One prompt for each rollout: a problem's tokens, and then a cue's two."""
    rng = random.Random(0)
    prompts = []
    for _ in range(problems):
        problem = [rng.randrange(1, 50_000) for _ in range(length - 2)]
        for cue in range(1, cues + 1):
            prompts += [(*problem, cue, cue)] * rollouts
    return prompts


def with_cuelab(engine, prompts, tokens):
    requests = [Request(prompt, seed, tokens) for seed, prompt in enumerate(prompts)]
    done = engine.sample(requests, Sampling(TEMPERATURE, TOP_P, ignore_eos=True))
    return sum(len(completion.token_ids) for completion in done)


def generation_config(tokens, **more):
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
    return GenerationConfig(max_new_tokens=tokens, pad_token_id=0, **sampling, **more)


def with_generate(model, prompts, tokens, **more):
    """All the rows in one batch."""
    model.generation_config.eos_token_id = None
    ids = torch.tensor(prompts, device="cuda")
    # cuDNN's attention would build a new plan at every step, for the cache's new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = generation_config(tokens, **more)
    output = model.generate(ids, config, attention_mask=torch.ones_like(ids))
    torch.backends.cuda.enable_cudnn_sdp(True)
    return output[:, ids.shape[1] :].numel()


def sampling(name, *, compiled):
    model = random_model(name)
    engine = cuelab.engine_from_model(model, byte_tokenizer())
    samplers = {"cuelab": partial(with_cuelab, engine), "generate": partial(with_generate, model)}
    if compiled:
        samplers["compiled generate"] = partial(with_generate, model, cache_implementation="static")
    prompts = search_prompts(problems=4 if name == "Qwen3-4B" else 2)
    for label, sample in samplers.items():
        sample(prompts, 256 if "compiled" in label else 8)
        count, seconds = timed(partial(sample, prompts, 256))
        print(f"{name}, {len(prompts)} rows, {label}: {count / seconds:,.0f} tokens/s", flush=True)


class Shortages(logging.Handler):
    """Counts the times that cuelab ran out of memory and went on with less."""

    count = 0

    def emit(self, record):
        if "ran out of memory" in record.getMessage():
            self.count += 1


@contextmanager
def capped(size):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def fit(name, work):
    """A random model never ends a rollout, so each has its full length."""
    folder = work / name
    if not folder.exists():
        model = random_model(name)
        model.save_pretrained(folder)
        whole_tokenizer(model.config.vocab_size).save_pretrained(folder)
        del model

    def run(label, command, *arguments, **options):
        clear_gpu()
        out = tempfile.mkdtemp(dir=work)
        result, seconds = timed(partial(command, *arguments, engine="embedded", out=out, **options))
        peak = torch.cuda.max_memory_allocated() / 1e9
        print(f"{name}, {label}: {seconds:.0f} s, peak {peak:.1f} GB", flush=True)
        return result

    with capped(GPU_BYTES[name]):
        task = "word-problems"
        grpo = {"reward": "random", "steps": 2, "test_problems": 0}
        done = run("train", cuelab.train, folder, task, **grpo)
        last = done.steps[-1]
        print(
            f"  planned {done.memory:.1f} GB; a step of 64 x {last['tokens']:.0f} tokens takes "
            f"{last['seconds']:.1f} s, with a mismatch of {last['mismatch']:.3f}"
        )
        run("compare", cuelab.compare, folder, done.adapter, task, problems=4, max_tokens=64)
        routes = {"cue": "Okay", "problems": 4, "rollouts": 2, "max_tokens": 16, "steps": 1}
        efforts = {"tuning_problems": 4, "perturbations": 1, "power_steps": 1}
        result = run("routes", cuelab.compare_routes, folder, task, **routes, **efforts)
        print(f"  {len(result.routes)} routes ran.", *[n for n in result.notes if "skipped" in n])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["sampling", "fit"])
    parser.add_argument("--model", action="append", choices=GPU_BYTES)
    parser.add_argument("--compiled", action="store_true", help="also time a compiled generate")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and a build of torch for CUDA.")
    card = torch.cuda.get_device_properties(0)
    print(f"{card.name}, {card.total_memory / 1e9:.0f} GB, torch {torch.__version__}")
    shortages = Shortages()
    logging.getLogger("cuelab").addHandler(shortages)

    for name in args.model or GPU_BYTES:
        if card.total_memory < GPU_BYTES[name]:
            print(f"{name} is left out: it needs {GPU_BYTES[name] / 1e9:.0f} GB.")
            continue
        if "sampling" in args.parts and card.total_memory > 60e9:  # for the batch of `generate`
            sampling(name, compiled=args.compiled)
            clear_gpu()
        if "fit" in args.parts:
            with tempfile.TemporaryDirectory() as work:
                fit(name, Path(work))
    if shortages.count:
        sys.exit(f"Memory ran out {shortages.count} times, although the plan said that it fits.")


if __name__ == "__main__":
    main()
