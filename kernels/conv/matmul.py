"""A product of two tiles, in the way that `tiles.dot_mode` has chosen for their type and the card."""

from ..language import tl, triton
from ..numerics import dot, exactly_as, truncate, widen

# Cutting a value to bf16 after this factor rounds it at 0.35 to 0.7 of a step. RDNA3's own rounding is five
# instructions, and adding half a step to the bits would turn NVIDIA's NaN into zero.
_NUDGE = tl.constexpr(1 + 0.7 * 2**-8)


@triton.jit
def _thirds(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bf16 tiles that add up to an fp32 one. Cutting bits off is exact, and cheaper on AMD than rounding."""
    high = truncate(x)
    middle = truncate(x - high)
    return exactly_as(x, tl.bfloat16), exactly_as(middle, tl.bfloat16), exactly_as(x - high - middle, tl.bfloat16)


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two bf16 tiles whose sum has an fp32 one's first 17 bits."""
    high = truncate(x * _NUDGE)
    return exactly_as(high, tl.bfloat16), exactly_as((x - high) * _NUDGE, tl.bfloat16)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """Splitting takes fp32 to matrix units that have none. Six bf16 products keep all but the last bit or two, and
    three are within 5e-6. They start from zero, because matrix units truncate as they add.

    For "halves", `a` and `b` have been through `halves` already.
    """
    if DOT == "thirds":
        a0, a1, a2 = _thirds(a)
        b0, b1, b2 = _thirds(b)
        small = dot(a1, b1, dot(a0, b2, dot(a2, b0, tl.zeros_like(acc))))
        acc += dot(a0, b0, dot(a0, b1, dot(a1, b0, small)))
    elif DOT == "halves":
        acc += dot(a[0], b[0], dot(a[0], b[1], dot(a[1], b[0], tl.zeros_like(acc))))
    elif DOT == "widened":
        acc = dot(widen(a), widen(b), acc)
    else:
        acc = dot(a, b, acc)
    return acc
