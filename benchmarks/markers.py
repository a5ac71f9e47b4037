"""`cuelab markers` against a loop of `json` and `re`, and against the tokenizer alone."""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import cuelab
from cuelab.traces.sources import open_source

MODEL = "HuggingFaceTB/SmolLM2-135M"
ANYWHERE = [
    *("wait", "hold on", "hm+", "actually", "alternatively"),
    "let(?: me| us|'s) (?:(?:re-?|double-?)?check|(?:re-?)?verify"
    "|re-?(?:examine|evaluate|consider|calculate|compute))",
    "(?:i|we) (?:made|make|see|spotted|found) an? (?:mistake|error)|mistake",
    "(?:that|this|it)(?:(?: is not|'s not| isn't) (?:right|correct)"
    "|(?: is|'s) (?:wrong|incorrect)| (?:does not|doesn't) (?:seem|look) right)",
]
FIRST, START = ["but", "however", "oh", "no(?=[,.!])"], r"(?:(?<=[.!?] )|(?<=\n)|^)"
# Both peers only count: they mask no maths, and give no forms or intervals.
PEERS = {
    "a pattern for each marker": [rf"\b(?:{p})\b" for p in ANYWHERE + [START + p for p in FIRST]],
    "one pattern, guarded by its first letters": [
        rf"\b(?=[whalmitbon])(?:{'|'.join(ANYWHERE)}|{START}(?:{'|'.join(FIRST)}))\b"
    ],
}


def write_log(path, traces, megabytes, length):
    """Real traces, or pieces of them of `length` characters, eight to a problem."""
    texts = [t for name in traces for b in open_source(name).batches() for t in b.texts]
    if length:
        texts = [text[n : n + length] for text in texts for n in range(0, len(text), length)]
    rng, row = random.Random(0), 0
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            text, row = rng.choice(texts), row + 1
            record = {
                "prompt": f"Problem {row // 8}",
                "response": text,
                "tokens": len(text) // 3 + 1,
            }
            file.write(json.dumps(record) + "\n")


def plain_loop(path, patterns):
    counts, tokens, compiled = Counter(), 0, list(map(re.compile, patterns))
    with path.open() as file:
        for row in map(json.loads, file):
            text = row["response"].lower()
            for pattern in compiled:
                counts.update(pattern.findall(text))
            counts.update({word: text.count(word) for word in ("等等", "等一下", "稍等", "不对")})
            tokens += row["tokens"]
    return counts, tokens


def tokenizer_alone(texts, size):
    tokenizer, rest = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")), iter(texts)
    while batch := list(islice(rest, size)):
        sum(map(len, tokenizer.encode_batch_fast(batch, add_special_tokens=False)))


def best(work, repeats=3):
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def command(*arguments):
    """Returns its peak memory in GB. A forked child would inherit this process's peak."""
    code = (
        "import re, sys; from cuelab.cli.main import run; assert not run(sys.argv[1:]);"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    line = [sys.executable, "-c", code, "markers", *map(str, arguments)]
    return int(subprocess.check_output(line).split()[-1]) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", help="logs whose responses fill the test file")
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--length", type=int, help="cut responses to this many characters")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.jsonl")
        write_log(path, options.traces, options.megabytes, options.length)
        ours, whole = best(lambda: cuelab.count_markers(path), 4), best(lambda: command(path))
        print(f"library: {ours:.2f} s; command: {whole:.2f} s")
        for name, patterns in PEERS.items():
            peer = best(lambda patterns=patterns: plain_loop(path, patterns), 2)
            print(f"json and re, {name}: {peer:.2f} s, {peer / ours:.1f}x and {peer / whole:.1f}x")

        write_log(path, options.traces, options.megabytes // 10, options.length)
        texts = [text for batch in open_source(path).batches() for text in batch.texts]
        alone = min(best(lambda n=n: tokenizer_alone(texts, n), 1) for n in (256, 4096))
        ours = best(lambda: cuelab.count_markers(path, tokenizer=MODEL), 2)
        print(f"a tenth, tokenizer alone: {alone:.2f} s; library: {ours:.2f} s, {alone / ours:.0%}")

        write_log(path, options.traces, options.megabytes * 10, options.length)
        began, memory = time.perf_counter(), command(path)
        print(f"ten times the size, command: {time.perf_counter() - began:.1f} s, {memory:.2f} GB")


if __name__ == "__main__":
    main()
