"""A 16-lane float vector and raw pointers for Numba.

LLVM lowers the vector to one AVX-512 register, two AVX2 registers or four NEON ones, so each
kernel is written once. Numba has no bfloat16: a `uint16` array stands for one, and `load` and
`store` convert. Nothing here checks bounds.

A function marked `@intrinsic` is called from kernels without its first parameter. It runs at
compile time, on the types of its arguments, and returns a signature and a function that emits the
LLVM code. Functions named `emit_` write such code through llvmlite's `builder`.
"""

import operator
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

LANES = 16
CACHE_LINE = 64  # bytes, which is also the size of a vector
LOG2_E = 1.4426950408889634

_FEATURES = (numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_BF16 = "+avx512bf16" in _FEATURES

kernel: Any = numba.njit(cache=True, error_model="numpy", nogil=True)
parallel_kernel: Any = numba.njit(cache=True, error_model="numpy", nogil=True, parallel=True)

_latest = threading.local()  # both libraries keep their number for each calling thread


def threads() -> int:
    """Give the kernels as many threads as torch has, and return that number."""
    torch_threads = torch.get_num_threads()
    if getattr(_latest, "torch_threads", None) == torch_threads:  # asking Numba is slow
        return _latest.count
    count = int(min(torch_threads, numba.config.NUMBA_NUM_THREADS))
    if numba.get_num_threads() != count:
        numba.set_num_threads(count)
    if torch.get_num_threads() != torch_threads:  # starting Numba resets OpenMP, which they share
        torch.set_num_threads(torch_threads)
    _latest.torch_threads = torch_threads
    _latest.count = count
    return count


@kernel
def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


@kernel
def thread_range(count: int, thread: int, threads: int) -> tuple[int, int]:
    """The start and end of one thread's even share of `count` items."""
    return count * thread // threads, count * (thread + 1) // threads


# Types


class _BFloatType(ir.Type):
    """LLVM's bfloat, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash("bfloat")


I32 = ir.IntType(32)
I64 = ir.IntType(64)
BF16 = _BFloatType()
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
HALF_WORDS = ir.VectorType(ir.IntType(16), LANES)


class _VectorType(types.Type):
    """The vector as Numba's type inference sees it."""

    def __init__(self) -> None:
        super().__init__(name="cuelab.vector")


vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba that a vector is stored as LLVM's FLOATS."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


# Pieces of LLVM code


def constant_words(value: int) -> Any:
    return WORDS([value] * LANES)


def _constant_floats(value: float) -> Any:
    return FLOATS([value] * LANES)


def emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    """Call one of LLVM's own intrinsics."""
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    zeros = ir.VectorType(scalar.type, LANES)(None)
    in_first_lane = builder.insert_element(zeros, scalar, I32(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, WORDS(None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    # The three constants ask for a read, into every level of cache, of data rather than code.
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_reduction(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine all the lanes into one scalar, in four rounds of pairs."""
    for distance in (8, 4, 2, 1):
        partners = WORDS([lane ^ distance for lane in range(LANES)])
        value = combine(value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, I32(0))


def _emit_round_to_bfloat16(builder: Any, value: Any) -> Any:
    if HAS_BF16:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        rounded = emit_call(builder, name, ir.VectorType(BF16, LANES), value)
        return builder.bitcast(rounded, HALF_WORDS)
    # Keep the upper 16 bits, rounding to the nearest value and ties to even.
    bits = builder.bitcast(value, WORDS)
    is_odd = builder.and_(builder.lshr(bits, constant_words(16)), constant_words(1))
    rounded = builder.add(bits, builder.add(is_odd, constant_words(0x7FFF)))
    return builder.trunc(builder.lshr(rounded, constant_words(16)), HALF_WORDS)


# Arithmetic on vectors. Wherever a vector is expected, a scalar stands for 16 copies of itself.


def _vector_operation(emit: Callable[..., Any], *arg_types: Any, returns: Any = vector) -> Any:
    """What an intrinsic must return, for code that `emit(builder, *vectors)` writes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = []
        for arg, arg_type in zip(args, signature.args, strict=True):
            if arg_type == vector:
                operands.append(arg)
            else:
                scalar = context.cast(builder, arg, arg_type, types.float32)
                operands.append(emit_broadcast(builder, scalar))
        return emit(builder, *operands)

    return returns(*arg_types), generate


def _define_operator(python_operator: Any, instruction: str) -> None:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b)

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _vector_operation(emit, a, b)

    # Numba requires this signature to equal the lambda's, so it cannot have annotations.
    @numba.extending.overload(python_operator)
    def _overload(a, b):  # type: ignore[no-untyped-def]
        if vector in (a, b):
            return lambda a, b: apply(a, b)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def fill(_: Any, value: Any) -> Any:
    """The vector with this value in every lane."""
    return _vector_operation(lambda builder, filled: filled, value)


@intrinsic
def lane_numbers(_: Any) -> Any:
    """The vector 0, 1, ..., 15."""
    return _vector_operation(lambda builder: FLOATS([float(lane) for lane in range(LANES)]))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _vector_operation(emit_fma, a, b, c)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if a < b, and `otherwise` if not."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _vector_operation(emit, a, b, then, otherwise)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _vector_operation(_emit_maximum, a, b)


@intrinsic
def reduce_sum(_: Any, a: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        return _emit_reduction(builder, value, builder.fadd)

    return _vector_operation(emit, a, returns=types.float32)


@intrinsic
def reduce_max(_: Any, a: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        return _emit_reduction(builder, value, lambda x, y: _emit_maximum(builder, x, y))

    return _vector_operation(emit, a, returns=types.float32)


# A polynomial for 2**f on [-0.5, 0.5], highest power first. It interpolates at Chebyshev nodes,
# with an error under 1e-8.
_EXP2 = (1.5461445e-4, 1.3400428e-3, 9.6180567e-3, 5.5503272e-2, 0.24022651, 0.69314721, 1.0)
# Adding 1.5 * 2**23 rounds a float32 to an integer, which then sits in the low mantissa bits.
# Adding 127 more turns that integer into a biased exponent.
_EXP2_ROUNDER = 1.5 * 2**23 + 127


@intrinsic
def exp2(_: Any, a: Any) -> Any:
    """2**a to float32 precision for a <= 126, and exactly 0 below -120. NaN stays NaN."""

    def emit(builder: Any, x: Any) -> Any:
        # Split x into an integer and a fraction, so that 2**x = 2**integer * 2**fraction.
        shifted = builder.fadd(x, _constant_floats(_EXP2_ROUNDER))
        integer = builder.fsub(shifted, _constant_floats(_EXP2_ROUNDER))
        fraction = builder.fsub(x, integer)
        polynomial = _constant_floats(_EXP2[0])
        for coefficient in _EXP2[1:]:
            polynomial = emit_fma(builder, polynomial, fraction, _constant_floats(coefficient))
        exponent_bits = builder.shl(builder.bitcast(shifted, WORDS), constant_words(23))
        result = builder.fmul(polynomial, builder.bitcast(exponent_bits, FLOATS))
        underflows = builder.fcmp_ordered("<", x, _constant_floats(-120.0))
        return builder.select(underflows, _constant_floats(0.0), result)

    return _vector_operation(emit, a)


@kernel
def sigmoid_denominator(x: Any) -> Any:
    """1 + exp(-x), kept finite. A sigmoid divides 1 by this, and SiLU divides x."""
    return exp2(maximum(x, -80.0) * -LOG2_E) + 1.0


# Pointers and memory


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """A pointer to an array's first element. It does not keep the array alive; `keep` does."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def keep(_: Any, *arrays: Any) -> Any:
    """Keep arrays alive up to here. Numba frees an array after the last use of its name."""
    return types.void(types.StarArgTuple.from_types(arrays)), lambda *_: None


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """The pointer `offset` elements further on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return base(base, types.int64), generate


@intrinsic
def address(_: Any, base: Any) -> Any:
    """A pointer as an integer, which counts in bytes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], I64)

    return types.int64(base), generate


@intrinsic
def as_words(_: Any, base: Any) -> Any:
    """The same memory as 32-bit words, each of which holds one float32 or two bfloat16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], I32.as_pointer())

    return types.CPointer(types.uint32)(base), generate


@intrinsic
def per_word(_: Any, base: Any) -> Any:
    """How many of a pointer's elements fill a 32-bit word."""
    return types.int64(base), lambda *_: I64(32 // base.dtype.bitwidth)


@intrinsic
def load(_: Any, base: Any, offset: Any) -> Any:
    """The 16 numbers from base[offset] on, as a vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = builder.gep(args[0], [args[1]])
        if base.dtype == types.float32:
            return builder.load(builder.bitcast(source, FLOATS.as_pointer()), align=4)
        # A bfloat16 is the upper half of the float32 with the same value.
        halves = builder.load(builder.bitcast(source, HALF_WORDS.as_pointer()), align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, WORDS), constant_words(16)), FLOATS)

    return vector(base, types.int64), generate


@intrinsic
def store(_: Any, base: Any, offset: Any, value: Any) -> Any:
    """Write a vector to the 16 elements from base[offset] on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = args[2]
        if base.dtype != types.float32:
            data = _emit_round_to_bfloat16(builder, data)
        target = builder.bitcast(builder.gep(args[0], [args[1]]), data.type.as_pointer())
        builder.store(data, target, align=2)

    return types.void(base, types.int64, vector), generate


@intrinsic
def prefetch(_: Any, location: Any) -> Any:
    """Start to fetch the cache line at an address, which need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), generate


@intrinsic
def atomic_increment(_: Any, counter: Any) -> Any:
    """Add one to a counter that threads share, and return its former value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], I64(1), "monotonic")

    return types.int64(counter), generate
