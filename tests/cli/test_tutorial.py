"""The tutorial and the page on runs, followed in order with a tiny model."""

import re
import shlex
import sys
from pathlib import Path

from support import ROOT, models

import cuelab
from cuelab.cli.main import run

SMALLER = {
    r"HuggingFaceTB/[\w-]+": "./tiny-instruct",
    r"--max-tokens \d+": "--max-tokens 2",
    r"max-tokens: \d+": "max-tokens: 2\nproblems: 2\nrollouts: 1",
    r"--budget \d+": "--budget 120 --no-known --nominees 0 --cue 'Answer: positive.'",
    r"--confirm-size \d+": "--confirm-size 4",
}


def follow(page):
    text = (ROOT / "docs" / page).read_text()
    for pattern, smaller in SMALLER.items():
        text = re.sub(pattern, smaller, text)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "csv":
            more = [f"Review {n}.,{['negative', 'positive'][n % 2]}\n" for n in range(10)]
            Path("reviews.csv").write_text(block + "".join(more))
        elif language == "yaml":
            path = Path(block.partition("\n")[0].removeprefix("# "))
            path.parent.mkdir()
            path.write_text(block)
        elif language == "python":
            exec(block, {})
        for line in re.findall(r"^(?:\$ )?cuelab (.*)", block, re.MULTILINE):
            assert run(shlex.split(line, comments=True)) == 0, line


def test_the_tutorial_and_then_its_runs(monkeypatch, capfd):
    monkeypatch.setattr(sys, "path", list(sys.path))
    models.tiny("llama", max_position_embeddings=2048).save_pretrained("tiny-instruct")
    chat = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    models.byte_tokenizer(chat_template=chat).save_pretrained("tiny-instruct")
    follow("tutorial.md")
    assert re.search(r"^\d of 4 right$", capfd.readouterr().out, re.MULTILINE)
    follow("runs.md")
    assert (
        cuelab.Run("runs/again").result()["condition"]
        == (cuelab.Run("runs/best").result()["condition"])
    )
    assert cuelab.list_runs().total == 5
