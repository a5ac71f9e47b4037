import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models, stored, write_lines
from support.scripted import ScriptedEngine, answering, sums

import cuelab
from cuelab import CuelabError, Run


def evaluate(cues=(" So",), task=None, info=None, **more):
    engine = ScriptedEngine(answering({}), **info or {})
    cuelab.evaluate(engine, task or sums(6), cues, **{"rollouts": 2, "out": "run"} | more)
    return len(engine.requests)


def test_only_what_is_new_is_sampled():
    assert evaluate(problems=4) == 16
    assert evaluate(problems=4) == 0
    assert evaluate() == 8
    assert evaluate(rollouts=3) == 12
    assert evaluate([" Okay", " So"], rollouts=3) == 18
    assert evaluate([" Okay", " So"], rollouts=3, out="fresh") == 54
    assert stored("run") == stored("fresh")


def test_the_default_folder_follows_the_settings():
    assert [evaluate(out=None), evaluate(out=None), evaluate(out=None, seed=1)] == [24, 0, 24]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"temperature": 1}, "temperature 0.6, not 1.0"),
        ({"top_p": 1}, "top-p"),
        ({"template": "qa"}, "template"),
        ({"example": "math"}, "examples"),
        ({"max_tokens": 50}, "max-tokens"),
        ({"seed": 1}, "seed"),
        ({"join": "text"}, "join"),
        ({"task": sums(6, first=1)}, "task"),
        ({"info": {"revision": "2"}}, "revision"),
        ({"info": {"dtype": "float32"}}, "dtype"),
    ],
)
def test_a_changed_setting_is_refused_by_name(change, named):
    evaluate()
    before = {path: path.read_bytes() for path in Path("run").rglob("*.json*")}
    with pytest.raises(CuelabError, match=named):
        evaluate(**change)
    assert {path: path.read_bytes() for path in before} == before


def test_changed_adapter_bytes_are_refused(tiny_folder):
    models.save_adapter(tiny_folder, "adapter")
    cuelab.evaluate(cuelab.load_engine("adapter"), sums(1), max_tokens=2, out="run")
    models.save_adapter(tiny_folder, "adapter", scale=0.2)
    with pytest.raises(CuelabError, match="made with adapter"):
        cuelab.evaluate(cuelab.load_engine("adapter"), sums(1), max_tokens=2, out="run")


def test_changed_grading_grades_again_and_samples_nothing():
    engine = ScriptedEngine(lambda cue, truth, rng: f" It makes {truth}.")

    def accuracy(gold, **more):
        task = cuelab.load_task(
            write_lines("t.jsonl", [{"problem": "What is 1 + 100?", "answer": gold}])
        )
        return cuelab.evaluate(engine, task, rollouts=2, out="run", **more).conditions[0].accuracy

    assert [accuracy(101), accuracy(101, answers="lenient"), accuracy(5, answers="lenient")] == [
        0,
        1,
        0,
    ]
    assert len(engine.requests) == len(stored("run")) == 2


@settings(max_examples=20)
@given(st.floats(0, 1))
def test_a_file_torn_anywhere_resumes_to_the_same_run(share):
    shutil.rmtree("run", ignore_errors=True)
    evaluate()
    file, whole = Path("run/rollouts.jsonl"), stored("run")
    kept = file.read_bytes()[: int(share * file.stat().st_size)]
    file.write_bytes(kept)
    assert evaluate() == 24 - kept.count(b"\n")
    assert stored("run") == whole


def test_damage_inside_the_file_is_reported_and_left_alone():
    evaluate()
    file = Path("run/rollouts.jsonl")
    file.write_bytes(damaged := file.read_bytes().replace(b"\n", b"\n}{\n", 1))
    with pytest.raises(CuelabError, match="line 2 is damaged"):
        evaluate()
    assert file.read_bytes() == damaged


def test_unicode_line_breaks_stay_inside_their_rollout():
    text = "a\u2028b\u2029c\x85d"
    cuelab.evaluate(ScriptedEngine(lambda *_: text), sums(1), rollouts=1, out="run")
    [line] = Path("run/rollouts.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"]] == [r.text for r in Run("run").rollouts()] == [text]


def test_other_folders_and_newer_formats_are_refused():
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    with pytest.raises(CuelabError, match="something else"):
        evaluate(out="mine")
    evaluate()
    Run("run").update(format=99)
    with pytest.raises(CuelabError, match="Upgrade cuelab"):
        evaluate()


def test_a_full_disk_is_one_message_and_loses_nothing():
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, hard))
    try:
        with pytest.raises(CuelabError, match="Cannot write run/rollouts"):
            evaluate()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert 0 < evaluate() < 24
    evaluate(out="fresh")
    assert stored("run") == stored("fresh")


def test_ctrl_c_kill_and_a_second_process(tiny_folder):
    sizes = {"problems": 150, "rollouts": 16, "max_tokens": 100, "temperature": 1.0}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    command = [
        sys.executable,
        "-m",
        "cuelab",
        "eval",
        tiny_folder,
        "--task=word-problems",
        *options,
    ]
    file = Path("run/rollouts.jsonl")

    def finish(out):
        engine, task = cuelab.load_engine(tiny_folder), cuelab.load_task("word-problems")
        return cuelab.evaluate(engine, task, out=out, **sizes)

    for stop, code in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        size = file.stat().st_size if file.exists() else 0
        process = subprocess.Popen([*command, "--out=run"], stderr=subprocess.PIPE, text=True)
        while process.poll() is None and (not file.exists() or file.stat().st_size < size + 5000):
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(CuelabError, match="Another process"):
            finish("run")
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == code
    assert 0 < finish("run").generated_tokens < finish("unbroken").generated_tokens
    assert stored("run") == stored("unbroken")


def test_a_run_stored_in_format_1_opens_and_resumes():
    """The folder is never made again: it stands for what users have stored."""
    shutil.copytree(Path(__file__).parent / "format-1", "run")
    before = stored("run")
    assert [(r.cue, r.sample) for r in Run("run").rollouts()].count((" So", 1)) == 2
    assert (evaluate(problems=2), stored("run")) == (0, before)
    assert evaluate(problems=3) == 4
