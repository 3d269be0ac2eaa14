"""The dequantizer: any stored weight to floats, scaled and rotated back in fp32, or to its int8 codes."""

import math

import torch
from torch import Tensor

from .convrot import check_group, rotate, rotated_columns
from .gpu import Gpu
from .language import tl, triton
from .numerics import index, store
from .plan import Declined, Launch, Plan, allocate, cdiv, placeholder, power_of_2
from .problems import FLOATS, Decode
from .stored import scale_codes, weight_tensors, weight_values
from .strides import as_matrix


@triton.jit(do_not_specialize=["rows"])
def decode_kernel(
    data_ptr: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor, scale_ptr: tl.tensor,
    offsets_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, STRIDE_SCALE: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COUNT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (COLUMNS + COUNT - 1) // COUNT
    UNIT: tl.constexpr = FORMAT.unit
    program = index(tl.program_id(0), WIDE)
    first = program % ACROSS * COUNT
    row = program // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    mask = (row < rows) & (first + tl.arange(0, COUNT)[None, :] < COLUMNS)
    row = tl.minimum(row, rows - 1)
    # [ROWS, COUNT]
    w = FORMAT.load(
        FORMAT, data_ptr + row * STRIDE_ROW, block_scales_ptr, codebook_ptr, row, first,
        COUNT, COLUMNS, BLOCK, STRIDE_ROW, STRIDE_COLUMN, WIDE,
    )  # fmt: skip
    out_ptrs = out_ptr + row * COLUMNS + first + rotated_columns(COUNT, GROUP)[None, :]
    if out_ptr.dtype.element_ty == tl.int8:
        tl.store(out_ptrs, w, mask)
    else:
        w = scale_codes(w, scale_ptr, offsets_ptr, row, first, rows, COUNT, COLUMNS, BLOCK, STRIDE_SCALE)
        if UNIT != 1:
            w *= UNIT
        if GROUP:
            w = rotate(w, GROUP) * GROUP**-0.5
        store(out_ptrs, w, mask)


def stream_tile(gpu: Gpu, columns: int, least: int) -> tuple[int, int]:
    """Rows and columns of a tile for a kernel that only streams: as wide as divides the row, and at least `least`."""
    elements = gpu.tuning.stream_values * gpu.tuning.stream_warps * gpu.tuning.lanes
    count = max(least, math.gcd(columns, elements), min(power_of_2(columns), 256))
    return max(1, elements // count), count


class DecodePlan(Plan):
    def __init__(self, gpu: Gpu, p: Decode) -> None:
        """A `dtype` of int8 leaves out the weight's scale, offsets and rotation. Padding is expanded too."""
        w = p.weight
        if p.dtype not in (*FLOATS, torch.int8):
            raise Declined(f"cannot dequantize to {p.dtype}")
        if w.format.packed or w.block_scales is not None or w.rotation or w.scale is None or w.scale.numel() > 1:
            self.out = placeholder((*w.data.shape[:-1], w.columns), p.dtype)
        else:
            self.out = torch.empty_like(w.data, dtype=p.dtype, device="meta")
            w = w._replace(data=as_matrix(w.data, self.out))
        values = weight_values(w)
        check_group(w.rotation, w.columns)
        group = 0 if p.dtype == torch.int8 else w.rotation
        rows, count = stream_tile(gpu, w.columns, max(group, 32))
        self.launches = [
            Launch(
                gpu, decode_kernel, cdiv(len(w.data), rows) * cdiv(w.columns, count), (*weight_tensors(w), self.out),
                warps=gpu.tuning.stream_warps, **values, rows=len(w.data), GROUP=group, ROWS=rows, COUNT=count,
            )
        ]  # fmt: skip

    def __call__(self, p: Decode) -> Tensor:
        out = allocate(self.out, p.weight.data.device)
        self.launches[0](*weight_tensors(p.weight), out)
        return out
