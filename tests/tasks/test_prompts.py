import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models, write_lines

from cuelab import Condition, CuelabError, Problem
from cuelab.evaluation.prompts import Prompter, complete
from cuelab.text.escapes import pasteable, unescape
from cuelab.text.tokenizer import Tokenizer

BYTES, PIECES = Tokenizer(models.byte_tokenizer()), Tokenizer(models.sentencepiece_tokenizer())
HI = Problem("Hi")
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)


class Prompts:
    """What a model sees of one problem, under a baseline and any cue."""

    def __init__(self, template, tokenizer=BYTES, **fields):
        self.tokenizer, self.prompter = tokenizer, Prompter(tokenizer)
        self.fields = {"template": template, **fields}

    def condition(self, cue=""):
        return complete(Condition(cue=cue, **self.fields), self.tokenizer, "math")

    def ids(self, cue="", problem=HI):
        return self.prompter.ids(problem, self.condition(cue))

    def text(self, cue="", problem=HI):
        return self.tokenizer.decode(self.ids(cue, problem))

    def cautions(self, cue):
        return " ".join(self.prompter.cautions(HI, self.condition(cue)))


def test_published_endings():
    assert Prompts("rlzero").text().endswith('"Answer:"')
    assert Prompts("boxed").text().endswith("\nSolution:")
    few = Prompts("few-shot").text(problem=Problem("p {x}"))
    assert few.endswith("Problem: p {x}\n\nSolution:")
    assert few.count("Solution:") == 5


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@pytest.mark.parametrize("join", ["ids", "text"])
def test_whitespace_at_a_cue_s_edge_is_kept(tokenizer, join):
    prompts = Prompts("{problem}:", tokenizer, join=join)
    cues = ["Okay", "Okay ", " Okay", "\n\nOkay"]
    assert [prompts.text(cue).partition("Hi:")[2] for cue in cues] == cues
    assert len({prompts.condition(cue).identity.digest for cue in cues}) == 4
    assert [cue for cue in cues if "ends in a space" in prompts.cautions(cue)] == ["Okay "]


@pytest.mark.parametrize("text", ["{problem}", "<s>{problem}"])
def test_exactly_one_start_token(text):
    ids = Prompts(text, PIECES).ids("Okay")
    assert (ids[0], ids.count(0)) == (0, 1)
    assert not set(Prompts("{problem}").ids("Okay")) & BYTES.special_ids


def test_a_token_that_spans_the_join():
    apart, together = (Prompts("{problem} Go.", join=join) for join in ("ids", "text"))
    [merged] = BYTES.encode(".\n\n")
    assert merged in together.ids("\n\nOkay")
    assert apart.ids("\n\nOkay") == apart.ids() + BYTES.encode("\n\nOkay")
    for prompts in (apart, together):
        assert prompts.text("\n\nOkay") == "Hi Go.\n\nOkay"
        assert f"--join {prompts.fields['join']}" in prompts.cautions("\n\nOkay")


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_cue_opens_the_assistant_s_turn(opening):
    tokenizer = Tokenizer(models.byte_tokenizer(chat_template=CHAT.replace("OPENING", opening)))
    prompts, cue = Prompts("chat", tokenizer, system="Be brief."), "<think>\nHm</think>So"
    assert prompts.text(cue).startswith("<|im_start|>system\nBe brief.")
    assert prompts.text(cue).endswith(f"Hi<|im_end|><|im_start|>assistant\n{opening}{cue}")
    assert ("doubles" in prompts.cautions(cue)) == bool(opening)


def test_a_template_file_loses_only_its_editor_s_newline():
    Path("t.txt").write_bytes(b"\xef\xbb\xbfTask: {problem} \\boxed{}\r\nReply:\r\n")
    write_lines("e.jsonl", [{"question": "q", "solution": "s"}])
    prompts = Prompts("t.txt", examples=["e.jsonl"])
    assert prompts.text() == "Task: q \\boxed{}\nReply: s\n\nTask: Hi \\boxed{}\nReply:"
    assert "\nTask:" in prompts.condition().template.stop
    Path("t.txt").write_text("{question}")
    with pytest.raises(CuelabError, match="must hold"):
        prompts.text()


@given(st.text() | st.text("\\n\n'\" \x1bu0$!"))
def test_a_printed_cue_can_be_pasted(cue):
    [argument] = shlex.split(pasteable(cue))
    assert unescape(argument) == cue
    assert "\x1b" not in pasteable(cue)


def test_a_printed_cue_is_readable_and_a_real_shell_reads_it_back():
    assert pasteable("I'm\n") == '"I\'m\\n"'
    cues = ["I'm\n", " $", "It's $HOME", "Let's go!", "'\\boxed{", "'`a`", "'\"", ""]
    script = "printf '%s\\n' " + " ".join(map(pasteable, cues))
    lines = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    assert list(map(unescape, lines)) == cues
