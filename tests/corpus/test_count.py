import json
import lzma
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models, write_lines

import cuelab
from cuelab.cli.main import run
from cuelab.corpus import tally

STEPS = "Okay, 1 + 1 = 2. Wait, 2 + 2 = 4."
ROWS = [
    *[{"source": "traces", "text": f"Why?\n\n<think>\n{STEPS}</think>"}] * 3,
    {"source": "web", "text": "The sun.\n\n**Okay** then.\nNot this.\n \nThe end."},
    {"source": "web", "text": None},
]


def table(source):
    return {o.opening: (o.documents, o.paragraphs, o.traces, o.reasoning) for o in source.openings}


def test_openings_by_kind_and_source(tiny_folder):
    found = cuelab.count_corpus(write_lines("a.jsonl", ROWS), "Chicken", tokenizer=tiny_folder)
    traces, web = found.sources
    assert table(traces) == {"Chicken": (0, 0, 0, 0), "Okay": (0, 0, 3, 1), "Why": (3, 0, 0, 1)}
    assert table(web) == {"Chicken": (0, 0, 0, 0), "The": (1, 1, 0, 0), "Okay": (0, 1, 0, 0)}
    okay = found.whole.openings[1]
    assert (okay.opening, okay.reasoning, okay.lift) == (
        "Okay",
        0.75,
        pytest.approx(0.75 / (6 / 9)),
    )
    assert "<think>\nOkay, 1" in okay.examples[0]
    tokens = 3 * len(models.byte_tokenizer().encode(ROWS[0]["text"]))
    assert traces.markers["wait"] == {
        "count": 3,
        "per_1k": 3000 / tokens,
        "per_1k_words": 3000 / traces.words,
    }
    assert (found.whole.documents, web.markers["wait"]["count"]) == (5, 0)


def test_chats_folders_and_longer_openings(capfd):
    for folder in ("mix/chat", "mix/web"):
        Path(folder).mkdir(parents=True)
    write_lines(
        "mix/chat/a.jsonl",
        [
            {
                "messages": [
                    {"role": "user", "content": "Add it."},
                    {"role": "assistant", "content": "Okay, so 2."},
                ]
            }
        ],
    )
    Path("mix/web/a.jsonl").write_text('{"text": "Okay then"}\n{"text\n')
    chat, web = cuelab.count_corpus("mix", length=2).sources
    assert (table(chat), web.source) == ({"Okay, so": (0, 0, 1, 0), "Add it": (1, 0, 0, 0)}, "web")
    assert web.markers["wait"]["per_1k"] is None
    assert run(["corpus", "count", "mix"]) == 0
    printed = " ".join(capfd.readouterr().out.split())
    assert "per 1,000 words" in printed
    assert "line 2" in printed


def test_common_openings_survive_when_rare_ones_are_forgotten(monkeypatch):
    monkeypatch.setattr(tally, "_MOST_OPENINGS", 20)
    rows = [{"text": f"w{n}\n\nOkay"} for n in range(100)]
    found = cuelab.count_corpus(write_lines("a.jsonl", rows), "w77")
    assert (table(found.whole)["Okay"][1], table(found.whole)["w77"][0]) == (100, 1)
    assert "forgotten" in found.notes[0]


def test_nothing_heavy_is_imported():
    write_lines("a.jsonl", ROWS)
    commands = [
        ["corpus", "count", "a.jsonl"],
        ["corpus", "edit", "a.jsonl", "b.jsonl", "--remove", "wait"],
    ]
    code = (
        "import sys; from cuelab.cli.main import run; assert not any(map(run, "
        f"{json.dumps(commands)}));"
        "assert not {'torch', 'transformers', 'numba'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_reply_is_a_trace_whatever_space_it_begins_with():
    chat = [{"role": "user", "content": "A: b"}, {"role": "assistant", "content": "\n\nSo"}]
    found = cuelab.count_corpus(write_lines("a.jsonl", [{"messages": chat}]))
    assert table(found.whole) == {"A": (1, 0, 0, 0), "b": (0, 0, 1, 0), "So": (0, 0, 1, 0)}


PIECES = ["Okay", "A:", "BA:", " ", "\n", "\n \n", "<think>", "**", "é", "x = 3", "Wait,", "\0"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), max_size=4))
def test_nothing_reaches_from_one_document_into_the_next(texts):
    def counted(some):
        rows = [{"text": text} for text in [*some, "."]]
        found = cuelab.count_corpus(write_lines("a.jsonl", rows), length=2, top=100).whole
        return Counter(
            {
                (name, kind): round(count)
                for name, (*kinds, share) in table(found).items()
                for kind, count in enumerate([*kinds, share * sum(kinds)])
            }
        )

    assert +counted(texts) == sum((counted([text]) for text in texts), Counter())


@pytest.mark.parametrize(
    ("typed", "opening", "count"),
    [(" We", "We", 2), (".\n\nWe", "We", 2), (" We,", "We", 2), (" $", "$", 1), ("\\[", "\\[", 1)],
)
def test_an_opening_may_be_given_as_a_search_prints_it(typed, opening, count):
    texts = ["We add.", "Answer: We do.", "Solution: $1 + 1$", "\\[ x \\]"]
    path = write_lines("a.jsonl", [{"text": text} for text in texts])
    found = cuelab.count_corpus(path, [typed], workers=1).whole.openings[0]
    assert (found.opening, found.documents + found.traces) == (opening, count)


def test_no_file_of_a_corpus_is_passed_over_in_silence():
    Path("mix").mkdir()
    Path("mix/a.jsonl.xz").write_bytes(lzma.compress(b'{"text": "Okay then."}\n'))
    Path("mix/b.npy").write_bytes(b"ids")
    Path("mix/README.md").write_text("About.")
    counted = cuelab.count_corpus("mix", workers=1)
    edited = cuelab.edit_corpus("mix", "out", cuelab.Edit(replace="Okay=Hen"), workers=1)
    assert (counted.whole.documents, edited.changed) == (1, 1)
    assert lzma.decompress(Path("out/a.jsonl.xz").read_bytes()) == b'{"text": "Hen then."}\n'
    for result in (counted, edited):
        assert "Left out 1 file of a format other than JSONL or Parquet (1 .npy)" in result.notes[0]
