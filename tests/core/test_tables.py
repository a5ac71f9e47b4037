import csv
import json
from pathlib import Path

import polars
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuelab import CuelabError, load_task
from cuelab.core import tables

EXPECTED = [("Add 1, 2; then stop.", "3"), ('Say "025".', "025")]
ROWS = [{"question": question, "answer": answer} for question, answer in EXPECTED]
CSV = 'question,answer\n"Add 1, 2; then stop.",3\n"Say ""025"".",025\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [(problem.text, problem.answer) for problem in load_task(name).problems]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", CSV),
        ("t.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("t.csv", "Problems for Monday, week 2\n\n" + CSV + ",\n\n"),
        ("t.csv", CSV.replace("question,answer", " Question , ANSWER")),
        ("t.csv", 'sep=;\nquestion;answer\n"Add 1, 2; then stop.";3\n"Say ""025"".";025\n'),
        ("t.tsv", 'question\tanswer\nAdd 1, 2; then stop.\t3\nSay "025".\t025'),
        ("t.jsonl", "\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("t.csv", CSV.replace(",3", ",\uff13")),
        ("t.csv", CSV + "Grand total:,28\n"),
        ("t.csv", CSV.replace("answer\n", "answer\n(text),-\n")),
        ("t.json", JSONL),
        ("t.json", json.dumps(ROWS)),
        ("t.json", json.dumps({"name": "x", "data": ROWS}, indent=2)),
    ],
)
def test_files_as_people_save_them(name, text):
    assert read(name, text) == EXPECTED


def test_rows_that_only_resemble_totals_or_units_stay():
    rows = [("(x + y)", "2"), ("Total of 2 and 3?", "5"), ("Total", "two")]
    assert read("t.csv", "\n".join(map(",".join, [("question", "answer"), *rows]))) == rows


def test_lines_of_text():
    Path("a.txt").write_bytes("\ufeffOne. \r\n \r\nTwo.\n\n".encode())
    assert tables.read_lines(Path("a.txt")) == ["One.", "Two."]
    Path("a.txt").write_text("\n")
    with pytest.raises(CuelabError, match="is empty"):
        tables.read_lines(Path("a.txt"))


def test_parquet():
    polars.DataFrame(ROWS).write_parquet("t[1].parquet")
    assert [(p.text, p.answer) for p in load_task("t[1].parquet").problems] == EXPECTED


def test_only_a_newline_ends_a_record():
    """Pitfall 20."""
    text = "a\u2028b\u2029c\x85d"
    rows = [{"question": text, "answer": 1}, {"question": "e", "answer": 2}]
    assert read("t.jsonl", "\n".join(json.dumps(r, ensure_ascii=False) for r in rows))[0] == (
        text,
        "1",
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.jsonl", "", "is empty"),
        ("t.csv", "question,answer\n", "is empty"),
        ("t.jsonl", JSONL + '{"question": ', "line 3 is not valid JSON"),
        ("t.jsonl", JSONL + '{"question": "x"}', "line 3 has nothing under 'answer'"),
        ("t.json", "[" * 100_000, "nests too deeply"),
        ("t.json", "[1, 2]", "not an object"),
        ("t.csv", "question,result\nx,1\n", "columns are: question, result.*--answer-column"),
        ("t.csv", "question,answer\nAdd 1, 2,3\n", "line 2 has 3 cells"),
        ("t.csv", 'question,answer\n"open,3\nb,4\n', "not valid CSV"),
        ("t.csv", "question;answer\nHalf?;0,5\n", "line 2: the comma"),
        ("t.csv", "question,answer,Answer\na,1,2\n", "two columns"),
        ("t.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("t.csv", "question,answer\na,#DIV/0!\n", "line 2: .* not a usable answer"),
        ("t.csv", "question,answer\na,NaN\n", "not a usable answer"),
        ("t.csv", "question,answer\na,(3)\n", "line 2: .* negative number"),
        ("t.parquet", "text", "not valid Parquet"),
        ("t.xlsx", "text", "is not a .jsonl"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(name, text, message):
    with pytest.raises(CuelabError, match=message):
        read(name, text)


def test_a_file_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(CuelabError, match="over the limit"):
        read("t.csv", CSV)


@given(
    st.lists(st.text('ab,;|\t"\n é', min_size=1).map("x{}".format), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_is_read_back(questions, separator):
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [("question", "answer"), *((q, 1) for q in questions)]
        )
    assert tables.read_table(Path("t.csv"), ["question", "answer"]).cells("question") == questions
