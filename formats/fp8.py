"""e4m3 and e5m2: a byte for each element, with any strides, and one scale.

They are read and written with integer operations: fp8 casts are software, or missing, on RDNA.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.plan import Declined
from ..kernels.problems import Weight
from ..kernels.stored import half_of_bits, load_columns
from .base import Draws, Format


@triton.jit
def _e4m3_as_halves(word: tl.tensor) -> tl.tensor:
    """The high byte of each 16 bits as an fp16 that is 256 times too small. Subnormals need no special case."""
    size = word >> 1 & 0x3F803F80
    # Only the all-ones code carries into bit 14, which makes it a NaN.
    return size | word & 0x80008000 | (size + 0x00800080) & 0x40004000


@triton.jit
def decode_e4m3(byte: tl.tensor) -> tl.tensor:
    return half_of_bits(_e4m3_as_halves(byte.to(tl.uint32) << 8)) * 256.0


@triton.jit
def load_e4m3(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whole words take half the instructions, which bound a one-row GEMM."""
    if STRIDE_COLUMN == 1 and (STRIDE_ROW % 4 == 0 and COLUMNS % 4 == 0):
        # [rows, COUNT / 4]
        word = load_columns(row_ptrs.to(tl.pointer_type(tl.uint32)), first // 4, COUNT // 4, COLUMNS // 4, 1, WIDE)
        even, odd = _e4m3_as_halves(word << 8), _e4m3_as_halves(word)
        # [rows, COUNT / 2]
        even = tl.interleave(half_of_bits(even), half_of_bits(even >> 16))
        odd = tl.interleave(half_of_bits(odd), half_of_bits(odd >> 16))
        w = tl.interleave(even, odd)
    else:
        byte = load_columns(row_ptrs, first, COUNT, COLUMNS, STRIDE_COLUMN, WIDE)
        w = half_of_bits(_e4m3_as_halves(byte.to(tl.uint32) << 8))
    return w


@triton.jit
def load_e5m2(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return half_of_bits(load_columns(row_ptrs, first, COUNT, COLUMNS, STRIDE_COLUMN, WIDE).to(tl.int32) << 8)


@triton.jit
def encode_fp8(x: tl.tensor, noise: tl.tensor, MANTISSA: tl.constexpr = 3) -> tl.tensor:
    """The code of `x`. With `noise` in [0, 256) its magnitude rounds up in proportion, and otherwise to nearest."""
    LEAST_EXPONENT: tl.constexpr = (121 if MANTISSA == 3 else 113) << 23  # of a normal number, placed as in fp32
    size = tl.minimum(tl.abs(x), 448.0 if MANTISSA == 3 else 57344.0)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, LEAST_EXPONENT)
    if noise is not None:
        # Scaled so that a step of the format is 256: the noise adds to the bits that are dropped.
        scaled = size * ((254 << 23) - exponent + ((MANTISSA + 8) << 23)).to(tl.float32, bitcast=True)
        steps = (scaled.to(tl.int32) + noise.to(tl.int32)) >> 8
    else:
        # Next to a number whose last place is one step, the sum does the rounding.
        anchor = exponent + ((23 - MANTISSA) << 23)
        steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = steps + ((exponent - LEAST_EXPONENT) >> (23 - MANTISSA))
    return (tl.where(x == x, code, 0x7F) | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def store_fp8(
    FORMAT: tl.constexpr, x: tl.tensor, scale: tl.tensor, noise_ptr: tl.tensor, seed: tl.tensor,
    out_ptr: tl.tensor, block_scales_ptr: tl.tensor, position: tl.tensor, mask: tl.tensor,
    row: tl.tensor, first: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, DITHER: tl.constexpr,
) -> None:  # fmt: skip
    if scale is not None:
        x *= tl.div_rn(1.0, scale)
    noise = tl.load(noise_ptr + position, mask) if noise_ptr is not None else None
    tl.store(out_ptr + position, encode_fp8(x, noise, FORMAT.mantissa), mask)


def require_whole_words(data: Tensor) -> None:
    if data.data_ptr() % 4:
        raise Declined("fp8 data that does not start on a whole word")


class Fp8(Format):
    store = store_fp8
    parameters = ("scale",)
    float_linear, input_quantizer = "fp8_linear", "quantize_per_tensor_fp8"
    dequantizer, requantizer = "dequantize_per_tensor_fp8", "stochastic_rounding_fp8"

    def check(self, w: Weight) -> None:
        if w.scale is not None and w.scale.numel() != 1:
            raise Declined("more than one scale for the tensor")

    def codes(self, w: Weight) -> Tensor:
        return w.data

    def sample(self, s: Draws, rows: int, columns: int) -> Weight:
        return Weight(self, s.normal(rows, columns).mul_(50).to(self.dtypes[0]), s.near(columns**-0.5 / 50))

    def of_layer(self, data: Tensor, params: Any) -> Weight:
        return Weight(fp8_of(data.dtype), data, params.scale)

    def dequantizer_call(self, w: Weight, dtype: torch.dtype) -> dict[str, Any]:
        return {"x": w.data, "scale": w.scale, "output_type": dtype}


class E4m3(Fp8):
    dtypes = (torch.float8_e4m3fn,)
    mantissa, unit = 3, 256.0
    load = load_e4m3
    quant_formats = ("float8_e4m3fn",)
    layouts = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout")

    def check(self, w: Weight) -> None:
        super().check(w)
        require_whole_words(w.data)


class E5m2(Fp8):
    dtypes = (torch.float8_e5m2,)
    mantissa = 2
    load = load_e5m2
    quant_formats = ("float8_e5m2",)
    layouts = ("TensorCoreFP8E5M2Layout",)


E4M3, E5M2 = FORMATS = E4m3("e4m3"), E5m2("e5m2")
BY_DTYPE = {format.dtypes[0]: format for format in FORMATS}


def fp8_of(dtype: torch.dtype) -> Fp8:
    if dtype not in BY_DTYPE:
        raise Declined(f"{dtype} is neither e4m3fn nor e5m2")
    return BY_DTYPE[dtype]
