"""`cuelab runs`, and a run as a table."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.scripted import ScriptedEngine, answering, sums

import cuelab


def evaluate(out, **options):
    engine = ScriptedEngine(answering({" So": 0.9}))
    return cuelab.evaluate(engine, sums(20), [" So"], template="qa", out=out, **options)


@pytest.fixture
def format_1():
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(filter="data")
    return sorted(path.parent for path in Path("runs").glob("*/manifest.json"))


def test_runs_are_listed_newest_first_in_whatever_state():
    results = {name: evaluate(f"runs/{name}") for name in ("done", "group/stopped", "broken")}
    Path("runs/group/stopped/result.json").unlink()
    Path("runs/broken/result.json").write_text("{")
    Path("runs/other").mkdir()
    Path("runs/other/manifest.json").write_text("[]")
    os.utime("runs/done/result.json", (1e9, 1e9))

    listing = cuelab.list_runs()
    by_name = {entry.run.removeprefix("runs/"): entry for entry in listing.runs}
    assert {name: entry.state for name, entry in by_name.items()} == {
        "done": "finished",
        "group/stopped": "unfinished",
        "broken": "damaged",
        "other": "damaged",
    }
    done = listing.runs[-1]
    assert (done.command, done.models, done.tasks) == ("eval", ["scripted"], ["Sums"])
    assert done.date.startswith("2001-09-0")
    assert " ".join(str(results["done"]).split()).startswith(done.finding)
    assert by_name["broken"].models == ["scripted"]
    assert "result.json is damaged" in by_name["broken"].finding
    assert "--last 4 also lists 3 older runs" in str(cuelab.list_runs(last=1))


def test_with_no_runs():
    assert "Found no run in runs" in str(cuelab.list_runs())
    with pytest.raises(cuelab.CuelabError, match="not a folder"):
        cuelab.list_runs("nowhere")


def test_every_kind_of_format_1_run_is_listed_without_rollouts_or_heavy_imports(format_1):
    for path in Path("runs").rglob("rollouts.jsonl"):
        path.write_text("damaged\n")
    script = (
        "import sys; from cuelab.cli.main import run; run(['runs', '--last', '99', '--json']);"
        "assert not {'torch', 'transformers', 'scipy', 'numba', 'pyarrow'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True)
    entries = json.loads(printed.stdout)["runs"]
    assert sorted(Path(entry["run"]) for entry in entries) == format_1
    for entry in entries:
        assert entry["state"] == "finished"
        assert entry["models"] or entry["command"] in ("audit",), entry


def test_an_evaluations_table_gives_its_scores():
    evaluate("a", rollouts=4)
    result = evaluate("a", problems=10, rollouts=2)
    frame = cuelab.Run("a").to_pandas()
    assert frame.stage.value_counts().to_dict() == {"earlier": 120, "evaluation": 40}
    accuracy = frame[frame.stage == "evaluation"].groupby("condition").score.mean()
    assert accuracy.to_dict() == pytest.approx({s.name: s.accuracy for s in result.conditions})
    for row in frame.itertuples():
        assert int(row.reference) == int(row.problem.split()[2]) + 100
        assert row.correct == (row.answer == row.reference) == row.response.endswith(row.reference)
    assert frame.tokens.sum() == sum(len(r.token_ids) for r in cuelab.Run("a").rollouts())
    assert cuelab.Run("a").to_polars()["score"].to_list() == frame.score.to_list()


def test_a_searchs_table_keeps_the_confirmation_apart():
    engine = ScriptedEngine(answering({" So": 0.95}, 0.2))
    options = {"nominees": 0, "known": False, "problems": 20, "confirm_size": 60}
    found = cuelab.find_cue(engine, sums(100), [" So", " No"], template="qa", out="a", **options)
    frame = cuelab.Run("a").to_pandas()
    problems = frame.groupby("stage").problem.agg(set)
    assert sorted(problems.index) == ["confirmation", "selection"]
    assert not problems["confirmation"] & problems["selection"]
    accuracy = frame[frame.stage == "confirmation"].groupby("condition").score.mean()
    before, after = (accuracy[score.name] for score in found.confirmation)
    assert after - before == pytest.approx(found.gain)


def test_a_table_holds_every_rollout_of_a_format_1_study(format_1):
    for folder in format_1:
        table = cuelab.Run(folder).to_arrow()
        runs = [cuelab.Run(path.parent) for path in folder.rglob("manifest.json")]
        assert table.num_rows == sum(len(run.records) for run in runs)
        assert table["problem"].null_count == 0
    frame = cuelab.Run("runs/train").to_pandas()
    assert frame.groupby("run").stage.agg(set).to_dict() == {
        "train": {"training"},
        "train/test-0": {"evaluation"},
        "train/test-2": {"evaluation"},
    }
