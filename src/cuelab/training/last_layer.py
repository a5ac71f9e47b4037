"""Forward passes that are run once, and from then on repeat only the model's last layer.

A search for an edit to the last layer scores the same sequences many times, and nothing before that
layer changes. So the first pass records the layer's arguments, and later passes skip the earlier
layers and replay them. The model's own code still applies its final norm, head and logit scaling.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cuelab.engines.embedded.hidden import decoder_layers
from cuelab.engines.internals.torch_internals import replaced_forwards
from cuelab.engines.protocol import Ids

_BATCH_TOKENS = 1024


class CachedBatch:
    """B sequences, padded on the right, where no real position of a causal model can see it."""

    def __init__(self, model: Any, sequences: Sequence[Ids]) -> None:
        self._model = model
        *self._earlier_layers, self._last_layer = decoder_layers(model)
        rows = [torch.tensor(list(sequence)) for sequence in sequences]
        self._ids = pad_sequence(rows, batch_first=True).to(model.device)  # [B, T]
        self._lengths = torch.tensor(list(map(len, rows)), device=model.device)[:, None]  # [B, 1]
        positions = torch.arange(self._ids.shape[1], device=model.device)
        self.is_real = positions < self._lengths  # [B, T]: false for padding
        # The first pass records these two.
        self._last_layer_arguments: Any = None
        self._earlier_output: Any = None

    def logits(self, last: int) -> Tensor:
        """[B, last, V]: the logits at each sequence's last positions."""
        device = self._ids.device
        rows = torch.arange(len(self._ids), device=device)[:, None]  # [B, 1]
        positions = self._lengths - last + torch.arange(last, device=device)  # [B, last]

        def select_positions(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0][rows, positions]

        with ExitStack() as stack:
            if self._last_layer_arguments:
                skipped = dict.fromkeys(self._earlier_layers, self._replay_output)
                stack.enter_context(replaced_forwards(skipped))
            elif self._earlier_layers:
                stack.enter_context(self._earlier_layers[-1].register_forward_hook(self._record))
            stack.enter_context(
                self._last_layer.register_forward_pre_hook(self._first_arguments, with_kwargs=True)
            )
            head = self._model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(select_positions))
            return self._model(input_ids=self._ids, use_cache=False).logits

    def _record(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        self._earlier_output = output

    def _replay_output(self, *_: Any, **__: Any) -> Any:
        """A skipped layer must still return something of the form that the model expects."""
        return self._earlier_output

    def _first_arguments(self, _layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """Give the last layer, every time, the arguments that it got in the first pass."""
        if self._last_layer_arguments is None:
            self._last_layer_arguments = (args, kwargs)
        return self._last_layer_arguments


def cached_batches(model: Any, sequences: Sequence[Ids]) -> Iterator[CachedBatch]:
    """Sequences of similar length share a batch, so their order is not kept."""
    waiting = sorted(sequences, key=len, reverse=True)
    while waiting:
        size = max(1, _BATCH_TOKENS // len(waiting[0]))
        yield CachedBatch(model, waiting[:size])
        del waiting[:size]
