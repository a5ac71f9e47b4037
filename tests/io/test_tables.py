import bz2
import csv
import json
import lzma
from pathlib import Path

import openpyxl
import polars
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuelab import CuelabError, load_task
from cuelab.io import files, json_files, table
from cuelab.io.records import stream_rows

EXPECTED = [("Add 1, 2; then stop.", "3"), ('Say "025".', "025")]
ROWS = [{"question": question, "answer": answer} for question, answer in EXPECTED]
CSV = 'question,answer\n"Add 1, 2; then stop.",3\n"Say ""025"".",025\n'
RUSSIAN = "question,answer\nСколько будет два плюс два?,4\n"  # noqa: RUF001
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
        ("t.csv", CSV.encode("utf-16")),
        (
            "t.txt",
            'question\tanswer\r\nAdd 1, 2; then stop.\t3\r\n"Say ""025""."\t025'.encode("utf-16"),
        ),
        ("t.jsonl.xz", lzma.compress(JSONL.encode())),
        ("t.csv.bz2", bz2.compress(CSV.encode())),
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
    assert files.read_lines(Path("a.txt")) == ["One.", "Two."]
    Path("a.txt").write_text("\n")
    with pytest.raises(CuelabError, match="is empty"):
        files.read_lines(Path("a.txt"))


def test_parquet():
    polars.DataFrame(ROWS).write_parquet("t[1].parquet")
    assert [(p.text, p.answer) for p in load_task("t[1].parquet").problems] == EXPECTED


def test_only_a_newline_ends_a_record():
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
        ("t.json", "[" * 100_000, "nests too deeply"),
        ("t.json", "[1, 2]", "not an object"),
        ("t.csv", "question,answer\nAdd 1, 2,3\n", "line 2 has 3 cells"),
        ("t.csv", 'question,answer\n"open,3\nb,4\n', "not valid CSV"),
        ("t.csv", "question;answer\nHalf?;0,5\n", "line 2: the comma"),
        ("t.csv", "question,answer,Answer\na,1,2\n", "two columns"),
        ("t.csv", "question,answer\na,#DIV/0!\n", "line 2: .* not a usable answer"),
        ("t.csv", "question,answer\na,NaN\n", "not a usable answer"),
        ("t.csv", "question,answer\na,(3)\n", "line 2: .* negative number"),
        ("t.parquet", "text", "not valid Parquet"),
        ("t.xlsx", "text", "not a valid workbook"),
        ("t.arrow", "text", "not valid Arrow"),
        ("t.docx", "text", "is not of a format"),
        ("t.csv", RUSSIAN.encode("cp1251"), "as UTF-8"),
        ("t.csv", "\x1b[31mitem,result\nx,1\n", r"columns are: .u001b.31mitem, result.*--problem"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(name, text, message):
    with pytest.raises(CuelabError, match=message):
        read(name, text)


def test_a_file_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 10)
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
    assert table.read_table(Path("t.csv"), ["question", "answer"]).cells("question") == questions


@pytest.mark.parametrize("question", ["Café costs £3 – and two?", "What’s 2 × 3?", "4 Äpfel, 20°C"])
def test_a_csv_from_excel_on_windows(question):
    assert read("t.csv", f'question;answer\r\n"{question}";6\r\n'.encode("cp1252")) == [
        (question, "6")
    ]


@given(st.text(st.characters(exclude_categories=["C"]), min_size=1))
def test_utf_8_is_never_taken_for_another_encoding(text):
    Path("a.txt").write_bytes(f"question,answer\nWhat is {text} here?,1".encode())
    assert files.read_text("a.txt") == f"question,answer\nWhat is {text} here?,1"


def test_a_quote_in_a_published_tab_separated_file_is_text():
    assert read("t.tsv", '"Go" has how many letters?\t2\nIs "it 1?\t1\n') == [
        ('"Go" has how many letters?', "2"),
        ('Is "it 1?', "1"),
    ]


def test_a_workbook():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Problems")
    for row in [["Week 2"], [], ["Question", "Answer"], ["Half?", 0.1 + 0.4], ["Nine?", 9]]:
        sheet.append(row)
    book.save("t.xlsx")
    assert [(p.text, p.answer) for p in load_task("t.xlsx").problems] == [
        ("Half?", "0.5"),
        ("Nine?", "9"),
    ]
    book.copy_worksheet(sheet)
    book.save("t.xlsx")
    with pytest.raises(CuelabError, match="several sheets"):
        load_task("t.xlsx")


def test_arrow_files_and_the_class_names_that_datasets_stores():
    import datasets

    polars.DataFrame(ROWS).write_ipc("t.arrow")
    assert [(p.text, p.answer) for p in load_task("t.arrow").problems] == EXPECTED
    rows = {"text": ["Good.", "Bad.", "Fine.", "Dull."], "label": [1, 0, 1, 0]}
    names = datasets.ClassLabel(names=["negative", "positive"])
    dataset = datasets.Dataset.from_dict(rows).cast_column("label", names)
    dataset.save_to_disk("saved")
    dataset.to_parquet("t.parquet")
    for source in ("saved", "saved/data-00000-of-00001.arrow", "t.parquet"):
        task = load_task(source)
        assert (task.kind, task.problems[0].answer) == ("label", "positive")


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.fixed_dictionaries({"a": JSON_VALUES}), min_size=1, max_size=4), st.booleans())
def test_a_streamed_document_gives_what_json_does(monkeypatch, rows, nested):
    monkeypatch.setattr(json_files, "STREAM_ABOVE", 1)
    Path("t.json").write_text(json.dumps({"n": [1], "rows": rows} if nested else rows))
    assert [row.cells for row in stream_rows("t.json")] == rows
