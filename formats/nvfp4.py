"""nvfp4: e2m1 nibbles, the even column high, an e4m3 scale for each 16 columns, and one scale for the tensor.

block scale = e4m3(max|block| / 6 / scale)        code = e2m1(x / (block scale * scale))
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.numerics import divide, magnitude, spread
from ..kernels.plan import Declined
from ..kernels.problems import Weight
from ..kernels.stored import half_of_bits, load_fields
from .base import Draws, Format, block_scales_of, scale_blocks, unpack
from .fp8 import decode_e4m3, encode_fp8
from .tiled_scales import check_scales, scale_offsets, store_scales, tiled_shape, untiled_scales


@triton.jit
def load_nvfp4(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    code = load_fields(row_ptrs, first, COUNT, COLUMNS, 4, FORMAT.high_first)
    offsets = scale_offsets(row, first, COUNT, COLUMNS, 16)
    # The sign at bit 15 and the magnitude at bits 9 to 11 make an fp16 that is 2^14 times too small.
    w = half_of_bits((code << 12 | code << 9) & 0x8E00)
    return w * spread(decode_e4m3(tl.load(block_scales_ptr + offsets)) * 16384.0, COUNT)


@triton.jit
def _e2m1(x: tl.tensor, signed: tl.tensor) -> tl.tensor:
    """The code of |x|, with the sign of `signed`. A quotient that overflowed into a NaN saturates."""
    # The codes of 0, .5, 1, 1.5, 2, 3, 4, 6 lie on three lines, and the lowest line is the right one.
    size = tl.abs(x)
    code = tl.minimum(tl.minimum(size * 2.0 + 12582912.0, size + 12582914.0), size * 0.5 + 12582916.0)
    return tl.minimum(code.to(tl.uint32, bitcast=True), 0x4B400007) & 7 | (signed.to(tl.uint32, bitcast=True) >> 28) & 8


@triton.jit
def store_nvfp4(
    FORMAT: tl.constexpr, x: tl.tensor, scale: tl.tensor, noise_ptr: tl.tensor, seed: tl.tensor,
    out_ptr: tl.tensor, block_scales_ptr: tl.tensor, position: tl.tensor, mask: tl.tensor,
    row: tl.tensor, first: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, DITHER: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = x.shape[0]
    COUNT: tl.constexpr = x.shape[1]
    HIGH_FIRST: tl.constexpr = FORMAT.high_first
    x = tl.reshape(x, (ROWS, COUNT // 16, 16))
    # [rows, blocks]
    largest = tl.max(magnitude(x), 2)
    wanted = divide(divide(tl.minimum(largest, 0x7E000000).to(tl.float32, bitcast=True), 6.0), scale)
    block_code = encode_fp8(tl.where(wanted == wanted, wanted, 448.0), None)
    block_code = tl.where(largest > 0x7F800000, 0x7F, tl.where(largest > 0, block_code, 0)).to(tl.uint8)
    step = (decode_e4m3(block_code) * scale)[:, :, None]
    code = _e2m1(divide(x, tl.where(step != 0, step, 1e30)), x)
    # [rows, COUNT / 2]
    even, odd = tl.split(tl.reshape(code, (ROWS, COUNT // 2, 2)))
    byte = first // 2 + tl.arange(0, COUNT // 2)[None, :]
    pair = even << 4 | odd if HIGH_FIRST else odd << 4 | even
    tl.store(out_ptr + row * (COLUMNS // 2) + byte, pair.to(tl.uint8), (row < rows) & (byte < COLUMNS // 2))
    store_scales(block_scales_ptr, block_code, row, first, COLUMNS, 16)


class Nvfp4(Format):
    dtypes = (torch.uint8, torch.int8)
    bits, block, block_dtype = 4, 16, torch.float8_e4m3fn
    high_first = True
    load, store = load_nvfp4, store_nvfp4
    quant_formats: tuple[str, ...] = ("nvfp4",)
    layouts: tuple[str, ...] = ("TensorCoreNVFP4Layout",)
    parameters = ("scale", "block_scale")
    float_linear, input_quantizer, dequantizer = "nvfp4_linear", "quantize_nvfp4", "dequantize_nvfp4"

    def check(self, w: Weight) -> None:
        if w.scale is None or w.scale.numel() != 1 or block_scales_of(w).dtype != self.block_dtype:
            raise Declined("nvfp4 takes one scale for the tensor and e4m3 for its blocks")
        check_scales(w)

    def codes(self, w: Weight) -> Tensor:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=w.data.device)
        values = torch.cat([sizes, -sizes])[unpack(w.data, 4, self.high_first).int()]
        return scale_blocks(values, untiled_scales(w).view(self.block_dtype))

    def sample(self, s: Draws, rows: int, columns: int) -> Weight:
        data, scale = s.bytes(rows, columns // 2), s.near(columns**-0.5 / 300)
        block_scales = s.bytes(*tiled_shape(rows, columns // 16), low=96, high=120)
        return Weight(self, data, scale, block_scales.view(self.block_dtype), 16)

    def of_layer(self, data: Tensor, params: Any) -> Weight:
        return Weight(self, data, params.scale, params.block_scale, 16)

    def dequantizer_call(self, w: Weight, dtype: torch.dtype) -> dict[str, Any]:
        order = {} if self.high_first else {"hi_first": False}
        return {
            "qx": w.data,
            "per_tensor_scale": w.scale,
            "block_scales": w.block_scales,
            "output_type": dtype,
            **order,
        }


class Nvfp4LowFirst(Nvfp4):
    """comfy-kitchen's ops take this order too. No layer is stored in it."""

    high_first = False
    quant_formats = layouts = ()


NVFP4, NVFP4_LOW_FIRST = FORMATS = Nvfp4("nvfp4"), Nvfp4LowFirst("nvfp4_low_first")
