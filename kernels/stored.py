"""Storage formats, read with integer operations only: fp8 casts are software, or missing, on RDNA.

    int8         one signed byte, with any strides
    int4         two's complement nibbles, the even column low
    w3 to w6     bit planes in each row, lowest bits first: 4 = nibbles, 5 = nibbles and 1 bit, 6 = nibbles and
                 2 bits, 3 = 2 bits and 1 bit. A code picks a codebook entry, or is centred on zero; times its block's
                 scale and rounded, that is an int8
    e4m3, e5m2   one byte, with any strides
    nvfp4        e2m1 nibbles, the even column high (low in nvfp4_low_first), and an e4m3 scale for 16 columns
    mxfp8        e4m3 and a power-of-two scale for 32 columns

The block scales of nvfp4 and mxfp8 lie in tiles of 128 rows by 4 blocks; see `tiled_offset`.
"""

from typing import Any

import torch
from torch import Tensor

from .language import tl, triton
from .numerics import index, rint, spread, widen
from .plan import Declined, cdiv, require_floats
from .problems import BLOCKS, CODE_BITS, FLOATS, FP8, Weight
from .strides import vector_stride


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e4m3_as_halves(word: tl.tensor) -> tl.tensor:
    """The high byte of each 16 bits as an fp16 that is 256 times too small. Subnormals need no special case."""
    size = word >> 1 & 0x3F803F80
    # Only the all-ones code carries into bit 14, which makes it a NaN.
    return size | word & 0x80008000 | (size + 0x00800080) & 0x40004000


@triton.jit
def decode_e4m3(byte: tl.tensor) -> tl.tensor:
    return _half(_e4m3_as_halves(byte.to(tl.uint32) << 8)) * 256.0


