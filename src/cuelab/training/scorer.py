"""Log-probabilities of completions, and the gradients of a loss on them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor

from cuelab.core.errors import CuelabError
from cuelab.engines.embedded.layout import Layout, find_layout
from cuelab.training.attention import Held, TreeAttention, tree_attention
from cuelab.training.head import Head, Loss, replaced_head
from cuelab.training.packing import Item, Pass, Round, plan

log = logging.getLogger(__name__)

_MODEL_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, LookupError)


class Scorer:
    def __init__(self, model: Any, dtype: torch.dtype, budget: int) -> None:
        """`dtype` is that of the arithmetic, and `budget` the tokens in a pass."""
        self.model, self._dtype, self._budget, self._device = model, dtype, budget, model.device
        self._head, self.computed = Head(model), 0  # tokens put through the model
        self._layout: Layout | None = None
        try:
            with torch.no_grad():
                self._layout = find_layout(
                    model.get_base_model() if hasattr(model, "peft_config") else model
                )
            shares = self._layout is not None and self._matches_model()
        except _MODEL_ERRORS:
            shares = False
        if not shares:
            log.warning("This model trains on the slower path, with no shared prompts.")
            self._layout = None
            if not self._matches_model():
                raise CuelabError(
                    "This model computes its logits in a way that cuelab cannot train."
                )

    @torch.no_grad()
    def _matches_model(self) -> bool:
        size = self.model.get_input_embeddings().num_embeddings
        ids = torch.randint(size, (2, 12), generator=torch.Generator().manual_seed(0))
        ids[1, :3] = ids[0, :3]
        with self._autocast():
            logits = self.model(input_ids=ids.to(self._device), use_cache=False).logits[:, 4:-1]
        expected = logits.float().log_softmax(-1).cpu().gather(2, ids[:, 5:, None]).flatten()
        found, _ = self.run(
            self.plan([Item(tuple(row[:5]), tuple(row[5:])) for row in ids.tolist()])
        )
        error = (found.cpu() - expected).abs().mean() / logits.float().std().cpu()
        return not error > (1e-3 if self._dtype == torch.float32 else 0.1)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)

    def plan(self, items: Sequence[Item], hold: bool = True) -> list[Round]:
        return plan(items, self._budget, share=self._layout is not None, hold=hold)

    @contextmanager
    def _running(self, learning: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(learning))
            stack.enter_context(disable_input_dtype_casting(self.model))  # autocast does better
            if self._layout:
                stack.enter_context(tree_attention(self.model))
            yield

    def _forward(
        self, step: Pass, earlier: Pass | None, held: Held, temperature: float, loss: Loss | None
    ) -> tuple[Tensor, Tensor, Tensor, Held]:
        """Log-probabilities, the loss, where its backward pass starts, and the keys and values."""

        def tensor(values: Any) -> Tensor:
            return torch.tensor(list(values), dtype=torch.long, device=self._device)

        segments, results, inputs = step.segments, list[Tensor](), {}
        ids = tensor(token for segment in segments for token in segment.tokens)
        self.computed += len(ids)
        if self._layout:
            tree = TreeAttention(self._layout, segments, earlier.shared if earlier else [], held)
            positions = tensor(s.start + n for s in segments for n in range(len(s.tokens)))
            inputs = {"position_ids": positions[None], "tree": tree}

        def head(hidden: Tensor) -> Tensor:
            results.extend(self._head(hidden, tensor(step.targets), step.first, temperature, loss))
            return results[2]

        with self._autocast(), replaced_head(self.model, head):
            link = self.model(input_ids=ids[None], use_cache=False, **inputs).logits
        return results[0], results[1], link, tree.made if self._layout else {}

    def run(
        self, rounds: Sequence[Round], temperature: float = 1.0, loss: Loss | None = None
    ) -> tuple[Tensor, float]:
        """Every completion token's log-probability, and the loss, whose gradients are added up."""
        logprobs, total = [torch.zeros(0, device=self._device)], 0.0
        with self._running(loss is not None):
            for batch in rounds:
                made = self._forward(batch.trunk, None, {}, 1, None)[3] if batch.trunk else {}
                # The passes' gradients gather in copies, and go back through the trunk together.
                held = {
                    layer: (_copy(keys, bool(loss)), _copy(values, bool(loss)))
                    for layer, (keys, values) in made.items()
                }
                for step in batch.passes:
                    logp, value, link, _ = self._forward(step, batch.trunk, held, temperature, loss)
                    logprobs.append(logp)
                    total += float(value)
                    if loss:
                        link.sum().backward()
                ends = [
                    (end, copy.grad.to(end.dtype))
                    for layer in made
                    for end, copy in zip(made[layer], held[layer], strict=True)
                    if end.requires_grad and copy.grad is not None
                ]
                if ends:
                    torch.autograd.backward([end for end, _ in ends], [pull for _, pull in ends])
        return torch.cat(logprobs), total


def _copy(tensor: Tensor, learning: bool) -> Tensor:
    return tensor.detach().float().requires_grad_() if learning else tensor
