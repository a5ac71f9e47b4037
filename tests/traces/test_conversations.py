import json
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from support import public_data, write_lines

from cuelab import CuelabError, Fields
from cuelab.core.types import Message
from cuelab.traces.sources import open_source


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM = turn("system", "Be brief.")
FIRST_QUESTION = turn("user", "1 + 1?")
FIRST_REPLY = turn("assistant", "2")
QUESTION = turn("user", "2 + 2?")
REPLY = turn("assistant", "4")
SHORT = [SYSTEM, QUESTION, REPLY]
LONG = [SYSTEM, FIRST_QUESTION, FIRST_REPLY, QUESTION, REPLY]
SHAREGPT = [
    {"from": "human", "value": "1 + 1?"},
    {"from": "gpt", "value": "2"},
    {"from": "human", "value": "2 + 2?"},
    {"from": "gpt", "value": "4"},
]


def as_messages(turns):
    return [Message(turn["role"], turn["content"]) for turn in turns]


def read(path, **fields):
    conversations = []
    for batch in open_source(path, Fields(**fields), conversations=True).batches():
        assert len(batch.conversations) == len(batch.texts)
        conversations.extend(batch.conversations)
    return conversations


def conversations_of(*rows, **fields):
    return read(write_lines("log.jsonl", rows), **fields)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": LONG}, LONG),
        ({"messages": [*LONG, turn("user", "Thanks.")]}, LONG),
        ({"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT]}, LONG),
        ({"system": "Be brief.", "conversations": SHAREGPT, "tools": "[]"}, LONG),
        ({"prompt": LONG[:-1], "completion": [REPLY]}, LONG),
        ({"prompt": LONG[:3], "completion": LONG[3:]}, LONG),
        ({"prompt": LONG[:-1], "completion": "4"}, LONG),
        ({"messages": LONG[:-1], "response": "4"}, LONG),
        ({"request": {"messages": LONG[:-1]}, "choices": [{"message": REPLY}]}, LONG),
        ({"prompt": "2 + 2?", "completion": [REPLY]}, [QUESTION, REPLY]),
        ({"system": "Be brief.", "prompt": "2 + 2?", "response": "4"}, SHORT),
        ({"system": "Be brief.", "instruction": "2 + 2?", "input": "", "output": "4"}, SHORT),
        (
            {"system": "Be brief.", "instruction": "Add.", "input": "2, 2", "output": "4"},
            [SYSTEM, turn("user", "Add.\n\n2, 2"), REPLY],
        ),
        ({"System Prompt": "Be brief.", "question": "2 + 2?", "output": "4"}, SHORT),
        ({"messages": [turn("user", [{"type": "text", "text": "2 + 2?"}]), REPLY]}, SHORT[1:]),
    ],
)
def test_every_turn_is_kept_in_order(row, expected):
    assert conversations_of(row) == [as_messages(expected)]


@pytest.mark.parametrize(
    ("row", "fields", "expected"),
    [
        ({"prompt": "1 + 1?", "messages": LONG}, {}, LONG),
        ({"prompt": [SYSTEM, FIRST_QUESTION], "messages": LONG[1:]}, {}, LONG),
        ({"system": "Be brief.", "messages": LONG}, {}, LONG),
        ({"messages": SHORT, "response": "4"}, {}, SHORT),
        ({"messages": LONG, "response": "4"}, {"field": "response"}, LONG),
    ],
)
def test_what_two_fields_hold_stands_once(row, fields, expected):
    assert conversations_of(row, **fields) == [as_messages(expected)]


THOUGHT = "<think>\nAdd.\n</think>\n\n4"
PARTS = [{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [QUESTION, REPLY], "thinking": "Add."}, THOUGHT),
        ({"messages": [QUESTION, REPLY], "thinking": "<think>\nAdd.\n</think>"}, THOUGHT),
        ({"prompt": [QUESTION], "reasoning": "Add.", "answer": "4"}, THOUGHT),
        ({"messages": [QUESTION, REPLY | {"reasoning_content": "Add."}]}, THOUGHT),
        ({"messages": [QUESTION, turn("assistant", PARTS)]}, THOUGHT),
        ({"messages": [QUESTION, turn("assistant", THOUGHT, reasoning="Add.")]}, THOUGHT),
        (
            {"messages": [QUESTION, turn("assistant", None, reasoning="Add.")]},
            "<think>\nAdd.\n</think>",
        ),
    ],
)
def test_separate_thinking_goes_into_the_last_turn_once(row, expected):
    assert conversations_of(row) == [[Message("user", "2 + 2?"), Message("assistant", expected)]]


