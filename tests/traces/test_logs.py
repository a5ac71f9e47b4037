import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import polars
import pytest
from backports.zstd import zipfile
from hypothesis import given
from hypothesis import strategies as st
from support import public_data, write_lines

import cuelab
from cuelab import CuelabError
from cuelab.io import json_files
from cuelab.io.records import stream_rows
from cuelab.text.thinking import FORMATS


def read(path, **options):
    return cuelab.count_markers(path, "wait", **options).sources[0]


def waits(rows, **options):
    source = read(write_lines("log.jsonl", rows), **options)
    return source.texts, source.markers["wait"].count


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize(
    ("name", "texts", "problems", "published", "accuracy"),
    [
        ("traces/countdown_claude_3.5_sonnet.json", 150, 50, 1, 0.26),
        ("traces/countdown_llama_4_maverick.json", 150, 50, 3, ...),
        ("traces/qwen_math_cot_100x8.jsonl", 800, 100, 0, 728 / 800),
        ("traces/tokeneconomy_minimax_m1.json", 69, 14, 1882, None),
        ("traces/tokeneconomy_qwen3_235b_thinking.json", 68, 14, 2146, None),
        ("traces/tokeneconomy_r1_distill_qwen_7b.json", 95, 19, 2758, None),
        ("traces/zeroeval_math_l5_qwen2.5_7b_instruct.json", 150, 150, 0, None),
        ("formats/inspect_arc_sonnet.json", 5, 5, 0, 1),
        ("formats/inspect_popularity.eval", 10, 10, 0, None),
        ("formats/lighteval_details_squad_v2.parquet", 2, 2, 0, 0),
        ("formats/lm_eval_samples.jsonl", 10, 10, 0, 0),
        ("formats/thinking_answer_ollama.json", 5, 5, 0, None),
        ("formats/verifiers_math_python_results.jsonl", 15, 5, 0, ...),
    ],
)
def test_public_traces_and_logs(name, texts, problems, published, accuracy):
    """The published counts are of the bare word, in maths too."""
    source = read(public_data(name))
    use = source.markers["wait"]
    assert (source.texts, source.problems, use.count + use.in_maths) == (texts, problems, published)
    assert accuracy is ... or source.accuracy == accuracy


@pytest.mark.parametrize(
    "message",
    [
        {"content": None, "reasoning_content": "Wait, 3"},
        {"content": None, "reasoning": "Wait, 3"},
        {"content": "3", "reasoning": "Wait, 3", "reasoning_content": "Wait, 3"},
        {"content": "<think>Wait, 3</think>3"},
        {"content": "<think>\nWait, 3\n</think>3", "reasoning_content": "Wait, 3"},
    ],
)
def test_reasoning_counts_once_wherever_it_is(message):
    """Servers put reasoning under either of two keys, under both, or inline in the content."""
    said = message | {"role": "assistant"}
    asked = turn("user", "wait")
    for row in (message, said, {"messages": [asked, said]}, {"choices": [{"message": said}]}):
        use = read(write_lines("log.jsonl", [row])).markers["wait"]
        assert (use.count, use.initial, use.canonical) == (1, 1, 1), row


PARTS = [
    {"type": "reasoning", "reasoning": "Wait."},
    {"type": "reasoning", "reasoning": "wait wait", "redacted": True},
    {"type": "thinking", "thinking": "Wait!"},
    {"type": "text", "text": "Done"},
]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"prompt": "wait", "thinking": "Wait.", "answer": "wait"}], (1, 2)),
        ([{"thinking": "Wait.", "response": "4", "answer": "wait"}], (1, 1)),
        ([{"thinking": ["Wait.", None, None], "output": ["wait", "a", None]}], (2, 2)),
        ([{"response": None}] * 450 + [{"response": "wait"}], (1, 1)),
        ([{"Response": [["wait", None], ["wait wait"]]}, {"Response": "wait"}], (3, 4)),
        ([{"response": "wait", "completion": "wait"}], (1, 1)),
        ([{"input": "wait", "output": "Wait", "gts": "wait", "score": 1.0, "step": 1}], (1, 1)),
        ([{"messages": [turn("system", "wait"), turn("assistant", PARTS)]}], (1, 2)),
        (
            [
                {
                    "prompt": [turn("assistant", "wait")],
                    "completion": [
                        turn("assistant", "Wait"),
                        turn("tool", "wait"),
                        turn("assistant", "wait"),
                    ],
                }
            ],
            (1, 2),
        ),
        (
            [
                {
                    "messages": [turn("user", "a"), turn("assistant", "wait"), turn("user", "b")],
                    "response": "Wait",
                }
            ],
            (1, 1),
        ),
        (
            [
                {
                    "conversations": [
                        {"from": "human", "value": "wait"},
                        {"from": "gpt", "value": "Wait"},
                    ]
                }
            ],
            (1, 1),
        ),
        ([{"doc": {"response": "wait"}, "outputs": [{"text": "Wait"}, {"text": "so"}]}], (2, 1)),
        ([{"response": "Wait \ud800", "score": float("nan")}], (1, 1)),
    ],
)
def test_only_the_models_text_counts(rows, expected):
    assert waits(rows) == expected


