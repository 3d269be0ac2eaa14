"""Sorting a mask's tiles, so that attention reads the mask only where it matters and skips the keys that it hides.

A tile is plain if the mask changes none of its scores, closed if it hides them all, and mixed otherwise. Each tile of
queries gets one row of int32: how many plain and how many mixed tiles of keys it has, then the plain ones' numbers,
then the mixed ones'. Each of those two lists has room for every tile. Heads that share a mask share its rows.
"""

import torch
from torch import Tensor

from ..gpu import Gpu
from ..language import tl, triton
from ..numerics import index, load
from ..plan import Launch, allocate, cdiv, placeholder
from ..strides import broadcast, steps
from ..tuning import Tile
from .problems import Attention

# ComfyUI hides a key with a number near the type's lowest, not with -inf. Such a key has no weight beside an open one.
# A query with no open key attends to the least hidden ones, so nothing may be skipped for it.
CLOSED, OPEN = tl.constexpr(-(2.0**100)), tl.constexpr(-(2.0**90))
COUNTS = tl.constexpr(2)
_VALUES = 4096  # that a program sorts at a time


@triton.jit
def load_bias(ptrs: tl.tensor, live: tl.tensor) -> tl.tensor:
    """What a mask adds to the scores. A boolean one comes as bytes."""
    if ptrs.dtype.element_ty == tl.uint8:
        bias = tl.where(tl.load(ptrs, live, other=1) != 0, 0.0, float("-inf"))
    else:
        bias = load(ptrs, live)
    return bias


@triton.jit
def _append(list_ptr: tl.tensor, count: tl.tensor, tile: tl.tensor, chosen: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    ones = chosen.to(tl.int32)
    tl.store(list_ptr + (count + tl.cumsum(ones, 0) - 1) * STEP, tile, chosen)
    return count + tl.sum(ones)


@triton.jit(do_not_specialize=["heads", "queries", "keys", "stride_mb", "stride_mh", "stride_mq"])
def sort_tiles_kernel(
    mask_ptr: tl.tensor, lists_ptr: tl.tensor, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    stride_mb: tl.tensor, stride_mh: tl.tensor, stride_mq: tl.tensor, stride_mk: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, TILES: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    program = index(tl.program_id(0), WIDE)
    rows, tiles = tl.cdiv(queries, M), tl.cdiv(keys, N)
    query = tl.minimum(program % rows * M + tl.arange(0, M), queries - 1)
    mask_ptr += program // rows // heads * stride_mb + program // rows % heads * stride_mh
    lists_ptr += program * (COUNTS + 2 * tiles)
    plain_ptr, mixed_ptr = lists_ptr + COUNTS, lists_ptr + COUNTS + tiles

    plain_count, mixed_count, closed_count = 0, 0, 0
    highest = tl.full((M, TILES * N), float("-inf"), tl.float32)
    for first in range(0, tiles, TILES):
        key = index(first * N + tl.arange(0, TILES * N), WIDE)[None, :]
        bias = load_bias(mask_ptr + query[:, None] * stride_mq + key * stride_mk, key < keys)  # [M, TILES * N]
        bias = tl.where(key < keys, bias, float("-inf"))
        highest = tl.maximum(highest, bias)
        tile = first + tl.arange(0, TILES)
        plain = tl.min(tl.reshape(tl.min((bias == 0).to(tl.int32), 0), (TILES, N)), 1) != 0
        closed = tl.min(tl.reshape(tl.min((bias <= CLOSED).to(tl.int32), 0), (TILES, N)), 1) != 0
        plain_count = _append(plain_ptr, plain_count, tile, plain, 1)
        mixed_count = _append(mixed_ptr, mixed_count, tile, ~plain & ~closed, 1)
        closed_count = _append(mixed_ptr + tiles - 1, closed_count, tile, closed & (tile < tiles), -1)

    # Beside a query with no open key no tile is plain, so the closed ones, listed from the end, adjoin the mixed ones.
    best = tl.max(highest, 1)
    shut = tl.max(((best < OPEN) & (best > float("-inf"))).to(tl.int32))
    tl.store(lists_ptr, plain_count)
    tl.store(lists_ptr + 1, mixed_count + shut * closed_count)


def as_read(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8) if mask.dtype == torch.bool else mask


class TileLists:
    """`values` are the attention kernel's arguments for the mask and the lists."""

    def __init__(self, gpu: Gpu, p: Attention, mask: Tensor, tile: Tile) -> None:
        keys = p.k.shape[2]
        whole = broadcast("the mask", mask, (*p.q.shape[:3], keys))
        strides = {f"stride_m{axis}": stride for axis, stride in zip("bhqk", steps(whole), strict=True)}
        batch, heads, queries = (
            size if step else min(size, 1) for size, step in zip(whole.shape[:3], steps(whole), strict=False)
        )
        rows = tile.m if queries > 1 else 1
        lists = placeholder((batch, heads, cdiv(queries, rows), COUNTS.value + 2 * cdiv(keys, tile.n)), torch.int32)
        self.values: dict[str, int | None] = {
            f"stride_l{axis}": stride for axis, stride in zip("bhq", steps(lists), strict=False)
        }
        self.values |= strides | {"stride_mq": strides["stride_mq"] or None}
        self.launch = Launch(
            gpu, sort_tiles_kernel, lists.shape[:3].numel(), (as_read(mask), lists), warps=8,
            **strides, heads=heads, queries=queries, keys=keys,
            M=rows, N=tile.n, TILES=max(2, min(64, _VALUES // (rows * tile.n))),
        )  # fmt: skip
        self.lists = lists

    def __call__(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        tensors = as_read(mask), allocate(self.lists, mask.device)
        self.launch(*tensors)
        return tensors
