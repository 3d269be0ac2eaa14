"""Arithmetic that every kernel shares, written to mean the same on each Triton, each card and the interpreter.

Elementwise work is done in fp32: bf16 arithmetic aborts the compiler on gfx10 and truncates on gfx11 and gfx12.
"""

from . import gpu
from .language import tl, triton

# The interpreter truncates casts to bf16 and cannot multiply bf16 tiles.
_INTERPRETED = tl.constexpr(gpu.INTERPRETED)

# Where a softmax's maximum starts. From -inf, a tile of scores that are all -inf would give `-inf - -inf`.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def index(i: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """32-bit offsets where they suffice: they cost fewer registers and allow AMD's buffer instructions."""
    if WIDE:
        i = i.to(tl.int64)
    return i


@triton.jit
def row_start(row: tl.tensor, inner: tl.tensor, stride_outer: tl.tensor, stride_inner: tl.tensor) -> tl.tensor:
    """See `strides.RowStrides`."""
    return row // inner * stride_outer + row % inner * stride_inner


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def truncate(x: tl.tensor) -> tl.tensor:
    """fp32 with only the bits that bf16 holds."""
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def exactly_as(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`round_to` for values that are exact in the type. RDNA3 rounds to bf16 in software, at five instructions each."""
    if dtype == tl.bfloat16:
        short = (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        short = x.to(dtype)
    return short


@triton.jit
def load(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(ptrs, mask, other=0.0))


@triton.jit
def store(ptrs: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ptrs, round_to(x, ptrs.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if _INTERPRETED and a.dtype == tl.bfloat16:
        acc = tl.dot(widen(a), widen(b), acc)
    elif a.dtype == tl.float32:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
    return acc


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x| as an integer with the same order. Its maximum keeps a NaN, which a float maximum drops."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Finite `x` over a broadcast `divisor`. The second step puts exact ties back, for a third of a division's cost."""
    inverse = 1.0 / divisor
    guess = x * inverse
    return tl.fma(tl.fma(-guess, divisor, x), inverse, guess)


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    """The nearest int32, ties to even, for |x| < 2^22: adding 1.5 * 2^23 leaves it in the low bits.

    `rint` itself is missing from older Triton on AMD. A product passed straight in may be fused with the sum, and
    is then rounded from its exact value.
    """
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def spread(per_run: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Widens [rows, runs] to [rows, COUNT] by repeating each value."""
    ROWS: tl.constexpr = per_run.shape[0]
    RUNS: tl.constexpr = per_run.shape[1]
    return tl.reshape(tl.broadcast_to(per_run[:, :, None], (ROWS, RUNS, COUNT // RUNS)), (ROWS, COUNT))


@triton.jit
def round_randomly(x: tl.tensor, first: tl.tensor, seed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Rounds a [rows, COUNT] tile within int8's range up or down, in proportion. `first` is each row's position.

    One hash serves 16 elements, through 16 multipliers. Philox would cost more than the kernel's memory traffic.
    """
    h = (first + 16 * tl.arange(0, COUNT // 16)[None, :]).to(tl.uint32) + tl.cast(seed, tl.uint32) * 0x2C1B3C6D
    h = (h ^ (h >> 16)) * 0x7FEB352D
    h = (h ^ (h >> 15)) * 0x297A2D39
    multiplier = (tl.arange(0, 16).to(tl.uint32) + 1) * 0x61C88647
    multiplier = (multiplier ^ (multiplier >> 13)) * 0x7FEB352D | 1
    noise = tl.reshape((h ^ (h >> 16))[:, :, None] * multiplier[None, None, :], x.shape) >> 24
    # Adding 1.5 * 2^15 leaves x in the low 16 bits, 8 of them its fraction.
    return (((x + 49152.0).to(tl.uint32, bitcast=True) + noise) >> 8).to(tl.int8)


@triton.jit
def activate(x: tl.tensor, other: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "swiglu":
        x = x * tl.sigmoid(x) * other
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x) * other
    elif ACTIVATION == "by_head":
        x = x * other
    elif ACTIVATION == "situ":
        x = 100.0 * _tanh(x * 0.25) * tl.sigmoid(x) * _tanh(other * 0.04)
    return x


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the subtraction would cancel, and the series is exact to fp32.
    return tl.where(tl.abs(x) < 0.03, x - x * x * x * (1.0 / 3.0), 2.0 * tl.sigmoid(2.0 * x) - 1.0)