def test_worked_examples_in_a_chat_are_the_prompt():
    def chat(first):
        return {
            "messages": [
                turn("user", "a"),
                turn("assistant", first),
                turn("user", first),
                turn("assistant", "Wait"),
            ]
        }

    assert waits([chat("wait 1"), chat("wait 2")]) == (2, 4)
    assert waits([chat("wait 1"), chat("wait 1")]) == (2, 2)


def test_lm_eval_logs_each_response_once_for_each_filter():
    row = {
        "doc_id": 0,
        "doc": {"text": "wait"},
        "resps": [["Wait", "wait"]],
        "filtered_resps": ["wait"],
    }
    assert waits([row | {"filter": name} for name in ("strict", "flexible")]) == (2, 2)
    with pytest.raises(CuelabError, match="log-likelihoods"):
        waits([row | {"arguments": {"gen_args_0": {"arg_0": "Q", "arg_1": " A"}}}])


def test_inspect_logs():
    made = turn("assistant", "attachment://k", source="generate")
    sample = {
        "id": 1,
        "epoch": 1,
        "input": "wait",
        "target": "wait",
        "messages": [turn("assistant", "wait", source="input"), made],
        "output": {
            "choices": [{"message": made}],
            "completion": "Wait",
            "usage": {"output_tokens": 7},
        },
        "scores": {"match": {"value": "C", "explanation": "wait"}},
        "attachments": {"k": "Wait"},
    }
    agent = sample | {"id": 2, "messages": [made, turn("tool", "wait"), made]}
    Path("log.json").write_text(
        json.dumps({"eval": {}, "samples": [sample], "reductions": [{"scorer": "x"}]})
    )
    source = read("log.json")
    assert (source.texts, source.tokens, source.accuracy, source.markers["wait"].count) == (
        1,
        7,
        1,
        1,
    )
    with zipfile.ZipFile("log.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        for row in (sample, agent):
            archive.writestr(f"samples/{row['id']}_epoch_1.json", json.dumps(row))
    source = read("log.eval")
    assert (source.texts, source.tokens, source.markers["wait"].count) == (2, None, 3)


@pytest.mark.parametrize(
    ("row", "options", "tokens"),
    [
        ({"response": "a", "usage": {"prompt_tokens": 9, "completion_tokens": 4}}, {}, 4),
        ({"response": "a", "token_ids": [7, 7, 7]}, {}, 3),
        ({"response": ["a", "b"], "tokens": [5, 6]}, {}, 11),
        ({"response": ["a", "b"], "completion_ids": [[1], [1, 2]]}, {}, 3),
        ({"response": ["a", "b"], "tokens": 5}, {}, None),
        ({"response": "a", "completion_tokens": 90, "reasoning_tokens": 80}, {}, None),
        ({"response": "a", "thinking": "b", "tokens": 9}, {"field": "thinking"}, None),
        ({"response": "a", "n": "1,250"}, {"tokens_field": "n"}, 1250),
        ({"response": "a", "tokens": 0}, {}, None),
    ],
)
def test_a_stored_count_is_used_only_if_it_is_of_the_text(row, options, tokens):
    assert read(write_lines("log.jsonl", [row]), **options).tokens == tokens


def test_a_reward_on_another_scale_is_no_accuracy():
    rows = [{"response": "a", "reward": reward} for reward in (1, 0.05, 3.5)]
    assert read(write_lines("a.jsonl", rows[:2])).accuracy == 0.5
    assert read(write_lines("a.jsonl", rows)).accuracy is None


def test_every_container_gives_the_same():
    rows = [
        {"step": n // 2, "prompt": f"p{n}", "completion": 'Wait, "a";\n\u2028b ' * n, "tokens": 9}
        for n in range(1, 5)
    ]
    lines = write_lines("a.jsonl", rows).read_bytes()
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines))
    Path("a.json").write_text(json.dumps({"name": "x", "results": rows}, indent=1))
    Path("table.json").write_text(
        json.dumps({"columns": [*rows[0]], "data": [[*r.values()] for r in rows]})
    )
    with Path("a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(
            [["My log"], [], rows[0], *(r.values() for r in rows)]
        )
    Path("trl/completions").mkdir(parents=True)
    for n, row in enumerate(rows):
        polars.DataFrame([row]).write_parquet(f"trl/completions/completions_{n}.parquet")
    expected = read("a.jsonl", by="step").groups
    assert [group.markers["wait"].count for group in expected] == [1, 5, 4]
    for path in ("a.jsonl.gz", "a.json", "table.json", "a.csv", "trl", "trl/*/*.parquet"):
        assert read(path, by="step").groups == expected, path


