"""A GRPO step in cuelab and in TRL: the same model, prompts, adapter and sizes.

Rewards are random, so that every group has a signal and neither trainer can skip work. Each
trainer runs in its own process, and its first step, which warms up, is not timed.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEMS, ROLLOUTS, TOKENS, RANK = 4, 8, 96, 32
PROMPT = {"preset": "priming", "example": ["propose-verify", "backwards"], "test_problems": 0}


def run_cuelab(folder, steps):
    import numpy as np

    import cuelab
    from cuelab.training import objective

    # A coin toss leaves one group in 128 with no signal, and a uniform reward none.
    centre, rng = objective.advantages, np.random.default_rng(0)
    objective.advantages = lambda rewards, scale: centre(rng.random(rewards.shape), scale)
    sizes = {"problems": PROBLEMS, "rollouts": ROLLOUTS, "max_tokens": TOKENS, "lora_rank": RANK}
    task = cuelab.load_task("countdown")
    done = cuelab.train(MODEL, task, steps=steps, ignore_eos=True, out=folder, **sizes, **PROMPT)
    return [step["seconds"] for step in done.steps]


def run_trl(folder, steps, micro, checkpointing):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    import cuelab

    engine, seconds = cuelab.load_engine(MODEL), []
    cuelab.export(engine, cuelab.load_task("countdown"), folder, **PROMPT)

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.began)

    config = GRPOConfig(
        str(folder / "out"),
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=PROBLEMS * ROLLOUTS // micro,
        num_generations=ROLLOUTS,
        max_completion_length=TOKENS,
        generation_kwargs={"min_new_tokens": TOKENS},
        max_steps=steps,
        gradient_checkpointing=checkpointing,
        model_init_kwargs={"dtype": engine.info.dtype},
        bf16=engine.info.dtype == "bfloat16",
        use_cpu=not engine.info.accelerated,
        report_to=[],
        save_strategy="no",
    )
    GRPOTrainer(
        MODEL,
        lambda completions, **_: [random.random() for _ in completions],
        config,
        Dataset.from_parquet(str(folder / "train.parquet"), cache_dir=str(folder / "cache")),
        peft_config=LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"),
        callbacks=[Clock()],
    ).train()
    return seconds


def measure(name, steps, *settings):
    line = [sys.executable, __file__, "--job", json.dumps([name, steps, *settings])]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--micro", type=int, nargs="*", default=[2, 8], help="TRL's batch sizes")
    parser.add_argument("--checkpointing", action="store_true", help="as TRL does by default")
    options = parser.parse_args()
    if options.job:
        name, *arguments = json.loads(options.job)
        with tempfile.TemporaryDirectory() as folder:
            timed = {"cuelab": run_cuelab, "trl": run_trl}[name](Path(folder), *arguments)[1:]
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        print(json.dumps([sum(timed) / len(timed), int(peak) / 1e6]))
        return
    ours, memory = measure("cuelab", 5)
    print(f"cuelab: {ours:.1f} s a step, {memory:.1f} GB", flush=True)
    for micro in options.micro:
        theirs, peak = measure("trl", 2, micro, options.checkpointing)
        ratios = f"cuelab is {theirs / ours:.1f}x as fast in {memory / peak:.0%} of the memory"
        print(f"TRL, {micro} rollouts a pass: {theirs:.1f} s, {peak:.1f} GB; {ratios}", flush=True)


if __name__ == "__main__":
    main()
