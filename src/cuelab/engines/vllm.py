"""vLLM in this process."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Completion, Request, Sampling
from cuelab.engines.protocol import Ids
from cuelab.engines.source import ModelSource, loading
from cuelab.engines.stops import Stops, seed_for_rest

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes of buffer that vLLM offers
_QUEUED = 2048  # twice its largest default batch
# cuelab's numbers rest on these.
_FIXED = {"generation_config": "vllm", "logprobs_mode": "raw_logprobs"}
_OWN_OPTIONS = {"model", "revision", "dtype", "tokenizer", "override_generation_config", *_FIXED}
# These change how fast the same model runs, so a run may be resumed with other values.
_HARMLESS = re.compile(
    r".*_parallel_size|max_num_.*|gpu_memory_utilization|enforce_eager|enable_prefix_caching|"
    r"kv_cache_memory_bytes|distributed_executor_backend|max_model_len|disable_log_stats|"
    r"compilation_config|async_scheduling|enable_chunked_prefill|download_dir|cpu_offload_gb"
)


def lora_rank(source: ModelSource) -> int:
    """The buffer size for an adapter, once it is clear that vLLM will apply all of it."""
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
    special = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern")
    beyond = [name for name in special if config.get(name)]
    if config["r"] > _LORA_RANKS[-1]:
        beyond.append(f"a rank above {_LORA_RANKS[-1]}")
    if beyond:
        raise CuelabError(
            f"vLLM cannot apply an adapter with {beyond[0]}. Merge it, or use --engine embedded."
        )
    for key in keys:
        if re.sub(r"^base_model\.model\.|\.(lora_|base_layer).*", "", key) not in modules:
            raise CuelabError(f"The adapter's weight {key} fits no module of {source.name}.")
    return lora_buffer(config["r"])


def lora_buffer(rank: int) -> int:
    if rank > _LORA_RANKS[-1]:
        raise CuelabError(f"vLLM takes LoRA ranks up to {_LORA_RANKS[-1]}.")
    return next(size for size in _LORA_RANKS if size >= rank)


class VllmEngine:
    def __init__(
        self, source: ModelSource, dtype: str, arguments: Mapping[str, Any], training: bool = False
    ) -> None:
        """For `training`, sampled tokens' log-probabilities are after the temperature."""
        if taken := sorted(_OWN_OPTIONS & set(arguments)):
            raise CuelabError(f"cuelab sets vLLM's {taken[0]} itself; --engine-arg cannot.")
        dtype = "bfloat16" if dtype == "auto" else dtype
        self._source, self.tokenizer = source, source.tokenizer
        self._arguments: dict[str, Any] = {"enable_prefix_caching": True, "dtype": dtype, **_FIXED}
        if source.adapter:
            self._arguments |= {"enable_lora": True, "max_lora_rank": lora_rank(source)}
        self._arguments |= {
            **arguments,
            **({"logprobs_mode": "processed_logprobs"} if training else {}),
        }
        context = arguments.get("max_model_len", source.info.context)
        if not isinstance(context, int) or context < 2:
            raise CuelabError(f"max_model_len must be a number of tokens, not {context!r}.")
        shaping = {k: v for k, v in sorted(arguments.items()) if not _HARMLESS.fullmatch(k)}
        self.info = replace(
            source.info,
            engine=f"vllm ({', '.join(shaping)}: {digest(repr(shaping))})" if shaping else "vllm",
            dtype=dtype,
            context=context,
            accelerated=True,
            queues_ahead=True,
        )
        self._names = map(str, count())

    @cached_property
    def llm(self) -> Any:
        with loading(f"{self._source.name} in vLLM"):
            from vllm import LLM

            return LLM(self._source.name, revision=self._source.commit, **self._arguments)

    @cached_property
    def _lora(self) -> Any:
        from vllm.lora.request import LoRARequest

        adapter = self._source.adapter
        return LoRARequest("adapter", 1, str(adapter)) if adapter else None

    def prepare(self) -> None:
        assert self.llm

    def use_weights(self, folder: Path) -> None:
        """Go on with the adapter, or the whole model, that was just saved there."""
        from vllm.lora.request import LoRARequest

        if (folder / "adapter_config.json").exists():
            # vLLM reads an id once, and keys its prefix cache by the name.
            if self._lora:
                self.llm.llm_engine.remove_lora(self._lora.lora_int_id)
            number = 2 + int(next(self._names))
            self._lora = LoRARequest(f"adapter-{number}", number, str(folder))
            self.llm.llm_engine.add_lora(self._lora)
        else:
            self.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        self.llm.reset_prefix_cache()

    def _submit(self, request: Request, sampling: Sampling, stops: Stops) -> str:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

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
                ignore_eos=True,  # the ids above decide
                detokenize=bool(stops.strings),
                skip_special_tokens=False,
                logprobs=0 if request.logprobs else None,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
        name, prompt = next(self._names), {"prompt_token_ids": [*request.prompt, *request.resumed]}
        self.llm.llm_engine.add_request(name, prompt, parameters, lora_request=self._lora)
        return name

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        core, pending = self.llm.llm_engine, iter(requests)
        stops, running = Stops(self.tokenizer, self.info.end_ids, sampling), dict[str, Request]()
        earlier: dict[str, list[float]] = {}  # log-probabilities of rollouts that were resumed
        try:
            while True:
                for request in islice(pending, _QUEUED - len(running)):
                    running[self._submit(request, sampling, stops)] = request
                if not running:
                    return
                for output in core.step():
                    if not output.finished or output.request_id not in running:
                        continue
                    [choice] = output.outputs
                    if choice.finish_reason not in ("stop", "length"):
                        raise CuelabError(f"vLLM ended a rollout with {choice.finish_reason!r}.")
                    result = stops.settle(running.pop(output.request_id), choice.token_ids)
                    drawn = earlier.pop(output.request_id, [])
                    drawn += [
                        top[t].logprob
                        for t, top in zip(choice.token_ids, choice.logprobs or (), strict=False)
                    ]
                    if isinstance(result, Request):
                        name = self._submit(result, sampling, stops)
                        running[name], earlier[name] = result, drawn
                    else:
                        yield replace(result, logprobs=tuple(drawn[: len(result.token_ids)]))
        finally:
            if running:
                core.abort_request(list(running))

    def _read(self, sequences: Sequence[Ids], **settings: int) -> list[Any]:
        from vllm import SamplingParams

        for ids in sequences:
            self.info.check(Request(tuple(ids), 0, 1))
        prompts = [{"prompt_token_ids": list(ids)} for ids in sequences]
        parameters = SamplingParams(max_tokens=1, temperature=0, detokenize=False, **settings)
        return list(self.llm.generate(prompts, parameters, lora_request=self._lora, use_tqdm=False))

    def next_tokens(self, prompts: Sequence[Ids], k: int) -> list[list[tuple[int, float]]]:
        if k > (most := self._arguments.get("max_logprobs", 20)) > 0:
            raise CuelabError(f"vLLM gives {most} next tokens. Pass --engine-arg max_logprobs={k}.")
        tops = (output.outputs[0].logprobs[0] for output in self._read(prompts, logprobs=k))
        rows = ([(token, entry.logprob) for token, entry in top.items()] for top in tops)
        return [sorted(row, key=lambda item: -item[1])[:k] for row in rows]

    def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[list[float]]:
        outputs = self._read([(*prompt, *rest) for prompt, rest in pairs], prompt_logprobs=0)
        return [
            [output.prompt_logprobs[len(prompt) + i][t].logprob for i, t in enumerate(rest)]
            for (prompt, rest), output in zip(pairs, outputs, strict=True)
        ]
