"""Attention over the paged KV cache.

The queries that share a page meet it in one matrix product. Each query's scores then get one
softmax, so its result does not depend on which pages it shared.

A head's keys and its values each have a *plane* of pages, so that neighbouring rows read
neighbouring memory. A page of keys is a panel whose columns are its 16 tokens, and a page of
values is several panels whose columns are the features. See `multiply` for panels.

The step's tokens are cut into *tiles*. Threads take one *item* at a time, which is one tile for one
key-value head. An item has a row for each of its tokens and each query head of the group.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cpu.multiply import PANELS, ROWS, WIDTH, multiply
from cuelab.engines.embedded.cpu.simd import CACHE_LINE, LANES, at, kernel, load, pointer, store
from cuelab.engines.embedded.pages import PAGE
from cuelab.engines.embedded.spans import (
    END_TOKEN,
    FIRST_PAGE,
    FIRST_TOKEN,
    PAGE_COUNT,
    TABLE_OFFSET,
)

# A *block* is a piece of a span with at most PANELS pages, which is what `multiply` takes at once.
# It has a span's first four columns, and then the ids of its pages.
_PAGE_IDS = 4
_BLOCK_COLUMNS = _PAGE_IDS + PANELS


@kernel
def plan_blocks(
    spans: Array, page_tables: Array, tile_size: int, tiles: int
) -> tuple[Array, Array]:
    """Cut spans into blocks. The second result [tiles + 1] says where each tile's blocks start."""
    block_count = ((spans[:, PAGE_COUNT] + PANELS - 1) // PANELS).sum()
    blocks = np.empty((block_count, _BLOCK_COLUMNS), np.int64)
    tile_starts = np.zeros(tiles + 1, np.int64)
    block = 0
    for span in range(len(spans)):
        for page in range(0, spans[span, PAGE_COUNT], PANELS):
            page_count = min(PANELS, spans[span, PAGE_COUNT] - page)
            blocks[block, FIRST_TOKEN] = spans[span, FIRST_TOKEN]
            blocks[block, END_TOKEN] = spans[span, END_TOKEN]
            blocks[block, FIRST_PAGE] = spans[span, FIRST_PAGE] + page
            blocks[block, PAGE_COUNT] = page_count
            for panel in range(PANELS):  # a short block repeats its last page
                offset = spans[span, TABLE_OFFSET] + page + min(panel, page_count - 1)
                blocks[block, _PAGE_IDS + panel] = page_tables[offset]
            block += 1
        tile = spans[span, FIRST_TOKEN] // tile_size
        tile_starts[tile + 1] = block
    return blocks, tile_starts


# Writing to the cache


@kernel
def write_token(
    key_page: Any, plane_size: int, slot: int, key: Any, value: Any, head_dim: int
) -> None:
    """Store one head's key and value, which are already in the cache's precision.

    The page of values lies `plane_size` elements after the page of keys.
    """
    per_word = simd.per_word(key_page)
    key_words = simd.as_words(key)
    page_words = simd.as_words(key_page)
    for step in range(head_dim // per_word):
        page_words[step * PAGE + slot] = key_words[step]

    # In a panel of values, a word holds one feature of one token, or of two in bfloat16.
    step, place_in_word = divmod(slot, per_word)
    for panel in range(head_dim // LANES):
        panel_start = at(key_page, plane_size + panel * PAGE * LANES)
        target = at(panel_start, step * LANES * per_word + place_in_word)
        for lane in range(LANES):
            target[lane * per_word] = value[panel * LANES + lane]


@kernel
def write_tokens(
    keys: Array,  # [T, KV, D]
    values: Array,  # [T, KV, D]
    slots: Array,  # [T]: page id * PAGE + offset
    cache: Array,  # [KV, 2, pages, PAGE * D]
) -> None:
    tokens, kv_heads, head_dim = keys.shape
    page_size = PAGE * head_dim
    plane_size = cache.shape[2] * page_size
    for token in range(tokens):
        page, slot = divmod(slots[token], PAGE)
        for head in range(kv_heads):
            offset = (token * kv_heads + head) * head_dim
            write_token(
                key_page=at(pointer(cache), 2 * head * plane_size + page * page_size),
                plane_size=plane_size,
                slot=slot,
                key=at(pointer(keys), offset),
                value=at(pointer(values), offset),
                head_dim=head_dim,
            )


# Prefetching
#
# Memory bandwidth is the limit, so memory must stay busy during the arithmetic on shared pages too.
# Each thread lists the pages that it will read in a ring buffer, and prefetches along that list as
# it computes. The ring is an array that starts with these fields.

_LISTED = 0  # how many pages have been listed so far
_FETCHED = 1  # how many have been prefetched
_READ = 2  # how many have been read
_INDEX_MASK = 3  # the ring's capacity, which is a power of two, minus one
_ADDRESSES = 4  # where the pages' addresses start

# The fewest and the most pages that may be prefetched and not yet read.
_MIN_LEAD = 4
_MAX_LEAD = 160


@kernel
def _new_ring(tile_starts: Array) -> Array:
    """A ring with room for the keys and values of two items."""
    most_pages = PANELS * np.diff(tile_starts).max()
    capacity = 1
    while capacity < 4 * most_pages:
        capacity *= 2
    ring = np.zeros(_ADDRESSES + capacity, np.int64)
    ring[_INDEX_MASK] = capacity - 1
    return ring


@kernel
def _list_pages(ring: Any, blocks: Array, plane_address: int, page_bytes: int) -> None:
    for block in range(len(blocks)):
        for page in range(blocks[block, PAGE_COUNT]):
            address = plane_address + blocks[block, _PAGE_IDS + page] * page_bytes
            ring[_ADDRESSES + (ring[_LISTED] & ring[_INDEX_MASK])] = address
            ring[_LISTED] += 1


@kernel
def _prefetch_next(ring: Any, page_bytes: int) -> None:
    """Prefetch one more page, or as many as restore the least lead."""
    goal = max(ring[_FETCHED] + 1, ring[_READ] + _MIN_LEAD)
    goal = min(goal, ring[_READ] + _MAX_LEAD, ring[_LISTED])
    while ring[_FETCHED] < goal:
        address = ring[_ADDRESSES + (ring[_FETCHED] & ring[_INDEX_MASK])]
        for offset in range(0, page_bytes, CACHE_LINE):
            simd.prefetch(address + offset)
        ring[_FETCHED] += 1


# One item


class _Item(NamedTuple):
    """One tile of tokens for one key-value head."""

    first_token: int
    group_size: int
    head_dim: int
    first_page: int  # the page of the tokens' sequences that column 0 of the scores stands for
    blocks: Any  # a pointer to the first of its blocks
    block_count: int
    keys_address: int  # of the head's plane of keys
    values_address: int
    page_bytes: int  # of one head's keys in a page, and of its values


@kernel
def _block_rows(item: _Item, block: Any) -> tuple[int, int]:
    """The start and end of the item's rows that read a block."""
    first_row = (block[FIRST_TOKEN] - item.first_token) * item.group_size
    end_row = (block[END_TOKEN] - item.first_token) * item.group_size
    return first_row, end_row


@kernel
def _multiply_keys(
    item: _Item, queries: Any, scores: Any, stride: int, panels: Any, ring: Any
) -> None:
    """scores [rows, stride] = queries [rows, D] @ keys.T. `panels` is scratch space."""
    for index in range(item.block_count):
        block = at(item.blocks, index * _BLOCK_COLUMNS)
        ring[_READ] += block[PAGE_COUNT]
        for panel in range(PANELS):
            panels[panel] = item.keys_address + block[_PAGE_IDS + panel] * item.page_bytes
        # A short block spills into later columns, which later blocks then overwrite.
        first_column = (block[FIRST_PAGE] - item.first_page) * PAGE
        first_row, end_row = _block_rows(item, block)
        for row in range(first_row, end_row, ROWS):
            _prefetch_next(ring, item.page_bytes)
            multiply(
                out=at(scores, row * stride + first_column),
                out_stride=stride,
                left=at(queries, row * item.head_dim),
                left_stride=item.head_dim,
                rows=min(ROWS, end_row - row),
                panels=panels,
                chunks=1,
                steps=item.head_dim // simd.per_word(queries),
                accumulate=False,
                prefetches=(),
            )


@kernel
def _softmax(scores: Any, weights: Any, first: int, last: int, scale: float, sink: float) -> float:
    """Write one row's unnormalised weights, and return their sum with the sink's weight.

    Only the columns from `first` to `last` count. The others get weight 0, up to the end of the
    page that holds `last`.
    """
    first_vector = first - first % LANES
    last_vector = last - last % LANES
    lanes = simd.lane_numbers()
    masked = simd.if_less(last - last_vector, lanes, -np.inf, load(scores, last_vector))
    store(scores, last_vector, masked)
    if first > first_vector:
        masked = simd.if_less(lanes, first - first_vector, -np.inf, load(scores, first_vector))
        store(scores, first_vector, masked)
    for column in range(0, first_vector, LANES):
        store(weights, column, simd.fill(0.0))

    lane_maxima = simd.fill(-np.inf)
    for column in range(first_vector, last_vector + 1, LANES):
        lane_maxima = simd.maximum(lane_maxima, load(scores, column))
    largest = simd.reduce_max(lane_maxima)

    sums = simd.fill(0.0)
    for column in range(first_vector, last_vector + 1, LANES):
        weight = simd.exp2((load(scores, column) - largest) * scale)
        store(weights, column, weight)
        sums = sums + weight
    total = simd.reduce_sum(sums)
    if sink > -np.inf:
        total += np.float32(np.exp2(sink * simd.LOG2_E - largest * scale))
    return total


@kernel
def _multiply_values(
    item: _Item, weights: Any, stride: int, sums: Any, sums_stride: int, panels: Any, ring: Any
) -> None:
    """sums [rows, sums_stride] += weights [rows, stride] @ values. `panels` is scratch space."""
    steps = PAGE // simd.per_word(weights)
    last_panel = item.head_dim // LANES - 1
    for index in range(item.block_count):
        block = at(item.blocks, index * _BLOCK_COLUMNS)
        ring[_READ] += block[PAGE_COUNT]
        page_count = block[PAGE_COUNT]
        first_column = (block[FIRST_PAGE] - item.first_page) * PAGE
        first_row, end_row = _block_rows(item, block)
        for feature in range(0, item.head_dim, WIDTH):
            for page in range(page_count):
                page_address = item.values_address + block[_PAGE_IDS + page] * item.page_bytes
                for panel in range(PANELS):  # past the head's end, its last panel is repeated
                    offset = min(feature // LANES + panel, last_panel) * steps * CACHE_LINE
                    panels[page * PANELS + panel] = page_address + offset
            for row in range(first_row, end_row, ROWS):
                _prefetch_next(ring, item.page_bytes)
                multiply(
                    out=at(sums, row * sums_stride + feature),
                    out_stride=sums_stride,
                    left=at(weights, row * stride + first_column),
                    left_stride=stride,
                    rows=min(ROWS, end_row - row),
                    panels=panels,
                    chunks=page_count,
                    steps=steps,
                    accumulate=True,
                    prefetches=(),
                )


# Sharing the items among threads


@kernel
def _take_item(counters: Array, thread: int, kv_heads: int, tiles: int) -> int:
    """The next item, as head * tiles + tile, or kv_heads * tiles when none is left.

    A thread starts on the tokens that it has just projected, which are in its cache. Then it
    steals work from the others.
    """
    threads = len(counters)
    for offset in range(threads):
        owner = (thread + offset) % threads
        first_tile, end_tile = simd.thread_range(tiles, owner, threads)
        owned_tiles = end_tile - first_tile
        taken = simd.atomic_increment(at(pointer(counters), owner * counters.shape[1]))
        if taken < kv_heads * owned_tiles:
            head, tile = divmod(taken, owned_tiles)
            return head * tiles + first_tile + tile
    return kv_heads * tiles


@kernel
def _attend_part(
    queries: Array,
    cache: Array,
    blocks: Array,
    tile_starts: Array,
    visible: Array,
    tile_size: int,
    scale: float,
    sinks: Array,
    out: Array,
    scores: Array,
    weights: Array,
    counters: Array,
    thread: int,
) -> None:
    """One thread takes items until none is left."""
    kv_heads, tokens, group_size, head_dim = queries.shape
    tiles = len(tile_starts) - 1
    stride = scores.shape[1]
    page_bytes = PAGE * head_dim * 4 // simd.per_word(pointer(queries))
    plane_bytes = cache.strides[1]
    cache_address = simd.address(pointer(cache))

    sums_stride = simd.ceil_div(head_dim, WIDTH) * WIDTH
    sums = np.empty((tile_size * group_size, sums_stride), np.float32)
    normalisers = np.empty(tile_size * group_size, np.float32)
    panel_addresses = np.empty(PANELS * PANELS, np.int64)
    ring_array = _new_ring(tile_starts)
    ring = pointer(ring_array)

    # Each item is taken one turn early, so that prefetching can run on into its pages.
    upcoming = -1
    while upcoming < kv_heads * tiles:
        current = upcoming
        upcoming = _take_item(counters, thread, kv_heads, tiles)
        head, tile = divmod(upcoming, tiles)
        if head < kv_heads:
            upcoming_blocks = blocks[tile_starts[tile] : tile_starts[tile + 1]]
            for plane in (2 * head, 2 * head + 1):  # keys, then values
                _list_pages(ring, upcoming_blocks, cache_address + plane * plane_bytes, page_bytes)
        if current < 0:
            continue

        head, tile = divmod(current, tiles)
        first_token = tile * tile_size
        end_token = min(first_token + tile_size, tokens)
        first_page = visible[first_token, 0] // PAGE
        for token in range(first_token, end_token):
            first_page = min(first_page, visible[token, 0] // PAGE)
        item = _Item(
            first_token=first_token,
            group_size=group_size,
            head_dim=head_dim,
            first_page=first_page,
            blocks=at(pointer(blocks), tile_starts[tile] * _BLOCK_COLUMNS),
            block_count=tile_starts[tile + 1] - tile_starts[tile],
            keys_address=cache_address + 2 * head * plane_bytes,
            values_address=cache_address + (2 * head + 1) * plane_bytes,
            page_bytes=page_bytes,
        )

        _multiply_keys(
            item,
            queries=at(pointer(queries), (head * tokens + first_token) * group_size * head_dim),
            scores=pointer(scores),
            stride=stride,
            panels=pointer(panel_addresses),
            ring=ring,
        )

        for row in range((end_token - first_token) * group_size):
            token = first_token + row // group_size
            _prefetch_next(ring, page_bytes)
            sink = -np.inf
            if sinks.size:
                sink = sinks[head * group_size + row % group_size]
            normalisers[row] = 1 / _softmax(
                scores=at(pointer(scores), row * stride),
                weights=at(pointer(weights), row * stride),
                first=visible[token, 0] - first_page * PAGE,
                last=visible[token, 1] - first_page * PAGE,
                scale=scale,
                sink=sink,
            )
            for feature in range(0, sums_stride, LANES):
                store(pointer(sums), row * sums_stride + feature, simd.fill(0.0))

        _multiply_values(
            item,
            weights=pointer(weights),
            stride=stride,
            sums=pointer(sums),
            sums_stride=sums_stride,
            panels=pointer(panel_addresses),
            ring=ring,
        )

        for token in range(first_token, end_token):
            for member in range(group_size):
                row = (token - first_token) * group_size + member
                query_head = head * group_size + member
                result = at(pointer(out), (token * kv_heads * group_size + query_head) * head_dim)
                for feature in range(0, head_dim, LANES):
                    total = load(pointer(sums), row * sums_stride + feature)
                    store(result, feature, total * normalisers[row])
    simd.keep(sums, panel_addresses, ring_array)


@simd.parallel_kernel
def attend(
    queries: Array,  # [KV, T, G, D]
    cache: Array,  # [KV, 2, pages, PAGE * D]
    blocks: Array,  # from `plan_blocks`
    tile_starts: Array,  # from `plan_blocks`
    visible: Array,  # [T, 2]: the first and last position that each token attends to
    tile_size: int,
    scale: float,  # includes log2(e)
    sinks: Array,  # [KV * G], or empty
    out: Array,  # [T, KV * G * D]
    scores: Array,  # [threads, tile_size * G, columns]: scratch space
    weights: Array,  # the same, in the cache's precision
    counters: Array,  # [threads, 8]: zeros, which give each thread's counter its own cache line
) -> None:
    for thread in prange(len(scores)):
        _attend_part(
            queries=queries,
            cache=cache,
            blocks=blocks,
            tile_starts=tile_starts,
            visible=visible,
            tile_size=tile_size,
            scale=scale,
            sinks=sinks,
            out=out,
            scores=scores[thread],
            weights=weights[thread],
            counters=counters,
            thread=np.int64(thread),
        )