@triton.jit
def tiled_offset(row: tl.tensor, block: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    return (row // 128 * ((BLOCKS + 3) // 4) + block // 4) * 512 + row % 32 * 16 + row // 32 % 4 * 4 + block % 4


@triton.jit
def load_columns(
    row_ptrs: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr,
    STRIDE: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`COUNT` elements of each row, with zeros past `LENGTH`. Whole tiles load unmasked."""
    column = first + index(tl.arange(0, COUNT), WIDE)[None, :]
    if LENGTH % COUNT == 0:
        x = tl.load(row_ptrs + column * STRIDE)
    else:
        x = tl.load(row_ptrs + column * STRIDE, column < LENGTH, other=0.0)
    return x


@triton.jit
def load_runs(
    row_ptrs: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr,
    STRIDE: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`load_columns` that leaves 16 neighbours in a thread, as a weight's bytes come, so that none change threads."""
    at = index(tl.arange(0, COUNT // 2), WIDE)
    column = first + tl.max_contiguous(tl.multiple_of(at + at // 8 * 8, 8), 8)[None, :]
    low = tl.load(row_ptrs + column * STRIDE, column < LENGTH, other=0.0)
    high = tl.load(row_ptrs + (column + 8) * STRIDE, column + 8 < LENGTH, other=0.0)
    runs = tl.reshape(tl.join(low, high), (low.shape[0], COUNT // 16, 8, 2))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2)), (low.shape[0], COUNT))


@triton.jit
def _load_e4m3(
    row_ptrs: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile that is 256 times too small. Whole words take half the instructions, which bound a one-row product."""
    if STRIDE_COLUMN == 1 and (STRIDE_ROW % 4 == 0 and COLUMNS % 4 == 0):
        word = load_columns(row_ptrs.to(tl.pointer_type(tl.uint32)), first // 4, COUNT // 4, COLUMNS // 4, 1, WIDE)
        even, odd = _e4m3_as_halves(word << 8), _e4m3_as_halves(word)
        w = tl.interleave(tl.interleave(_half(even), _half(even >> 16)), tl.interleave(_half(odd), _half(odd >> 16)))
    else:
        w = _half(
            _e4m3_as_halves(load_columns(row_ptrs, first, COUNT, COLUMNS, STRIDE_COLUMN, WIDE).to(tl.uint32) << 8)
        )
    return w


@triton.jit
def _plane(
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
def _blocks(first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The block of each run of up to 16 columns. Past the row's end, its last block."""
    RUN: tl.constexpr = BLOCK if BLOCK < 16 else 16
    block = (first // RUN + tl.arange(0, COUNT // RUN)[None, :]) // (BLOCK // RUN)
    if COLUMNS % COUNT != 0:
        block = tl.minimum(block, COLUMNS // BLOCK - 1)
    return block


@triton.jit
def load_codes(
    data_ptr: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor, row: tl.tensor, first: tl.tensor,
    COUNT: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A [rows, COUNT] tile before the weight's own scale: int8 for the integer formats, else a float that is exact
    in bf16, and for e4m3 256 times too small. `row` is a column of rows that exist. What lies past `COLUMNS` is
    finite, and otherwise arbitrary."""
    row_ptrs = data_ptr + row * STRIDE_ROW
    if FORMAT == "int8":
        w = load_columns(row_ptrs, first, COUNT, COLUMNS, STRIDE_COLUMN, WIDE)
    elif FORMAT == "int4":
        w = ((_plane(row_ptrs, first, COUNT, COLUMNS, 4) ^ 8) - 8).to(tl.int8)
    elif FORMAT == "e5m2":
        w = _half(load_columns(row_ptrs, first, COUNT, COLUMNS, STRIDE_COLUMN, WIDE).to(tl.int32) << 8)
    elif FORMAT == "e4m3" or FORMAT == "mxfp8":
        w = _load_e4m3(row_ptrs, first, COUNT, COLUMNS, STRIDE_ROW, STRIDE_COLUMN, WIDE)
        if FORMAT == "mxfp8":
            tiled = tiled_offset(row, _blocks(first, COUNT, COLUMNS, 32), COLUMNS // 32)
            scales = (tl.load(block_scales_ptr + tiled).to(tl.int32) << 23).to(tl.float32, bitcast=True)
            w = w * 256.0 * spread(scales, COUNT)
    elif FORMAT == "nvfp4" or FORMAT == "nvfp4_low_first":
        code = _plane(row_ptrs, first, COUNT, COLUMNS, 4, FORMAT == "nvfp4")
        tiled = tiled_offset(row, _blocks(first, COUNT, COLUMNS, 16), COLUMNS // 16)
        # The sign at bit 15 and the magnitude at bits 9 to 11 make an fp16 that is 2^14 times too small.
        w = _half((code << 12 | code << 9) & 0x8E00)
        w *= spread(decode_e4m3(tl.load(block_scales_ptr + tiled)) * 16384.0, COUNT)
    else:
        scales = tl.load(block_scales_ptr + row * (COLUMNS // BLOCK) + _blocks(first, COUNT, COLUMNS, BLOCK))
        if scales.dtype == tl.uint8:
            scales = decode_e4m3(scales)
        w = _load_planes(row_ptrs, widen(scales), codebook_ptr, first, COUNT, COLUMNS, FORMAT)
    return w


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
def _load_planes(
    row_ptrs: tl.tensor, scales: tl.tensor, codebook_ptr: tl.tensor, first: tl.tensor,
    COUNT: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    LOW: tl.constexpr = 2 if FORMAT == "w3" else 4
    HIGH: tl.constexpr = 0 if FORMAT == "w4" else (2 if FORMAT == "w6" else 1)
    code = _plane(row_ptrs, first, COUNT, COLUMNS, LOW)
    if HIGH > 0:
        code |= _plane(row_ptrs + COLUMNS * LOW // 8, first, COUNT, COLUMNS, HIGH) << LOW
    if codebook_ptr is not None:
        # A table in registers. Loading `codebook_ptr + code` sends every pointer through shared memory.
        word = spread(_eight_levels(codebook_ptr, scales), COUNT)
        if FORMAT == "w4":
            word = tl.where(code < 8, word, spread(_eight_levels(codebook_ptr + 8, scales), COUNT))
        w = word >> (code % 8 * 8).to(tl.uint64)
    else:
        # An int-to-float conversion runs at a quarter of the rate of this.
        level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + 2 ** (LOW + HIGH - 1))
        w = _to_int8(level * spread(scales, COUNT))
    return w.to(tl.int8)


@triton.jit
def scale_codes(
    w: tl.tensor, scale_ptr: tl.tensor, offsets_ptr: tl.tensor, row: tl.tensor, first: tl.tensor, rows: tl.tensor,
    COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, STRIDE_SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The fp32 values of a tile from `load_codes`."""
    w = widen(w)
    if scale_ptr is not None:
        w *= widen(tl.load(scale_ptr + row * STRIDE_SCALE))
    if offsets_ptr is not None:
        w += spread(widen(tl.load(offsets_ptr + _blocks(first, COUNT, COLUMNS, BLOCK) * rows + row)), COUNT)
    return w


def tiled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return cdiv(rows, 128) * 128, cdiv(blocks, 4) * 4


def _storage(name: str) -> tuple[torch.dtype, ...]:
    if name in CODE_BITS:
        return (torch.int8, torch.uint8)
    return {"int8": (torch.int8,), "mxfp8": (FP8["e4m3"],)}.get(name) or (FP8[name],)


def _check_blocks(w: Weight, scales: Tensor) -> None:
    rows, columns = w.data.shape[0], w.columns
    if w.block <= 0 or columns % w.block:
        raise ValueError(f"blocks of {w.block} do not divide the {columns} columns of {list(w.data.shape)}")
    if w.format in BLOCKS:
        if scales.element_size() != 1 or scales.dtype == torch.int8:
            raise Declined(f"block scales of {scales.dtype}")
        tiles = tiled_shape(rows, columns // w.block)
        if scales.numel() != tiles[0] * tiles[1]:
            raise ValueError(f"block scales of shape {list(scales.shape)} do not fit {list(w.data.shape)}: {tiles}")
        return
    if scales.dtype not in (*FLOATS, FP8["e4m3"]) or w.block < 4 or (w.block % 16 and 16 % w.block) or columns % 16:
        raise Declined(f"blocks of {w.block} in {columns} columns with {scales.dtype} scales")
    for name, tensor, shape in (
        ("block scales", scales, (rows, columns // w.block)),
        ("correction", w.offsets, (columns // w.block, rows)),
        ("codebook", w.codebook, (2 ** CODE_BITS[w.format],)),
    ):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} of shape {list(tensor.shape)} must be {list(shape)}")


def weight_values(w: Weight) -> dict[str, Any]:
    """Checks a weight, and gives the kernel parameters that describe it."""
    if w.data.ndim != 2 or w.data.dtype not in _storage(w.format) or w.columns == 0:
        raise Declined(f"a {w.format} weight stored as {w.data.dtype} {list(w.data.shape)}")
    require_floats(w.scale, w.codebook, w.offsets)
    if w.block_scales is not None:
        _check_blocks(w, w.block_scales)
    if w.format in ("e4m3", "mxfp8") and w.data.data_ptr() % 4:
        raise Declined("fp8 data that does not start on a whole word")
    packed = (w.block_scales, w.codebook, w.offsets, w.data if w.format in CODE_BITS else None)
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
