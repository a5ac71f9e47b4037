"""Forward passes that are run once, and from then on repeat only the model's last layer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cuelab.engines.embedded.hidden import decoder_layers
from cuelab.engines.embedded.layout import swapped
from cuelab.engines.protocol import Ids

_TOKENS = 1024  # in a batch


class Batch:
    """Padded on the right, which no earlier position of a causal model can see."""

    def __init__(self, model: Any, rows: Sequence[Ids]) -> None:
        self._model, self._layers = model, decoder_layers(model)
        self._ids = pad_sequence([torch.tensor(list(row)) for row in rows], True).to(model.device)
        self._lengths = torch.tensor(list(map(len, rows)), device=model.device)[:, None]
        self.real = torch.arange(self._ids.shape[1], device=model.device) < self._lengths  # [B, T]
        self._given: Any = None  # the last layer's arguments
        self._passed: Any = None  # the output of the layer before it

    def _arguments(self, _: Any, arguments: Any, keywords: Any) -> Any:
        self._given = self._given or (arguments, keywords)
        return self._given

    def logits(self, keep: int) -> Tensor:
        """[B, keep, V] at each row's last positions."""
        *earlier, last = self._layers
        rows = torch.arange(len(self._ids), device=self._ids.device)[:, None]
        places = self._lengths - keep + torch.arange(keep, device=self._ids.device)
        head = self._model.get_output_embeddings()
        with ExitStack() as stack:
            if self._given:
                stack.enter_context(swapped(dict.fromkeys(earlier, lambda *_, **__: self._passed)))
            elif earlier:
                keeping = earlier[-1].register_forward_hook(
                    lambda *io: setattr(self, "_passed", io[2])
                )
                stack.enter_context(keeping)
            stack.enter_context(last.register_forward_pre_hook(self._arguments, with_kwargs=True))
            stack.enter_context(head.register_forward_pre_hook(lambda _, x: x[0][rows, places]))
            return self._model(input_ids=self._ids, use_cache=False).logits


def batches(model: Any, rows: Sequence[Ids]) -> Iterator[Batch]:
    waiting = sorted(rows, key=len, reverse=True)
    while waiting:
        size = max(1, _TOKENS // len(waiting[0]))
        yield Batch(model, waiting[:size])
        del waiting[:size]
