"""Log-probabilities of completions, and the gradients of a loss on them.

The scorer runs the passes that `packing` plans through the model's own forward pass, with tree
attention and the chunked head put in. At the start it compares that with the unchanged model, and
if they differ it gives each sequence a plain pass of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor

from cuelab.core.errors import CuelabError
from cuelab.engines.embedded.cuda.swaps import fused_norms
from cuelab.engines.embedded.fast_path import UnsupportedModel, try_fast_path
from cuelab.engines.embedded.layout import Layout, find_layout
from cuelab.engines.embedded.weights import without_peft
from cuelab.engines.internals.torch_internals import (
    Forwards,
    check_softmax_backward,
    replaced_forwards,
)
from cuelab.training import packing
from cuelab.training.attention import KVCache, TreeAttention, tree_attention, uses_matmul_attention
from cuelab.training.head import ChunkedHead, Loss, replaced_head
from cuelab.training.masks import TargetMasks
from cuelab.training.packing import Item, Pass, Round, Segment


@dataclass(frozen=True, slots=True, kw_only=True)
class _PassOutput:
    """The result of one forward pass."""

    logprobs: Tensor  # [T]: of its targets
    loss: Tensor
    surrogate: Tensor  # where its backward pass starts
    cache: KVCache  # its keys and values


class Scorer:
    """`dtype` is the precision of the arithmetic, and `budget` the number of tokens in a pass."""

    def __init__(self, model: Any, dtype: torch.dtype, budget: int) -> None:
        self.model = model
        self.computed = 0  # tokens put through the model so far
        self._dtype = dtype
        self.budget = budget
        self._device = model.device
        self._head = ChunkedHead(model)
        self._fused_norms: Forwards = {}
        if self._device.type == "cuda":
            self._fused_norms = fused_norms(model)
        self._layout: Layout | None = None  # None on the slower path
        self._layout = try_fast_path(self._check_tree_attention, purpose="training")
        if self._layout is None and not self._matches_model():
            raise CuelabError("This model computes its logits in a way that cuelab cannot train.")

    def _check_tree_attention(self) -> Layout:
        if uses_matmul_attention(self._device, self._dtype):
            check_softmax_backward()
        with torch.no_grad():
            self._layout = find_layout(without_peft(self.model))
        if not self._matches_model():
            raise UnsupportedModel("the results would differ from its own")
        return self._layout

    @torch.no_grad()
    def _matches_model(self) -> bool:
        """Compare with the model's own forward pass, on two prompts that start alike."""
        prompt_length = 5
        vocabulary = self.model.get_input_embeddings().num_embeddings
        ids = torch.randint(vocabulary, (2, 12), generator=torch.Generator().manual_seed(0))
        ids[1, :3] = ids[0, :3]
        with self._autocast():
            output = self.model(input_ids=ids.to(self._device), use_cache=False)
        logits = output.logits[:, prompt_length - 1 : -1].float().cpu()  # [2, 7, V]
        expected = logits.log_softmax(-1).gather(2, ids[:, prompt_length:, None]).flatten()

        items = []
        for row in ids.tolist():
            prompt = tuple(row[:prompt_length])
            items.append(Item(prompt=prompt, completion=tuple(row[prompt_length:])))
        found, _ = self.run(self.plan(items))
        error = (found.cpu() - expected).abs().mean() / logits.std()
        tolerance = 1e-3 if self._dtype == torch.float32 else 0.1
        return not error > tolerance  # constant logits give NaN, which is no mismatch

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)

    def plan(self, items: Sequence[Item], use_trunks: bool = True) -> list[Round]:
        return packing.plan(
            items, self.budget, share_prefixes=self._layout is not None, use_trunks=use_trunks
        )

    def run(
        self, rounds: Sequence[Round], temperature: float = 1.0, loss: Loss | None = None
    ) -> tuple[Tensor, float]:
        """Every completion token's log-probability, and the loss, whose gradients go to `.grad`."""
        logprobs = [torch.zeros(0, device=self._device)]
        total_loss = 0.0
        with self._prepared_model(with_gradients=loss is not None):
            for one_round in rounds:
                for pass_logprobs, pass_loss in self._run_round(one_round, temperature, loss):
                    logprobs.append(pass_logprobs)
                    total_loss += pass_loss
        return torch.cat(logprobs), total_loss

    @contextmanager
    def _prepared_model(self, *, with_gradients: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(with_gradients))
            # peft would cast every adapter's input to float32, only for autocast to cast it back.
            stack.enter_context(disable_input_dtype_casting(self.model))
            stack.enter_context(replaced_forwards(self._fused_norms))
            if self._layout:
                stack.enter_context(tree_attention(self.model))
            yield

    def _run_round(
        self, one_round: Round, temperature: float, loss: Loss | None
    ) -> list[tuple[Tensor, float]]:
        """Each pass's log-probabilities and loss."""
        trunk: list[Segment] = []
        trunk_cache: KVCache = {}
        if one_round.trunk:
            trunk = one_round.trunk.prompts
            trunk_cache = self._forward(one_round.trunk, trunk=[], trunk_cache={}).cache

        # The passes' gradients add up in copies of the trunk's keys and values. Then they go back
        # through the trunk together, so it needs only one backward pass.
        copies = trunk_cache
        if loss:
            copies = _detached_copies(trunk_cache)
        results = []
        for forward_pass in one_round.passes:
            output = self._forward(
                forward_pass, trunk=trunk, trunk_cache=copies, temperature=temperature, loss=loss
            )
            if loss:
                output.surrogate.sum().backward()
            results.append((output.logprobs, float(output.loss)))
        if loss:
            _backward_through_trunk(trunk_cache, copies)
        return results

    def _forward(
        self,
        forward_pass: Pass,
        *,
        trunk: list[Segment],
        trunk_cache: KVCache,
        temperature: float = 1.0,
        loss: Loss | None = None,
    ) -> _PassOutput:
        tokens: list[int] = []
        positions: list[int] = []
        for segment in forward_pass.segments:
            tokens += segment.tokens
            positions += range(segment.start, segment.start + len(segment.tokens))
        self.computed += len(tokens)

        inputs: dict[str, Any] = {"input_ids": self._ids(tokens)[None]}
        cache: KVCache = {}
        if self._layout:
            tree = TreeAttention(
                self._layout, forward_pass.segments, trunk=trunk, trunk_cache=trunk_cache
            )
            inputs.update(position_ids=self._ids(positions)[None], tree=tree)
            cache = tree.cache

        head_outputs = []

        def head(hidden: Tensor) -> Tensor:
            output = self._head(
                hidden,
                targets=self._ids(forward_pass.targets),
                first_target=forward_pass.first_target,
                temperature=temperature,
                loss=loss,
                masks=TargetMasks.of(forward_pass.items),
            )
            head_outputs.append(output)
            return output.surrogate

        with self._autocast(), replaced_head(self.model, head):
            # Starting from the model's own output runs the hooks that FSDP has put on it.
            surrogate = self.model(**inputs, use_cache=False).logits
        [output] = head_outputs
        return _PassOutput(
            logprobs=output.logprobs, loss=output.loss, surrogate=surrogate, cache=cache
        )

    def _ids(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _detached_copies(cache: KVCache) -> KVCache:
    """They are in float32, so that gradients add up without loss."""
    copies = {}
    for layer, (keys, values) in cache.items():
        copies[layer] = (
            keys.detach().float().requires_grad_(),
            values.detach().float().requires_grad_(),
        )
    return copies


def _backward_through_trunk(cache: KVCache, copies: KVCache) -> None:
    outputs = []
    grad_outputs = []
    for layer in cache:
        for original, copy in zip(cache[layer], copies[layer], strict=True):
            if original.requires_grad and copy.grad is not None:
                outputs.append(original)
                grad_outputs.append(copy.grad.to(original.dtype))
    if outputs:
        torch.autograd.backward(outputs, grad_outputs)
