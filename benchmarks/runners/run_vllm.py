import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from harness import TEMPERATURE, TOP_P, serve


def load_qwen3_5_without_torchvision():
    """vLLM's module for it imports image code, which needs torchvision and which text never calls.

    PyPI's torchvision does not load with a CPU build of torch.
    """
    for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
        unused = ModuleType(f"transformers.models.{name}")
        unused.smart_resize = None
        sys.modules[unused.__name__] = unused
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # other processes would import it afresh
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM

    ModelRegistry.register_model("Qwen3_5ForCausalLM", Qwen3_5ForCausalLM)
    return {"distributed_executor_backend": "uni"}


def is_qwen3_5(model):
    config = Path(model, "config.json")
    return config.exists() and json.loads(config.read_text())["model_type"] == "qwen3_5_text"


def start(job):
    os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(job["cache_gb"])
    os.environ["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"  # by default it leaves a core idle
    settings = job["settings"]
    if is_qwen3_5(job["model"]) and not find_spec("torchvision"):
        settings = settings | load_qwen3_5_without_torchvision()
    from vllm import LLM, SamplingParams

    llm = LLM(job["model"], dtype=job["dtype"], max_model_len=4096, **settings)

    def generate(groups):
        prompts = [{"prompt_token_ids": prompt} for prompt, _, _ in groups]
        shared = {"temperature": TEMPERATURE, "top_p": TOP_P, "ignore_eos": True}
        settings = [
            SamplingParams(n=rollouts, max_tokens=length, detokenize=False, **shared)
            for _, rollouts, length in groups
        ]
        results = llm.generate(prompts, settings, use_tqdm=False)
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    return generate


if __name__ == "__main__":
    serve(start)
