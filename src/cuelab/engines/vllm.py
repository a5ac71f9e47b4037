"""The engine on vLLM in this process.

vLLM does the batching and the prefix caching. cuelab keeps its queue full, sends every sampling
setting explicitly, and applies its own stopping rules to what comes back, so that a rollout means
the same here as on every other engine.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Completion, Request, Sampling
from cuelab.engines.internals.vllm_internals import EngineLoop, final_output_only
from cuelab.engines.protocol import Ids
from cuelab.engines.source import ModelSource, loading
from cuelab.engines.stops import Stops, seed_for_rest

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes of buffer that vLLM offers
_UNSUPPORTED_LORA_SETTINGS = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern")
_MAX_QUEUED = 2048  # twice vLLM's largest default batch
_DEFAULT_MAX_LOGPROBS = 20

# cuelab's numbers rest on these arguments, so the user cannot change them.
_FIXED_ARGUMENTS = {"generation_config": "vllm", "logprobs_mode": "raw_logprobs"}
_RESERVED_ARGUMENTS = {
    "model",
    "revision",
    "dtype",
    "tokenizer",
    "override_generation_config",
    *_FIXED_ARGUMENTS,
}
# These change only how fast the same model runs, so a run may be resumed with other values.
_SPEED_ARGUMENTS = re.compile(
    r".*_parallel_size|max_num_.*|gpu_memory_utilization|enforce_eager|enable_prefix_caching|"
    r"kv_cache_memory_bytes|distributed_executor_backend|max_model_len|disable_log_stats|"
    r"compilation_config|async_scheduling|enable_chunked_prefill|download_dir|cpu_offload_gb"
)


def lora_rank(source: ModelSource) -> int:
    """The `max_lora_rank` for the source's adapter, after checking that vLLM applies all of it."""
    import torch
    from safetensors import safe_open
    from transformers import AutoModelForCausalLM

    assert source.adapter
    with loading(f"the adapter {source.adapter}"):
        config = json.loads((source.adapter / "adapter_config.json").read_bytes())
        with safe_open(source.adapter / "adapter_model.safetensors", "pt") as file:
            keys = file.keys()
        with torch.device("meta"):
            modules = dict(AutoModelForCausalLM.from_config(source.config).named_modules())

    unsupported = [name for name in _UNSUPPORTED_LORA_SETTINGS if config.get(name)]
    if config["r"] > _LORA_RANKS[-1]:
        unsupported.append(f"a rank above {_LORA_RANKS[-1]}")
    if unsupported:
        raise CuelabError(
            f"vLLM cannot apply an adapter with {unsupported[0]}. "
            "Merge it, or use --engine embedded."
        )
    for key in keys:
        module_name = re.sub(r"^base_model\.model\.|\.(lora_|base_layer).*", "", key)
        if module_name not in modules:
            raise CuelabError(f"The adapter's weight {key} fits no module of {source.name}.")
    return lora_buffer(config["r"])


def lora_buffer(rank: int) -> int:
    """The smallest `max_lora_rank` that vLLM offers and that holds this rank."""
    for size in _LORA_RANKS:
        if size >= rank:
            return size
    raise CuelabError(f"vLLM takes LoRA ranks up to {_LORA_RANKS[-1]}.")


def _engine_name(arguments: Mapping[str, Any]) -> str:
    """The name that a run records, with a digest of the arguments that could change results."""
    relevant = {}
    for name, value in sorted(arguments.items()):
        if not _SPEED_ARGUMENTS.fullmatch(name):
            relevant[name] = value
    if not relevant:
        return "vllm"
    return f"vllm ({', '.join(relevant)}: {digest(repr(relevant))})"


@dataclass(frozen=True, slots=True)
class _Running:
    """A request in vLLM's queue."""

    request: Request
    logprobs: tuple[float, ...] = ()  # of the tokens that vLLM gave before it stopped early


