"""Time `cuelab markers` against a loop of `json` and `re`, and against the tokenizer alone.

The loop is what people write without cuelab. It only counts: it masks no maths, and gives no forms
or intervals. The tokenizer is the limit for a log that stores no token counts.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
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
OPENERS = ["but", "however", "oh", "no(?=[,.!])"]
CHINESE = ["等等", "等一下", "稍等", "不对"]
SENTENCE_START = r"(?:(?<=[.!?] )|(?<=\n)|^)"
EACH_MARKER = ANYWHERE + [SENTENCE_START + opener for opener in OPENERS]
PEERS = {
    "a pattern for each marker": [rf"\b(?:{marker})\b" for marker in EACH_MARKER],
    "one pattern, guarded by its first letters": [
        rf"\b(?=[whalmitbon])(?:{'|'.join(ANYWHERE)}|{SENTENCE_START}(?:{'|'.join(OPENERS)}))\b"
    ],
}


def read_texts(logs):
    texts = []
    for log in logs:
        for batch in open_source(log).batches():
            texts.extend(batch.texts)
    return texts


def cut_into_pieces(texts, length):
    pieces = []
    for text in texts:
        for start in range(0, len(text), length):
            pieces.append(text[start : start + length])
    return pieces


def write_log(path, texts, megabytes):
    """Write texts drawn at random, eight to a problem."""
    rng = random.Random(0)
    row = 0
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            row += 1
            text = rng.choice(texts)
            tokens = len(text) // 3 + 1
            record = {"prompt": f"Problem {row // 8}", "response": text, "tokens": tokens}
            file.write(json.dumps(record) + "\n")


def plain_loop(path, patterns):
    compiled = list(map(re.compile, patterns))
    counts = Counter()
    tokens = 0
    with path.open() as file:
        for row in map(json.loads, file):
            text = row["response"].lower()
            for pattern in compiled:
                counts.update(pattern.findall(text))
            for word in CHINESE:
                counts[word] += text.count(word)
            tokens += row["tokens"]
    return counts, tokens


def tokenizer_alone(texts, batch_size):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    for start in range(0, len(texts), batch_size):
        batch = texts[start : start + batch_size]
        sum(map(len, tokenizer.encode_batch_fast(batch, add_special_tokens=False)))


def best_time(work, repeats):
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def run_command(path):
    """Returns its peak memory in GB. A forked child would inherit this process's peak."""
    code = (
        "import re, sys; from cuelab.cli.main import run; assert not run(sys.argv[1:]);"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, "markers", str(path)])
    return int(printed.split()[-1]) / 1e6


def against_plain_loops(path):
    library = best_time(partial(cuelab.count_markers, path), repeats=4)
    command = best_time(partial(run_command, path), repeats=3)
    print(f"library: {library:.2f} s; command: {command:.2f} s")
    for name, patterns in PEERS.items():
        peer = best_time(partial(plain_loop, path, patterns), repeats=2)
        print(f"json and re, {name}: {peer:.2f} s, {peer / library:.1f}x and {peer / command:.1f}x")


def against_the_tokenizer(path):
    texts = read_texts([path])
    alone = min(best_time(partial(tokenizer_alone, texts, size), repeats=1) for size in (256, 4096))
    ours = best_time(partial(cuelab.count_markers, path, tokenizer=MODEL), repeats=2)
    print(f"a tenth, tokenizer alone: {alone:.2f} s; library: {ours:.2f} s, {alone / ours:.0%}")


def on_a_large_log(path):
    began = time.perf_counter()
    memory = run_command(path)
    print(f"ten times the size, command: {time.perf_counter() - began:.1f} s, {memory:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", help="logs whose responses fill the test file")
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--length", type=int, help="cut responses to this many characters")
    options = parser.parse_args()
    texts = read_texts(options.traces)
    if options.length:
        texts = cut_into_pieces(texts, options.length)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.jsonl")
        write_log(path, texts, options.megabytes)
        against_plain_loops(path)
        write_log(path, texts, options.megabytes // 10)
        against_the_tokenizer(path)
        write_log(path, texts, options.megabytes * 10)
        on_a_large_log(path)


if __name__ == "__main__":
    main()
