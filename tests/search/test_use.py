"""The winner in other commands and in other tools."""

import json
import runpy
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from pyarrow import parquet
from support import SMOL, write_lines
from support.scripted import CHAT, PromptedEngine, sums, truth_of

import cuelab
from cuelab import Condition, Run


def briefly(prompt, rng):
    return f"\nAnswer: {truth_of(prompt) if 'Be brief.' in prompt else rng.randrange(99)}"


def search_one(engine, task, winner, **options):
    """A search with one candidate, which therefore wins."""
    small = {"nominees": 0, "known": False, "budget": 16, "confirm_size": 4}
    return cuelab.find_cue(engine, task, conditions=winner, out="run", **small | options)


def test_eval_train_and_export_take_the_winners_file(tiny_folder):
    rows = [{"question": p.text, "answer": p.answer} for p in sums(40).problems]
    task = str(write_lines("sums.jsonl", rows))
    winner = Condition(instruction="Be brief.", template="qa", cue=" Okay")
    found = search_one(PromptedEngine(briefly), task, winner, template="rlzero")
    options = {"conditions": found.condition_file, "max_tokens": 16}

    scored = cuelab.evaluate(PromptedEngine(briefly), task, rollouts=1, out="scored", **options)
    assert scored.conditions[-1].accuracy == 1
    chose = {p.id for p in sums(40).problems if p.fingerprint in Run("run").manifest.selected_on}
    assert not chose & {rollout.problem for rollout in Run("scored").rollouts()}

    cuelab.train(
        tiny_folder,
        task,
        steps=1,
        problems=2,
        test_problems=2,
        rollouts=2,
        out="trained",
        **options,
    )
    conditions = Run("trained").manifest.conditions
    trained = {conditions[rollout.condition] for rollout in Run("trained").rollouts()}
    assert ("Be brief.", " Okay") in {(c.instruction, c.cue) for c in trained}

    cuelab.export(tiny_folder, task, out="exported", conditions=found.condition_file)
    prompt = parquet.read_table("exported/train.parquet")["prompt"][0].as_py()
    assert "Be brief." in prompt
    assert prompt.endswith("Answer: Okay")


def test_transformers_and_the_harness_give_cuelabs_greedy_tokens():
    """Typed as text, the prompt's last sign and the cue's first would be one token."""
    winner = Condition(cue=".\n\nAnswer:", instruction="Be brief.")
    options = {"temperature": 0, "max_tokens": 12, "dtype": "float32", "answers": "lenient"}
    found = search_one(SMOL, sums(12), winner, template="rlzero", confirm_size=2, **options)
    run = Run("run")
    texts = {row["id"]: row["text"] for row in run.table("problems")}
    confirmed = found.confirmation[1].condition
    rollouts = {r.problem: r for r in run.rollouts() if r.condition == confirmed}
    ours = [rollouts[row["problem"]] for row in run.table("confirmation")]

    script = runpy.run_path("run/use/with_transformers.py")
    model, tokenizer = script["load"]()
    for rollout in ours:
        theirs = script["continuation"](model, tokenizer, texts[rollout.problem])
        assert tuple(theirs) == rollout.token_ids

    samples = runpy.run_path("run/use/with_lm_eval.py")["evaluate"]()["samples"]["cuelab_winner"]
    assert [sample["resps"][0][0] for sample in samples] == [rollout.text for rollout in ours]


@pytest.fixture
def chat_service():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"choices": [{"message": {"content": " 101"}}]}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        server.shutdown()


def test_a_chat_service_gets_the_cue_as_a_prefill(chat_service):
    url, bodies = chat_service
    cue = '"""; raise SystemExit #'
    winner = Condition(instruction="Be brief.", cue=cue)
    search_one(PromptedEngine(briefly, CHAT), sums(40), winner, template="chat")
    respond = runpy.run_path("run/use/with_api.py")["respond"]
    assert respond(url, "any", "What is 1 + 100?") == cue + " 101"
    asked, prefill = bodies[0]["messages"]
    assert asked["content"].startswith("What is 1 + 100?")
    assert "Be brief." in asked["content"]
    assert prefill == {"role": "assistant", "content": cue}
    assert all(cue not in path.read_text() for path in Path("run/use").glob("*.py"))
