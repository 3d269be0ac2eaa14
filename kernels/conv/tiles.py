"""Which of an architecture's tiles a convolution takes.

A tile follows from a layer's channels and never from its pixels, so that a new resolution compiles nothing.
"""

import torch

from ..gpu import Gpu
from ..plan import Declined, power_of_2
from ..tuning import ConvTile, Tile, Tuning


def _tuning(gpu: Gpu, dtype: torch.dtype) -> Tuning:
    if not gpu.tuning.dot:
        raise Declined(f"{gpu.arch} has no fast {dtype} product in Triton")
    return gpu.tuning


def dot_mode(gpu: Gpu, dtype: torch.dtype) -> str:
    """How `matmul` multiplies tiles of this type."""
    if dtype == torch.float32 and gpu.tuning.matrix_units:
        return "split"
    return "widened" if gpu.tuning.widens(dtype) else "native"


def conv_tile(gpu: Gpu, dtype: torch.dtype, outputs: int, channels: int, depth: int) -> ConvTile:
    """The first that wastes little on these outputs."""
    tuning = _tuning(gpu, dtype)
    tiles = tuning.conv if tuning.can_dot(dtype) else (tuning.conv_fp32,)
    tile = next((tile for tile in tiles if -outputs % (tile.n + tile.tail) <= max(outputs // 8, 31)), tiles[-1])
    # A step that stays within one tap needs no arithmetic for each column.
    k = 32 if channels % 64 == 32 and tile.k == 64 else max(16, power_of_2(depth))
    m = min(tile.m, 64) if channels % 8 else tile.m  # such pixels load one value at a time, into a register each
    return tile._replace(m=m, n=min(tile.n, max(16, power_of_2(outputs))), k=min(tile.k, k))


def vae_attention_tile(gpu: Gpu, dtype: torch.dtype) -> Tile:
    tuning = _tuning(gpu, dtype)
    m, n, _, k, warps, stages = tuning.conv_fp32
    return tuning.vae_attention if tuning.can_dot(dtype) else Tile(m, n, min(k, n), warps, stages)
