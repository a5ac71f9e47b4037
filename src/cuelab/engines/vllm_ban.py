"""A ban on vLLM: the logits processor that runs in its workers. vLLM imports this module itself.

A request names its words and its first state, and each worker builds the same mask from the
model's tokenizer. vLLM has two model runners, each with its own interface for a logits processor,
and chooses one as it starts. So the one class here implements both.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor, MoveDirectionality

from cuelab.core.stats import Array
from cuelab.engines.bans import read_ban_argument
from cuelab.engines.embedded.masks import mask_rows
from cuelab.text.ban import WordBan, word_ban
from cuelab.text.tokenizer import Tokenizer

_INTERFACES = [LogitsProcessor]
with suppress(ImportError):  # in older versions, only the first runner takes a processor
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor as SecondInterface

    _INTERFACES.append(SecondInterface)


@dataclass(slots=True, kw_only=True)
class _Row:
    """A request with a ban. `state` is that after the first `read` tokens that it generated."""

    ban: WordBan
    state: str
    prompt_length: int
    read: int = 0
    generated: Sequence[int] = ()  # the first runner's own list, which grows

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.state = self.ban.after(self.state, token)
        self.read += len(tokens)


class BanProcessor(*_INTERFACES):  # type: ignore[misc]
    """It does nothing in a step that has no request with a ban."""

    def __init__(self, vllm_config: Any, states_or_device: Any, *_: Any) -> None:
        self._model_config = vllm_config.model_config
        self._request_states = states_or_device  # used only under the second runner
        self._rows: dict[int, _Row] = {}  # by place in the batch, or under the second by slot

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        from transformers import AutoTokenizer

        config = self._model_config
        revision = config.tokenizer_revision or config.revision
        return Tokenizer(AutoTokenizer.from_pretrained(config.tokenizer, revision=revision))

    def add_request(self, index: int, sampling_params: Any) -> bool:
        """A preempted request is added again, and then reads all its tokens anew."""
        self._rows.pop(index, None)
        argument = read_ban_argument(sampling_params.extra_args)
        if argument is None:
            return False
        self._rows[index] = _Row(
            ban=word_ban(argument.words, self._tokenizer),
            state=argument.state,
            prompt_length=argument.prompt_length,
        )
        return True

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        """The first runner says how its batch has changed, in this order."""
        if batch_update is None:
            return
        for index in batch_update.removed:
            self._rows.pop(index, None)
        for index, sampling_params, _, generated in batch_update.added:
            if self.add_request(index, sampling_params):
                self._rows[index].generated = generated
        for source, target, direction in batch_update.moved:
            moved = self._rows.pop(source, None)
            displaced = self._rows.pop(target, None)
            if moved is not None:
                self._rows[target] = moved
            if displaced is not None and direction == MoveDirectionality.SWAP:
                self._rows[source] = displaced

    def _masks_of_first_runner(self) -> dict[int, Array]:
        masks = {}
        for index, row in self._rows.items():
            row.advance(row.generated[row.read :])
            masks[index] = row.ban.masked(row.state)
        return masks

    def _masks_of_second_runner(self, context: Any) -> dict[int, Array]:
        """Its tokens are on the device. Without speculation, each request has one row."""
        slots = context.idx_mapping_np.tolist()
        if self._rows.keys().isdisjoint(slots):
            return {}
        last_tokens = context.input_ids.tolist()
        positions = context.pos.tolist()
        masks = {}
        for index, slot in enumerate(slots):
            row = self._rows.get(slot)
            if row is None:
                continue
            start = row.prompt_length + row.read
            if positions[index] > start:
                tokens = self._request_states.all_token_ids.gpu[slot, start : positions[index]]
                row.advance(tokens.tolist())
            if positions[index] >= start:
                row.advance([last_tokens[index]])
            masks[index] = row.ban.masked(row.state)
        return masks

    def apply(self, logits: Tensor, context: Any = None) -> Tensor:  # [B, V]
        if context is None:
            masks = self._masks_of_first_runner()
        else:
            masks = self._masks_of_second_runner(context)
        if masks:
            mask_rows(logits, masks)
        return logits
