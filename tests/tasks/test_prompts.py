import shlex
from pathlib import Path

import pytest
from cuelab.evaluation.conditions import Prompter
from hypothesis import given
from hypothesis import strategies as st
from support import models, write_lines

from cuelab import CuelabError, Problem
from cuelab.tasks.templates import load_template
from cuelab.text.escapes import pasteable, unescape
from cuelab.text.tokenizer import Tokenizer

BYTES, PIECES = Tokenizer(models.byte_tokenizer()), Tokenizer(models.sentencepiece_tokenizer())
HI = Problem("Hi")
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)


def prompter(text, tokenizer=BYTES, join="ids"):
    Path("template.txt").write_text(text)
    return Prompter(tokenizer, load_template("template.txt"), join)


def seen(prompts, cue):
    return prompts.ids(HI, prompts.condition(cue).cue)


def test_published_endings():
    assert load_template("rlzero").render("p", BYTES).endswith('"Answer:"')
    assert load_template("boxed").render("p", BYTES).endswith("\nSolution:")
    few = load_template("few-shot").render("p {x}", BYTES)
    assert few.endswith("Problem: p {x}\n\nSolution:")
    assert few.count("Solution:") == 5


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@pytest.mark.parametrize("join", ["ids", "text"])
def test_whitespace_at_a_cue_s_edge_is_kept(tokenizer, join):
    """Pitfall 1."""
    prompts, cues = prompter("{problem}:", tokenizer, join), ["Okay", "Okay ", " Okay", "\n\nOkay"]
    assert [tokenizer.decode(seen(prompts, cue)).partition("Hi:")[2] for cue in cues] == cues
    assert len({prompts.condition(cue).id for cue in cues}) == 4
    cautions = ["".join(prompts.cautions(HI, prompts.condition(cue).cue)) for cue in cues]
    assert ["ends in a space" in text for text in cautions] == [False, True, False, False]


@pytest.mark.parametrize("text", ["{problem}", "<s>{problem}"])
def test_exactly_one_start_token(text):
    """Pitfall 2."""
    ids = seen(prompter(text, PIECES), "Okay")
    assert (ids[0], ids.count(0)) == (0, 1)
    assert not set(seen(prompter("{problem}"), "Okay")) & BYTES.special_ids


def test_a_token_that_spans_the_join():
    """Pitfall 3."""
    apart, together = (prompter("{problem} Go.", join=join) for join in ("ids", "text"))
    [merged] = BYTES.encode(".\n\n")
    assert merged in seen(together, "\n\nOkay")
    assert seen(apart, "\n\nOkay") == apart.ids(HI) + BYTES.encode("\n\nOkay")
    for prompts in (apart, together):
        assert BYTES.decode(seen(prompts, "\n\nOkay")) == "Hi Go.\n\nOkay"
        [caution] = prompts.cautions(HI, prompts.condition("\n\nOkay").cue)
        assert f"--join {prompts.join}" in caution


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_cue_opens_the_assistant_s_turn(opening):
    """Pitfall 23."""
    tokenizer = Tokenizer(models.byte_tokenizer(chat_template=CHAT.replace("OPENING", opening)))
    prompts = Prompter(tokenizer, load_template("chat", system="Be brief."), "ids")
    cue = "<think>\nHm</think>So"
    text = tokenizer.decode(seen(prompts, cue))
    assert text.startswith("<|im_start|>system\nBe brief.")
    assert text.endswith(f"Hi<|im_end|><|im_start|>assistant\n{opening}{cue}")
    assert ("doubles" in "".join(prompts.cautions(HI, prompts.condition(cue).cue))) == bool(opening)


def test_a_template_file_loses_only_its_editor_s_newline():
    Path("t.txt").write_bytes(b"\xef\xbb\xbfTask: {problem} \\boxed{}\r\nReply:\r\n")
    write_lines("e.jsonl", [{"question": "q", "solution": "s"}])
    template = load_template("t.txt", examples=["e.jsonl"])
    assert template.render("p", BYTES) == "Task: q \\boxed{}\nReply: s\n\nTask: p \\boxed{}\nReply:"
    assert "\nTask:" in template.stop
    with pytest.raises(CuelabError, match="must hold"):
        prompter("{question}")


@given(st.text() | st.text("\\n\n'\" \x1bu0$!"))
def test_a_printed_cue_can_be_pasted(cue):
    [argument] = shlex.split(pasteable(cue))
    assert unescape(argument) == cue
    assert "\x1b" not in pasteable(cue)
