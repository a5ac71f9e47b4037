"""The manual's recipes and Python examples, on a tiny model and task."""

import io
import json
import re
import shlex
from pathlib import Path

import pytest
from support import ROOT, models, write_lines

import cuelab
from cuelab.cli.main import run
from cuelab.io.table import read_table
from cuelab.tasks.hub_datasets import HubTable

RECIPES = re.findall(r"^cuelab (.*)$", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(recipe, tiny_folder, capfd):
    command, _, *options = shlex.split(recipe)
    for name, first in [("math500", 0), ("math-train", 10)]:
        write_lines(
            f"{name}.jsonl", [{"problem": f"{n}?", "answer": n} for n in range(first, first + 3)]
        )
        options = [f"{name}.jsonl" if word == name else word for word in options]
    for name, value in [("--max-tokens", "4"), ("--engine", "embedded")]:
        options[options.index(name) + 1] = value
    assert run([command, str(tiny_folder), *options, "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["generated_tokens"] > 0
    assert cuelab.Run(result["run"]).settings["join"] == "text"


@pytest.mark.parametrize("page", ["README.md", "docs/eval.md"])
def test_python_examples(page, monkeypatch, capsys):
    models.save(models.tiny("llama", max_position_embeddings=2048), "tiny")
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    task = cuelab.load_task("word-problems")
    monkeypatch.setattr(
        cuelab, "load_task", lambda _: cuelab.Task("few", task.problems[:4], task.grader)
    )
    exec(code.replace("HuggingFaceTB/SmolLM2-360M", "./tiny"), {})
    assert "95% interval" in capsys.readouterr().out


SMALL = {
    "search": "--problems 2 --rollouts 2 --nominees 1 --no-known --confirm-size 4 --max-tokens 3 "
    "--select accuracy --cue '\\nAnswer: 7\\nSo' --out found",
    "eval": "--problems 8 --rollouts 1 --max-tokens 3",
    "train": "--steps 1 --problems 2 --rollouts 2 --max-tokens 3 --test-problems 2",
    "prime": "--steps 1 --problems 2 --rollouts 2 --max-tokens 3 --test-problems 2",
    "compare": "--problems 2 --rollouts 1 --max-tokens 3",
    "counterfactual": "--problems 2 --rollouts 1 --max-tokens 3",
    "trace": "--problems 2 --rollouts 1 --max-tokens 3",
    "probe": "--traces traces.jsonl --continuation-tokens 3",
    "routes": "--route majority --problems 2 --max-tokens 3",
    **dict.fromkeys(["implant", "insert", "lineage"], "--problems 2 --max-tokens 3"),
    "transfer": "--problems 2 --max-tokens 3 --cue-from found",
    "report": "--out page.html",
}
STAND_INS = {
    **dict.fromkeys(["MODEL", "MODEL...", "BASE", "TUNED", "ORIGINAL", "EDITED"], "./tiny"),
    **{"TASK": "gsm8k", "RUN_OR_LOG...": "traces.jsonl", "http://localhost:8000": "rule"},
    **{"RUN...": str(ROOT / "tests/runs/format-1"), "--steps 200": "--steps 1", "--seeds 3": ""},
    "SOURCE": "traces.jsonl",
}


@pytest.mark.parametrize(
    "page",
    [
        "search",
        "eval",
        "thinking",
        "tasks",
        "markers",
        "audit",
        "training",
        "changes",
        "corpus",
        "trace",
        "routes",
        "report",
    ],
)
def test_each_pages_commands(page, monkeypatch, capfd):
    """In order, on a tiny model, with small sizes added and the optional parts left out."""
    models.tiny("llama", max_position_embeddings=2048).save_pretrained("tiny")
    chat = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    models.byte_tokenizer(chat_template=chat).save_pretrained("tiny")
    tasks = write_lines("task.jsonl", [{"problem": f"{n}?", "answer": n} for n in range(20)])
    monkeypatch.setattr(
        "cuelab.tasks.load.fetch_benchmark", lambda _: HubTable(read_table(tasks), "a")
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("y\nn\n"))
    text = "Okay, we add. Then more. So s = 5. It is so. Wait, yes. Done.\nAnswer: 5"
    Path("mix").mkdir()
    documents = [{"text": f"{text} Go step by step {n}.", "source": n % 2} for n in range(24)]
    write_lines("mix/a.jsonl", documents)
    for name in ("traces", "base", "rl", "outputs"):
        write_lines(
            f"{name}.jsonl", [{"problem": "Why?", "response": text, "answer": 5, "tokens": 30}]
        )

    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    lines = re.findall(r"^cuelab (.*)", "".join(blocks), re.MULTILINE)
    assert lines
    for line in lines:
        line = re.sub(r" \[.*?\]", "", line).replace("--cue-from RUN", "--cue-from found")
        for name, value in STAND_INS.items():
            line = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w.])", value, line)
        command = line.split()[0]
        if command == "transfer":
            options = [*shlex.split(SMALL["search"]), "--exhaustive"]
            assert run(["search", "./tiny", "--task", "gsm8k", *options]) == 0
        for shard in range(8) if "SLURM" in line else [0]:
            typed = shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", str(shard)), comments=True)
            typed = [
                w
                for word in typed
                for w in (sorted(map(str, Path().glob(word))) if "*" in word else [word])
            ]
            assert run([*typed, *shlex.split(SMALL.get(command, ""))]) == 0, (
                line,
                capfd.readouterr().err,
            )
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL
    ):
        if page == "training":
            exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./tiny"), {})


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
            text = (page.parent / target).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert not anchor or anchor in anchors, target
