"""Write the winner down, for cuelab's other commands and for other tools.

`winner.json` is the condition. The folder `use` has three scripts, which are the same for every
search and read the prompt from `prompt.json`. So no text of a user's or a model's becomes code.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from cuelab.core.conditions import Condition
from cuelab.core.types import Problem
from cuelab.evaluation.experiment import Experiment
from cuelab.runs import Run
from cuelab.runs.files import replace_file
from cuelab.runs.manifest import encode_condition
from cuelab.runs.run import write_json
from cuelab.tasks.templates import conversation, response_header
from cuelab.training.reward import SETTINGS, export_obstacle, reward_settings, row_info

CONDITION_FILE = "winner.json"
USE_FOLDER = "use"

_API = "with_api.py"
_SCRIPTS = ("with_transformers.py", _API, "with_lm_eval.py")
_PLACEHOLDER = "<<YOUR PROBLEM>>"


def _prompt(experiment: Experiment, winner: Condition, example: Problem) -> dict[str, Any]:
    """The text around a problem like `example`, and all else that shapes a response."""
    info, settings, prompter = experiment.info, experiment.settings, experiment.prompter
    system = tuple(turn for turn in example.history if turn.role == "system")
    problem = Problem(_PLACEHOLDER, history=system, hint=example.hint)
    text = prompter.text(problem, winner)
    ids, bare = prompter.uncued_ids(problem, winner), prompter.tokenizer.encode(text)
    before, _, after = text.partition(_PLACEHOLDER)
    is_appended = winner.join == "ids"
    is_chat = winner.loaded_template.chat
    chat_settings = dict(winner.chat_settings or {})
    chat_settings.pop("date", None)
    return {
        "model": info.model,
        "revision": None if Path(info.model).is_absolute() else info.revision,
        "adapter": info.adapter_folder,
        "dtype": info.dtype if "float" in info.dtype else "auto",
        "device": "cuda" if info.accelerated and info.engine in ("embedded", "vllm") else "cpu",
        "start_ids": ids[: len(ids) - len(bare)],
        "before": before,
        "after": after if is_appended else after + (winner.cue or ""),
        "cue": winner.cue,
        "cue_ids": winner.cue_ids if is_appended else [],
        "appended_cue": winner.cue if is_appended else "",
        "messages": list(map(asdict, conversation(winner, problem))) if is_chat else None,
        "prefill": response_header(winner, prompter.tokenizer) + (winner.cue or ""),
        "placeholder": _PLACEHOLDER,
        "chat_settings": chat_settings,
        "stop": winner.loaded_template.stop,
        "end_ids": info.end_ids,
        "temperature": settings.temperature if winner.temperature is None else winner.temperature,
        "top_p": winner.top_p or settings.top_p,
        "max_tokens": experiment.limit,
    }


def _harness_task(prompt: dict[str, Any], *, is_graded: bool) -> str:
    """JSON is YAML too, and quotes any text safely."""
    generation = {
        "until": prompt["stop"],
        "max_gen_toks": prompt["max_tokens"],
        "do_sample": False,
        "repetition_penalty": 1.0,
        "eos_token_id": prompt["end_ids"],
    }
    lines = [
        "task: cuelab_winner",
        "custom_dataset: !function with_lm_eval.problems",
        "test_split: test",
        "output_type: generate_until",
        "doc_to_text: prompt",
        "doc_to_target: answer",
        f"generation_kwargs: {json.dumps(generation, ensure_ascii=False)}",
    ]
    if is_graded:
        lines.append("process_results: !function with_lm_eval.grade")
        lines.append("metric_list: [{metric: accuracy, aggregation: mean, higher_is_better: true}]")
    else:
        lines.append("metric_list: [{metric: bypass, aggregation: bypass, higher_is_better: true}]")
    return "\n".join([*lines, ""])


def write_usage(
    run: Run, experiment: Experiment, winner: Condition, problems: Sequence[Problem]
) -> None:
    """`problems` are those of the confirmation."""
    # An empty field is written too, so that another run's baseline adds nothing to the winner.
    empty = {"system": "", "instruction": ""}
    chosen_on = {"chosen_on": run.manifest.selected_on}
    write_json(run.path / CONDITION_FILE, empty | encode_condition(winner) | chosen_on)

    use = run.path / USE_FOLDER
    if winner.has_controls:
        for name in (*_SCRIPTS, "prompt.json", "winner.yaml"):  # those of an earlier winner
            (use / name).unlink(missing_ok=True)
        return
    prompt = _prompt(experiment, winner, problems[0])
    write_json(use / "prompt.json", prompt)
    if experiment.prompter.tokenizer.is_text:  # the model has no files for the other tools
        replace_file(use / _API, [(files(__package__) / "scripts" / _API).read_bytes()])
        return
    for name in _SCRIPTS:
        replace_file(use / name, [(files(__package__) / "scripts" / name).read_bytes()])

    task = experiment.task
    is_graded = task.has_reference(problems[0]) and task is experiment.tasks[-1]
    is_graded = is_graded and export_obstacle(task) is None
    if is_graded:
        write_json(use / SETTINGS, reward_settings(experiment, [winner]))
    replace_file(use / "winner.yaml", [_harness_task(prompt, is_graded=is_graded).encode()])
    lines = []
    for problem in problems:
        text = experiment.prompter.text(problem, winner) + (winner.cue or "")
        lines.append(json.dumps({"prompt": text} | row_info(problem, winner)).encode() + b"\n")
    replace_file(use / "problems.jsonl", lines)