class VllmEngine:
    """An `Engine` on a `vllm.LLM`, which starts on first use.

    `arguments` go to `vllm.LLM`. With `training`, the log-probabilities of sampled tokens are
    taken after the temperature is applied.
    """

    def __init__(
        self, source: ModelSource, dtype: str, arguments: Mapping[str, Any], training: bool = False
    ) -> None:
        reserved = sorted(_RESERVED_ARGUMENTS & set(arguments))
        if reserved:
            raise CuelabError(f"cuelab sets vLLM's {reserved[0]} itself; --engine-arg cannot.")
        if dtype == "auto":
            dtype = "bfloat16"
        self._source = source
        self.tokenizer = source.tokenizer

        self._arguments: dict[str, Any] = {"enable_prefix_caching": True, "dtype": dtype}
        self._arguments.update(_FIXED_ARGUMENTS)
        if source.adapter:
            self._arguments.update(enable_lora=True, max_lora_rank=lora_rank(source))
        self._arguments.update(arguments)
        if training:
            self._arguments["logprobs_mode"] = "processed_logprobs"

        context = arguments.get("max_model_len", source.info.context)
        if not isinstance(context, int) or context < 2:
            raise CuelabError(f"max_model_len must be a number of tokens, not {context!r}.")
        self.info = replace(
            source.info,
            engine=_engine_name(arguments),
            dtype=dtype,
            context=context,
            accelerated=True,
            queues_ahead=True,
        )
        self._lora_ids = count(2)  # the source's own adapter is 1

    @cached_property
    def llm(self) -> Any:
        with loading(f"{self._source.name} in vLLM"):
            from vllm import LLM

            return LLM(self._source.name, revision=self._source.commit, **self._arguments)

    @cached_property
    def _loop(self) -> EngineLoop:
        return EngineLoop(self.llm)

    @cached_property
    def _lora(self) -> Any:
        """The `LoRARequest` that goes with every request, or None."""
        from vllm.lora.request import LoRARequest

        if not self._source.adapter:
            return None
        return LoRARequest("adapter", 1, str(self._source.adapter))

    def prepare(self) -> None:
        assert self.llm

    def use_weights(self, folder: Path) -> None:
        """Sample from now on with the adapter, or the whole model, that was just saved there."""
        from vllm.lora.request import LoRARequest

        if (folder / "adapter_config.json").exists():
            # vLLM reads an id's files only once and keys its prefix cache by name, so both are new.
            lora_id = next(self._lora_ids)
            lora = LoRARequest(f"adapter-{lora_id}", lora_id, str(folder))
            self._loop.replace_lora(old=self._lora, new=lora)
            self._lora = lora
        else:
            self._loop.reload_weights(folder)
        self.llm.reset_prefix_cache()

    def _submit(self, request: Request, sampling: Sampling, stops: Stops) -> str:
        from vllm import SamplingParams

        self.info.check(request)
        with loading("these sampling settings into vLLM"):
            parameters = SamplingParams(
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=0,
                seed=seed_for_rest(request),
                max_tokens=request.max_tokens - len(request.resumed),
                stop=list(stops.strings),
                stop_token_ids=list(stops.ids),
                ignore_eos=True,  # only the ids above end a rollout
                detokenize=bool(stops.strings),
                skip_special_tokens=False,
                logprobs=0 if request.logprobs else None,  # 0 asks for the sampled token's alone
                **final_output_only(),
            )
        token_ids = [*request.prompt, *request.resumed]
        return self._loop.add_request(token_ids, parameters, lora=self._lora)

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        loop = self._loop
        waiting = iter(requests)
        stops = Stops(self.tokenizer, self.info.end_ids, sampling)
        running: dict[str, _Running] = {}  # by request id
        try:
            while True:
                for request in islice(waiting, _MAX_QUEUED - len(running)):
                    running[self._submit(request, sampling, stops)] = _Running(request)
                if not running:
                    return
                for output in loop.step():
                    if output.request_id not in running:
                        continue  # it belongs to an earlier call, which was abandoned
                    if output.finish_reason not in ("stop", "length"):
                        raise CuelabError(f"vLLM ended a rollout with {output.finish_reason!r}.")
                    finished = running.pop(output.request_id)
                    logprobs = (*finished.logprobs, *output.logprobs)
                    result = stops.settle(finished.request, output.token_ids)
                    if isinstance(result, Request):  # vLLM stopped early, so ask for the rest
                        running[self._submit(result, sampling, stops)] = _Running(result, logprobs)
                    else:
                        yield replace(result, logprobs=logprobs[: len(result.token_ids)])
        finally:
            if running:
                loop.abort(list(running))

    def _prefill(self, sequences: Sequence[Ids], **logprob_settings: int) -> list[Any]:
        """vLLM's outputs for one token after each sequence, with the log-probabilities asked."""
        from vllm import SamplingParams

        prompts = []
        for ids in sequences:
            self.info.check(Request(prompt=tuple(ids), seed=0, max_tokens=1))
            prompts.append({"prompt_token_ids": list(ids)})
        parameters = SamplingParams(
            max_tokens=1, temperature=0, detokenize=False, **logprob_settings
        )
        return list(self.llm.generate(prompts, parameters, lora_request=self._lora, use_tqdm=False))

    def next_tokens(self, prompts: Sequence[Ids], k: int) -> list[list[tuple[int, float]]]:
        limit = self._arguments.get("max_logprobs", _DEFAULT_MAX_LOGPROBS)
        if 0 < limit < k:  # a limit of -1 means none
            raise CuelabError(
                f"vLLM gives {limit} next tokens. Pass --engine-arg max_logprobs={k}."
            )
        results = []
        for output in self._prefill(prompts, logprobs=k):
            candidates = output.outputs[0].logprobs[0]
            pairs = [(token, entry.logprob) for token, entry in candidates.items()]
            pairs.sort(key=lambda pair: pair[1], reverse=True)
            results.append(pairs[:k])
        return results

    def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[list[float]]:
        sequences = [(*prompt, *continuation) for prompt, continuation in pairs]
        outputs = self._prefill(sequences, prompt_logprobs=0)
        scores = []
        for (prompt, continuation), output in zip(pairs, outputs, strict=True):
            logprobs = []
            for position, token in enumerate(continuation, start=len(prompt)):
                logprobs.append(output.prompt_logprobs[position][token].logprob)
            scores.append(logprobs)
        return scores
