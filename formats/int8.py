"""int8: a signed byte for each element, with any strides. One scale, or one a row, and ConvRot or not."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.numerics import divide, rint, round_randomly
from ..kernels.problems import Weight
from ..kernels.stored import load_plain
from .base import Described, Draws, Format, size_in

_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as comfy-kitchen's dequantizers name them


@triton.jit
def store_int8(
    FORMAT: tl.constexpr, x: tl.tensor, scale: tl.tensor, noise_ptr: tl.tensor, seed: tl.tensor,
    out_ptr: tl.tensor, block_scales_ptr: tl.tensor, position: tl.tensor, mask: tl.tensor,
    row: tl.tensor, first: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, DITHER: tl.constexpr,
) -> None:  # fmt: skip
    scale = tl.where(scale == 0, 1e-30, scale)
    x = tl.minimum(tl.maximum(x, -128.0 * scale), 127.0 * scale)
    if DITHER:
        code = round_randomly(x * tl.div_rn(1.0, scale), row * COLUMNS + first, seed, x.shape[1])
    else:
        code = rint(divide(x, scale)).to(tl.int8)
    tl.store(out_ptr + position, code, mask)


class Int8(Format):
    dtypes = (torch.int8,)
    plain = True
    load, store = load_plain, store_int8
    quant_formats = ("int8_tensorwise",)
    layouts = ("TensorWiseINT8Layout",)
    parameters = ("scale", "convrot", "convrot_groupsize")
    float_linear, int8_linear, fused_gemm = "int8_float_linear", "int8_linear", "fused_int8_product"
    dequantizer: str = "dequantize_int8_simple_dtype"
    rotating_dequantizer = "dequantize_int8_convrot_weight_dtype"

    def codes(self, w: Weight) -> Tensor:
        return w.data

    def sample(self, s: Draws, rows: int, columns: int) -> Weight:
        return Weight(self, s.codes(rows, columns), s.near(columns**-0.5 / 74, rows, 1), rotation=256)

    def in_checkpoint(self, width: int, marker: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Described:
        rotated = bool(marker.get("convrot"))
        return Described(width, size_in(marker, "convrot_groupsize", 256) if rotated else 0, {"convrot": rotated})

    def of_layer(self, data: Tensor, params: Any) -> Weight:
        return Weight(self, data, params.scale, rotation=params.convrot_groupsize if params.convrot else 0)

    def merge_ops(self, rotated: bool = False, row_scales: bool = False) -> tuple[str, ...]:
        if rotated:
            return self.rotating_dequantizer, "quantize_int8_convrot_weight"
        return self.dequantizer, "quantize_int8_rowwise" if row_scales else "quantize_int8_tensorwise"

    def dequantizer_for(self, w: Weight) -> str:
        return self.rotating_dequantizer if w.rotation else self.dequantizer

    def dequantizer_call(self, w: Weight, dtype: torch.dtype) -> dict[str, Any]:
        rotation = {"group_size": w.rotation} if w.rotation else {}
        return {"q": w.data, "scale": w.scale, **rotation, "output_dtype_code": _DTYPE_CODES[dtype]}

    def int8_call(self, input: Tensor, w: Weight, bias: Tensor | None) -> dict[str, Any]:
        rotation = {"convrot": w.rotation > 0, "convrot_groupsize": w.rotation or 256}
        return {
            "x": input,
            "weight": w.data,
            "weight_scale": w.scale,
            "bias": bias,
            "out_dtype": input.dtype,
            **rotation,
        }


INT8 = Int8("int8")
FORMATS = (INT8,)
