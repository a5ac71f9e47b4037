"""Sampling speed on a machine that is in use: alone, beside a busy process, and twice at once."""

import os
import subprocess
import sys
import time

from workloads import SMALL

import cuelab
from cuelab import Request, Sampling

ROLLOUTS = 64
TOKENS = 128


def sample_when_told():
    """Each line of input starts one round, and its seconds are printed."""
    engine = cuelab.load_engine(SMALL, engine="embedded", device="cpu")
    prompt = tuple(engine.tokenizer.encode("Here is a long story about the sea."))
    requests = [Request(prompt, seed, TOKENS) for seed in range(ROLLOUTS)]
    for _ in sys.stdin:
        began = time.perf_counter()
        list(engine.sample(requests, Sampling(1.0, ignore_eos=True)))
        print(time.perf_counter() - began, flush=True)


def start_sampler():
    """With none of the settings that a user could make for threads."""
    environment = {}
    for name, value in os.environ.items():
        if not name.startswith(("OMP_", "GOMP_", "NUMBA_NUM_")):
            environment[name] = value
    command = [sys.executable, __file__, "sampler"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def seconds_together(*samplers):
    for sampler in samplers:
        print(file=sampler.stdin, flush=True)
    return max(float(sampler.stdout.readline()) for sampler in samplers)


def main():
    with start_sampler() as first, start_sampler() as second:
        seconds_together(first, second)  # loading, and a warm-up
        time.sleep(1)
        seconds_together(first)
        alone = seconds_together(first)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside_busy = seconds_together(first)
            finally:
                busy.kill()
        together = seconds_together(first, second)
    print(f"Alone: {ROLLOUTS * TOKENS / alone:.0f} tokens a second")
    print(f"Beside one busy process: {alone / beside_busy:.0%} of that")
    print(f"Two at once: {together / alone:.2f} times as long as one")


if __name__ == "__main__":
    if sys.argv[1:] == ["sampler"]:
        sample_when_told()
    else:
        main()
