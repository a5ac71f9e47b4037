"""One step's tokens, and which of them read the same pages of the KV cache.

A *span* is a run of neighbouring tokens and a run of consecutive pages that they all read. A
prompt that 64 rollouts share is one span, so attention to it is one matrix product, not 64.
"""

from dataclasses import dataclass

import numpy as np

from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cpu.simd import kernel
from cuelab.engines.embedded.layout import Window
from cuelab.engines.embedded.pages import PAGE

# The columns of an array of spans.
FIRST_TOKEN = 0
END_TOKEN = 1  # one past the last
FIRST_PAGE = 2  # counted from the start of the tokens' sequences
PAGE_COUNT = 3
TABLE_OFFSET = 4  # where the ids of these pages start in `Batch.page_tables`
_COLUMNS = 5

# The columns of an array of runs. A *run* is one sequence's tokens in a step.
RUN_START = 0
RUN_LENGTH = 1
RUN_SLOT = 2  # of the sequence's recurrent state


@kernel
def _find_spans(page_tables: Array, table_starts: Array, visible: Array, tile_size: int) -> Array:
    tokens = len(table_starts)
    first_pages = visible[:, 0] // PAGE  # [T]
    last_pages = visible[:, 1] // PAGE  # [T]
    spans = np.empty((4 * tokens, _COLUMNS), np.int64)
    span_count = 0
    latest_span = np.full(tokens, -1, np.int64)  # of those that start at each token

    for tile_start in range(0, tokens, tile_size):
        tile_end = min(tile_start + tile_size, tokens)
        lowest_page = first_pages[tile_start:tile_end].min()
        highest_page = last_pages[tile_start:tile_end].max()
        for page in range(lowest_page, highest_page + 1):
            end = tile_start
            while end < tile_end:
                # Find the tokens from `start` to `end` that all read the same page here.
                start = end
                offset = table_starts[start] + page
                while (
                    end < tile_end
                    and first_pages[end] <= page <= last_pages[end]
                    and page_tables[table_starts[end] + page] == page_tables[offset]
                ):
                    end += 1
                if end == start:  # this token reads no page here
                    end += 1
                    continue

                # If just these tokens also shared the page before, their span grows.
                latest = latest_span[start]
                if (
                    latest >= 0
                    and spans[latest, END_TOKEN] == end
                    and spans[latest, FIRST_PAGE] + spans[latest, PAGE_COUNT] == page
                ):
                    spans[latest, PAGE_COUNT] += 1
                    continue

                if span_count == len(spans):
                    spans = np.concatenate((spans, spans))
                spans[span_count, FIRST_TOKEN] = start
                spans[span_count, END_TOKEN] = end
                spans[span_count, FIRST_PAGE] = page
                spans[span_count, PAGE_COUNT] = 1
                spans[span_count, TABLE_OFFSET] = offset
                latest_span[start] = span_count
                span_count += 1
    return spans[:span_count]


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """T tokens of many sequences laid end to end, with no padding."""

    tokens: Array  # [T]
    positions: Array  # [T]
    page_tables: Array  # each sequence's page ids, end to end
    table_starts: Array  # [T]: where each token's sequence starts in `page_tables`
    slots: Array  # [T]: where each token is stored, as page id * PAGE + offset
    copies: list[tuple[int, int]]  # pages to copy, from and to, before anything is written
    logit_rows: list[int]  # the tokens whose logits are needed
    runs: Array  # [sequences, 3], with the columns above; empty if no layer is recurrent
    state_copies: list[tuple[int, int]]  # like `copies`, for the slots of recurrent states

    def new_state_slots(self) -> Array:
        """Those of the sequences that start in this step. They are cleared after the copies."""
        is_new = self.positions[self.runs[:, RUN_START]] == 0
        return self.runs[is_new, RUN_SLOT]

    def visible(self, window: Window | None) -> Array:
        """[T, 2]: the first and last position that each token attends to."""
        visible = np.zeros((len(self.positions), 2), np.int64)
        visible[:, 1] = self.positions
        if window:
            visible[:, 0] = window.first_visible(self.positions)
        return visible

    def spans(self, visible: Array, tile_size: int) -> Array:
        """One row for each span, with the columns above.

        No span crosses a multiple of `tile_size` tokens, and a token's spans come in order of
        position.
        """
        return _find_spans(self.page_tables, self.table_starts, visible, tile_size)
