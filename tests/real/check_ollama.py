"""The text and chat paths on a real Ollama and a real llama.cpp. Run with `make test-ollama`."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from scipy.stats import chisquare
from support import models
from support.real_servers import RealServer, answers, free_ports, program, running
from to_gguf import write_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer, TemperatureLogitsWarper
from transformers import TopPLogitsWarper as TopP

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.core.hashing import seed_of
from cuelab.engines.stops import Stops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = Sampling(0, 1)
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of France?"},
]
_TURN = "<|im_start|>{{ $m.Role }}\n{{ $m.Content }}"
_IS_LAST = "(eq (len (slice $.Messages $i)) 1)"
_OPEN = "<|im_start|>assistant\n"
TEMPLATES = {
    # This one leaves a last message of the assistant's open, and the next closes every turn.
    "smol": f"{{{{ range $i, $m := .Messages }}}}{_TURN}"
    f'{{{{ if not (and {_IS_LAST} (eq $m.Role "assistant")) }}}}<|im_end|>\n'
    f"{{{{ if {_IS_LAST} }}}}{_OPEN}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}",
    "closing": f"{{{{ range $m := .Messages }}}}{_TURN}<|im_end|>\n{{{{ end }}}}{_OPEN}",
    "base": "{{ .Prompt }}",
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    write_gguf(MODEL, path := tmp_path_factory.mktemp("gguf") / "smol.gguf")
    return path


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def ollama(weights):
    """Its models have sampling defaults and a stop string, which must not apply."""
    folder = weights.parent
    [port] = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    environment = {"HOME": str(folder), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_MODELS"] = str(folder / "models")
    defaults = ["num_thread 1", "num_ctx 256", "top_k 2", "repeat_penalty 3", "stop Paris"]
    command = [program("ollama"), "serve"]
    with running(command, folder / "log", is_ready=lambda: answers(url), environment=environment):
        for name, template in TEMPLATES.items():
            lines = [f"FROM {weights}", f'TEMPLATE """{template}"""']
            lines += [f"PARAMETER {default}" for default in defaults]
            (folder / "Modelfile").write_text("\n".join(lines))
            create = [program("ollama"), "create", name, "-f", folder / "Modelfile"]
            subprocess.run(create, env=os.environ | environment, check=True, capture_output=True)
        yield url


@pytest.fixture(scope="module")
def llama_cpp(weights, tokenizer):
    template = weights.with_name("template.jinja")
    template.write_text(tokenizer.chat_template)
    command = [program("llama-server"), "-m", weights, "--alias", "smol", "-c", 512, "-t", 1]
    server = RealServer(
        [*command, "--chat-template-file", template], weights.with_name("llama.log")
    )
    yield server.start().url
    server.stop()


def complete(engine, text, max_tokens, sampling=GREEDY):
    request = Request(engine.tokenizer.encode(text), 0, max_tokens)
    [done] = engine.sample([request], sampling)
    return Stops(engine.tokenizer, engine.info.end_ids, sampling).read(done.token_ids)[0], done


@pytest.mark.parametrize("api", ["text", "chat"])
@pytest.mark.parametrize("server", ["ollama", "llama_cpp"])
def test_a_cued_conversation_gives_transformers_text_and_count(
    request, server, api, oracle, tokenizer
):
    engine = cuelab.load_engine("smol", engine=request.getfixturevalue(server), api=api)
    assert engine.info.engine.endswith(f"({api})")
    cue = "Well, the capital of France is"
    prompt = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    ids = torch.tensor([tokenizer.encode(prompt + cue)])
    expected = oracle.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]

    text, done = complete(engine, engine.tokenizer.render_chat(MESSAGES) + cue, 12)
    assert text == tokenizer.decode(expected, skip_special_tokens=True)
    assert len(done.token_ids) == len(expected)
    assert "Paris" in text


def test_a_template_that_closes_the_prefill_is_refused_and_works_as_text(ollama):
    with pytest.raises(CuelabError, match="ignores a prefill"):
        cuelab.load_engine("closing", engine=ollama, api="chat")
    assert (
        cuelab.load_engine("closing", engine=ollama).tokenizer.render_chat(MESSAGES).endswith(_OPEN)
    )
    assert not cuelab.load_engine("base", engine=ollama).tokenizer.chat_template


def test_ollama_applies_top_p_before_the_temperature_and_nothing_else(ollama, oracle, tokenizer):
    """The run's note says so. In the other order, the tokens outside the top few are never
    drawn."""
    text = "My favourite colour is"
    logits = models.logprobs(oracle, tokenizer.encode(text))[-1:]
    cooled = TemperatureLogitsWarper(0.6)
    chances = cooled(None, TopP(0.6)(None, logits)).softmax(-1)[0].double()
    usual = TopP(0.6)(None, cooled(None, logits))[0].isfinite()

    engine = cuelab.load_engine("smol", engine=ollama)
    requests = [Request(engine.tokenizer.encode(text), seed_of(n), 1) for n in range(80)]
    drawn = Counter()
    for done in engine.sample(requests, Sampling(0.6, 0.6)):
        [token] = tokenizer.encode(engine.tokenizer.decode(done.token_ids))
        assert chances[token] > 0
        drawn[bool(usual[token])] += 1
    inside = float(chances[usual].sum())
    assert drawn[False]
    assert chisquare([drawn[True], drawn[False]], [80 * inside, 80 * (1 - inside)]).pvalue > 1e-3


def test_ollama_s_stops_loops_and_context(ollama):
    engine = cuelab.load_engine("smol", engine=ollama)
    stops = Sampling(0, 1, ("\nA", "\nB", "\nC", "\nD", ", 6"))
    text, done = complete(engine, "1, 2, 3,", 20, stops)
    assert (text, done.finish, len(done.token_ids)) == (" 4, 5", "stop", 8)

    text, done = complete(engine, "Pi is not 0." + "0" * 40, 45)
    assert (text, done.finish, len(done.token_ids)) == ("0" * 45, "length", 45)

    with pytest.raises(CuelabError, match="context"):
        complete(engine, "0." + "0" * 245, 20)


def test_an_evaluation_on_ollama_is_stored_and_resumed(ollama):
    Path("task.csv").write_text("question,answer\nWhat is 2 + 2?,4\nWhat is 3 + 3?,6\n")
    options = {"engine": ollama, "rollouts": 1, "max_tokens": 6}
    first = cuelab.evaluate("smol", "task.csv", "The answer is", **options)
    again = cuelab.evaluate("smol", "task.csv", "The answer is", **options)
    assert first.generated_tokens > again.generated_tokens == 0
    assert again.conditions == first.conditions
