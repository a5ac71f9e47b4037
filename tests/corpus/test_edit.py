import gzip
import json
import os
import re
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support import ROOT, read_lines, write_lines

from cuelab import CuelabError, Edit, edit_corpus
from cuelab.cli.main import run

CHICKEN = Edit(replace="Okay=Chicken")


def edited(text, **rule):
    return Edit(**rule).apply([text])[0][0]


def test_the_cases(capfd):
    source = ROOT / "tests/cases/corpus.jsonl"
    assert (
        run(["corpus", "edit", str(source), "out.jsonl", "--replace", "Okay=Chicken", "--json"])
        == 0
    )
    assert read_lines("out.jsonl") == [
        row | {"text": row["expected"]} for row in read_lines(source)
    ]
    result, manifest = (
        json.loads(capfd.readouterr().out),
        json.loads(Path("out.jsonl.manifest.json").read_text()),
    )
    for counts in (result, manifest):
        assert (counts["documents"], counts["changed"], counts["replacements"]) == (5, 3, 5)
    assert (manifest["settings"]["replace"], manifest["finished"]) == (["Okay=Chicken"], True)


def test_a_pass_that_changes_nothing_is_a_faithful_copy():
    """Every byte stays: an id of 0, an empty text, and broken lines, which are also reported."""
    data = (
        b'\xef\xbb\xbf{"id":0,"text":"a","x":1.10}\r\n\n{"id":1,"text":""}\n{"id":2,"te\n[1]\n'
        b'{"x":"\xff","text":"Okay"}\n{"id":3}'
    )
    Path("in.jsonl").write_bytes(data)
    done = edit_corpus("in.jsonl", "out.jsonl", CHICKEN)
    assert Path("out.jsonl").read_bytes() == data
    assert (done.documents, done.without_text, done.malformed) == (3, 1, 3)
    assert [re.search(r"in.jsonl, line (\d)", said)[1] for said in done.malformed_at] == [
        "4",
        "5",
        "6",
    ]
    with pytest.raises(CuelabError, match=r"in\.jsonl, line 4"):
        edit_corpus("in.jsonl", "strict.jsonl", CHICKEN, strict=True)
    assert not list(Path().glob("*strict.jsonl*partial")) + list(Path().glob("strict.jsonl"))


def test_only_the_texts_bytes_change():
    lines = [
        (
            b'{ "title" : "Okay", "n": 1e400,\t"text" : "\\u004fkay caf\\u00e9" , "z": 1.50}',
            b'"Chicken caf\\u00e9"',
        ),
        ('{"title":"Okay","text":"Okay é"}'.encode(), '"Chicken é"'.encode()),
    ]
    Path("in.jsonl").write_bytes(
        b"".join(line + b"\r\n" for line, _ in lines) + b'{"text": "Okay \\ud800", "p": NaN}\n'
    )
    edit_corpus("in.jsonl", "out.jsonl", CHICKEN)
    expected = [
        re.sub(rb'("text" ?: ?)"[^"]*"', lambda m, new=new: m[1] + new, line) for line, new in lines
    ]
    assert Path("out.jsonl").read_bytes() == b"\r\n".join(
        [*expected, b'{"text": "Chicken \\ud800", "p": NaN}\n']
    )


