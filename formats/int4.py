"""ConvRot W4A4: two's complement nibbles, the even column low, with a scale for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.problems import Weight
from ..kernels.stored import load_fields
from .base import Described, Draws, Format, size_in, unpack


@triton.jit
def load_int4(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return ((load_fields(row_ptrs, first, COUNT, COLUMNS, 4) ^ 8) - 8).to(tl.int8)


class Int4(Format):
    dtypes = (torch.int8, torch.uint8)
    bits = 4
    load = load_int4
    quant_formats = ("convrot_w4a4",)
    layouts = ("TensorCoreConvRotW4A4Layout",)
    parameters = ("scale", "convrot_groupsize", "linear_dtype")
    float_linear, int8_linear = "int4_float_linear", "convrot_w4a4_linear"
    dequantizer = "dequantize_convrot_w4a4_weight"

    def codes(self, w: Weight) -> Tensor:
        return (unpack(w.data, 4) ^ 8).view(torch.int8) - 8

    def sample(self, s: Draws, rows: int, columns: int) -> Weight:
        return Weight(self, s.codes(rows, columns // 2), s.near(columns**-0.5 / 5, rows), rotation=256)

    def in_checkpoint(self, width: int, marker: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Described:
        return Described(2 * width, size_in(marker, "convrot_groupsize", 256))

    def of_layer(self, data: Tensor, params: Any) -> Weight:
        return Weight(self, data, params.scale, rotation=params.convrot_groupsize)

    def dequantizer_call(self, w: Weight, dtype: torch.dtype) -> dict[str, Any]:
        return {"qdata": w.data, "scales": w.scale, "convrot_groupsize": w.rotation, "output_dtype": dtype}

    def int8_call(self, input: Tensor, w: Weight, bias: Tensor | None) -> dict[str, Any]:
        return {"x": input, "qweight": w.data, "wscales": w.scale, "bias": bias, "convrot_groupsize": w.rotation}


INT4 = Int4("int4")
FORMATS = (INT4,)