def test_plain_text():
    Path("a.txt").write_text("Wait, one.\n\nTwo, wait.")
    assert (read("a.txt").texts, read("a.txt").markers["wait"].count) == (1, 2)


def test_a_named_field():
    rows = [{"a": {"said": [{"words": "wait"}, {"words": None}]}, "response": "wait wait"}]
    for name in ("words", "a.said.words", "A.said[].words"):
        assert waits(rows, field=name) == (1, 1)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"response": "a", "output": "b"}], {}, "several fields.*--field from: response, output"),
        ([{"prompt": "a", "x": "b", "n": 1}], {}, "--field from: prompt, x\\."),
        ([{"response": "a"}], {"field": "reply"}, "no field called 'reply'.*response"),
        ([{"response": "a", "n": 1}], {"field": "n"}, "holds no text"),
        ([{"response": "a"}], {"by": "step"}, "no field called 'step'"),
        ([{"thinking": ["a", "b"], "output": ["c"] * 3}], {}, "do not pair up"),
        ([{"response": "a"}], {"tokenizer": "."}, "tokenizer"),
        ([], {}, "is empty"),
    ],
)
def test_an_unclear_log_gets_a_message(rows, options, message):
    with pytest.raises(CuelabError, match=message):
        waits(rows, **options)


VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\{]\n é', max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(
    st.lists(
        st.dictionaries(st.text("xy", max_size=2), VALUES, max_size=3), min_size=1, max_size=4
    ),
    st.integers(1, 40),
    st.sampled_from([None, 1]),
)
def test_a_document_read_through_any_window_is_what_json_reads(monkeypatch, rows, window, indent):
    monkeypatch.setattr(json_files, "STREAM_ABOVE", window)
    for document in (rows, {"n": 12345.678, "rows": rows, "after": [1]}):
        Path("t.json").write_text(json.dumps(document, indent=indent))
        assert [row.cells for row in stream_rows(Path("t.json"))] == rows


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ('{"a": ', "not valid JSON after 1 records"),
        ('{"a": ' + "[" * 5000 + "]" * 5000 + "}]}", "nests too deeply"),
    ],
    ids=["cut short", "too deep"],
)
def test_a_broken_streamed_document_gets_a_message(monkeypatch, ending, message):
    monkeypatch.setattr(json_files, "STREAM_ABOVE", 1)
    Path("t.json").write_text('{\n"rows": [{"a": 1}, ' + ending)
    with pytest.raises(CuelabError, match=message):
        list(stream_rows("t.json"))


@pytest.mark.parametrize("name", ["big.jsonl", "big.json"])
def test_memory_does_not_grow_with_the_text(name):
    line = json.dumps({"response": "Wait. " + "so on " * 5000, "tokens": 9})
    Path(name).write_text(
        "\n".join([line] * 4000) if name[-1] == "l" else f"[{','.join([line] * 4000)}]"
    )
    read(write_lines("warm.jsonl", [{"response": "a " * 10**6}]))
    tracemalloc.start()
    assert read(name).markers["wait"].count == 4000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path(name).stat().st_size * 0.9


@pytest.mark.parametrize(
    ("name", "responses", "count"),
    [
        ("ends_with_user.jsonl", 2, 2),
        ("harmony_without_tags.jsonl", 1, 2),
        ("tab_separated.txt", 2, 0),
    ],
)
def test_the_cases(name, responses, count):
    source = read(Path(__file__).parents[1] / "cases" / "logs" / name)
    assert (source.texts, source.markers["wait"].count) == (responses, count)


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.opens)
def test_a_marker_opens_its_sentence_in_every_thinking_format(form):
    rows = [{"response": f"{form.opens}Wait, add them{form.closes}Wait, it is 4."}]
    found = read(write_lines("log.jsonl", rows)).markers["wait"]
    assert (found.count, found.initial) == (2, 1)
