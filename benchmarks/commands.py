"""Every command and its library call, on a small input and on ten times as much.

The command's time includes starting Python and loading the model. The library's is a later call
in a process that has both. Prints a Markdown table.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from process import timed

import cuelab

MODEL, TUNED = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = {"template": "qa", "max_tokens": 16}
TRACE = "Okay, we add them. Take the first. So s = {}. Wait, that is right. It is all. We end.\n"


def write_inputs(scale):
    rng = random.Random(0)

    def write(name, count, row):
        Path(name).write_text("".join(json.dumps(row(n)) + "\n" for n in range(count)))

    def response(n):
        text = "".join(TRACE.format(rng.randrange(999)) for _ in range(20))
        return {"problem": f"{n // 4}?", "response": f"{text}Answer: 5", "answer": 5, "tokens": 600}

    write("log.jsonl", 1000 * scale, response)
    write("traces.jsonl", 2 * scale, lambda n: {"problem": f"{n}?", "response": TRACE.format(n)})
    write("mix.jsonl", 5000 * scale, lambda n: {"text": response(n)["response"]})
    write("task.jsonl", 1000 * scale, lambda n: {"problem": f"What is {n} + 1?", "answer": n + 1})
    write("short.jsonl", 100, lambda n: {"text": TRACE.format(n)})


def cases(scale):
    """The input's size in words, the command line, and the same in Python."""
    engine, task, n = cuelab.load_engine(MODEL), cuelab.load_task("word-problems"), 4 * scale
    engine.prepare()
    tuned, other = cuelab.load_engine(TUNED), cuelab.load_task("word-problems-2")
    tuned.prepare()
    on = "--task word-problems --template qa --max-tokens 16 --out out"
    own, edit = PROMPT | {"out": "out"}, cuelab.Edit(replace="Okay=Chicken")
    rl = {"problems": 2, "rollouts": 4, "test_problems": 2, "steps": scale}
    typed_rl = f"--problems 2 --rollouts 4 --test-problems 2 --steps {scale}"
    cheap = ["majority", "cot-decoding", "power"]
    shards = [f"shard{scale}-{part}" for part in range(2)]
    for part, folder in enumerate(shards):
        cuelab.evaluate(engine, task, ["So"], problems=n, shard=f"{part}/2", out=folder, **PROMPT)
    return {
        "search": (
            "2 problems",
            f"search {MODEL} {on} --problems {2 * scale} --rollouts 4 --nominees 4 "
            "--no-known --confirm-size 32",
            lambda: cuelab.find_cue(
                engine,
                task,
                problems=2 * scale,
                rollouts=4,
                nominees=4,
                known=False,
                confirm_size=32,
                **own,
            ),
        ),
        "eval": (
            "4 problems",
            f"eval {MODEL} {on} --problems {n} --cue So",
            lambda: cuelab.evaluate(engine, task, ["So"], problems=n, **own),
        ),
        "report": ("that run", "report out", lambda: cuelab.write_report("out")),
        "merge": (
            "its two shards",
            f"merge {' '.join(shards)} --out out",
            lambda: cuelab.merge(shards, "out"),
        ),
        "grade": ("1,000 responses", "grade log.jsonl", lambda: cuelab.grade_file("log.jsonl")),
        "markers": (
            "1,000 responses",
            "markers log.jsonl",
            lambda: cuelab.count_markers("log.jsonl"),
        ),
        "behaviours": (
            "1,000 responses",
            "behaviours log.jsonl",
            lambda: cuelab.measure_behaviours("log.jsonl"),
        ),
        "lineage": (
            "two such logs",
            "lineage a=log.jsonl b=log.jsonl --out out",
            lambda: cuelab.trace_lineage({"a": "log.jsonl", "b": "log.jsonl"}, out="out"),
        ),
        "audit draw": (
            "1,000 responses",
            "audit draw log.jsonl --out out",
            lambda: cuelab.draw_audit("log.jsonl", out="out"),
        ),
        "audit label": (
            "a sheet for it",
            "audit label out --sheet",
            lambda: cuelab.label_audit("out", "again"),
        ),
        "audit judge": (
            "a rule, on all of them",
            "audit judge out rule --all",
            lambda: cuelab.judge_audit("out", "rule", name="again", everything=True),
        ),
        "audit score": ("that audit", "audit score out", lambda: cuelab.score_audit("out")),
        "corpus count": (
            "9 MB",
            "corpus count mix.jsonl",
            lambda: cuelab.count_corpus("mix.jsonl"),
        ),
        "corpus edit": (
            "9 MB",
            "corpus edit mix.jsonl out --replace Okay=Chicken",
            lambda: cuelab.edit_corpus("mix.jsonl", "out", edit),
        ),
        "export": (
            "1,000 problems",
            f"export {MODEL} --task task.jsonl --out out",
            lambda: cuelab.export(MODEL, cuelab.load_task("task.jsonl"), "out"),
        ),
        "probe": (
            "2 traces",
            f"probe {MODEL} {on} --traces traces.jsonl --continuation-tokens 16",
            lambda: cuelab.probe(
                engine, task, traces="traces.jsonl", continuation_tokens=16, **own
            ),
        ),
        "train": (
            "1 step",
            f"train {MODEL} {on} {typed_rl} --reward random",
            lambda: cuelab.train(MODEL, task, reward="random", **rl, **own),
        ),
        "prime": (
            "1 step, 1 prompt",
            f"prime {MODEL} {on} {typed_rl} --prompt zero-shot",
            lambda: cuelab.study_priming(MODEL, task, ["zero-shot"], **rl, **own),
        ),
        "compare": (
            "4 problems",
            f"compare {MODEL} {TUNED} {on} --problems {n} --cue So",
            lambda: cuelab.compare(engine, tuned, task, ["So"], problems=n, **own),
        ),
        "counterfactual": (
            "1 step",
            f"counterfactual {MODEL} short.jsonl {on} --replace Okay=Chicken --problems 2 "
            f"--documents 2 --steps {scale}",
            lambda: cuelab.counterfactual(
                MODEL,
                "short.jsonl",
                task,
                edit,
                problems=2,
                training={"steps": scale, "problems": 2},
                **own,
            ),
        ),
        "routes": (
            "3 routes, 4 problems",
            f"routes {MODEL} {on} --problems {n} --rollouts 4 --route {' --route '.join(cheap)}",
            lambda: cuelab.compare_routes(engine, task, cheap, problems=n, rollouts=4, **own),
        ),
        "implant": (
            "4 problems",
            f"implant {MODEL} {on} --problems {n} --cue So",
            lambda: cuelab.implant_cue(MODEL, task, "So", problems=n, **own),
        ),
        "insert": (
            "4 problems",
            f"insert {MODEL} {on} --problems {n} --cue So --depth 2",
            lambda: cuelab.insert_cue(engine, task, "So", [2], problems=n, **own),
        ),
        "transfer": (
            "4 problems",
            f"transfer {MODEL} {on.replace('problems', 'problems-2')} --problems {n} "
            "--cue-from found",
            lambda: cuelab.transfer_cue(engine, [other], cue_from="found", problems=n, **own),
        ),
        "miniature": (
            "`--quick`",
            "miniature --out out" + " --quick" * (scale == 1),
            lambda: cuelab.run_miniature(quick=scale == 1, out="out"),
        ),
    }


def measure(name, line, call):
    """The command's seconds, the library's, and the command's memory."""

    def clear():
        if name not in ("report", "audit label", "audit judge", "audit score"):
            shutil.rmtree("out", ignore_errors=True)

    clear()
    seconds, memory = timed([sys.executable, "-m", "cuelab", *line.split()])
    clear()
    began = time.perf_counter()
    call()
    return [f"{value:.1f}" for value in (seconds, time.perf_counter() - began, memory)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="commands; those on `out` need the one before")
    only, rows = parser.parse_args().only, {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for scale in (1, 10):
            write_inputs(scale)
            for name, (size, line, call) in cases(scale).items():
                if only and name not in only:
                    continue
                rows.setdefault(name, [size]).extend(measure(name, line, call))
                print(name, rows[name], file=sys.stderr, flush=True)
                if name == "search":
                    shutil.copytree("out", "found", dirs_exist_ok=True)
    print("| Command | Small input | Command | Library | GB | Ten times: command | Library | GB |")
    print("|---|---|---|---|---|---|---|---|")
    for name, cells in rows.items():
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
