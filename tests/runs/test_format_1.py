"""Runs that the release with run format 1 stored.

The archive holds one small run of every kind, with the tiny model and the files that they were
made from, and in commands.json each command with what it printed. It stands for what users have
stored, so it is never made again. Unpacking moves it, models and all.
The miniature's weights and corpus are left out for their size.
"""

import json
import shlex
import tarfile
from pathlib import Path

import pytest
from support import read_lines

import cuelab
from cuelab.cli.main import run

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
with tarfile.open(ARCHIVE) as archive:
    COMMANDS = json.load(archive.extractfile("commands.json"))
RUNS = [name for name in COMMANDS if name != "export"]


@pytest.fixture(autouse=True)
def _unpacked(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")


def sampled(folder):
    """What was sampled in a run and in the runs inside it, without the grades."""
    fields = ("problem", "condition", "sample", "cue", "token_ids", "text", "finish")
    return {
        path: [[row[name] for name in fields] for row in read_lines(path)]
        for path in Path(folder).rglob("rollouts.jsonl")
    }


@pytest.mark.parametrize("name", RUNS)
def test_every_rollout_table_and_result_can_be_read(name):
    for manifest in Path("runs", name).rglob("manifest.json"):
        folder = manifest.parent
        stored = cuelab.Run(folder)
        if (folder / "rollouts.jsonl").exists():
            found = {(r.problem, r.condition, r.sample): r for r in stored.rollouts()}
            for row in read_lines(folder / "rollouts.jsonl"):
                rollout = found[row["problem"], row["condition"], row["sample"]]
                assert (rollout.text, rollout.correct) == (row["text"], row["correct"])
                assert list(rollout.token_ids) == row["token_ids"]
        for table in folder.glob("tables/*.jsonl"):
            assert stored.table(table.stem) == read_lines(table)
    if name != "audit":
        assert cuelab.Run(f"runs/{name}").result() == COMMANDS[name]["printed"]


@pytest.mark.parametrize("name", RUNS)
def test_it_has_a_whole_report(name):
    report = cuelab.write_report([f"runs/{name}"])
    assert not report.partial
    if name not in ("audit", "sft"):
        assert report.shown > 0


def test_the_audit_has_its_rates():
    scored, printed = cuelab.score_audit("runs/audit").to_dict(), COMMANDS["audit"]["score"]
    assert json.loads(json.dumps(scored["raters"])) == printed["raters"]


def test_the_exported_reward_scores():
    row = {"problem": "What is 1 + 1?", "answer": "2", "data": "{}", "cue": " So"}
    reward = cuelab.Reward("runs/export")
    assert [reward.score(text, row) for text in (" it is 2.", " it is 3.")] == [1, 0]


def stored_by(command):
    return [name for name in RUNS if COMMANDS[name]["command"].split()[0] == command]


@pytest.mark.parametrize("name", stored_by("eval") + stored_by("train"))
def test_evaluations_and_trainings_go_on_without_sampling_again(name):
    before = sampled(f"runs/{name}")
    assert run(shlex.split(COMMANDS[name]["command"])) == 0
    assert sampled(f"runs/{name}") == before


@pytest.mark.parametrize("name", stored_by("train"))
def test_a_training_can_be_lengthened(name):
    steps = cuelab.Run(f"runs/{name}").table("steps")
    typed = shlex.split(COMMANDS[name]["command"])
    typed[typed.index("--steps") + 1] = str(len(steps) + 1)
    assert run(typed) == 0
    assert cuelab.Run(f"runs/{name}").table("steps")[:-1] == steps
