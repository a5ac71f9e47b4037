"""`--config`, and the config that every run stores."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import fsspec
import pytest
import yaml
from support import stored, write_lines
from support.scripted import ScriptedEngine, answering, sums

import cuelab
from cuelab.api import COMMANDS
from cuelab.cli.command import Command
from cuelab.cli.config import Config, config_values
from cuelab.cli.main import run
from cuelab.core.secrets import hide_in_argument, holds_secret
from cuelab.core.settings import config_key

SMALL = {"problems": 2, "rollouts": 1, "max_tokens": 3}
TYPED = "--problems 2 --rollouts 1 --max-tokens 3"


@pytest.fixture
def cuelab_json(capfd):
    def call(line):
        status = run([*shlex.split(line), "--json"])
        out, err = capfd.readouterr()
        assert status == 0, err
        return json.loads(out)

    return call


@pytest.fixture
def project(tiny_folder):
    """A folder with a model, a table whose columns must be named, and a template."""
    shutil.copytree(tiny_folder, "project/tiny")
    rows = [{"x": f"{n}?", "y": n, "z": "other"} for n in range(12)]
    write_lines("project/sums.jsonl", rows)
    Path("project/plain.txt").write_text("Q: {problem}\nA:")
    return Path("project").resolve()


def config_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def assert_same_run(first, second):
    assert cuelab.Run(first).settings == cuelab.Run(second).settings
    assert cuelab.Run(first).manifest.conditions == cuelab.Run(second).manifest.conditions
    assert sorted(map(json.dumps, stored(first))) == sorted(map(json.dumps, stored(second)))


EXPERIMENT = """
model = "tiny"
task = "sums.jsonl"
problem_column = "x"
answer-column = "y"
template = "plain.txt"
cue = ['\\n\\nSo', "sums.jsonl"]
problems = 2
rollouts = 1
max-tokens = 3
ignore-eos = true
out = "made"
"""


def test_paths_are_beside_the_config_and_the_command_line_wins(project, cuelab_json):
    Path("project/a.toml").write_text(EXPERIMENT)
    write_lines("sums.jsonl", [{"unrelated": 1}])
    result = cuelab_json("eval --config project/a.toml")
    assert result["run"] == "project/made"
    assert [score["cue"] for score in result["conditions"]] == ["", "\n\nSo", "sums.jsonl"]
    assert cuelab.Run("project/made").settings["ignore_eos"]

    result = cuelab_json("eval --config project/a.toml --cue X --no-ignore-eos --out other")
    assert [score["cue"] for score in result["conditions"]] == ["", "X"]
    assert not cuelab.Run("other").settings["ignore_eos"]


def test_a_run_repeats_from_any_folder_after_its_project_moved(project, cuelab_json, monkeypatch):
    monkeypatch.chdir(project)
    cuelab_json(
        f"eval tiny --task sums.jsonl --problem-column x --answer-column y {TYPED} --seed 3 "
        r"--template plain.txt --cue '\\n' --cue '\n No' --cue No --out runs/a"
    )
    assert str(project) not in Path("runs/a/config.yaml").read_text()
    monkeypatch.chdir(project.parent)
    project.rename("moved")
    again = cuelab_json("--config moved/runs/a --out b")
    assert [score["cue"] for score in again["conditions"]] == ["", "\\n", "\n No", "No"]
    assert stored("b") == stored("moved/runs/a")


def test_a_run_from_python_repeats_with_its_task_engine_and_conditions(project, cuelab_json):
    cuelab.evaluate(
        cuelab.load_engine(project / "tiny", dtype="bfloat16"),
        cuelab.load_task(project / "sums.jsonl", problem_column="x", answer_column="y"),
        [" So", None],
        conditions=[cuelab.Condition(name="shown", examples=[cuelab.Example("1?", "1")])],
        settings=cuelab.RunSettings(temperature=0.9, max_tokens=3, out="a"),
        problems=2,
        rollouts=1,
    )
    assert "missing" not in config_of("a")
    cuelab_json("eval --config a/config.yaml --out b")
    assert cuelab.Run("b").settings["dtype"] == "bfloat16"
    assert_same_run("a", "b")


def test_what_a_file_cannot_hold_is_named_and_must_be_given(tiny_folder, capfd, cuelab_json):
    cuelab.evaluate(ScriptedEngine(answering({})), sums(3), " So", template="qa", out="a", **SMALL)
    config = config_of("a")
    assert set(config["missing"]) == {"model", "task"}
    assert "ScriptedEngine" in config["missing"]["model"]
    assert (config["cue"], config["template"]) == (" So", "qa")
    assert run(["eval", str(tiny_folder), "--config", "a"]) == 2
    assert "lacks the run's task" in capfd.readouterr().err
    cuelab_json(f"eval {tiny_folder} --task word-problems --config a")


def test_tasks_that_were_loaded_differently_are_not_stored_as_alike(project, tiny_folder):
    path = project / "sums.jsonl"
    task = cuelab.load_task(path, problem_column="x", answer_column="y")
    options = {"nominees": 1, "known": False, "confirm_size": 2, "select": "accuracy"}
    other = write_lines("other.jsonl", [{"x": f"{n}!", "y": n} for n in range(4)])
    confirming = cuelab.load_task(other, problem_column="x", answer_column="y", grader="text")
    cuelab.find_cue(tiny_folder, task, confirm_task=confirming, out="a", **SMALL, **options)
    assert "confirm-task" in config_of("a")["missing"]


def test_a_reward_is_stored_only_if_it_can_be_imported(tiny_folder, cuelab_json, monkeypatch):
    Path("rewards.py").write_text("def brief(problem, response):\n    return -len(response)\n")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "rewards", raising=False)
    from rewards import brief

    options = SMALL | {"rollouts": 2, "steps": 1, "test_problems": 0}
    cuelab.train(tiny_folder, "word-problems", reward=brief, out="a", **options)
    assert config_of("a")["reward"] == "rewards.py:brief"
    cuelab_json("--config a --out b")
    assert_same_run("a", "b")
    cuelab.train(tiny_folder, "word-problems", reward=lambda p, r: 1, out="c", **options)
    assert list(config_of("c")["missing"]) == ["reward"]


def test_a_study_has_one_config_which_describes_its_result(tiny_folder, capfd, cuelab_json):
    line = f"insert {tiny_folder} --task word-problems --cue So --depth 1 --depth 2 {TYPED} --out a"
    first = cuelab_json(line)
    assert [str(path) for path in Path("a").rglob("config.yaml")] == ["a/config.yaml"]
    assert run([*line.split(), "--temperature", "0.1"]) == 2
    assert "temperature" not in config_of("a")
    cuelab_json("--config a --out b")
    assert config_of("b") == config_of("a")
    assert cuelab.Run("b").to_arrow()["response"] == cuelab.Run(first["run"]).to_arrow()["response"]
    cuelab_json("--config a --out a --problems 3")
    assert config_of("a")["problems"] == 3


def test_named_sources_and_patterns_are_found_beside_the_config(cuelab_json):
    Path("logs").mkdir()
    write_lines("logs/a.jsonl", [{"response": "Wait. No."}])
    Path("logs/audit.yaml").write_text("command: audit draw\nsources: [base=a.jsonl, 'rl=*.jsonl']")
    drawn = cuelab_json("--config logs/audit.yaml")
    assert config_of(drawn["run"])["sources"] == ["base=logs/a.jsonl", "rl=logs/*.jsonl"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature: 1", "no option 'temprature'. Did you mean temperature?"),
        ("rollouts: many", "rollouts: Expected `int`"),
        ("cue: No", "Put text in quotes"),
        ("seed:", "seed has no value"),
        ("max_tokens: 1\nmax-tokens: 2", "max-tokens twice"),
        ("command: train", "is for `cuelab train`"),
        ("- task", "must map options to values"),
        ("task: a\ncue: 'b", "line 2 is not valid YAML"),
        ("model: M", "nor the command line gives task"),
    ],
)
def test_a_mistake_in_a_config(text, message, capfd):
    Path("a.yaml").write_text(text)
    assert run(["eval", "--config", "a.yaml"]) == 2
    assert message in capfd.readouterr().err


def test_every_option_of_every_command_reads_its_own_default_back():
    for commands in COMMANDS.values():
        for name, function in commands.items():
            parameters = Command(name, function)._parameters
            keys = [config_key(parameter) for parameter in parameters.values()]
            assert len(set(keys)) == len(keys)
            assert not {"command", "look-in", "missing", "config"} & set(keys)
            defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
            options = {config_key(parameters[n]): value for n, value in defaults.items()}
            config = Config(
                path=Path("a.yaml"),
                command=name,
                options=json.loads(json.dumps(options)),
                missing={},
                look_in=Path.cwd(),
            )
            for key, value in config_values(config, name, parameters).items():
                assert value in (defaults[key], (defaults[key],)), (name, key)


@pytest.mark.parametrize(
    "typed",
    [
        "https://me:hunter2@example.com/a.csv",
        "https://hunter2@example.com/a.csv",
        "base=https://example.com/a.csv?sv=1&sig=hunter2",
        "s3://bucket/a.csv?X-Amz-Signature=hunter2",
        "hf_token=hunter2",
        "--engine-arg=api-key=hunter2",
        'storage={"password": "hunter2"}',
    ],
)
def test_a_secret_is_hidden_in_a_command_line(typed):
    assert "hunter2" not in hide_in_argument(typed)


@pytest.mark.parametrize(
    "typed",
    ["hf://datasets/a/b@main/c.csv", "http://localhost:8000/v1", "eos_token=</s>", "max_tokens=5"],
)
def test_what_is_no_secret_stays(typed):
    assert hide_in_argument(typed) == typed
    assert not holds_secret([typed, {"max_num_batched_tokens": "8", "eos_token": "</s>"}])


def test_no_file_of_a_run_holds_a_secret(tiny_folder, monkeypatch, cuelab_json):
    url = "memory://me:hunter2@store/sums.jsonl"
    fsspec.filesystem("memory").pipe(url, b'{"problem": "1?", "answer": 1}\n')
    line = f"eval {tiny_folder} --task {url} {TYPED} --out a"
    monkeypatch.setattr(sys, "argv", ["cuelab", *line.split()])
    cuelab_json(line)
    cuelab.write_report("a")
    assert list(config_of("a")["missing"]) == ["task"]
    assert cuelab.Run("a").manifest.invocation
    for path in Path("a").rglob("*.*"):
        assert b"hunter2" not in path.read_bytes(), path
    assert holds_secret({"hf_token": "hunter2"})
