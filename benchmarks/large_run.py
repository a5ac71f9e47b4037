"""Time and memory to open, resume, summarise and report a very large run of made-up rollouts."""

import argparse
import multiprocessing
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import cuelab
from cuelab.core.types import Completion
from cuelab.engines.source import find_model

# Problems, rollouts of each under two conditions, and tokens in a rollout
SHAPES = {"usual": (3125, 16, 500), "many": (15_625, 32, 200), "long": (500, 16, 30_000)}


def evaluate(out, problems, rollouts, tokens):
    class Sums:
        def problems(self):
            return [cuelab.Problem(f"What is {n} + 1?", n + 1) for n in range(problems)]

    def sample(requests, sampling):
        for request in requests:
            yield Completion(request, rng.choice(responses), "stop")

    began, rng, source = (
        time.perf_counter(),
        random.Random(0),
        find_model("HuggingFaceTB/SmolLM2-135M"),
    )
    responses = [
        (
            *rng.choices(range(1000, 9000), k=tokens - 6),
            *source.tokenizer.encode(f"\nAnswer: {n}"),
            0,
        )
        for n in range(20)
    ]
    info = cuelab.EngineInfo("made-up", "1", 2**16, (0,))
    engine = SimpleNamespace(info=info, tokenizer=source.tokenizer, prepare=int, sample=sample)
    task, sizes = cuelab.load_task(Sums), {"rollouts": rollouts, "max_tokens": 31_744}
    result = cuelab.evaluate(engine, task, [" Okay"], out=out, **sizes)
    print(
        f"{'Wrote' if result.generated_tokens else 'Reopened'} {2 * problems * rollouts:,} "
        f"rollouts of {tokens:,} tokens in {time.perf_counter() - began:.0f} s, "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB",
        flush=True,
    )


def report(out):
    from playwright.sync_api import sync_playwright

    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "cuelab", "report", out], check=True, capture_output=True)
    page, seconds = Path(out, "report.html"), time.perf_counter() - began
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        tab.goto(page.as_uri())
        tab.locator(".main-svg").first.wait_for(state="attached")
        print(
            f"A report of {page.stat().st_size / 1e6:.1f} MB in {seconds:.1f} s, "
            f"which opens in {time.perf_counter() - began:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    sizes = SHAPES[parser.parse_args().shape]
    with tempfile.TemporaryDirectory() as out:
        for _ in range(2):
            process = multiprocessing.get_context("spawn").Process(
                target=evaluate, args=(out, *sizes)
            )
            process.start()
            process.join()
        report(out)


if __name__ == "__main__":
    main()
