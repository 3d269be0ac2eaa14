"""GGUF's block types. A row is a run of blocks, and each block holds all that its 32 or 256 columns need.

    value = d * scale * (code - zero) + m * minimum

`d` and `m` are fp16. The K types have a small integer scale, and some a minimum, for each group of columns in a block.
The types differ only in where these bits lie, so each is a description, and one loader reads them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.plan import Declined
from ..kernels.problems import Weight
from .base import Draws, Format

# The values of the IQ4 types' sixteen codes.
_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Plane(NamedTuple):
    """Where a block keeps some bits of each of its numbers.

    From byte `start` on, the first `span` numbers take the lowest `bits` bits of `span` bytes, the next `span` numbers
    the next bits of those bytes, and so on. Whole bytes are signed, and are read with 128 added.
    """

    start: int = 0
    bits: int = 0
    span: int = 1

    def read(self, blocks: Tensor, count: int) -> Tensor:
        """The first `count` numbers of each of [blocks, bytes]."""
        held = blocks[:, self.start : self.start + count * self.bits // 8].unflatten(1, (-1, 1, self.span))
        if self.bits == 8:
            return held.flatten(1) ^ 128
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=blocks.device)[:, None]
        return (held >> shifts & 2**self.bits - 1).flatten(1)


@triton.jit
def _byte(blocks: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.load(blocks + offset).to(tl.int32)


@triton.jit
def _short(blocks: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.load((blocks + offset).to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def _half(blocks: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.load((blocks + offset).to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _number(blocks: tl.tensor, i: tl.tensor, START: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """Number `i` of a `Plane`."""
    byte = _byte(blocks, START + i // (SPAN * 8 // BITS) * SPAN + i % SPAN)
    return byte ^ 128 if BITS == 8 else byte >> (i // SPAN * BITS % 8) & (2**BITS - 1)


@triton.jit
def _four_numbers(
    row_ptrs: tl.tensor, block: tl.tensor, i: tl.tensor,
    START: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Numbers `i` to `i + 3` of a `Plane`, as the bytes of a word. `block` is its offset in the row."""
    if SPAN == 1:  # of single bits, which the product moves apart
        word = (_byte(row_ptrs, block + START + i // 8) >> i % 8 & 15) * 0x00204081
    else:
        offset = block + START + i // (SPAN * 8 // BITS) * SPAN + i % SPAN
        if SIZE % 4 == 0:
            words = tl.max_contiguous(tl.multiple_of(offset // 4, [1, 4 if SIZE % 16 == 0 else 1]), [1, 4])
            word = tl.load(row_ptrs.to(tl.pointer_type(tl.int32)) + words)
        else:
            word = _short(row_ptrs, offset) | _short(row_ptrs, offset + 2) << 16
        word >>= i // SPAN * BITS % 8
    return word ^ -0x7F7F7F80 if BITS == 8 else word & (2**BITS - 1) * 0x01010101


@triton.jit
def _value(FORMAT: tl.constexpr, code: tl.tensor, step: tl.tensor, base: tl.tensor) -> tl.tensor:
    if FORMAT.nonlinear:
        word = tl.where(
            code < 8,
            tl.where(code < 4, FORMAT.levels_0, FORMAT.levels_4),
            tl.where(code < 12, FORMAT.levels_8, FORMAT.levels_12),
        )
        code = word >> code % 4 * 8 & 255
    return code.to(tl.float32) * step + base


@triton.jit
def load_blocks(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    SIZE: tl.constexpr = FORMAT.size
    LENGTH: tl.constexpr = FORMAT.length
    # [rows, COUNT / 4]: the first of each four columns
    column = first + 4 * tl.arange(0, COUNT // 4)[None, :]
    if COLUMNS % COUNT != 0:
        column %= COLUMNS
    block, i = column // LENGTH * SIZE, column % LENGTH
    blocks, group = row_ptrs + block, i // FORMAT.group

    step, base = _half(blocks, FORMAT.d), 0.0
    if FORMAT.six_bit_pairs:
        # Twelve bytes: four scales, four minimums, and the low halves of four more of each, whose top bits lie above
        # the first eight numbers.
        scale, least, lows = _byte(blocks, 4 + group % 4), _byte(blocks, 8 + group % 4), _byte(blocks, 12 + group % 4)
        step *= tl.where(group < 4, scale & 63, lows & 15 | scale >> 6 << 4).to(tl.float32)
        base = -_half(blocks, FORMAT.m) * tl.where(group < 4, least & 63, lows >> 4 | least >> 6 << 4).to(tl.float32)
    elif FORMAT.scales.bits:
        scale = _number(blocks, group, FORMAT.scales.start, FORMAT.scales.bits, FORMAT.scales.span)
        if FORMAT.high_scales.bits:
            high = _number(blocks, group, FORMAT.high_scales.start, FORMAT.high_scales.bits, FORMAT.high_scales.span)
            scale |= high << FORMAT.scales.bits
        step *= (scale - FORMAT.scale_zero).to(tl.float32)
        if FORMAT.m:
            least = _number(blocks, group + 16, FORMAT.scales.start, FORMAT.scales.bits, FORMAT.scales.span)
            base = -_half(blocks, FORMAT.m) * least.to(tl.float32)
    elif FORMAT.m:
        base = _half(blocks, FORMAT.m)
    if FORMAT.zero:
        base = step * -FORMAT.zero

    word = _four_numbers(row_ptrs, block, i, FORMAT.low.start, FORMAT.low.bits, FORMAT.low.span, SIZE)
    if FORMAT.high.bits:
        above = _four_numbers(row_ptrs, block, i, FORMAT.high.start, FORMAT.high.bits, FORMAT.high.span, SIZE)
        word |= above << FORMAT.low.bits
    even = tl.interleave(_value(FORMAT, word & 255, step, base), _value(FORMAT, word >> 16 & 255, step, base))
    odd = tl.interleave(_value(FORMAT, word >> 8 & 255, step, base), _value(FORMAT, word >> 24 & 255, step, base))
    return tl.interleave(even, odd)


def _word(levels: tuple[int, ...]) -> int:
    return int.from_bytes(bytes(level + 128 for level in levels), "little", signed=True)


class Gguf(Format):
    """Its name is the type's, in lower case."""

    dtypes = (torch.uint8,)
    load, exact_in_bf16 = load_blocks, False

    length, group = 32, 32  # columns in a block, and under one scale
    size: int  # of a block, in bytes
    d, m = 0, 0  # where they lie. No type has `m` first, so 0 is for none.
    low: Plane
    high = Plane()
    zero = 0
    scales, high_scales, scale_zero = Plane(), Plane(), 0  # with an `m`, 16 minimums follow the 16 scales
    six_bit_pairs = False  # in place of those planes
    nonlinear = False  # a code stands for one of `_LEVELS`
    levels_0, levels_4, levels_8, levels_12 = (_word(_LEVELS[first : first + 4]) for first in range(0, 16, 4))

    @property
    def float_linear(self) -> str:  # type: ignore[override]
        return f"gguf_{self}_linear"

    @property
    def packed(self) -> bool:
        return True

    def columns_in(self, width: int) -> int:
        return width // self.size * self.length

    def check(self, w: Weight) -> None:
        if w.data.shape[-1] % self.size:
            raise ValueError(f"rows of {w.data.shape[-1]} bytes are not whole {self} blocks of {self.size}")
        if w.data.data_ptr() % (2 if self.size % 4 else 4):
            raise Declined("blocks that do not start on a whole word")

    def codes(self, w: Weight) -> Tensor:
        return self._values(w, torch.float32)

    def expanded(self, w: Weight, dtype: torch.dtype) -> Tensor:
        """ComfyUI-GGUF does its arithmetic in fp16."""
        return self._values(w, torch.float16).to(dtype)

    def _values(self, w: Weight, dtype: torch.dtype) -> Tensor:
        blocks = w.data.reshape(-1, self.size)
        d, m = (blocks[:, at : at + 2].view(torch.float16).to(dtype) for at in (self.d, self.m))
        if self.six_bit_pairs:
            firsts, lows = blocks[:, 4:12], Plane(12, 4, 4).read(blocks, 8)
            pairs = torch.stack([firsts & 63, lows | firsts >> 6 << 4], 1).unflatten(2, (2, 4))
            d, m = d * pairs[:, :, 0].flatten(1), -m * pairs[:, :, 1].flatten(1)
        elif self.scales.bits and self.m:
            scales, minimums = self.scales.read(blocks, 32).chunk(2, 1)
            d, m = d * scales, -m * minimums
        elif self.scales.bits:
            d = d * _joined(blocks, self.scales, self.high_scales, self.length // self.group, self.scale_zero)
        codes = _joined(blocks, self.low, self.high, self.length, 0 if self.nonlinear else self.zero)
        if self.nonlinear:
            codes = torch.tensor(_LEVELS, dtype=torch.int8, device=codes.device)[codes.int()]
        values = codes.unflatten(1, (-1, self.group)) * d[:, :, None]
        return (values.add_(m[:, :, None]) if self.m else values).view(len(w.data), w.columns)

    def sample(self, s: Draws, rows: int, columns: int) -> Weight:
        blocks = s.bytes(rows * columns // self.length, self.size)
        codes = 256 if self.nonlinear else 2 ** (self.low.bits + self.high.bits)
        scales = 64 if self.six_bit_pairs else 2 ** (self.scales.bits + self.high_scales.bits)
        d = 8 * columns**-0.5 / codes / max(scales, 2)
        sizes = {self.m: d * codes / (2 if scales > 1 else -2), self.d: d} if self.m else {self.d: d}
        for at, size in sizes.items():
            blocks[:, at : at + 2] = s.near(size, len(blocks), 1, dtype=torch.float16).view(torch.uint8)
        return Weight(self, blocks.view(rows, columns // self.length * self.size))


def _joined(blocks: Tensor, low: Plane, high: Plane, count: int, zero: int) -> Tensor:
    numbers = low.read(blocks, count)
    if high.bits:
        numbers |= high.read(blocks, count) << low.bits
    return numbers.sub_(zero).view(torch.int8)


class Q8_0(Gguf):
    size, low, zero = 34, Plane(2, 8, 32), 128


class Q4_0(Gguf):
    size, low, zero = 18, Plane(2, 4, 16), 8


class Q4_1(Gguf):
    size, m, low = 20, 2, Plane(4, 4, 16)


class Q5_0(Gguf):
    size, high, low, zero = 22, Plane(2, 1, 1), Plane(6, 4, 16), 16


class Q5_1(Gguf):
    size, m, high, low = 24, 2, Plane(4, 1, 1), Plane(8, 4, 16)


class Q2_K(Gguf):
    length, group, size = 256, 16, 84
    scales, low, d, m = Plane(0, 4, 16), Plane(16, 2, 32), 80, 82


class Q3_K(Gguf):
    length, group, size = 256, 16, 110
    high, low, zero = Plane(0, 1, 32), Plane(32, 2, 32), 4
    scales, high_scales, scale_zero, d = Plane(96, 4, 8), Plane(104, 2, 4), 32, 108


class Q4_K(Gguf):
    length, size = 256, 144
    m, six_bit_pairs, low = 2, True, Plane(16, 4, 32)


class Q5_K(Q4_K):
    size, high, low = 176, Plane(16, 1, 32), Plane(48, 4, 32)


class Q6_K(Gguf):
    length, group, size = 256, 16, 210
    low, high, zero = Plane(0, 4, 64), Plane(128, 2, 32), 32
    scales, scale_zero, d = Plane(192, 8, 16), 128, 208


class IQ4_NL(Q4_0):
    nonlinear, zero = True, 128


class IQ4_XS(IQ4_NL):
    length, size = 256, 136
    high_scales, scales, scale_zero, low = Plane(2, 2, 1), Plane(4, 4, 1), 32, Plane(8, 4, 16)


_TYPES = (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS)
BY_TYPE = {kind.__name__: kind(kind.__name__.lower()) for kind in _TYPES}
FORMATS = tuple(BY_TYPE.values())
