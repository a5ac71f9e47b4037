"""The sampling benchmark's workloads and models."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cuelab import Condition
from cuelab.engines.source import find_model
from cuelab.evaluation.prompts import Prompter, complete
from cuelab.studies.search.built_in import PUBLISHED_CUES

SMALL = "HuggingFaceTB/SmolLM2-135M"
# Random weights in the shapes of published models, which then need no download.
SHAPES = {
    "qwen3-0.6b-shape": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32_768,
    },
    "qwen3.5-0.8b-shape": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "vocab_size": 248_320,
        "tie_word_embeddings": True,
    },
    # Qwen3.5's layers and head sizes, at SmolLM2-135M's width, vocabulary and number of weights.
    "qwen3.5-135m-shape": {
        "model_type": "qwen3_5_text",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 20,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "vocab_size": 49_152,
        "tie_word_embeddings": True,
    },
    "olmo-3-7b-shape": {
        "model_type": "olmo3",
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "vocab_size": 100_278,
        "max_position_embeddings": 65_536,
    },
}


@dataclass(frozen=True)
class Workload:
    problems: int
    cues: int
    rollouts: int
    tokens: int
    examples: bool = False
    ragged: bool = False  # lengths are log-uniform from 8 to `tokens`
    model: str = SMALL
    peers: tuple[str, ...] | None = None  # if only these are to run it


MAIN = {
    "zero-shot": Workload(4, 8, 8, 128),
    "few-shot": Workload(4, 8, 8, 128, examples=True),
    "long": Workload(2, 8, 8, 512),
}
OTHER = {
    "200-problems": Workload(200, 1, 1, 128),
    "2000-tokens": Workload(1, 2, 8, 2000),
    "ragged": Workload(4, 8, 8, 512, ragged=True),
    "360m": Workload(2, 8, 8, 128, model="HuggingFaceTB/SmolLM2-360M"),
    "qwen3-shape": Workload(1, 8, 8, 64, model="qwen3-0.6b-shape"),
}
# OpenVINO gets its weights from `to_gguf`, which writes no recurrent layers.
_QWEN3_5_PEERS = ("vllm", "transformers")
RECURRENT = {
    "qwen3.5-135m": Workload(1, 8, 8, 128, model="qwen3.5-135m-shape", peers=_QWEN3_5_PEERS),
    "plain-135m": Workload(1, 8, 8, 128, peers=()),
}
LARGE = {"qwen3.5-0.8b": Workload(1, 8, 8, 64, model="qwen3.5-0.8b-shape", peers=_QWEN3_5_PEERS)}
CUDA = {"olmo-shape": Workload(1, 16, 16, 2048, model="olmo-3-7b-shape")}
WORKLOADS = MAIN | OTHER | RECURRENT | LARGE | CUDA
SETS = {"other": OTHER, "recurrent": RECURRENT}


def model_path(name: str, work: Path) -> str:
    if name not in SHAPES:
        return name
    if not (work / name / "tokenizer_config.json").exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**SHAPES[name], eos_token_id=0, bos_token_id=0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(work / name)
        AutoTokenizer.from_pretrained(SMALL).save_pretrained(work / name)
    return str(work / name)


def groups(workload: Workload, problems) -> list:
    """[prompt ids, rollouts, length] for the next problems of an iterator."""
    tokenizer, rng = find_model(SMALL).tokenizer, random.Random(0)
    prompter, examples = Prompter(tokenizer), ("math",) if workload.examples else ()
    texts = ["", *PUBLISHED_CUES, *(f" Step {n}" for n in range(8))][: workload.cues]
    cues = [
        complete(Condition(template="rlzero", examples=examples, cue=text), tokenizer, "math")
        for text in texts
    ]
    chosen = [next(problems) for _ in range(workload.problems)]
    prompts = [list(prompter.ids(problem, cue)) for problem in chosen for cue in cues]
    if not workload.ragged:
        return [[prompt, workload.rollouts, workload.tokens] for prompt in prompts]
    # Pairs, so that a peer can still fork a prompt.
    return [
        [prompt, 2, round(8 * (workload.tokens / 8) ** rng.random())]
        for prompt in prompts
        for _ in range(workload.rollouts // 2)
    ]
