"""W4A8 and its relatives of 3, 5 and 6 bits, all under ConvRot.

A row holds bit planes, lowest bits first: 4 bits are nibbles, 5 are nibbles and 1 bit, 6 are nibbles and 2 bits, and
3 are 2 bits and 1 bit. A code picks a codebook entry, or is centred on zero. Times its block's scale and rounded, that
is an int8.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.numerics import rint, spread, widen
from ..kernels.plan import Declined
from ..kernels.problems import FLOATS, Weight
from ..kernels.stored import blocks_of, load_fields
from .base import Described, Draws, Format, block_scales_of, scale_blocks, size_in, unpack
from .fp8 import decode_e4m3


@triton.jit
def _to_int8(x: tl.tensor) -> tl.tensor:
    return rint(tl.minimum(tl.maximum(x, -127.0), 127.0))


@triton.jit
def _eight_levels(codebook_ptr: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The int8 values of 8 codes under each scale, as the bytes of one word."""
    word = tl.zeros(scales.shape, tl.uint64)
    for code in tl.static_range(8):
        word |= (_to_int8(widen(tl.load(codebook_ptr + code)) * scales) & 255).to(tl.uint64) << (8 * code)
    return word


@triton.jit
def load_planes(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BITS: tl.constexpr = FORMAT.bits
    LOW: tl.constexpr = FORMAT.low_bits
    # [rows, runs]
    scales = tl.load(block_scales_ptr + row * (COLUMNS // BLOCK) + blocks_of(first, COUNT, COLUMNS, BLOCK))
    if scales.dtype == tl.uint8:
        scales = decode_e4m3(scales)
    scales = widen(scales)
    # [rows, COUNT]
    code = load_fields(row_ptrs, first, COUNT, COLUMNS, LOW)
    if BITS > LOW:
        code |= load_fields(row_ptrs + COLUMNS * LOW // 8, first, COUNT, COLUMNS, BITS - LOW) << LOW
    if codebook_ptr is not None:
        # A table in registers. Loading `codebook_ptr + code` sends every pointer through shared memory.
        word = spread(_eight_levels(codebook_ptr, scales), COUNT)
        if BITS == 4:
            word = tl.where(code < 8, word, spread(_eight_levels(codebook_ptr + 8, scales), COUNT))
        w = word >> (code % 8 * 8).to(tl.uint64)
    else:
        # An int-to-float conversion runs at a quarter of the rate of this.
        level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + 2 ** (BITS - 1))
        w = _to_int8(level * spread(scales, COUNT))
    return w.to(tl.int8)


def w4a8_weight(
    qdata: Tensor,
    s_rel: Tensor,
    s_channel: Tensor,
    codebook: Tensor | None,
    correction: Tensor | None,
    group_size: int,
    rotation: int,
) -> Weight:
    # The storage names no bit depth: it follows from the width of a packed row.
    bits, spare = divmod(qdata.shape[-1] * 8, max(s_rel.shape[-1] * group_size, 1))
    if spare or bits not in BY_BITS or s_channel.shape != qdata.shape[:1]:
        shapes = f"{list(qdata.shape)}, {list(s_rel.shape)} and {list(s_channel.shape)}"
        raise ValueError(f"a packed weight and its scales of shapes {shapes} do not fit groups of {group_size}")
    if bits != 4 and (correction is not None or (codebook is None) == (bits == 3)):
        raise Declined(f"{bits}-bit storage with this codebook and correction")
    return Weight(BY_BITS[bits], qdata, s_channel, s_rel, group_size, codebook, correction, rotation)


def _arguments(w: Weight) -> dict[str, Any]:
    return {
        "qdata": w.data,
        "s_rel": w.block_scales,
        "s_channel": w.scale,
        "codebook": w.codebook,
        "correction": w.offsets,
        "group_size": w.block,
        "convrot_groupsize": w.rotation,
    }


class Planes(Format):
    dtypes = (torch.int8, torch.uint8)
    low_bits = 4  # in the first plane
    load = load_planes
    parameters = ("scale", "s_channel", "codebook", "correction", "group_size", "convrot_groupsize")
    float_linear, int8_linear, fused_gemm = "w4a8_float_linear", "w4a8_int8_linear", "fused_w4a8_product"
    dequantizer = "dequantize_w4a8_int8_weight"

    def check(self, w: Weight) -> None:
        scales, rows, columns = block_scales_of(w), len(w.data), w.columns
        readable = scales.dtype in (*FLOATS, torch.float8_e4m3fn)
        if not readable or w.block < 4 or (w.block % 16 and 16 % w.block) or columns % 16:
            raise Declined(f"blocks of {w.block} in {columns} columns with {scales.dtype} scales")
        for name, tensor, shape in (
            ("block scales", scales, (rows, columns // w.block)),
            ("correction", w.offsets, (columns // w.block, rows)),
            ("codebook", w.codebook, (2**self.bits,)),
        ):
            if tensor is not None and tensor.shape != shape:
                raise ValueError(f"{name} of shape {list(tensor.shape)} must be {list(shape)}")

    def codes(self, w: Weight) -> Tensor:
        low, width = self.low_bits, w.columns * self.low_bits // 8
        code = unpack(w.data[:, :width], low)
        if self.bits > low:
            code |= unpack(w.data[:, width:], self.bits - low) << low
        values = code.float() - 2 ** (self.bits - 1) if w.codebook is None else w.codebook.float()[code.int()]
        return scale_blocks(values, block_scales_of(w)).round_().clamp_(-127, 127)

    def sample(self, s: Draws, rows: int, columns: int, correction: bool = False) -> Weight:
        has_codebook = self.bits <= 4 and not correction
        data = s.codes(rows, columns * self.bits // 8)
        size = 80 if has_codebook else 80 / 2 ** (self.bits - 1)
        block_scales = s.near(size, rows, columns // 16, dtype=torch.float8_e4m3fn)
        scale = s.near(columns**-0.5 / 48, rows)
        codebook = torch.linspace(-1, 1, 2**self.bits, device=s.device).sin() if has_codebook else None
        offsets = s.normal(columns // 16, rows) * columns**-0.5 if correction else None
        return Weight(self, data, scale, block_scales, 16, codebook, offsets, 256)

    def in_checkpoint(self, width: int, marker: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Described:
        blocks = (shapes.get("weight_s_rel") or [0])[-1]
        depth = blocks * size_in(marker, "group_size", 16) or width * 8 // self.bits
        return Described(depth, size_in(marker, "convrot_groupsize", 256), {"bits": width * 8 // depth})

    def of_layer(self, data: Tensor, params: Any) -> Weight:
        p = params
        return w4a8_weight(data, p.scale, p.s_channel, p.codebook, p.correction, p.group_size, p.convrot_groupsize)

    def dequantizer_call(self, w: Weight, dtype: torch.dtype) -> dict[str, Any]:
        return {**_arguments(w), "output_dtype": dtype}

    def int8_call(self, input: Tensor, w: Weight, bias: Tensor | None) -> dict[str, Any]:
        return {"x": input, "bias": bias, "out_dtype": input.dtype, **_arguments(w)}


class W3(Planes):
    bits, low_bits = 3, 2
    quant_formats = ("w3a8_int8",)


class W4(Planes):
    bits = 4
    quant_formats = ("asym_w4a8_int8",)
    layouts = ("AsymW4A8Int8Layout",)  # at every width


class W5(Planes):
    bits = 5
    quant_formats = ("w5a8_int8",)


class W6(Planes):
    bits = 6
    quant_formats = ("w6a8_int8",)


FORMATS = (W4("w4"), W3("w3"), W5("w5"), W6("w6"))
BY_BITS = {format.bits: format for format in FORMATS}
