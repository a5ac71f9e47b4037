"""The engine on vLLM in this process.

vLLM does the batching and the prefix caching. cuelab keeps its queue full, sends every sampling
setting explicitly, and applies its own stopping rules to what comes back, so that a rollout means
the same here as on every other engine.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Completion, Request, Sampling
from cuelab.engines import adapters
from cuelab.engines.bans import VLLM_PROCESSOR, ban_argument, require_ban_kept
from cuelab.engines.internals.vllm_internals import EngineLoop, final_output_only, gpu_capacity
from cuelab.engines.protocol import Ids
from cuelab.engines.room import DoesNotFit
from cuelab.engines.source import ModelSource, loading
from cuelab.engines.stops import Stops, seed_for_rest
from cuelab.engines.vllm_adapters import copy_adapter, is_wrapped, lora_rank

_MAX_QUEUED = 2048  # twice vLLM's largest default batch
_DEFAULT_MAX_LOGPROBS = 20
_SPARE_TOKENS = 2048  # for longer prompts than were expected, since a restart takes a minute
_WEIGHTS_SHARE = 0.7  # of a GPU, in the advice on how many to use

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
    r"compilation_config|async_scheduling|enable_chunked_prefill|download_dir|cpu_offload_gb|"
    r"enable_sleep_mode"
)


def gpus_per_model(arguments: Mapping[str, Any]) -> int:
    """How many workers vLLM spreads its work over, with these arguments."""
    workers = 1
    for name, value in arguments.items():
        if name.endswith("_parallel_size") and isinstance(value, int):
            workers *= value
    return workers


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
    """An `Engine` on a `vllm.LLM`, which starts on first use, with room for the job's sequences.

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
        # vLLM takes no logits processor with speculative decoding, and a user's own replace ours.
        bans = not any(re.match("speculative_|spec_|logits_processors", name) for name in arguments)
        if bans:
            self._arguments["logits_processors"] = [VLLM_PROCESSOR]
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
            bans=bans,
        )
        self._expected_tokens = 0
        self._length = 0  # the `max_model_len` of the vLLM that is running
        self._llm: Any = None
        self._loop: EngineLoop | None = None
        self._weights = source.adapter  # the folder of an adapter or model to sample from
        self._lora: Any = None  # the `LoRARequest` that goes with every request
        self._lora_ids = count(1)
        self._is_asleep = False

    @property
    def llm(self) -> Any:
        self.prepare()
        return self._llm

    def prepare(self) -> None:
        self._started(self._expected_tokens)

    def expect(self, tokens: int) -> None:
        self._expected_tokens = max(self._expected_tokens, tokens)

    def release(self) -> None:
        if self._loop:
            self._loop.shut_down()
        self._llm = None
        self._loop = None
        self._lora = None
        self._is_asleep = False

    def sleep(self) -> None:
        """Lend vLLM's GPU memory to others until its next use, if it was started to allow that."""
        if self._loop and self._arguments.get("enable_sleep_mode") and not self._is_asleep:
            self._llm.sleep(level=1)  # which keeps the weights in the host's memory
            self._is_asleep = True

    def _started(self, tokens: int) -> EngineLoop:
        """vLLM, awake and with room for a sequence of this length. It restarts if it has less."""
        if self._loop and self._length < min(tokens, self.info.context):
            self.release()
            tokens = max(tokens, 2 * self._length)
        if self._loop is None:
            self._start(max(tokens, self._expected_tokens))
        if self._is_asleep:
            self._llm.wake_up()
            self._is_asleep = False
        assert self._loop
        return self._loop

    def _start(self, tokens: int) -> None:
        """vLLM refuses to start unless one sequence of `max_model_len` fits in its cache."""
        length = min(tokens + _SPARE_TOKENS, self.info.context)
        arguments = {"max_model_len": length, **self._arguments}
        self._length = arguments["max_model_len"]
        self._require_room_for_weights()
        with loading(f"{self._source.name} in vLLM, with room for {self._length:,} tokens"):
            from vllm import LLM

            self._llm = LLM(self._source.name, revision=self._source.commit, **arguments)
        self._loop = EngineLoop(self._llm)
        try:
            if self._weights:
                self._load_weights(self._weights)
            if self._source.adapter:
                self._check_adapter(self._source.adapter)
        except BaseException:
            self.release()
            raise

    def _require_room_for_weights(self) -> None:
        """vLLM's cache has a layout of its own, so only the weights' need is certain."""
        arguments = self._arguments
        is_smaller = any(re.search("quantization|offload", name) for name in arguments)
        capacity = gpu_capacity()
        if not capacity or is_smaller or hasattr(self._source.config, "quantization_config"):
            return
        from cuelab.engines import memory

        parameters = memory.model_without_weights(self._source).num_parameters()
        weights = parameters * (4 if self.info.dtype == "float32" else 2)
        if weights > capacity * gpus_per_model(arguments):
            gpus = 2 ** math.ceil(math.log2(weights / (_WEIGHTS_SHARE * capacity)))
            raise DoesNotFit(
                f"The weights of {self._source.name} take {memory.gigabytes(weights)}, and a GPU "
                f"has {memory.gigabytes(capacity)}. They would fit on {gpus} of them, with "
                f"--engine-arg tensor_parallel_size={gpus}."
            )

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="cuelab-")

    def _load_weights(self, folder: Path, *, amplify: float = 1.0) -> None:
        from vllm.lora.request import LoRARequest

        assert self._loop
        if not (folder / "adapter_config.json").exists():
            self._loop.reload_weights(folder)
            return
        config = self._source.config
        if amplify != 1 or is_wrapped(config):
            copy = Path(self._scratch.name, "adapter")
            folder = copy_adapter(folder, copy, config=config, amplify=amplify)
        # vLLM reads an id's files only once and keys its prefix cache by name, so both are new.
        lora_id = next(self._lora_ids)
        lora = LoRARequest(f"adapter-{lora_id}", lora_id, str(folder))
        with loading(f"the adapter {self._weights} in vLLM"):
            self._loop.replace_lora(old=self._lora, new=lora)
        self._lora = lora

    def _check_adapter(self, folder: Path) -> None:
        """A very small update may round away, so it is amplified before it counts as ignored."""
        pairs = [adapters.probe(self.tokenizer)]
        [base] = self._score(pairs, adapted=False)
        if self.score(pairs) != [base]:
            return
        largest = adapters.largest_update(folder)
        if largest:
            self._load_weights(folder, amplify=1 / largest)
            [amplified] = self.score(pairs)
            adapters.require_effect(amplified, base, adapter=folder, engine="vLLM")
            self._load_weights(folder)

    def use_weights(self, folder: Path) -> None:
        """Sample from now on with the adapter, or the whole model, that was just saved there."""
        self._weights = None
        self.prepare()
        self._weights = folder
        self._load_weights(folder)
        self._llm.reset_prefix_cache()

    def _submit(self, request: Request, sampling: Sampling, stops: Stops) -> str:
        from vllm import SamplingParams

        assert self._loop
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
                extra_args=ban_argument(request),
                **final_output_only(),
            )
        token_ids = [*request.prompt, *request.resumed]
        return self._loop.add_request(token_ids, parameters, lora=self._lora)

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        loop = None
        waiting = iter(requests)
        stops = Stops(self.tokenizer, self.info.end_ids, sampling)
        running: dict[str, _Running] = {}  # by request id
        try:
            while True:
                queue = list(map(_Running, islice(waiting, _MAX_QUEUED - len(running))))
                if not queue and not running:
                    return
                longest = 0
                for entry in queue:
                    self.info.check(entry.request)
                    longest = max(longest, len(entry.request.prompt) + entry.request.max_tokens)
                if self._started(longest) is not loop:  # a new vLLM knows none of the requests
                    queue = [*running.values(), *queue]
                    running.clear()
                loop = self._started(longest)
                for entry in queue:
                    running[self._submit(entry.request, sampling, stops)] = entry

                for output in loop.step():
                    if output.request_id not in running:
                        continue  # it belongs to an earlier call, which was abandoned
                    if output.finish_reason not in ("stop", "length"):
                        raise CuelabError(f"vLLM ended a rollout with {output.finish_reason!r}.")
                    finished = running.pop(output.request_id)
                    require_ban_kept(finished.request, output.token_ids, engine="vLLM")
                    logprobs = (*finished.logprobs, *output.logprobs)
                    result = stops.settle(finished.request, output.token_ids)
                    if isinstance(result, Request):  # vLLM stopped early, so ask for the rest
                        running[self._submit(result, sampling, stops)] = _Running(result, logprobs)
                    else:
                        yield replace(result, logprobs=logprobs[: len(result.token_ids)])
        finally:
            if running and loop and loop is self._loop:
                loop.abort(list(running))

    def _prefill(
        self, sequences: Sequence[Ids], *, adapted: bool = True, **logprob_settings: int
    ) -> list[Any]:
        """vLLM's outputs for one token after each sequence, with the log-probabilities asked."""
        from vllm import SamplingParams

        prompts = []
        for ids in sequences:
            self.info.check(Request(prompt=tuple(ids), seed=0, max_tokens=1))
            prompts.append({"prompt_token_ids": list(ids)})
        parameters = SamplingParams(
            max_tokens=1, temperature=0, detokenize=False, **logprob_settings
        )
        self._started(max(map(len, sequences), default=0) + 1)
        lora = self._lora if adapted else None
        return list(self._llm.generate(prompts, parameters, lora_request=lora, use_tqdm=False))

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
        return self._score(pairs, adapted=True)

    def _score(self, pairs: Sequence[tuple[Ids, Ids]], *, adapted: bool) -> list[list[float]]:
        sequences = [(*prompt, *continuation) for prompt, continuation in pairs]
        outputs = self._prefill(sequences, adapted=adapted, prompt_logprobs=0)
        scores = []
        for (prompt, continuation), output in zip(pairs, outputs, strict=True):
            logprobs = []
            for position, token in enumerate(continuation, start=len(prompt)):
                logprobs.append(output.prompt_logprobs[position][token].logprob)
            scores.append(logprobs)
        return scores
