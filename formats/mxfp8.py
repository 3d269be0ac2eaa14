"""mxfp8: e4m3, and a power-of-two scale for each 32 columns.

block scale = 2^ceil(log2(max|block| / 448))        code = e4m3(x / block scale)
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.numerics import magnitude, spread
from ..kernels.problems import Weight
from .base import Draws, Format, scale_blocks
from .fp8 import E4M3, encode_fp8, load_e4m3, require_whole_words
from .tiled_scales import check_scales, scale_offsets, store_scales, tiled_shape, untiled_scales


@triton.jit
def load_mxfp8(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    w = load_e4m3(FORMAT, row_ptrs, None, None, row, first, COUNT, COLUMNS, BLOCK, STRIDE_ROW, STRIDE_COLUMN, WIDE)
    exponents = tl.load(block_scales_ptr + scale_offsets(row, first, COUNT, COLUMNS, 32))
    scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return w * 256.0 * spread(scales, COUNT)


@triton.jit
def store_mxfp8(
    FORMAT: tl.constexpr, x: tl.tensor, scale: tl.tensor, noise_ptr: tl.tensor, seed: tl.tensor,
    out_ptr: tl.tensor, block_scales_ptr: tl.tensor, position: tl.tensor, mask: tl.tensor,
    row: tl.tensor, first: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, DITHER: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = x.shape[0]
    COUNT: tl.constexpr = x.shape[1]
    x = tl.reshape(x, (ROWS, COUNT // 32, 32))
    # [rows, blocks]. 448 is 1.75 * 2^8, so the ceiling is a carry out of the mantissa.
    largest = tl.max(magnitude(x), 2)
    block_code = tl.maximum(((tl.minimum(largest, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 0)
    inverse = tl.where(block_code > 0, (254 - block_code) << 23, 0).to(tl.float32, bitcast=True)
    code = encode_fp8(x * inverse[:, :, None], None)
    tl.store(out_ptr + position, tl.reshape(code, (ROWS, COUNT)), mask)
    store_scales(block_scales_ptr, block_code, row, first, COLUMNS, 32)


class Mxfp8(Format):
    dtypes = (torch.float8_e4m3fn,)
    block, block_dtype = 32, torch.float8_e8m0fnu
    part_dtype = torch.bfloat16  # a block's scale has its range
    load, store = load_mxfp8, store_mxfp8
    quant_formats = ("mxfp8",)
    layouts = ("TensorCoreMXFP8Layout",)
    parameters = ("scale",)
    float_linear, input_quantizer, dequantizer = "mxfp8_linear", "quantize_mxfp8", "dequantize_mxfp8"
    requantizer = "stochastic_rounding_fp8"

    def check(self, w: Weight) -> None:
        check_scales(w)
        require_whole_words(w.data)

    def codes(self, w: Weight) -> Tensor:
        return scale_blocks(w.data.float(), (untiled_scales(w).int() << 23).view(torch.float32))

    def sample(self, s: Draws, rows: int, columns: int) -> Weight:
        block_scales = s.bytes(*tiled_shape(rows, columns // 32), low=113, high=117)
        return Weight(self, E4M3.sample(s, rows, columns).data, None, block_scales.view(self.block_dtype), 32)

    def of_layer(self, data: Tensor, params: Any) -> Weight:
        return Weight(self, data, None, params.scale, 32)

    def dequantizer_call(self, w: Weight, dtype: torch.dtype) -> dict[str, Any]:
        return {"qx": w.data, "block_scales": w.block_scales, "output_type": dtype}


MXFP8 = Mxfp8("mxfp8")
FORMATS = (MXFP8,)
