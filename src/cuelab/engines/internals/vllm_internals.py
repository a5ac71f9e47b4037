"""cuelab's private calls into vLLM.

The public `LLM.generate` returns only when its whole batch has finished. To take each rollout as
it ends, and to add requests as room comes free, cuelab drives the engine behind it step by step.
Training also changes that engine's weights while it runs.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from cuelab.engines.internals.interface import PrivateInterface, describe_error

log = logging.getLogger(__name__)

_OUTPUT_KIND = PrivateInterface("vllm", "sampling_params.RequestOutputKind")
_ADD_REQUEST = PrivateInterface("vllm", "LLM.llm_engine.add_request")
_STEP = PrivateInterface("vllm", "LLM.llm_engine.step")
_ABORT_REQUEST = PrivateInterface("vllm", "LLM.llm_engine.abort_request")
_ADD_LORA = PrivateInterface("vllm", "LLM.llm_engine.add_lora")
_REMOVE_LORA = PrivateInterface("vllm", "LLM.llm_engine.remove_lora")
_SHUTDOWN = PrivateInterface("vllm", "LLM.llm_engine.engine_core.shutdown")
_RELOAD_WEIGHTS = PrivateInterface("vllm", "the workers' reload_weights")

# An error in a worker process arrives as a plain Exception, so only its text tells its kind.
_SIGNS_OF_A_CHANGED_WORKER = ("is not implemented", "unexpected keyword", "required positional")


@dataclass(frozen=True, slots=True, kw_only=True)
class FinishedRequest:
    """What vLLM generated for one request."""

    request_id: str
    token_ids: Sequence[int]
    finish_reason: str
    logprobs: list[float]  # of those tokens, or empty if they were not asked for


def final_output_only() -> dict[str, Any]:
    """The arguments of `SamplingParams` that stop vLLM from reporting a request at every step."""
    with _OUTPUT_KIND.guard():
        from vllm.sampling_params import RequestOutputKind

        return {"output_kind": RequestOutputKind.FINAL_ONLY}


def gpu_capacity() -> int | None:
    """A GPU's memory in bytes, if vLLM knows it. It asks without starting CUDA in this process."""
    try:
        from vllm.platforms import current_platform

        if current_platform.is_cuda():
            return int(current_platform.get_device_total_memory())
    except Exception:  # it serves only to refuse early, and vLLM makes its own check
        log.debug("vLLM does not give the GPU's memory.", exc_info=True)
    return None


class EngineLoop:
    """The engine inside a `vllm.LLM`, driven one step at a time."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._numbers = count()

    def add_request(self, token_ids: list[int], parameters: Any, *, lora: Any) -> str:
        """Queue a request, and return the id under which it will finish."""
        request_id = str(next(self._numbers))
        prompt = {"prompt_token_ids": token_ids}
        with _ADD_REQUEST.guard():
            self._llm.llm_engine.add_request(request_id, prompt, parameters, lora_request=lora)
        return request_id

    def step(self) -> list[FinishedRequest]:
        """Run one batch, and return the requests that it finished."""
        with _STEP.guard():
            outputs = self._llm.llm_engine.step()
        with _STEP.guard(LookupError, ValueError):
            return [_read_output(output) for output in outputs if output.finished]

    def abort(self, request_ids: list[str]) -> None:
        with _ABORT_REQUEST.guard():
            self._llm.llm_engine.abort_request(request_ids)

    def shut_down(self) -> None:
        with _SHUTDOWN.guard():
            self._llm.llm_engine.engine_core.shutdown()

    def replace_lora(self, *, old: Any, new: Any) -> None:
        if old is not None:
            with _REMOVE_LORA.guard():
                self._llm.llm_engine.remove_lora(old.lora_int_id)
        with _ADD_LORA.guard():
            self._llm.llm_engine.add_lora(new)

    def reload_weights(self, folder: Path) -> None:
        try:
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        except Exception as error:
            changed_here = isinstance(error, AttributeError | TypeError)
            if changed_here or any(sign in str(error) for sign in _SIGNS_OF_A_CHANGED_WORKER):
                raise _RELOAD_WEIGHTS.broken(describe_error(error)) from error
            raise


def _read_output(output: Any) -> FinishedRequest:
    if not output.request_id.isdigit():  # the caller would wait for its own id for ever
        raise _STEP.broken("a request comes back under another id than it was given")
    [choice] = output.outputs
    logprobs = []
    if choice.logprobs:
        for token, candidates in zip(choice.token_ids, choice.logprobs, strict=False):
            logprobs.append(candidates[token].logprob)
    return FinishedRequest(
        request_id=output.request_id,
        token_ids=choice.token_ids,
        finish_reason=choice.finish_reason,
        logprobs=logprobs,
    )
