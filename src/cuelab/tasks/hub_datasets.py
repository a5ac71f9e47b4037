"""Datasets on the Hugging Face Hub: the named benchmarks, and any other as hf:OWNER/NAME.

Only data files are downloaded, and no code of a dataset's is run.
"""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from cuelab.core.errors import CuelabError, suggest
from cuelab.core.hub import hub_errors
from cuelab.io.files import suffix_of
from cuelab.io.records import READERS
from cuelab.io.rows import Row
from cuelab.io.table import Table, read_table

log = logging.getLogger(__name__)

PREFIX = "hf:"
_NAME = re.compile(
    r"(?P<repository>[\w.-]+(?:/[\w.-]+)?)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?"
)
_USUAL_SPLITS = ("test", "validation", "dev", "val", "train")
_CONVERTED = "refs/convert/parquet"  # the Hub's own copy of a dataset, as CONFIG/SPLIT/*.parquet


@dataclass(frozen=True, slots=True)
class Benchmark:
    """Where a named benchmark is on the Hub. `files` is a glob pattern."""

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
    "olympiadbench": Benchmark(
        "Hothan/OlympiadBench", "OlympiadBench/OE_TO_maths_en_COMP/*.parquet", 674
    ),
    "minerva": Benchmark("math-ai/minervamath", "test.jsonl", 272),
    "mmlu-pro": Benchmark("TIGER-Lab/MMLU-Pro", "data/test-*.parquet", 12032),
    "humaneval": Benchmark("openai/openai_humaneval", "*/test-*.parquet", 164),
    "mbpp": Benchmark("google-research-datasets/mbpp", "full/test-*.parquet", 500),
}


@dataclass(frozen=True, slots=True)
class HubTable:
    """A dataset's rows, and the commit that they are from."""

    table: Table
    revision: str  # the commit


def _download(repository: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The snapshot's folder, which is named after its commit."""
    from huggingface_hub import snapshot_download

    with hub_errors(f"the dataset {repository}"):
        return Path(
            snapshot_download(
                repository, repo_type="dataset", revision=revision, allow_patterns=list(patterns)
            )
        )


def _data_files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    matching = [name for name in sorted(names) if any(fnmatchcase(name, p) for p in patterns)]
    return [
        folder / name
        for name in matching
        if suffix_of(name) in READERS and not name.endswith(("_info.json", "_infos.json"))
    ]


def _read_files(name: str, files: Sequence[Path], expected: Collection[str]) -> Table:
    cells = [row.cells for file in files for row in read_table(file, expected).rows]
    return Table(name, [Row("row", number, row) for number, row in enumerate(cells, 1)])


def fetch_benchmark(name: str) -> HubTable:
    source = BENCHMARKS[name]
    folder = _download(source.repository, [source.files])
    rows = _read_files(source.repository, _data_files(folder, [source.files]), ()).rows
    if source.year:
        rows = [row for row in rows if f"/{source.year}_" in row.cells.get("url", "")]
    if not rows:
        raise CuelabError(
            f"{source.repository} has no rows in {source.files}. Pass a file instead."
        )
    if len(rows) != source.rows:
        log.warning("%s has %d rows, where the published one has %d.", name, len(rows), source.rows)
    return HubTable(Table(source.repository, rows), folder.name)


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _card_splits(folder: Path, repository: str, config: str | None) -> dict[str, list[str]] | None:
    """Each split's file patterns, as the dataset's card gives them. None if it gives none."""
    from huggingface_hub import metadata_load

    card = metadata_load(folder / "README.md") if (folder / "README.md").is_file() else None
    configs = {entry["config_name"]: entry for entry in (card or {}).get("configs") or ()}
    if not configs:
        return None
    defaults = [
        name for name, entry in configs.items() if entry.get("default") or name == "default"
    ]
    if config is None and not defaults and len(configs) > 1:
        raise CuelabError(
            f"{repository} has several configurations. Give one as {PREFIX}{repository}:CONFIG, "
            f"from {', '.join(list(configs)[:60])}."
        )
    config = config or next(iter(defaults or configs))
    if config not in configs:
        raise CuelabError(
            f"{repository} has no configuration {config!r}. {suggest(config, configs)}"
        )
    splits: dict[str, list[str]] = {}
    within = f"{configs[config]['data_dir']}/" if configs[config].get("data_dir") else ""
    for entry in _listed(configs[config].get("data_files") or []):
        split, paths = (
            (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        )
        patterns = [within + str(path).replace("**/", "*") for path in _listed(paths)]
        splits.setdefault(split, []).extend(patterns)
    return splits or None


def _patterns_by_name(config: str | None, split: str) -> list[str]:
    """Where the Hub's conventions put a split's files: its name is a word of their path."""
    within = f"*{config}/" if config else ""
    return [f"{within}{start}{split}[-._/0-9]*" for start in ("", "*[-._/]")]


def _find_files(repository: str, config: str | None, split: str | None) -> tuple[str, list[Path]]:
    folder = _download(repository, ["README.md"])
    commit = folder.name
    if splits := _card_splits(folder, repository, config):
        split = split or next(
            (name for name in _USUAL_SPLITS if name in splits), next(iter(splits))
        )
        if split not in splits:
            raise CuelabError(f"{repository} has no split {split!r}. {suggest(split, splits)}")
        log.info("Using the %s split of %s.", split, repository)
        return commit, _data_files(_download(repository, splits[split], commit), splits[split])

    def by_name(revision: str) -> tuple[str, list[Path]]:
        for name in [split] if split else _USUAL_SPLITS:
            patterns = _patterns_by_name(config, name)
            snapshot = _download(repository, patterns, revision)
            if files := _data_files(snapshot, patterns):
                log.info("Using the %s split of %s.", name, repository)
                return snapshot.name, files
        return revision, []

    _, files = by_name(commit)
    if not files and split in (None, "train"):  # files with no split in their names are all train
        within = f"*{config}[./]" if config else ""
        patterns = [f"{within}*{suffix[1:]}*" for suffix in READERS if suffix != ".txt"]
        files = _data_files(_download(repository, patterns, commit), patterns)
    if files:
        return commit, files
    try:
        return by_name(_CONVERTED)
    except CuelabError:
        return commit, []


def fetch_dataset(typed: str, expected: Collection[str]) -> HubTable:
    """`typed` is OWNER/NAME[:CONFIG][@SPLIT]. The default split is test, validation or train."""
    match = _NAME.fullmatch(typed)
    if match is None:
        raise CuelabError(f"Write {PREFIX}{typed} as {PREFIX}OWNER/NAME[:CONFIG][@SPLIT].")
    commit, files = _find_files(match["repository"], match["config"], match["split"])
    if not files:
        raise CuelabError(
            f"Found no data files for {PREFIX}{typed}. Check its configuration and split."
        )
    folders = sorted({file.parent.name for file in files})
    if len({file.name for file in files}) < len(files) and not match["config"]:
        log.warning("Joined the folders %s. Give :CONFIG to take one.", ", ".join(folders[:20]))
    return HubTable(_read_files(match["repository"], files, expected), commit)
