import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import plain_markers, public_data

from cuelab import CuelabError
from cuelab.text import scan as scanning
from cuelab.text.lexicon import LEXICON, choose_markers
from cuelab.text.scan import scan, sentence_spans
from cuelab.text.thinking import FORMATS, blank_delimiters

PIECES = [
    *["Wait", "wait", "WAIT", "waiting", "Hmmm", "hm", "Hold  on", "But", "but", "No", "no", "Oh"],
    *["Let me double-check", "let’s recheck", "I made a mistake", "mistake", "That’s not right"],
    *[
        "it doesn't look right",
        "Actually",
        "however",
        "等等",
        "不对",
        "好",
        "。",
        "x",
        "So",
        "3",
        "12",
    ],
    *[",", ".", "!", "?", " ", " ", " ", "\n", "$", "$$", "\\$", "\\(", "\\)", "\\[", "\\]"],
    *['"', "*", ")", "_", "\\\\"],
]


@pytest.fixture(params=["python", "compiled"])
def _both_ways(request, monkeypatch):
    monkeypatch.setattr(scanning, "_COMPILE_AFTER", 0 if request.param == "compiled" else 10**12)


def agrees_with_the_oracle(texts):
    sentences, found = scan(texts, LEXICON)
    found = found.where(~found.in_maths)
    for n, text in enumerate(texts):
        own = sentences.text == n
        spans = zip(sentences.start[own], sentences.end[own], sentences.words[own], strict=True)
        expected = plain_markers.occurrences(text)
        opened = {row[0] for rows in expected.values() for row in rows}
        theirs = plain_markers.sentences(text)
        assert list(spans) == [(a, b, words * (first in opened)) for a, b, first, words in theirs]
        for index, marker in enumerate(LEXICON):
            f = found.where((found.text == n) & (found.marker == index))
            rows = list(zip(f.start, f.end, f.initial, f.canonical, strict=True))
            assert rows == expected[marker.name], marker.name


@pytest.mark.usefixtures("_both_ways")
@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), max_size=3))
def test_the_scanner_equals_the_rules_as_regular_expressions(texts):
    agrees_with_the_oracle(texts)


def test_and_so_on_real_traces():
    path = public_data("traces/tokeneconomy_r1_distill_qwen_7b.json")
    agrees_with_the_oracle([row["thinking"][0] for row in json.loads(path.read_text())["results"]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So x is 3.5. Then e.g. this.", ["So x is 3.5.", "Then e.g. this."]),
        ('1. Add them. "Done!" Next\nline', ["1. Add them.", '"Done!"', "Next", "line"]),
        ("We get $a. B$ and\n\\[x\n= 1.\\] Fine", ["We get $a. B$ and", "\\[x\n= 1.\\] Fine"]),
        ("It is \\$5. Or \\$6.", ["It is \\$5.", "Or \\$6."]),
        ("好。不对。", ["好。", "不对。"]),
        ("<think>Wait</think>Four", ["Wait", "Four"]),
        ("One\r\nTwo\n---\n", ["One", "Two"]),
    ],
)
def test_sentences(text, expected):
    assert [text[start:end] for start, end in sentence_spans(text)] == expected


DELIMITERS = [delimiter for form in FORMATS for delimiter in (form.opens, form.closes)]


@given(st.lists(st.sampled_from([*DELIMITERS, "<", "[", "<|", "]", ">", "x ", "é"]), max_size=8))
def test_every_thinking_delimiter_is_blanked_and_nothing_else(pieces):
    expected = ["\n" * len(piece) if piece in DELIMITERS else piece for piece in pieces]
    assert blank_delimiters("".join(pieces)) == "".join(expected)


def test_many_texts_keep_their_own_positions():
    texts = [f"{'So ' * number}<think>Wait" for number in range(200)]
    _, found = scan(texts, choose_markers("wait"))
    assert found.start.tolist() == [text.index("Wait") for text in texts]


def test_own_words_in_any_case_and_script():
    text = "ÉCOUTE, but wait. Écoute. max_wait _wait_ écouter \ud800"
    _, found = scan([text], choose_markers(["écoute", "Wait", "but wait"]))
    assert found.marker.tolist() == [0, 0, 1, 1, 2, 3, 3, 3, 3]  # "but wait" is one of "any"


@pytest.mark.parametrize("words", [[""], [", wait"], ["x" * 200], ["any", "wait"], ["hmm", "hmmm"]])
def test_words_that_cannot_be_counted_are_refused(words):
    with pytest.raises(CuelabError):
        scan(["text"], choose_markers(words))


@pytest.mark.parametrize("unit", ["\\(", "\\[ ", "$$ $", ". ", ".)", "wait ", "1", "hm", "等"])
def test_work_does_not_grow_with_the_square_of_a_degenerate_text(unit):
    began = time.process_time()
    scan([unit * 100_000], LEXICON)
    assert time.process_time() - began < 20  # quadratic work would take hours