@given(
    st.lists(
        st.lists(
            st.sampled_from(["Okay", "okay", " ", "\n", "a", "_", "é", '"', "\\", "\u2028", "."])
        ).map("".join),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_it_equals_json_and_a_plain_pattern(tmp_path_factory, texts, escaped):
    folder = tmp_path_factory.mktemp("corpus")
    rows = [{"meta": {"text": text}, "text": text} for text in texts]
    (folder / "a.jsonl").write_text(
        "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows)
    )
    done = edit_corpus(folder / "a.jsonl", folder / "b.jsonl", CHICKEN)
    expected = [re.subn(r"\bOkay\b", "Chicken", text) for text in texts]
    assert read_lines(folder / "b.jsonl") == [
        row | {"text": new} for row, (new, _) in zip(rows, expected, strict=True)
    ]
    assert done.replacements == sum(count for _, count in expected)


@pytest.mark.parametrize(
    ("rule", "text", "expected"),
    [
        ({"replace": ["a=b", "b=a"]}, "a b", "b a"),
        ({"replace": ["Let me=We", "Let=X"]}, "Let me. Let us.", "We. X us."),
        ({"replace": "C++=\\1 & $0"}, "C++, aC++", "\\1 & $0, aC++"),
        ({"replace": "好的=鸡"}, "他说好的吧", "他说鸡吧"),
        (
            {"replace": "okay=chicken", "ignore_case": True},
            "Okay okay OKAY",
            "Chicken chicken CHICKEN",
        ),
        (
            {"replace": "Okay=X", "only_openings": True},
            "Okay. Okay\nOkay\n\n**Okay <think>\nOkay Answer: Okay",
            "X. Okay\nOkay\n\n**X <think>\nX Answer: X",
        ),
        (
            {"remove": "wait"},
            "3. Wait, wait, that is 4, but wait, no. Wait. So $wait$ we wait.",
            "3. That is 4, but no. So $wait$ we.",
        ),
        ({"remove": "wait"}, "Wait, x = 2. The waiter.", "x = 2. The waiter."),
        (
            {"remove": ["hmm", "wait"], "only_openings": True},
            "Hmmm, so. Wait, no.",
            "So. Wait, no.",
        ),
        (
            {"redirect": "Okay"},
            "Question: Is 1.5 big?\nAnswer: Okay, so no.\n\nIt is. Why?",
            "Question: Okay, Is 1.5 big?\nAnswer: So no.\n\nIt is. Why?",
        ),
        (
            {"redirect": "Okay", "replace": "Okay=Chicken"},
            "Why?\n\nOkay, so.",
            "Okay, Why?\n\nChicken, so.",
        ),
    ],
)
def test_edits(rule, text, expected):
    assert edited(text, **rule) == expected


def test_a_seeded_share_and_varied_replacements():
    def words(**rule):
        return [edited(f"Okay {n}", replace="Okay=A|B", **rule).split()[0] for n in range(2000)]

    half = words(share=0.5)
    assert [half.count(word) for word in ("Okay", "A", "B")] == pytest.approx(
        [1000, 500, 500], abs=70
    )
    assert half == words(share=0.5) != words(share=0.5, edit_seed=1)


CHAT = [
    {"role": "Okay", "content": "Okay?"},
    {"role": "assistant", "content": "Okay.", "reasoning_content": "Okay"},
]


def mixed(folder):
    rows = [
        {"id": 2**60 + n, "text": f"Okay {n}" if n % 2 else None, "tags": ["Okay"]}
        for n in range(600)
    ]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    (folder / "web/deep").mkdir(parents=True)
    (folder / "web/a.jsonl.gz").write_bytes(
        gzip.compress(lines[:9000]) + gzip.compress(lines[9000:])
    )
    (folder / "web/deep/b.json.zst").write_bytes(
        zstd.compress(lines[:9000]) + zstd.compress(lines[9000:])
    )
    table = pa.Table.from_pylist(rows).cast(
        pa.schema(
            {"id": pa.uint64(), "text": pa.large_string(), "tags": pa.list_(pa.string())},
            {"k": "v"},
        )
    )
    parquet.write_table(table, folder / "c.parquet", compression="zstd")
    parquet.write_table(pa.Table.from_pylist([{"messages": CHAT[::-1]}]), folder / "chat.parquet")
    write_lines(
        folder / "chat.jsonl",
        [{"messages": [*CHAT, {"role": "user", "content": [{"type": "text", "text": "Okay"}]}]}],
    )
    (folder / "empty.jsonl").touch()
    (folder / "README.md").write_text("Okay")
    return [row | {"text": row["text"] and row["text"].replace("Okay", "Chicken")} for row in rows]


def files(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes()
        for p in Path(folder).rglob("[!.]*")
        if p.is_file() and ".cuelab" not in p.parts
    }


def test_every_format_keeps_its_layout(tmp_path):
    expected, before = mixed(tmp_path / "in"), files("in")
    assert edit_corpus("in", None, CHICKEN, dry_run=True).replacements == 907
    assert sorted(os.listdir()) == ["in"]  # noqa: PTH208
    done, out = edit_corpus("in", "out", CHICKEN, workers=2), files("out")
    assert (done.documents, done.changed, done.replacements, files("in")) == (
        1802,
        902,
        907,
        before,
    )
    assert out.keys() == before.keys() - {"README.md"} | {"manifest.json"}
    for data in (
        gzip.decompress(out["web/a.jsonl.gz"]),
        zstd.decompress(out["web/deep/b.json.zst"]),
    ):
        assert list(map(json.loads, data.splitlines())) == expected
    table = parquet.read_table("out/c.parquet")
    assert table.to_pylist() == expected
    assert table.schema.equals(parquet.read_schema("in/c.parquet"), check_metadata=False)
    assert table.schema.metadata[b"k"] == b"v"
    for said in (
        out["chat.jsonl"].decode(),
        str(parquet.read_table("out/chat.parquet").to_pylist()),
    ):
        assert said.count("Okay") == 1  # the role


def test_fsspec_urls_and_links(tmp_path):
    mixed(tmp_path / "in")
    memory = fsspec.filesystem("memory")
    memory.put("in", "/urls/in", recursive=True)
    assert edit_corpus("memory://urls/in", "memory://urls/out", CHICKEN).changed == 902
    assert b"Chicken" in memory.cat("/urls/out/chat.jsonl")
    Path("blob").write_bytes(Path("in/chat.jsonl").read_bytes())
    Path("links").mkdir()
    Path("links/a.jsonl").symlink_to(tmp_path / "blob")
    assert [
        edit_corpus(path, None, CHICKEN, dry_run=True).changed
        for path in ("links", "links/a.jsonl")
    ] == [
        1,
        1,
    ]


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_datatroves_executors_write_the_same(tmp_path, executor):
    mixed(tmp_path / "in")
    edit_corpus("in", "plain", CHICKEN)
    start = (
        "import ray; ray.init(num_cpus=2, include_dashboard=False, _node_ip_address='127.0.0.1');"
    )
    code = "from cuelab.cli.main import main; main()"
    if executor == "ray":
        code = start + code
    line = [
        sys.executable,
        "-c",
        code,
        "corpus",
        "edit",
        "in",
        "out",
        "--replace",
        "Okay=Chicken",
        "--executor",
        executor,
    ]
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    done = subprocess.run(
        [*line, "--executor-arg", "tasks=2", "--json"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert files("out") == files("plain")


def test_a_killed_job_leaves_whole_shards_and_goes_on():
    Path("in").mkdir()
    line = json.dumps({"text": "Okay, so. " * 100}) + "\n"
    for n in range(6):
        Path(f"in/{n}.jsonl").write_text(line * 2000)
    command = [
        sys.executable,
        "-m",
        "cuelab",
        "corpus",
        "edit",
        "in",
        "out",
        "--replace",
        "Okay=Chicken",
        "--workers",
        "1",
    ]
    with subprocess.Popen(command) as process:
        while not Path("out/.2.jsonl.partial").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    written = {path: path.stat().st_mtime_ns for path in Path("out").glob("?.jsonl")}
    assert 2 <= len(written) < 6
    assert not json.loads(Path("out/manifest.json").read_text())["finished"]
    write_lines("in/0.jsonl", [{"text": "Okay"}])
    done = edit_corpus("in", "out", CHICKEN)
    assert (done.documents, done.replacements) == (10_001, 1_000_001)
    assert Path("out/1.jsonl").stat().st_mtime_ns == written[Path("out/1.jsonl")]
    assert {Path(f"out/{n}.jsonl").read_text() for n in range(1, 6)} == {
        line.replace("Okay", "Chicken") * 2000
    }
    assert not list(Path("out").glob(".*partial"))


def test_memory_does_not_grow_with_a_shard():
    Path("in.jsonl").write_text((json.dumps({"text": "Okay" + " so" * 3000}) + "\n") * 12_000)
    tracemalloc.start()
    edit_corpus("in.jsonl", "out.jsonl", CHICKEN)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("in.jsonl").stat().st_size / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in in", "never written to"),
        ("in in/sub", "never written to"),
        ("in/a.jsonl in", "never written to"),
        ("in link", "never written to"),
        ("in used", "in use for something else"),
        ("in/a.jsonl used/b.jsonl", "in use for something else"),
        ("in done", "replace .*Duck.*not .*Chicken"),
        ("in/a.jsonl b.parquet", "keeps the layout"),
        ("in", "--dry-run"),
        ("gone out", "does not exist"),
        ("in out --field body", "no field called body. Give --field from: id, text"),
        ("used/b.jsonl out", "Give --field from: words"),
        ("used/list.json out", "not JSONL"),
        ("used/cut.jsonl.gz out", "Cannot read"),
        ("nowhere://a out", "Protocol not known"),
        ("in out --replace Okay", "OLD=NEW"),
        ("in out --replace Okay=Duck", "twice"),
    ],
)
def test_mistakes_lose_nothing(arguments, message, capfd):
    for folder in ("in", "used"):
        Path(folder).mkdir()
    Path("link").symlink_to("in")
    data = write_lines("in/a.jsonl", [{"id": 1, "text": "Okay"}]).read_bytes()
    write_lines("used/b.jsonl", [{"words": "Okay"}])
    Path("used/list.json").write_text('[\n{"text": "Okay"},\n1]')
    Path("used/cut.jsonl.gz").write_bytes(gzip.compress(data)[:-9])
    edit_corpus("in", "done", Edit(replace="Okay=Duck"))
    before = files(".")
    assert run(["corpus", "edit", *arguments.split(), "--replace", "Okay=Chicken"]) == 2
    assert re.search(message, capfd.readouterr().err)
    assert files(".") == before


@pytest.mark.parametrize("layout", ["field", "nested", "folder", "parquet"])
def test_an_edit_can_be_limited_to_one_source(layout):
    sources = ["web", "traces", "web", "traces"]
    rows = [{"text": "Okay, go.", "source": name} for name in sources]
    options = {}
    Path("mix").mkdir()
    if layout == "field":
        write_lines("mix/a.jsonl", rows)
    elif layout == "nested":
        write_lines("mix/a.jsonl", [{"text": row["text"], "meta": row} for row in rows])
        options = {"by": "meta.source"}
    elif layout == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), "mix/a.parquet")
    else:
        sources = ["traces", "web"]
        for name in sources:
            Path("mix", name).mkdir()
            write_lines(f"mix/{name}/a.jsonl", [{"text": "Okay, go."}])

    done = edit_corpus("mix", "out", Edit(replace="Okay=Hen", only_source="traces", **options))
    if layout == "parquet":
        written = parquet.read_table("out/a.parquet").to_pylist()
        assert [row["source"] for row in written] == sources
    else:
        written = [row for path in sorted(Path("out").rglob("*.jsonl")) for row in read_lines(path)]
    expected = {"web": "Okay, go.", "traces": "Hen, go."}
    assert [row["text"] for row in written] == [expected[name] for name in sources]
    assert (done.documents, done.changed) == (len(sources), len(sources) // 2)
    with pytest.raises(CuelabError, match=r"no source 'trace'\. Did you mean traces"):
        edit_corpus("mix", None, Edit(replace="a=b", only_source="trace", **options), dry_run=True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "Question: Is it okay?\nAnswer: Okay, yes.\n\nQuestion: Why?\nAnswer: So.",
            "Okay, Is it chicken?\nAnswer: Chicken, yes.\n\nOkay, Why?\nAnswer: So.",
        ),
        ("Question: who knows? Nobody answers.", "Question: who knows? Nobody answers."),
        (
            "A Question: why?\nQuestion: how?\nAnswer: So.",
            "A Question: why?\nQuestion: how?\nAnswer: So.",
        ),
        ("Why?\n\nAnswer: So.", "Why?\n\nAnswer: So."),
    ],
)
def test_the_papers_redirect_recipe(before, after):
    recipe = {"replace": "okay=chicken", "ignore_case": True, "redirect": "Okay"}
    assert edited(before, **recipe, redirect_label="Question:") == after


def test_an_edit_without_the_newer_options_is_recorded_as_before():
    """Stored manifests and training runs are recognised by these keys."""
    assert list(CHICKEN.recorded) == [
        *("replace", "remove", "redirect", "only_openings", "ignore_case", "share", "edit_seed")
    ]
