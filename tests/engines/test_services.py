"""Services that take only text, as mocks. `test_real_services.py` has the real ones."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import mock_services as mocks
from support import stored
from support.mock_server import Rejected
from support.mock_services import tokens_of
from support.scripted import sums

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.engines.judges import open_judge
from cuelab.engines.load import EngineSettings
from cuelab.engines.protocol import NoProbabilities
from cuelab.engines.server import watch
from cuelab.text.pieces import TextTokenizer, piece_id, split_evenly

TASK = sums(6)
SERVICES = {
    "Ollama": mocks.Ollama,
    "older Ollama": partial(mocks.Ollama, renders=False),
    "LM Studio": mocks.LmStudio,
    "Together": mocks.Together,
    "Fireworks": mocks.Fireworks,
    "DeepSeek": mocks.DeepSeek,
    "openai-compatible": mocks.Gateway,
}


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    def find_model(name, *_):
        raise CuelabError(f"Cannot find the model {name}, as a folder or on the Hub.")

    monkeypatch.setattr("cuelab.engines.server.connect.find_model", find_model)


@pytest.fixture
def start():
    with ExitStack() as servers:
        yield lambda kind, **options: servers.enter_context(closing(kind(**options)))


def connect(service, **options):
    engine = cuelab.load_engine(service.name, engine=service.url, **options)
    engine.prepare()
    service.log.clear()
    service.generated = 0
    return engine


def sample(engine, prompt, max_tokens, stop=(), resumed=()):
    request = Request(engine.tokenizer.encode(prompt), 0, max_tokens, resumed)
    [done] = engine.sample([request], Sampling(stop=stop))
    return done


def spending(caplog):
    found = re.findall(r"generate at most ([\d,]+) tokens: ([\d,]+) rollouts", caplog.text)
    return [tuple(int(number.replace(",", "")) for number in pair) for pair in found]


@given(st.text(" \n\0aZ7é漢🍕.<"), st.integers(1, 40))
def test_any_text_survives_as_any_number_of_ids(text, count):
    tokenizer = TextTokenizer(render=None)
    ids = list(map(piece_id, split_evenly(text, count)))
    assert len(ids) == count
    assert tokenizer.decode(ids) == tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("template", ["chat", "qa"])
@pytest.mark.parametrize("kind", SERVICES)
def test_the_cue_reaches_the_model_and_counts_are_the_service_s(start, kind, template):
    service = start(SERVICES[kind])
    engine = connect(service)
    result = cuelab.evaluate(engine, TASK, "Carefully", template=template, out="run")
    plain, cued = result.conditions
    assert kind.removeprefix("older ") in engine.info.engine
    assert plain.accuracy < 0.5 < 0.8 < cued.accuracy
    rows = stored("run")
    assert all(re.fullmatch(r"\w*, naïvely. Answer: \d+", row["text"]) for row in rows)
    assert all(row["tokens"] == len(tokens_of(row["text"])) + 1 for row in rows)
    assert result.generated_tokens == service.generated
    assert any("got text" in note for note in result.notes)


@pytest.mark.parametrize("kind", SERVICES)
def test_every_stop_string_applies_however_few_the_service_takes(start, kind):
    service = start(SERVICES[kind])
    engine = connect(service)
    stops = ("\nA", "\nB", "\nC", "\nD", "\nE", "two three")
    for text, stop in [("one two three four", "two three"), ("one \nB two three", "\nB")]:
        service.script = lambda prompt, rng, text=text: text + " and on" * 20
        done = sample(engine, "Go", 30, stops)
        assert done.finish == "stop"
        written = engine.tokenizer.decode([token for token in done.token_ids if token])
        assert written.removesuffix(stop) == "one "


@pytest.mark.parametrize("kind", ["Ollama", "LM Studio"])
def test_a_paused_rollout_goes_on_from_its_text(start, kind):
    service = start(SERVICES[kind])
    engine = connect(service)
    whole = "Go one two three four five six"
    service.script = lambda prompt, rng: whole.removeprefix(prompt)
    first = sample(engine, "Go", 3)
    assert (engine.tokenizer.decode(first.token_ids), first.finish) == (" one two three", "length")
    rest = sample(engine, "Go", 20, resumed=first.token_ids)
    assert (engine.tokenizer.decode(rest.token_ids[:-1]), rest.finish) == (whole[2:], "stop")
    assert len(rest.token_ids) == 7


@pytest.mark.parametrize("loops", ["breaks off", "fails"])
def test_a_loop_that_ollama_aborts_still_runs_to_its_limit(start, loops):
    service = start(mocks.Ollama, loops=loops)
    engine = connect(service)
    service.script = lambda prompt, rng: " no" * 200
    done = sample(engine, "Go", 100)
    assert (engine.tokenizer.decode(done.token_ids), done.finish) == (" no" * 100, "length")


@pytest.mark.parametrize(
    ("prefill", "reason"),
    [
        ("closes", "ignores a prefill"),
        ("drops", "ignores a prefill"),
        ("refuses", "takes no prefill"),
        ("strips", "words would run together"),
    ],
)
def test_a_service_that_mishandles_a_prefill_is_refused_before_any_rollout(start, prefill, reason):
    service = start(mocks.Together, prefill=prefill)
    engine = connect(service)
    with pytest.raises(CuelabError, match=reason):
        cuelab.find_cue(engine, sums(40))
    assert not service.generated
    assert cuelab.evaluate(engine, TASK, template="qa").generated_tokens
    with pytest.raises(CuelabError, match=reason):
        connect(start(mocks.MockService, prefill=prefill, has_completions=False))


@pytest.mark.parametrize("prefill", ["continues", "echoes", "trims"])
def test_an_echo_is_taken_off_and_trimming_is_told(start, prefill):
    engine = connect(start(mocks.MockService, prefill=prefill, has_completions=False))
    result = cuelab.evaluate(engine, TASK, "Carefully", out="run")
    assert all(row["text"].startswith(", ") for row in stored("run") if row["cue"])
    assert any("trims the white space" in note for note in result.notes) == (prefill == "trims")
    with pytest.raises(CuelabError, match="Only --template chat"):
        cuelab.evaluate(engine, TASK, template="qa")


def test_a_template_around_plain_prompts_is_noticed(start):
    service = start(mocks.MockService)

    def wrap(path, body):
        if path == "/v1/completions":
            return body | {"prompt": f"<user>{body['prompt']}</><a>"}
        return body

    service.edit = wrap
    with pytest.raises(CuelabError, match="a template of its own"):
        cuelab.evaluate(connect(service), TASK, template="qa")


def test_thinking_in_a_field_of_its_own_is_kept_and_never_comes_after_a_cue(start):
    service = start(mocks.Together)
    engine = connect(service)

    def think(path, reply):
        if path.endswith("chat/completions"):
            reply["choices"][0]["message"]["reasoning"] = "Wait."
        return reply

    service.reply = think
    cuelab.evaluate(engine, TASK, out="run")
    assert all(row["text"].startswith("<think>Wait.</think>") for row in stored("run"))
    with pytest.raises(CuelabError, match="did not open the response"):
        cuelab.evaluate(engine, TASK, "Carefully")


def test_the_server_s_template_is_asked_for_once_and_problems_stay_text(start):
    service = start(mocks.Ollama)
    render = connect(service).tokenizer.render_chat
    for text in ["One", "Two {x} \\1", "CUELABSLOT", "Four"]:
        messages = [{"role": "system", "content": "S"}, {"role": "user", "content": text}]
        assert render(messages) == service.render(messages)
    assert len(service.bodies("/api/chat")) == 2

    service.render = lambda messages: messages[-1]["content"].lower()
    for text in ["One", "Two"]:
        assert render([{"role": "user", "content": text}]) == text.lower()


@pytest.mark.parametrize(
    ("thinking", "ending"), [(None, "<a><think>\nHm"), ("off", "<a><think></think>Hm")]
)
def test_a_cue_goes_inside_the_thinking_of_a_model_on_ollama(start, thinking, ending):
    service = start(mocks.Ollama)
    service.thinks = True
    shown = cuelab.show(service.name, TASK, "Hm", engine=service.url, thinking=thinking)
    assert shown.prompts[1].prompt.endswith(ending)
    assert not any("changes nothing" in note for note in shown.notes)


@pytest.mark.parametrize("kind", ["Ollama", "DeepSeek"])
def test_a_search_finds_an_opening_that_only_sampling_shows(start, kind, caplog, monkeypatch):
    monkeypatch.setenv("CUELAB_API_KEY", "sesame")
    service = start(SERVICES[kind])
    options = {"engine": service.url, "out": "found", "confirm_size": 40}
    found = cuelab.find_cue(service.name, sums(100), **options)
    assert (found.verdict, found.cue.partition(",")[0]) == ("helps", "Carefully")
    [(tokens, rollouts)] = spending(caplog)
    assert len(stored("found")) <= rollouts
    assert tokens == rollouts * found.max_tokens

    again = cuelab.find_cue(service.name, sums(100), **options)
    assert (again.generated_tokens, again.interval) == (0, found.interval)
    result = cuelab.evaluate(service.name, sums(8, 500), cue_from="found", engine=service.url)
    assert result.conditions[1].accuracy > 0.8
    cuelab.write_report("found")
    lines = Path("found/rollouts.jsonl").read_text().splitlines()
    numbers = []
    for line in lines:
        json.loads(line, parse_int=lambda digits: numbers.append(int(digits)))
    assert max(numbers) < 2**53  # so that any reader of JSON can take the file


def test_the_most_tokens_are_announced_before_any_is_spent(start, caplog):
    service = start(mocks.Fireworks)
    engine = connect(service)
    announced = []
    service.edit = lambda path, body: announced.append(bool(spending(caplog))) or body
    service.script = lambda prompt, rng: " on" * 99
    cuelab.evaluate(engine, TASK, "Carefully", rollouts=2, max_tokens=10, out="run")
    assert all(announced)
    assert spending(caplog) == [(service.generated, 24)]
    cuelab.evaluate(engine, TASK, "Carefully", rollouts=3, max_tokens=10, out="run")
    assert spending(caplog)[1] == (120, 12)

    judge = open_judge(engine, 7, EngineSettings())
    assert len(list(judge.replies([(1, "Is it?"), (2, "Is it not?")]))) == 2
    assert "at most 14 tokens, for 2 prompts" in caplog.text

    caplog.clear()
    cuelab.evaluate(connect(start(mocks.Ollama)), TASK)
    assert not spending(caplog)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ban": "wait"}, "cannot mask tokens"),
        ({"think_budget": 5}, "takes only text"),
        ({"think_longer": 1}, "takes only text"),
        ({"join": "ids"}, "takes only text"),
        ({"ignore_eos": True}, "past an end token"),
        ({"conditions": cuelab.Condition(chat_settings={"tone": "dry"})}, "chat setting tone"),
    ],
)
def test_what_text_cannot_do_exactly_is_refused(start, options, message):
    service = start(mocks.Fireworks)
    engine = connect(service)
    with pytest.raises(CuelabError, match=message):
        cuelab.evaluate(engine, TASK, **options)
    assert not service.generated
    with pytest.raises(NoProbabilities):
        engine.next_tokens([engine.tokenizer.encode("a")], 4)


def test_a_reply_without_a_count_or_cut_by_the_service_is_never_scored(start):
    service = start(mocks.Together)
    engine = connect(service)
    service.edit = lambda path, body: body and body | {"max_tokens": 3}
    with pytest.raises(CuelabError, match="cut a response at 3 tokens"):
        cuelab.evaluate(engine, TASK)
    service.reply = lambda path, reply: reply | {"usage": None} if "usage" in reply else reply
    with pytest.raises(CuelabError, match="does not count its tokens"):
        cuelab.evaluate(engine, TASK, template="qa")


def test_a_model_is_found_by_its_name_there_or_on_the_hub(start):
    service = start(mocks.Ollama)
    for name in ("toy:instruct", "Org/Toy-Instruct"):
        assert cuelab.load_engine(name, engine=service.url).info.model == "toy:instruct"
    for name in ("toy", "toy:base"):
        with pytest.raises(CuelabError, match=f"serves 'toy:instruct', not {name}"):
            cuelab.load_engine(name, engine=service.url)


def test_a_wrong_key_is_named_as_the_cause(start, monkeypatch):
    monkeypatch.setenv("CUELAB_API_KEY", "sesame")
    service = start(mocks.Together)

    def refuse(path, body):
        raise Rejected(401, "invalid key")

    service.edit = refuse
    with pytest.raises(CuelabError, match="Check the key in CUELAB_API_KEY"):
        connect(service)


def test_a_model_that_is_pulled_again_is_not_mixed_in(start, monkeypatch):
    service = start(mocks.Ollama)
    engine = connect(service)
    cuelab.evaluate(engine, TASK, out="run")
    service.digest = "2"
    with pytest.raises(CuelabError, match="revision"):
        cuelab.evaluate(connect(service), TASK, out="run")
    monkeypatch.setattr(watch, "_SILENCE", 0)
    with pytest.raises(CuelabError, match="came back with another model"):
        cuelab.evaluate(engine, TASK, out="run", rollouts=5)


def test_the_command_line_needs_neither_torch_nor_the_hub(start):
    service = start(mocks.Ollama)
    Path("sums.csv").write_text("question,answer\nWhat is 1 + 100?,101\nWhat is 2 + 100?,102\n")
    command = [sys.executable, "-X", "importtime", "-m", "cuelab", "eval", service.name]
    options = ["--task", "sums.csv", "--engine", service.url, "--cue", "Carefully", "--json"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["generated_tokens"]
    assert not re.search(r"\| +(torch|transformers|huggingface_hub)$", done.stderr, re.MULTILINE)
