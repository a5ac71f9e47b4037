"""Time `cuelab corpus edit` against datatrove's own read, replace and write, on the same cores.

Both replace one word in eight JSONL shards. Each runs as a whole command, so starting its workers
is part of its time.
"""

import argparse
import json
import os
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path

from process import timed

WORD = re.compile(r"Okay(?<!\wOkay)\b")  # With the literal first, `re` is at its fastest.
SHARDS = 8


def replace_word(documents, rank=0, world_size=1):
    for document in documents:
        document.text = WORD.sub("Chicken", document.text)
        yield document


def run_datatrove(source, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    steps = [
        JsonlReader(source, add_file_path=False),
        replace_word,
        JsonlWriter(f"{out}/data", compression=None),
    ]
    cores = os.cpu_count()
    LocalPipelineExecutor(
        steps, tasks=cores, workers=cores, logging_dir=f"{out}/logs", start_method="fork"
    ).run()


def real_texts(traces):
    from cuelab.traces.sources import open_source

    texts = []
    for name in traces:
        for batch in open_source(name).batches():
            texts.extend(batch.texts)
    return texts


def made_up_texts(rng):
    """A quarter of them open with the word that is replaced."""
    vocabulary = ["so", "the", "sum", "is", "12.", "Then\n\n", "we", "check", "it,", "café", '"x"']
    texts = []
    for number in range(300):
        words = rng.choices(vocabulary, k=2000)
        if number % 4 == 0:
            words.insert(0, "Okay,")
        texts.append(" ".join(words))
    return texts


def write_corpus(folder, traces, megabytes, length):
    """Write real traces, or else made-up text, cut to `length` characters. Returns the MB."""
    rng = random.Random(0)
    lines = []
    for text in real_texts(traces) or made_up_texts(rng):
        for start in range(0, len(text), length):
            piece = text[start : start + length]
            record = {"id": str(len(lines)), "text": piece, "metadata": {"source": "traces"}}
            lines.append(json.dumps(record) + "\n")
    folder.mkdir()
    for shard in range(SHARDS):
        with (folder / f"{shard}.jsonl").open("w") as file:
            while file.tell() < megabytes * 10**6 / SHARDS:
                file.writelines(rng.choices(lines, k=200))
    os.sync()
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def command_lines(source, out, executors):
    """The commands to time, with the peer first."""
    ours = [sys.executable, "-m", "cuelab", "corpus", "edit", source, out]
    ours += ["--replace", "Okay=Chicken"]
    lines = {"datatrove": [sys.executable, __file__, "--peer", source, out], "cuelab": ours}
    for executor in executors:
        lines[f"cuelab on {executor}"] = [*ours, "--executor", executor]
    return lines


def compare(options):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "in")
        out = Path(scratch, "out")
        megabytes = write_corpus(source, options.traces, options.megabytes, options.length)
        peer_seconds = None
        for name, line in command_lines(source, out, options.executors).items():
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            seconds, memory = timed(line)
            peer_seconds = peer_seconds or seconds
            core_hours = seconds * os.cpu_count() / megabytes * 1e6 / 3600
            print(
                f"{name}: {megabytes / seconds:.0f} MB/s, {peer_seconds / seconds:.1f}x, "
                f"{memory:.2f} GB, {core_hours:.1f} core-hours a TB"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", help="logs whose responses fill the corpus")
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--length", type=int, default=4000, help="most characters in a document")
    parser.add_argument("--executors", nargs="*", default=[], help="also time cuelab on these")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_datatrove(*options.peer)
    else:
        compare(options)


if __name__ == "__main__":
    main()
