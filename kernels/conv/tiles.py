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


def dot_mode(gpu: Gpu, dtype: torch.dtype, split: str) -> str:
    """How `matmul` multiplies tiles of this type. On matrix units, fp32 is `split` into "halves" or "thirds"."""
    if dtype == torch.float32 and gpu.tuning.matrix_units:
        return split
    return "widened" if gpu.tuning.widens(dtype) else "native"


def conv_tile(gpu: Gpu, dtype: torch.dtype, outputs: int, channels: int, depth: int) -> ConvTile:
    """The first that wastes little on these outputs."""
    tuning = _tuning(gpu, dtype)
    split = dot_mode(gpu, dtype, "halves") == "halves"
    tiles = tuning.conv if tuning.can_dot(dtype) else (tuning.conv_halves if split else tuning.conv_fp32,)
    tile = next((tile for tile in tiles if -outputs % (tile.n + tile.tail) <= max(outputs // 8, 31)), tiles[-1])
    # A step that stays within one tap needs no arithmetic for each column. One that cannot is kept short, or it spills.
    k = min(max(16, power_of_2(depth)), 32 if channels % 64 and tile.k == 64 else tile.k)
    m = min(tile.m, 64) if channels % 8 else tile.m  # such pixels load one value at a time, into a register each
    return tile._replace(m=m, n=min(tile.n, max(16, power_of_2(outputs))), k=k)


def depthwise_tile(gpu: Gpu, outputs: int, channels_last: bool) -> ConvTile:
    """One tap at a time. Lanes run along whichever of x's channels and pixels lie side by side."""
    if gpu.arch == "interpreter":
        return ConvTile(256, min(64, power_of_2(outputs)), 0, 1, 4)
    n = min(32 if channels_last else 4, power_of_2(outputs))
    return ConvTile(min(2048 // n, 256), n, 0, 1, 4)


def vae_attention_tile(gpu: Gpu, dtype: torch.dtype) -> Tile:
    tuning = _tuning(gpu, dtype)
    m, n, _, k, warps, stages = tuning.conv_fp32
    return tuning.vae_attention if tuning.can_dot(dtype) else Tile(m, n, min(k, n), warps, stages)
