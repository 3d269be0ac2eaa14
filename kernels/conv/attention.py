"""A VAE's attention: one head of 384 or 512 channels, too wide for a fused kernel to keep in registers.

It is two GEMMs for `QUERIES` pixels at a time, so memory is linear in the pixels. Scores, in base 2, are never
rounded: the first GEMM stores `2^(score - maximum)`, where the maximum of a tile of keys is rounded up to a whole
number. The second rescales its sum from each tile's maximum to the next one's, which is exact. Scaling the tiles
instead would round them again, and on RDNA3 rounding to bf16 takes longer than the GEMM.
"""

from typing import Any

import torch
from torch import Tensor

from ..gemm import tile_of
from ..gpu import Gpu
from ..language import tl, triton
from ..numerics import LOWEST, index, store
from ..plan import Declined, Launch, Plan, allocate, cdiv, placeholder, require_floats
from .layout import SPAN, aligned, blank_image
from .matmul import matmul
from .problems import QUERIES, PixelAttention
from .tiles import dot_mode, vae_attention_tile

LOWEST_EXPONENT = -48  # a tile further below the highest counts as this far, so that a sum cannot overflow

_SIZES = ["first_program", "queries", "keys", "tiles"]


@triton.jit(do_not_specialize=_SIZES)
def scores_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, weights_ptr: tl.tensor, maxima_ptr: tl.tensor, sums_ptr: tl.tensor,
    first_program: tl.tensor, queries: tl.tensor, keys: tl.tensor, tiles: tl.tensor, CHANNELS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, DOT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    tile_m, tile_n = tile_of(first_program + tl.program_id(0), queries, keys, M, N)
    m = index(tile_m, WIDE) * M + tl.arange(0, M)
    n = index(tile_n, WIDE) * N + tl.arange(0, N)
    q_ptr += tl.minimum(m, queries - 1)[:, None] * CHANNELS
    k_ptr += tl.minimum(n, keys - 1)[None, :] * CHANNELS
    scores = tl.zeros((M, N), tl.float32)
    for first in range(0, CHANNELS, K):
        c = first + tl.arange(0, K)
        q = tl.load(q_ptr + c[None, :], c[None, :] < CHANNELS, other=0.0)
        k = tl.load(k_ptr + c[:, None], c[:, None] < CHANNELS, other=0.0)  # [K, N], as in `convolution._weights`
        scores = matmul(q, k, scores, DOT)
    scores = tl.where(n[None, :] < keys, scores * (CHANNELS**-0.5 * 1.4426950408889634), -float("inf"))
    maximum = tl.maximum(tl.ceil(tl.max(scores, 1)), LOWEST)
    weights = tl.exp2(scores - maximum[:, None])
    # Results are stored transposed for the reason given in `conv_kernel`.
    store(weights_ptr + m[None, :] * tiles * N + n[:, None], tl.trans(weights), m[None, :] < queries)
    tl.store(maxima_ptr + tile_n * queries + m, maximum, m < queries)
    tl.store(sums_ptr + tile_n * queries + m, tl.sum(weights, 1), m < queries)


@triton.jit(do_not_specialize=_SIZES)
def mix_kernel(
    weights_ptr: tl.tensor, maxima_ptr: tl.tensor, totals_ptr: tl.tensor, v_ptr: tl.tensor, out_ptr: tl.tensor,
    first_program: tl.tensor, queries: tl.tensor, keys: tl.tensor, tiles: tl.tensor, CHANNELS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, DOT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    tile_m, tile_n = tile_of(first_program + tl.program_id(0), queries, CHANNELS, M, N)
    m = index(tile_m, WIDE) * M + tl.arange(0, M)
    c = tile_n * N + tl.arange(0, N)
    row = tl.minimum(m, queries - 1)[:, None]
    acc = tl.zeros((M, N), tl.float32)
    maximum = tl.zeros((M, 1), tl.float32)
    for step in range(tl.cdiv(keys, K)):
        key = index(step * K + tl.arange(0, K), WIDE)
        weights = tl.load(weights_ptr + row * tiles * N + key[None, :])
        v = tl.load(
            v_ptr + tl.minimum(key, keys - 1)[:, None] * CHANNELS + c[None, :], c[None, :] < CHANNELS, other=0.0
        )
        next_maximum = tl.load(maxima_ptr + step // (N // K) * queries + row)
        acc = matmul(weights, v, acc * tl.exp2(maximum - next_maximum), DOT)
        maximum = next_maximum
    acc *= tl.exp2(maximum) / tl.load(totals_ptr + row)
    m, c = m[None, :], c[:, None]
    store(out_ptr + m * CHANNELS + c, tl.trans(acc), (m < queries) & (c < CHANNELS))


class PixelAttentionPlan(Plan):
    def __init__(self, gpu: Gpu, p: PixelAttention) -> None:
        require_floats(*p)
        if not (p.q.shape == p.k.shape == p.v.shape and p.q.ndim > 2):
            raise ValueError(f"q, k and v must be images of one shape, not {[list(x.shape) for x in p]}")
        if not (p.q.dtype == p.k.dtype == p.v.dtype and p.q.numel()) or p.q.shape[1] % 8:
            raise Declined("tensors that are empty, of different types, or not a multiple of 8 channels wide")
        dtype, channels, keys = p.q.dtype, p.q.shape[1], p.q.shape[2:].numel()
        tile = vae_attention_tile(gpu, dtype)
        tiles = cdiv(keys, tile.n)
        # Equal parts, of which the last overlaps the one before, share their launches.
        queries = cdiv(keys, cdiv(keys, min(QUERIES, (SPAN - 1) // (tiles * tile.n * dtype.itemsize))))
        self.out = blank_image(p.q.shape, dtype)
        self._weights = placeholder((queries, tiles * tile.n), dtype)
        self._maxima = placeholder((tiles, queries), torch.float32)
        rows = placeholder((keys, channels), dtype)
        shared: dict[str, Any] = {
            "warps": tile.warps, "stages": tile.stages, "queries": queries, "keys": keys, "tiles": tiles,
            "CHANNELS": channels, "M": tile.m, "N": tile.n, "K": tile.k, "DOT": dot_mode(gpu, dtype, "thirds"),
        }  # fmt: skip
        self.launches = [
            Launch(
                gpu, scores_kernel, cdiv(queries, tile.m) * tiles,
                (rows, rows, self._weights, self._maxima, self._maxima),
                at_once=gpu.tuning.programs_at_once(dtype, tile.m * tile.n * channels), **shared,
            ),
            Launch(
                gpu, mix_kernel, cdiv(queries, tile.m) * cdiv(channels, tile.n),
                (self._weights, self._maxima, self._maxima, rows, rows),
                at_once=gpu.tuning.programs_at_once(dtype, tile.m * tile.n * keys), **shared,
            ),
        ]  # fmt: skip

    def __call__(self, p: PixelAttention) -> Tensor:
        buffers = (self.out, self._weights, self._maxima, self._maxima)
        out, weights, maxima, sums = (allocate(x, p.q.device) for x in buffers)
        for image in range(len(out)):
            q, k, v = (aligned(x[image].movedim(0, -1)).flatten(0, -2) for x in p)
            results = out[image].movedim(0, -1).view(q.shape)
            for first in range(0, len(q), len(weights)):
                first = min(first, len(q) - len(weights))
                self.launches[0](q[first:], k, weights, maxima, sums)
                maxima.sub_(maxima.amax(0)).clamp_(min=LOWEST_EXPONENT)
                self.launches[1](weights, maxima, sums.mul_(maxima.exp2()).sum(0), v, results[first:])
        return out
