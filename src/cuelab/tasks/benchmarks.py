"""Benchmarks on the Hugging Face Hub."""

import logging
from dataclasses import dataclass
from pathlib import Path

from cuelab.core.errors import CuelabError
from cuelab.core.hub import hub_errors
from cuelab.core.tables import Table, read_table
from cuelab.tasks.reading import boxes

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Benchmark:
    repository: str
    files: str
    rows: int  # as published; for MATH train, before rows with no answer are left out
    year: str | None = None  # the repository mixes years, which each row's URL tells apart


BENCHMARKS = {
    "math500": Benchmark("HuggingFaceH4/MATH-500", "test.jsonl", 500),
    "math-train": Benchmark("EleutherAI/hendrycks_math", "*/train-*.parquet", 7500),
    "gsm8k": Benchmark("openai/gsm8k", "main/test-*.parquet", 1319),
    "gsm8k-train": Benchmark("openai/gsm8k", "main/train-*.parquet", 7473),
    "amc23": Benchmark("AI-MO/aimo-validation-amc", "data/train-*.parquet", 40, "2023"),
    "aime24": Benchmark("AI-MO/aimo-validation-aime", "data/train-*.parquet", 30, "2024"),
    "aime25": Benchmark("MathArena/aime_2025", "data/train-*.parquet", 30),
    "mmlu-pro": Benchmark("TIGER-Lab/MMLU-Pro", "data/test-*.parquet", 12032),
    "humaneval": Benchmark("openai/openai_humaneval", "*/test-*.parquet", 164),
}


def fetch_benchmark(name: str) -> Table:
    from huggingface_hub import snapshot_download

    source = BENCHMARKS[name]
    with hub_errors(f"the dataset {source.repository}"):
        folder = snapshot_download(
            source.repository, repo_type="dataset", allow_patterns=source.files
        )
    rows = [
        row for file in sorted(Path(folder).glob(source.files)) for row in read_table(file).rows
    ]
    if source.year:
        rows = [row for row in rows if f"/{source.year}_" in row.get("url", "")]
    if not rows:
        raise CuelabError(
            f"{source.repository} has no rows in {source.files}. Pass a file instead."
        )
    if len(rows) != source.rows:
        log.warning("%s has %d rows, where the published one has %d.", name, len(rows), source.rows)
    # A few of MATH's training solutions have an empty box.
    rows = [
        r
        for r in rows
        if "solution" not in r or "answer" in r or any(b.text.strip() for b in boxes(r["solution"]))
    ]
    return Table(Path(source.repository), rows, [f"row {n + 1}" for n in range(len(rows))])
