"""The one matrix-product kernel, which serves the linear layers and both halves of attention.

It computes up to 6 rows and 64 columns of a product, with all the sums held in registers. That
takes code that is unrolled for each number of rows, so the kernel is generated as LLVM code.

Its right operand comes as *panels*. A panel is 16 columns wide and stored step by step: each
step is 16 words, and a word holds one float32 or two consecutive bfloat16 of a column. A packed
weight matrix is a list of panels, and so is the KV cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.simd import FLOATS, I32, I64, LANES, WORDS, kernel

ROWS = 6  # most rows in one call
PANELS = 4  # panels side by side in one call
WIDTH = PANELS * LANES  # columns in one call
_ACCUMULATORS = 24 if simd.HAS_AVX512 else 6  # vectors of sums that fit in the registers


class _Operands(NamedTuple):
    """The arguments of `multiply`, as LLVM values."""

    out: Any
    out_stride: Any
    left: Any
    left_stride: Any
    rows: Any
    panels: Any
    chunks: Any
    steps: Any
    accumulate: Any
    prefetches: Any


def _emit_multiply_add(builder: Any, sums: Any, left: Any, right: Any, *, bfloat16: bool) -> Any:
    """sums + left * right, for vectors of words. With bfloat16, each word adds two products."""

    def add_product(sums: Any, a: Any, b: Any) -> Any:
        return simd.emit_fma(builder, builder.bitcast(a, FLOATS), builder.bitcast(b, FLOATS), sums)

    if not bfloat16:
        return add_product(sums, left, right)
    if simd.HAS_BF16:
        pairs = ir.VectorType(simd.BF16, 2 * LANES)
        operands = (sums, builder.bitcast(right, pairs), builder.bitcast(left, pairs))
        return simd.emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, *operands)
    # Without that instruction, each half of a word is widened to a float32 of its own.
    upper_half = simd.constant_words(-0x10000)
    sums = add_product(sums, builder.and_(left, upper_half), builder.and_(right, upper_half))
    half_a_word = simd.constant_words(16)
    return add_product(sums, builder.shl(left, half_a_word), builder.shl(right, half_a_word))


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop of at least one pass. LLVM cannot unroll it, which would spill the sums to memory."""
    counter = cgutils.alloca_once(builder, I64)
    builder.store(I64(0), counter)
    body = builder.append_basic_block()
    end = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.load(counter)
    yield index
    next_index = builder.add(index, I64(1))
    builder.store(next_index, counter)
    # This empty piece of assembly returns its input, and hides the number of passes from LLVM.
    opaque = builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [next_index], side_effect=False)
    builder.cbranch(builder.icmp_signed("<", opaque, count), body, end)
    builder.position_at_end(end)


def _emit_prefetches(builder: Any, prefetches: Any, depth: Any) -> None:
    for stream in cgutils.unpack_tuple(builder, prefetches):
        start, bytes_per_step = cgutils.unpack_tuple(builder, stream)
        simd.emit_prefetch(builder, builder.add(start, builder.mul(depth, bytes_per_step)))


def _emit_tile(
    builder: Any, operands: _Operands, *, rows: int, panels: range, bfloat16: bool
) -> None:
    """Emit the loops for these rows and panels of the result, whose sums all stay in registers."""

    def output_pointer(row: int, panel: int) -> Any:
        offset = builder.add(builder.mul(operands.out_stride, I64(row)), I64(panel * LANES))
        return builder.bitcast(builder.gep(operands.out, [offset]), FLOATS.as_pointer())

    sums = {}  # one vector for each row and panel
    left_rows = []
    for row in range(rows):
        for panel in panels:
            sums[row, panel] = cgutils.alloca_once(builder, FLOATS)
            builder.store(FLOATS(None), sums[row, panel])
        row_start = builder.gep(operands.left, [builder.mul(operands.left_stride, I64(row))])
        left_rows.append(builder.bitcast(row_start, I32.as_pointer()))
    with builder.if_then(operands.accumulate):
        for (row, panel), cell in sums.items():
            builder.store(builder.load(output_pointer(row, panel), align=4), cell)

    with cgutils.for_range(builder, operands.chunks) as chunk:
        addresses = builder.gep(operands.panels, [builder.mul(chunk.index, I64(PANELS))])
        panel_starts = {}
        for panel in panels:
            address = builder.load(builder.gep(addresses, [I64(panel)]))
            panel_starts[panel] = builder.inttoptr(address, WORDS.as_pointer())

        with _rolled_loop(builder, operands.steps) as step:
            depth = builder.add(builder.mul(chunk.index, operands.steps), step)
            if panels.start == 0:  # the first tile prefetches for the whole call
                _emit_prefetches(builder, operands.prefetches, depth)
            right = {}
            for panel in panels:
                right[panel] = builder.load(builder.gep(panel_starts[panel], [step]), align=4)
            for row in range(rows):
                word = builder.load(builder.gep(left_rows[row], [depth]))
                left = simd.emit_broadcast(builder, word)
                for panel in panels:
                    before = builder.load(sums[row, panel])
                    after = _emit_multiply_add(
                        builder, before, left, right[panel], bfloat16=bfloat16
                    )
                    builder.store(after, sums[row, panel])

    for (row, panel), cell in sums.items():
        builder.store(builder.load(cell), output_pointer(row, panel), align=4)


def _panels_per_tile(rows: int) -> int:
    panels = PANELS
    while rows * panels > _ACCUMULATORS:
        panels //= 2
    return panels


@intrinsic
def _multiply(
    _: Any,
    out: Any,
    out_stride: Any,
    left: Any,
    left_stride: Any,
    rows: Any,
    panels: Any,
    chunks: Any,
    steps: Any,
    accumulate: Any,
    prefetches: Any,
) -> Any:
    bfloat16 = left.dtype == types.uint16

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        operands = _Operands(*args)
        for row_count in range(1, ROWS + 1):
            width = _panels_per_tile(row_count)
            with builder.if_then(builder.icmp_signed("==", operands.rows, I64(row_count))):
                for first in range(0, PANELS, width):
                    tile = range(first, first + width)
                    _emit_tile(builder, operands, rows=row_count, panels=tile, bfloat16=bfloat16)

    argument_types = _Operands(
        out=out,
        out_stride=types.int64,
        left=left,
        left_stride=types.int64,
        rows=types.int64,
        panels=panels,
        chunks=types.int64,
        steps=types.int64,
        accumulate=types.boolean,
        prefetches=prefetches,
    )
    return types.void(*argument_types), generate


@kernel
def multiply(
    out: Any,
    out_stride: int,
    left: Any,
    left_stride: int,
    rows: int,
    panels: Any,
    chunks: int,
    steps: int,
    accumulate: bool,
    prefetches: tuple[tuple[int, int], ...],
) -> None:
    """out[rows, WIDTH] = left[rows, chunks * steps words] @ panels, or += with `accumulate`.

    `panels` points to [chunks, PANELS] addresses of panels that are each `steps` deep. Each pair in
    `prefetches` is an address to prefetch from during the product, and the bytes to go in a step.
    """
    _multiply(
        out, out_stride, left, left_stride, rows, panels, chunks, steps, accumulate, prefetches
    )
