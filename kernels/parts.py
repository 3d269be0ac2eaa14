"""Rows as one or two 16-bit parts, which matrix units multiply and fp32 rows or, on RDNA2, bf16 rows are not.

    row = (first part + second part) * scale

Two bf16 parts hold 16 bits of each value, and two fp16 parts 22. The scale is a power of two that brings a row's
largest value to the top of fp16's range: T5's activations pass 65504, and other rows are too small for a second part.
"""

import torch
from torch import Tensor

from .gemm_plan import row_arguments
from .gpu import Gpu
from .language import tl, triton
from .numerics import index, load, magnitude, round_to, row_start, store, widen
from .plan import Launch, Plan, allocate, placeholder, power_of_2
from .strides import RowStrides


@triton.jit(do_not_specialize=["inner"])
def parts_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, scales_ptr: tl.tensor,
    inner: tl.tensor, stride_x_outer: tl.tensor, stride_x_inner: tl.tensor, stride_x: tl.tensor,
    COLUMNS: tl.constexpr, PARTS: tl.constexpr, CHUNK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    PART: tl.constexpr = out_ptr.dtype.element_ty
    TOP: tl.constexpr = 14 if PART == tl.float16 else 0  # the exponent that the largest value gets
    row = index(tl.program_id(0), WIDE)
    x_ptr += row_start(row, inner, stride_x_outer, stride_x_inner)
    out_ptr += row * (PARTS * COLUMNS)
    column = index(tl.arange(0, CHUNK), WIDE)
    largest = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, COLUMNS, CHUNK):
        largest = tl.maximum(largest, magnitude(load(x_ptr + (first + column) * stride_x, first + column < COLUMNS)))
    # Biased, and held where both it and its inverse are normal numbers.
    exponent = tl.minimum(tl.maximum((tl.max(largest, 0) >> 23) - TOP, 1), 253)
    tl.store(scales_ptr + row, (exponent << 23).to(tl.float32, bitcast=True))
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    for first in range(0, COLUMNS, CHUNK):
        exists = first + column < COLUMNS
        x = load(x_ptr + (first + column) * stride_x, exists) * inverse
        high = round_to(x, PART)
        tl.store(out_ptr + first + column, high, exists)
        if PARTS == 2:
            store(out_ptr + COLUMNS + first + column, tl.where(tl.abs(x) < 65504.0, x - widen(high), 0.0), exists)


class PartsPlan(Plan):
    """Gives each row's parts side by side, and its scale."""

    def __init__(self, gpu: Gpu, x: Tensor, dtype: torch.dtype, parts: int) -> None:
        *leading, columns = x.shape
        self.out = placeholder((*leading, parts * columns), dtype)
        self.row_scales = placeholder((*leading, 1), torch.float32)
        self._strides = RowStrides(leading, x=(x, columns))
        warps = 2 * gpu.tuning.stream_warps
        self.launches = [
            Launch(
                gpu, parts_kernel, self._strides.rows, (*self._strides.planned(x), self.out, self.row_scales),
                warps=warps, **row_arguments(self._strides, x=x), COLUMNS=columns, PARTS=parts,
                CHUNK=min(power_of_2(columns), 8 * warps * gpu.tuning.lanes),
            )
        ]  # fmt: skip

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        out, row_scales = allocate(self.out, x.device), allocate(self.row_scales, x.device)
        self.launches[0](*self._strides.untangle(x), out, row_scales)
        return out, row_scales
