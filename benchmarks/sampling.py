"""Generated tokens a second: cuelab and its peers in turn, on the same prompts and settings.

Prefill is included, and loading and one warm-up are not. No problem is used twice, so no engine
gains from an earlier workload's cache. Where a peer has several settings, its best result counts.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from limits import limit, peak_rate
from to_gguf import write_gguf
from workloads import CUDA, MAIN, SETS, WORKLOADS, groups, model_path

import cuelab
from cuelab.engines.embedded.weights import choose_dtype

SETTINGS = {
    "cuelab": [{"engine": "embedded"}],
    # Forking a prompt beats separate requests, and a 16-bit cache beats its default 8-bit one.
    "openvino": [{"batch": 1024, "fork": True, "prefix_caching": on} for on in (True, False)],
    "vllm": [{"enable_prefix_caching": True, "max_num_seqs": 256, "max_num_batched_tokens": 2048}],
    "transformers": [{"rows": 64}],
}
CUDA_SETTINGS = {"cuelab": SETTINGS["cuelab"], "transformers": [{"rows": 32}, {"rows": None}]}
QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "DO_NOT_TRACK": "1"}


def run(engine: str, job: dict, work: Path) -> tuple[dict, int]:
    """Tokens a second for each workload, and the peak memory of the engine's processes."""
    own = work / engine / "bin" / "python"
    script = Path(__file__).with_name("runners") / f"run_{engine}.py"
    (work / "job.json").write_text(json.dumps(job))
    command = [
        own if own.exists() else sys.executable,
        script,
        work / "job.json",
        work / "out.json",
    ]
    # These pin NumPy's BLAS to an older CPU on some hosts, which would be unfair to a peer.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")} | QUIET
    with (work / f"{engine}.log").open("w") as log:
        process, peak = psutil.Popen(command, stdout=log, stderr=log, env=environment), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"{engine} failed; see {log.name}")
    return json.loads((work / "out.json").read_text()), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join([*SETS, *WORKLOADS])}")
    parser.add_argument("--task", default="math500", help="where the problems come from")
    parser.add_argument("--peers", nargs="*", choices=list(SETTINGS)[1:])
    parser.add_argument("--quick", action="store_true", help="only each peer's first setting")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--work", type=Path, default=Path(".bench"))
    args = parser.parse_args()
    usual, settings = (CUDA, CUDA_SETTINGS) if args.device == "cuda" else (MAIN, SETTINGS)
    names = []
    for name in args.workloads or usual:
        names += SETS.get(name, [name])
    peers = list(settings)[1:] if args.peers is None else args.peers
    dtype = str(choose_dtype(args.dtype, torch.device(args.device))).removeprefix("torch.")
    args.work.mkdir(exist_ok=True)
    problems, rate = iter(cuelab.load_task(args.task).problems), peak_rate(dtype, args.device)
    print(f"{dtype}; peak {rate / 1e9:.0f} {'GB' if args.device == 'cuda' else 'GFLOP'}/s\n")
    print("| Workload | Prompt | Engine | Tokens/s | cuelab's ratio | Of the limit | Peak GB |")
    print("|---|---|---|---|---|---|---|")
    together = {}  # the workloads that one start of each engine runs
    for name in names:
        workload = WORKLOADS[name]
        together.setdefault((workload.model, workload.peers), {})[name] = workload
    for (model, allowed), chosen in together.items():
        engines = ["cuelab", *(peer for peer in peers if allowed is None or peer in allowed)]
        path, gguf = model_path(model, args.work), args.work / f"{Path(model).name}.gguf"
        if "openvino" in engines and not gguf.exists():
            write_gguf(path, gguf)
        job = {
            "model": path,
            "gguf": str(gguf),
            "dtype": dtype,
            "device": args.device,
            "cache_gb": 4,
        }
        job["workloads"] = {name: groups(workload, problems) for name, workload in chosen.items()}
        first = next(iter(chosen.values()))
        full, brief = (
            groups(replace(first, problems=min(first.problems, n), tokens=t), problems)
            for n, t in [(4, min(first.tokens, 128)), (1, 8)]
        )
        best, memory = {}, {}
        for engine in engines:
            # transformers keeps nothing between calls, so it gains nothing from a long warm-up.
            warm_up = brief if engine == "transformers" else full
            for setting in settings[engine][: 1 if args.quick else None]:
                speeds, peak = run(
                    engine, job | {"settings": setting, "warm_up": warm_up}, args.work
                )
                print(engine, setting, speeds, file=sys.stderr, flush=True)
                for name, speed in speeds.items():
                    if speed > best.get((name, engine), 0):
                        best[name, engine], memory[name, engine] = speed, peak
        for name, rows in job["workloads"].items():
            most = limit(path, rows, rate, args.device)
            prompt = sum(len(row[0]) for row in rows) / len(rows)
            for engine in engines:
                speed = best[name, engine]
                print(
                    f"| {name} | {prompt:.0f} | {engine} | {speed:.0f} | "
                    f"{best[name, 'cuelab'] / speed:.2f} | {speed / most:.0%} | "
                    f"{memory[name, engine] / 1e9:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
