"""Triton kernels for attention over the paged KV cache.

`attend_to_spans` solves each span (see `spans`) as flash attention does, straight from the pages,
and leaves a partial result for each of its tokens. `merge` combines a token's partial results by
their log-sum-exp. All that differs between steps is read from device memory, so a CUDA graph of
these kernels stays valid from step to step.

Shapes use these letters: T tokens, M partial results, KV key-value heads, G query heads for each of
those, and D features in a head.
"""

import triton
import triton.language as tl

from cuelab.engines.embedded import pages, spans
from cuelab.engines.embedded.cuda import Pointer

_PAGE = tl.constexpr(pages.PAGE)
_FIRST_TOKEN = tl.constexpr(spans.FIRST_TOKEN)
_END_TOKEN = tl.constexpr(spans.END_TOKEN)
_FIRST_PAGE = tl.constexpr(spans.FIRST_PAGE)
_PAGE_COUNT = tl.constexpr(spans.PAGE_COUNT)
_TABLE_OFFSET = tl.constexpr(spans.TABLE_OFFSET)
_FIRST_RESULT = tl.constexpr(5)  # one more column: where the span starts in `destinations`
_COLUMNS = tl.constexpr(6)
_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that subtracting it from -inf gives no NaN


@triton.jit
def write_tokens(
    new_keys: "Pointer",  # [T, KV, KEY_DIM]
    new_values: "Pointer",  # [T, KV, VALUE_DIM]
    keys: "Pointer",  # [slots, KV, STORED_DIM]
    values: "Pointer",  # [slots, KV, STORED_DIM]
    slots: "Pointer",  # [T]; negative for padding
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STORED_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    slot = tl.load(slots + token).to(tl.int64)
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    features = tl.arange(0, BLOCK)[None, :]
    sources = token * KV_HEADS + heads
    targets = (slot * KV_HEADS + heads) * STORED_DIM + features
    is_stored = (heads < KV_HEADS) & (slot >= 0)

    mask = is_stored & (features < KEY_DIM)
    key = tl.load(new_keys + sources * KEY_DIM + features, mask=mask)
    tl.store(keys + targets, key, mask=mask)
    mask = is_stored & (features < VALUE_DIM)
    value = tl.load(new_values + sources * VALUE_DIM + features, mask=mask)
    tl.store(values + targets, value, mask=mask)


@triton.jit
def attend_to_spans(
    queries: "Pointer",  # [T, KV * G, KEY_DIM]
    keys: "Pointer",  # [slots, KV, STORED_DIM]
    values: "Pointer",  # [slots, KV, STORED_DIM]
    page_tables: "Pointer",
    visible: "Pointer",  # [T, 2]: the first and last position that each token attends to
    span_table: "Pointer",
    span_count: "Pointer",  # [1]
    destinations: "Pointer",  # [M]: for each token of each span, its row of the next two
    outputs: "Pointer",  # [M, KV * G, VALUE_DIM]
    logsumexps: "Pointer",  # [M, KV * G], in base 2
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STORED_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,  # KEY_DIM, rounded up to a power of two
    VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,  # at least G times the most tokens in a span
    KEYS: tl.constexpr,  # that are read at a time
) -> None:
    kv_head = tl.program_id(0)
    rows = tl.arange(0, ROWS)
    heads = kv_head * GROUP + rows % GROUP  # [ROWS]
    key_features = tl.arange(0, KEY_BLOCK)[None, :]
    value_features = tl.arange(0, VALUE_BLOCK)[None, :]
    is_key_feature = key_features < KEY_DIM
    is_value_feature = value_features < VALUE_DIM

    for number in range(tl.program_id(1), tl.load(span_count), tl.num_programs(1)):
        span = span_table + number * _COLUMNS
        tokens = tl.load(span + _FIRST_TOKEN) + rows // GROUP  # [ROWS]
        is_row = tokens < tl.load(span + _END_TOKEN)
        first_seen = tl.load(visible + 2 * tokens, mask=is_row, other=0)
        last_seen = tl.load(visible + 2 * tokens + 1, mask=is_row, other=0)
        query_rows = queries + (tokens * (KV_HEADS * GROUP) + heads)[:, None] * KEY_DIM
        query = tl.load(query_rows + key_features, mask=is_row[:, None] & is_key_feature, other=0.0)

        table = page_tables + tl.load(span + _TABLE_OFFSET)
        first_position = tl.load(span + _FIRST_PAGE) * _PAGE
        # The rest of a last page holds what an earlier sequence left there.
        length = tl.minimum(
            tl.load(span + _PAGE_COUNT) * _PAGE, tl.max(last_seen, 0) + 1 - first_position
        )
        largest = tl.full([ROWS], _NO_SCORE, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        weighted = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
        for start in range(0, length, KEYS):
            offsets = start + tl.arange(0, KEYS)  # [KEYS]
            is_key = offsets < length
            page = tl.load(table + offsets // _PAGE, mask=is_key, other=0).to(tl.int64)
            places = ((page * _PAGE + offsets % _PAGE) * KV_HEADS + kv_head)[:, None]
            key = tl.load(
                keys + places * STORED_DIM + key_features,
                mask=is_key[:, None] & is_key_feature,
                other=0.0,
            )
            value = tl.load(
                values + places * STORED_DIM + value_features,
                mask=is_key[:, None] & is_value_feature,
                other=0.0,
            )

            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (scale * _LOG2_E)
            positions = (first_position + offsets)[None, :]
            is_seen = (positions >= first_seen[:, None]) & (positions <= last_seen[:, None])
            scores = tl.where(is_seen & is_key[None, :], scores, -float("inf"))  # [ROWS, KEYS]
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights = tl.exp2(scores - new_largest[:, None])
            correction = tl.exp2(largest - new_largest)
            total = total * correction + tl.sum(weights, 1)
            weighted = tl.dot(
                weights.to(value.dtype),
                value,
                weighted * correction[:, None],
                input_precision="ieee",
            )
            largest = new_largest

        result = tl.load(span + _FIRST_RESULT) + rows // GROUP
        destination = tl.load(destinations + result, mask=is_row, other=0).to(tl.int64)
        result_rows = destination * (KV_HEADS * GROUP) + heads  # [ROWS]
        total = tl.where(is_row, total, 1.0)
        tl.store(logsumexps + result_rows, largest + tl.log2(total), mask=is_row)
        tl.store(
            outputs + result_rows[:, None] * VALUE_DIM + value_features,
            weighted / total[:, None],
            mask=is_row[:, None] & is_value_feature,
        )


@triton.jit
def merge(
    outputs: "Pointer",  # [M, HEADS, VALUE_DIM]
    logsumexps: "Pointer",  # [M, HEADS], in base 2
    result_starts: "Pointer",  # [T + 1]: each token's partial results are neighbours
    sinks: "Pointer",  # [HEADS]: a score that takes weight and adds no value; or None
    merged: "Pointer",  # [T, HEADS, VALUE_DIM]
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    features = tl.arange(0, VALUE_BLOCK)[None, :]
    is_head = heads < HEADS
    mask = is_head[:, None] & (features < VALUE_DIM)

    # Starting from a total of 1 at the lowest score leaves padding, which has no results, at 0.
    largest = tl.full([HEAD_BLOCK], _NO_SCORE, tl.float32)
    if sinks is not None:
        largest = tl.load(sinks + heads, mask=is_head, other=0.0).to(tl.float32) * _LOG2_E
    total = tl.full([HEAD_BLOCK], 1.0, tl.float32)
    weighted = tl.zeros([HEAD_BLOCK, VALUE_BLOCK], tl.float32)
    for result in range(tl.load(result_starts + token), tl.load(result_starts + token + 1)):
        rows = (result * HEADS + heads).to(tl.int64)
        logsumexp = tl.load(logsumexps + rows, mask=is_head, other=0.0)
        output = tl.load(outputs + rows[:, None] * VALUE_DIM + features, mask=mask, other=0.0)
        new_largest = tl.maximum(largest, logsumexp)
        weight = tl.exp2(logsumexp - new_largest)
        correction = tl.exp2(largest - new_largest)
        total = total * correction + weight
        weighted = weighted * correction[:, None] + output * weight[:, None]
        largest = new_largest
    places = (token * HEADS + heads)[:, None] * VALUE_DIM + features
    tl.store(merged + places, weighted / total[:, None], mask=mask)
