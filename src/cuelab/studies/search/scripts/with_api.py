"""Answer a problem under the search's winner, through a server with OpenAI's API.

    python with_api.py http://localhost:8000/v1 MODEL "Your problem"

Under a chat template, the cue is an assistant prefill: a last message that the model goes on with.
A server must support that. Under any other template the gain was measured on plain text, so the
prompt goes to the completions endpoint. A key is read from OPENAI_API_KEY.
"""

import json
import os
import sys
import urllib.request
from pathlib import Path

PROMPT = json.loads(Path(__file__).with_name("prompt.json").read_text())


def chat_request(problem):
    *earlier, last = PROMPT["messages"]
    asked = last["content"].replace(PROMPT["placeholder"], problem)
    body = {"messages": [*earlier, {"role": "user", "content": asked}]}
    if PROMPT["cue"]:
        body["messages"].append({"role": "assistant", "content": PROMPT["prefill"]})
        # vLLM and SGLang need these two. llama.cpp and Ollama go on with a last message anyway.
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if PROMPT["chat_settings"]:
        body["chat_template_kwargs"] = PROMPT["chat_settings"]
    return "/chat/completions", body


def text_request(problem):
    prompt = PROMPT["before"] + problem + PROMPT["after"] + PROMPT["appended_cue"]
    return "/completions", {"prompt": prompt, "stop": PROMPT["stop"][:4]}  # a common limit


def respond(url, model, problem):
    path, body = chat_request(problem) if PROMPT["messages"] else text_request(problem)
    body |= {name: PROMPT[name] for name in ("temperature", "top_p", "max_tokens")}
    request = urllib.request.Request(url + path, json.dumps(body | {"model": model}).encode())
    request.add_header("Content-Type", "application/json")
    if key := os.environ.get("OPENAI_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    with urllib.request.urlopen(request) as reply:
        [choice] = json.load(reply)["choices"]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    for stop in PROMPT["stop"]:  # with those that the server was not given
        text = text.partition(stop)[0]
    return PROMPT["cue"] + text.removeprefix(PROMPT["prefill"])  # some servers repeat it


if __name__ == "__main__":
    print(respond(*sys.argv[1:]))