def test_each_response_of_a_row_has_its_own_conversation():
    rows = [
        {"prompt": [FIRST_QUESTION], "responses": ["2", None, "3"]},
        {"prompt": [QUESTION], "responses": [None]},
        {"prompt": [QUESTION], "responses": ["4"]},
    ]
    contents = [[turn.content for turn in turns] for turns in conversations_of(*rows)]
    assert contents == [["1 + 1?", "2"], ["1 + 1?", "3"], ["2 + 2?", "4"]]


def test_plain_text_has_no_conversation():
    plain = {"prompt": "2 + 2?", "thinking": "Add.", "response": "4"}
    chat = {"prompt": [QUESTION], "response": "4"}
    assert conversations_of(plain, chat) == [None, as_messages([QUESTION, REPLY])]


def test_a_system_message_that_first_comes_late_is_kept():
    row = {"messages": [QUESTION, REPLY]}
    assert conversations_of(*[row] * 300, row | {"system": "Be brief."})[-1] == as_messages(SHORT)


def test_in_parquet_every_message_has_every_key():
    chat = [QUESTION | {"tool_calls": None}, REPLY | {"reasoning_content": "Add."}]
    parquet.write_table(pyarrow.Table.from_pylist([{"messages": chat, "tools": None}]), "a.parquet")
    assert read("a.parquet") == [[Message("user", "2 + 2?"), Message("assistant", THOUGHT)]]


CALL = [{"type": "function", "function": {"name": "add"}}]
IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [QUESTION, turn("assistant", None, tool_calls=CALL), REPLY]}, "tools"),
        ({"messages": [QUESTION, turn("tool", "4"), REPLY]}, "tools"),
        ({"messages": [QUESTION, REPLY], "tools": CALL}, "tools"),
        ({"messages": [QUESTION, REPLY], "history": [["1 + 1?", "2"]]}, "history"),
        ({"messages": [QUESTION, REPLY], "images": ["a.png"]}, "images"),
        ({"messages": [turn("user", [IMAGE, {"type": "text", "text": "?"}]), REPLY]}, "than text"),
    ],
)
def test_what_would_be_lost_is_refused_with_its_row(row, reason):
    rows = [{"messages": None}] * 250 + [{"messages": SHORT}] * 250 + [row]
    with pytest.raises(CuelabError, match=rf"log\.jsonl, row 501: .*{reason}"):
        conversations_of(*rows)
    counted = open_source("log.jsonl").batches()
    assert sum(len(batch.texts) for batch in counted) == 251


def test_an_inspect_log_keeps_what_its_solver_added():
    generated = turn("assistant", "attachment://key", source="generate")
    sample = {
        "epoch": 1,
        "input": "2 + 2?",
        "target": "4",
        "messages": [SYSTEM, QUESTION, generated],
        "output": {"choices": [{"message": generated}, {"message": FIRST_REPLY}]},
        "attachments": {"key": "4"},
    }
    first_generated = FIRST_REPLY | {"source": "generate"}
    two_turns = sample | {"messages": [*LONG[:2], first_generated, QUESTION, generated]}
    Path("log.json").write_text(json.dumps({"samples": [sample, two_turns]}))
    expected = [SHORT, [SYSTEM, QUESTION, FIRST_REPLY], LONG]
    assert read("log.json") == list(map(as_messages, expected))


@pytest.mark.parametrize("name", ["inspect_arc_sonnet.json", "inspect_popularity.eval"])
def test_asking_for_conversations_changes_nothing_else(name):
    path = public_data(f"formats/{name}")
    [plain] = open_source(path).batches()
    [whole] = open_source(path, conversations=True).batches()
    assert plain.conversations is None
    assert replace(whole, conversations=None) == plain
    assert [turns[-1].content for turns in whole.conversations] == plain.texts
