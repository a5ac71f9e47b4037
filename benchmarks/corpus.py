"""`cuelab corpus edit` against datatrove's own read, replace and write, on the same cores."""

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

WORD = re.compile(r"Okay(?<!\wOkay)\b")  # the literal first, which is fastest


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


def write_corpus(folder, traces, megabytes, length):
    """Eight shards of real traces, or else of made-up text, cut to `length` characters."""
    from cuelab.traces.sources import open_source

    rng = random.Random(0)
    words = ["so", "the", "sum", "is", "12.", "Then\n\n", "we", "check", "it,", "café", '"x"']
    texts = [
        text for name in traces for batch in open_source(name).batches() for text in batch.texts
    ]
    texts = texts or [
        " ".join(["Okay,"] * (n % 4 == 0) + rng.choices(words, k=2000)) for n in range(300)
    ]
    texts = [text[n : n + length] for text in texts for n in range(0, len(text), length)]
    lines = [
        json.dumps({"id": str(n), "text": t, "metadata": {"source": "traces"}}) + "\n"
        for n, t in enumerate(texts)
    ]
    folder.mkdir()
    for shard in range(8):
        with (folder / f"{shard}.jsonl").open("w") as file:
            while file.tell() < megabytes * 10**6 / 8:
                file.writelines(rng.choices(lines, k=200))
    os.sync()
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", help="logs whose responses fill the corpus")
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--length", type=int, default=4000, help="most characters in a document")
    parser.add_argument("--executors", nargs="*", default=[], help="also time cuelab on these")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return run_datatrove(*options.peer)
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "in"), Path(scratch, "out")
        size = write_corpus(source, options.traces, options.megabytes, options.length)
        ours = [
            sys.executable,
            "-m",
            "cuelab",
            "corpus",
            "edit",
            source,
            out,
            "--replace",
            "Okay=Chicken",
        ]
        lines = {"datatrove": [sys.executable, __file__, "--peer", source, out], "cuelab": ours}
        lines |= {f"cuelab on {name}": [*ours, "--executor", name] for name in options.executors}
        first = None
        for name, line in lines.items():
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            seconds, memory = timed(line)
            first, hours = first or seconds, seconds * os.cpu_count() / size * 1e6 / 3600
            print(
                f"{name}: {size / seconds:.0f} MB/s, {first / seconds:.1f}x, {memory:.2f} "
                f"GB, {hours:.1f} core-hours a TB"
            )
    return None


if __name__ == "__main__":
    main()
