"""int8: a signed byte for each element, with any strides. One scale, or one a row, and ConvRot or not.

On RDNA4, ComfyUI's dynamic VRAM has comfy-kitchen reorder each weight that stays on the GPU into tiles.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.numerics import divide, index, rint, round_randomly
from ..kernels.plan import Declined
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
    quant_formats: tuple[str, ...] = ("int8_tensorwise",)
    layouts: tuple[str, ...] = ("TensorWiseINT8Layout",)
    parameters = ("scale", "convrot", "convrot_groupsize", "tiled")
    float_linear: str | None = "int8_float_linear"
    int8_linear, fused_gemm = "int8_linear", "fused_int8_product"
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
        format = TILED_INT8 if getattr(params, "tiled", False) else self
        return Weight(format, data, params.scale, rotation=params.convrot_groupsize if params.convrot else 0)

    def merge_ops(self, rotated: bool = False, row_scales: bool = False) -> tuple[str, ...]:
        if rotated:
            return self.rotating_dequantizer, "quantize_int8_convrot_weight"
        return self.dequantizer, "quantize_int8_rowwise" if row_scales else "quantize_int8_tensorwise"

    def dequantizer_for(self, w: Weight) -> str:
        return self.rotating_dequantizer if w.rotation else self.dequantizer

    def dequantizer_call(self, w: Weight, dtype: torch.dtype) -> dict[str, Any]:
        rotation = {"group_size": w.rotation} if w.rotation else {}
        return {"q": self.codes(w), "scale": w.scale, **rotation, "output_dtype_code": _DTYPE_CODES[dtype]}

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


@triton.jit
def tiled_pointers(
    data_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr
) -> tl.tensor:
    return data_ptr + (row // 256 * (256 * STRIDE_ROW) + row % 256 * 64) + (column // 64 * (256 * 64) + column % 64)


@triton.jit
def load_tiled(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    column = first + index(tl.arange(0, COUNT), WIDE)[None, :]
    if COLUMNS % COUNT != 0:
        column %= COLUMNS
    return tl.load(tiled_pointers(row_ptrs - row * STRIDE_ROW, row, column, STRIDE_ROW, 1))


class TiledInt8(Int8):
    """Each 256 rows lie as [columns / 64, 256, 64]. No checkpoint holds this, and no op of ours writes it."""

    rows_together = 256
    load, pointers = load_tiled, tiled_pointers
    quant_formats, layouts = (), ()
    float_linear, int8_linear, fused_gemm = None, "int8_linear_tiled_weight", "fused_tiled_int8_product"

    def check(self, w: Weight) -> None:
        if len(w.data) % 256 or w.columns % 64:
            raise ValueError(f"a weight of shape {list(w.data.shape)} is not whole tiles of 256 by 64")
        if not w.data.is_contiguous():
            raise Declined("a tiled weight that is not contiguous")

    def codes(self, w: Weight) -> Tensor:
        return w.data.reshape(-1, w.columns // 64, 256, 64).transpose(1, 2).reshape(w.data.shape)


INT8, TILED_INT8 = FORMATS = Int8("int8"), TiledInt8("tiled_int8")
