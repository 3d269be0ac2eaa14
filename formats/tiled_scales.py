"""The block scales of nvfp4 and mxfp8: a byte each, in tiles of 128 rows by 4 blocks, as cuBLAS wants them."""

import torch
from torch import Tensor

from ..kernels.language import tl, triton
from ..kernels.plan import Declined, cdiv
from ..kernels.problems import Weight
from ..kernels.stored import blocks_of
from .base import block_scales_of


@triton.jit
def _offset(row: tl.tensor, block: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    return (row // 128 * ((BLOCKS + 3) // 4) + block // 4) * 512 + row % 32 * 16 + row // 32 % 4 * 4 + block % 4


@triton.jit
def scale_offsets(
    row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Where the scale of each run of 16 columns lies."""
    return _offset(row, blocks_of(first, COUNT, COLUMNS, BLOCK), COLUMNS // BLOCK)


@triton.jit
def store_scales(
    ptr: tl.tensor, codes: tl.tensor, row: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The padding of the tiles is written too, as zeros."""
    block = first // BLOCK + tl.arange(0, codes.shape[1])[None, :]
    tiled = _offset(row, block, COLUMNS // BLOCK)
    tl.store(ptr + tiled, codes.to(tl.uint8), block < (COLUMNS // BLOCK + 3) // 4 * 4)


def tiled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return cdiv(rows, 128) * 128, cdiv(blocks, 4) * 4


def check_scales(w: Weight) -> None:
    scales = block_scales_of(w)
    if scales.element_size() != 1 or scales.dtype == torch.int8:
        raise Declined(f"block scales of {scales.dtype}")
    tiles = tiled_shape(len(w.data), w.columns // w.block)
    if scales.numel() != tiles[0] * tiles[1]:
        raise ValueError(f"block scales of shape {list(scales.shape)} do not fit {list(w.data.shape)}: {tiles}")


def untiled_scales(w: Weight) -> Tensor:
    """As [rows, blocks] bytes."""
    rows, blocks = len(w.data), w.columns // w.block
    tiles = block_scales_of(w).view(torch.uint8).reshape(cdiv(rows, 128), cdiv(blocks, 4), 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(cdiv(rows, 128) * 128, -1)[:rows, :blocks]
