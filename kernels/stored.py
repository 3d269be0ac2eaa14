"""Reading a stored weight in a kernel: what the formats in `formats/` have in common."""

from typing import Any

from torch import Tensor

from .language import tl, triton
from .numerics import index, spread, widen
from .plan import Declined, require_floats
from .problems import Weight
from .strides import vector_stride


@triton.jit
def half_of_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_columns(
    row_ptrs: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr,
    stride: tl.tensor, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`COUNT` elements of each row, with zeros past `LENGTH`. Whole tiles load unmasked."""
    column = first + index(tl.arange(0, COUNT), WIDE)[None, :]
    if LENGTH % COUNT == 0:
        x = tl.load(row_ptrs + column * stride)
    else:
        x = tl.load(row_ptrs + column * stride, column < LENGTH, other=0.0)
    return x


@triton.jit
def strided_pointers(
    data_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr
) -> tl.tensor:
    return data_ptr + row * STRIDE_ROW + column * STRIDE_COLUMN


@triton.jit
def load_plain(
    FORMAT: tl.constexpr, row_ptrs: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor,
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The `load` of a format that has `strided_pointers`."""
    return load_columns(row_ptrs, first, COUNT, COLUMNS, STRIDE_COLUMN, WIDE)


@triton.jit
def load_runs(
    row_ptrs: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr,
    stride: tl.tensor, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`load_columns` that leaves 16 neighbours in a thread, as a weight's bytes come, so that none change threads."""
    at = index(tl.arange(0, COUNT // 2), WIDE)
    column = first + tl.max_contiguous(tl.multiple_of(at + at // 8 * 8, 8), 8)[None, :]
    low = tl.load(row_ptrs + column * stride, column < LENGTH, other=0.0)
    high = tl.load(row_ptrs + (column + 8) * stride, column + 8 < LENGTH, other=0.0)
    runs = tl.reshape(tl.join(low, high), (low.shape[0], COUNT // 16, 8, 2))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2)), (low.shape[0], COUNT))


@triton.jit
def load_fields(
    row_ptrs: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr,
    HIGH_FIRST: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """`COUNT` unsigned fields of `BITS` bits from each row."""
    x = load_columns(row_ptrs, first // (8 // BITS), COUNT * BITS // 8, COLUMNS * BITS // 8, 1, False)
    x = x.to(tl.uint8, bitcast=True).to(tl.int32)
    if HIGH_FIRST:
        x = tl.interleave(x >> 4, x & 15)
    else:
        x = tl.interleave(x & 15, x >> 4)
    if BITS <= 2:
        x = tl.interleave(x & 3, x >> 2)
    if BITS == 1:
        x = tl.interleave(x & 1, x >> 1)
    return x


@triton.jit
def blocks_of(first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The block of each run of up to 16 columns. Past the row's end, its last block."""
    RUN: tl.constexpr = BLOCK if BLOCK < 16 else 16
    block = (first // RUN + tl.arange(0, COUNT // RUN)[None, :]) // (BLOCK // RUN)
    if COLUMNS % COUNT != 0:
        block = tl.minimum(block, COLUMNS // BLOCK - 1)
    return block


@triton.jit
def scale_codes(
    w: tl.tensor, scale_ptr: tl.tensor, offsets_ptr: tl.tensor, row: tl.tensor, first: tl.tensor, rows: tl.tensor,
    COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, STRIDE_SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The fp32 values of a tile from a format's `load`."""
    w = widen(w)
    if scale_ptr is not None:
        w *= widen(tl.load(scale_ptr + row * STRIDE_SCALE))
    if offsets_ptr is not None:
        w += spread(widen(tl.load(offsets_ptr + blocks_of(first, COUNT, COLUMNS, BLOCK) * rows + row)), COUNT)
    return w


def depth_of(w: Weight) -> int:
    """The length of the rows that it multiplies."""
    return w.columns - w.padding


def weight_values(w: Weight) -> dict[str, Any]:
    """Checks a weight, and gives the kernel parameters that describe it."""
    if w.data.ndim != 2 or w.data.dtype not in w.format.dtypes or w.columns == 0:
        raise Declined(f"a {w.format} weight stored as {w.data.dtype} {list(w.data.shape)}")
    if not 0 <= w.padding < w.columns:
        raise ValueError(f"a padding of {w.padding} does not fit {w.columns} columns")
    require_floats(w.scale, w.codebook, w.offsets)
    w.format.check(w)
    packed = (w.block_scales, w.codebook, w.offsets, w.data if w.format.packed else None)
    if any(tensor is not None and not tensor.is_contiguous() for tensor in packed):
        raise Declined("a packed weight that is not contiguous")
    return {
        "COLUMNS": w.columns,
        "FORMAT": w.format,
        "BLOCK": w.block,
        "STRIDE_ROW": w.data.stride(0),
        "STRIDE_COLUMN": w.data.stride(1),
        "STRIDE_SCALE": vector_stride("the weight scale", w.scale, w.data.shape[0]),
    }


def weight_tensors(w: Weight) -> tuple[Tensor | None, ...]:
    return w.data, w.block_scales, w.codebook, w.scale, w.offsets
