"""Attention without the score matrix: a tile of queries sweeps the keys, summing `2^(score - maximum) * v`.

Any `maximum` gives the same quotient, unless a sum overflows. The usual one is the running maximum of an online
softmax, at the price of rescaling every sum for each tile of keys. bf16 has fp32's range, so a large problem takes a
fixed maximum from the first keys. A row whose sum leaves that range is stored as NaN, and a second launch recomputes
such tiles in the usual way. One kernel with both sweeps would take more registers than either.

Inputs are [batch, heads, tokens, channels] with any strides but the last, which is 1. The result lies token by token,
as the projection after it wants. Scores and sums are fp32; the weights are cast to v's type for the second product.
"""

import math

import torch
from torch import Tensor

from ..gpu import Gpu, triton_version
from ..language import tl, triton
from ..numerics import LOWEST, dot, exactly_as, index, load, store, truncate, widen
from ..plan import Declined, Launch, Plan, allocate, cdiv, placeholder, power_of_2, require_floats
from ..strides import common_unit, steps
from ..tuning import size_class
from .problems import Attention

WIDEST_HEAD = 256
# A fixed maximum lies this many octaves above the first keys' highest score. Later scores may then be 140 higher,
# and v as small as 2^-80.
HEADROOM = tl.constexpr(40.0)
SMALLEST_SUM, LARGEST_SUM = tl.constexpr(2.0**-60), tl.constexpr(2.0**100)


@triton.jit
def _load_tokens(ptrs: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, :]
    if live is not None:
        x = tl.load(ptrs + channel, live & (channel < CHANNELS), other=0.0)
    elif CHANNELS < BLOCK:
        x = tl.load(ptrs + channel, channel < CHANNELS, other=0.0)
    else:
        x = tl.load(ptrs + channel)
    return x


@triton.jit
def _scores(
    q: tl.tensor, k_ptrs: tl.tensor, live: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, K: tl.constexpr, WIDEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For one tile of keys. `live` is None for a whole one. With a `K`, `q` is the queries' addresses."""
    scores = tl.zeros((q.shape[0], k_ptrs.shape[0]), tl.float32)
    if K:
        # A thread holds whole rows of both operands. Where a head's would spill, it takes K channels at a time.
        for first in range(0, CHANNELS, K):
            channel = first + tl.arange(0, K)[None, :]
            inside = channel < CHANNELS
            q_part = tl.load(q + channel, inside, other=0.0)
            k_part = tl.load(k_ptrs + channel, inside if live is None else inside & live[:, None], other=0.0)
            if WIDEN:
                q_part, k_part = widen(q_part), widen(k_part)
            scores = dot(q_part, tl.trans(k_part), scores)  # [M, K] @ [K, N]
    else:
        k = _load_tokens(k_ptrs, None if live is None else live[:, None], CHANNELS, BLOCK)
        scores = dot(q, tl.trans(k), scores)  # [M, BLOCK] @ [BLOCK, N]
    return scores if live is None else tl.where(live[None, :], scores, float("-inf"))


@triton.jit
def _accumulate(
    q: tl.tensor, k_ptrs: tl.tensor, v_ptrs: tl.tensor, live: tl.tensor, scale: tl.tensor,
    acc: tl.tensor, total: tl.tensor, maximum: tl.tensor,
    MAXIMUM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, K: tl.constexpr, WIDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    scores = _scores(q, k_ptrs, live, CHANNELS, BLOCK, K, WIDEN)
    if MAXIMUM == "running":
        # The subtraction comes before the scale. `scores * scale - maximum` would be one fused multiply-add, which
        # leaves the highest score with the maximum's rounding error: for huge scores, enough to overflow.
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        rescale = tl.exp2((maximum - new_maximum) * scale)
        acc, total, maximum = acc * rescale[:, None], total * rescale, new_maximum
        weights = tl.exp2((scores - maximum[:, None]) * scale)
    else:
        weights = tl.exp2(scores * scale - maximum[:, None])  # a fixed maximum is scaled already
    v = _load_tokens(v_ptrs, None if live is None else live[:, None], CHANNELS, BLOCK)
    if WIDEN:
        v = widen(v)
    elif v.dtype == tl.bfloat16:
        weights = truncate(weights)  # its bias is the same in the total, and so cancels
    return dot(exactly_as(weights, v.dtype), v, acc), total + tl.sum(weights, 1), maximum


# All that changes with the length. Strides come in `UNIT`s, which is how Triton learns their alignment.
_UNSPECIALISED = ["first_program", "recompute", "heads", "group", "queries", "keys"]
_UNSPECIALISED += [f"stride_{x}{axis}" for x in "qkv" for axis in "bht"]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def attention_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, out_ptr: tl.tensor, first_program: tl.tensor,
    recompute: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor, scale: tl.tensor,
    stride_qb: tl.tensor, stride_qh: tl.tensor, stride_qt: tl.tensor,
    stride_kb: tl.tensor, stride_kh: tl.tensor, stride_kt: tl.tensor,
    stride_vb: tl.tensor, stride_vh: tl.tensor, stride_vt: tl.tensor,
    MAXIMUM: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WIDEN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    program = index(first_program + tl.program_id(0), WIDE)
    tiles = tl.cdiv(queries, M)
    batch, head = program // tiles // heads, program // tiles % heads
    query = program % tiles * M + tl.arange(0, M)[:, None]
    out_ptr += (batch * queries * heads + head) * CHANNELS
    if MAXIMUM == "running":
        # `recompute` is 1 after a launch with a fixed maximum: only a tile with a NaN goes on. With 0, all do.
        earlier = load(out_ptr + query * heads * CHANNELS, (query < queries) & (recompute != 0))
        if tl.max(tl.where(earlier == earlier, 0, 1)) < recompute:
            return
    if K:
        q = q_ptr + (batch * stride_qb + head * stride_qh + tl.minimum(query, queries - 1) * stride_qt) * UNIT
    else:
        q_ptrs = q_ptr + (batch * stride_qb + head * stride_qh + query * stride_qt) * UNIT
        q = _load_tokens(q_ptrs, query < queries, CHANNELS, BLOCK)
    k_ptr += (batch * stride_kb + head // group * stride_kh) * UNIT
    v_ptr += (batch * stride_vb + head // group * stride_vh) * UNIT

    acc = tl.zeros((M, BLOCK), tl.float32)
    total = tl.zeros((M,), tl.float32)
    key = index(tl.arange(0, N), WIDE)
    k_offsets, v_offsets = key[:, None] * stride_kt * UNIT, key[:, None] * stride_vt * UNIT
    if MAXIMUM == "fixed":
        first_scores = _scores(q, k_ptr + k_offsets, key < keys, CHANNELS, BLOCK, K, WIDEN)
        maximum = tl.max(first_scores, 1) * scale + HEADROOM
    else:
        maximum = tl.full((M,), LOWEST, tl.float32)
    for _ in range(keys // N):
        acc, total, maximum = _accumulate(
            q, k_ptr + k_offsets, v_ptr + v_offsets, None, scale, acc, total, maximum,
            MAXIMUM, CHANNELS, BLOCK, K, WIDEN,
        )  # fmt: skip
        k_ptr += N * index(stride_kt, WIDE) * UNIT
        v_ptr += N * index(stride_vt, WIDE) * UNIT
    if keys % N != 0:
        live = key < keys % N
        acc, total, maximum = _accumulate(
            q, k_ptr + k_offsets, v_ptr + v_offsets, live, scale, acc, total, maximum,
            MAXIMUM, CHANNELS, BLOCK, K, WIDEN,
        )  # fmt: skip
    if MAXIMUM == "fixed":
        sound = (total > SMALLEST_SUM) & (total + tl.sum(tl.abs(acc), 1) < LARGEST_SUM)
        total = tl.where(sound, total, float("nan"))

    channel = tl.arange(0, BLOCK)[None, :]
    out_ptrs = out_ptr + query * heads * CHANNELS + channel
    store(out_ptrs, acc * (1.0 / total)[:, None], (query < queries) & (channel < CHANNELS))


def _check(gpu: Gpu, p: Attention) -> None:
    q, k, v = p[:3]
    require_floats(q, k, v)
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and len(q) == len(k) == len(v)):
        raise Declined("attention takes one dtype and batch size, and four axes")
    if k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3] or q.shape[1] % max(k.shape[1], 1):
        raise ValueError(f"attention cannot pair shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}")
    if not (gpu.tuning.can_dot(q.dtype) or gpu.tuning.widens(q.dtype)):
        raise Declined(f"{gpu.arch} has no fast {q.dtype} product in Triton")
    if v.shape[3] != q.shape[3] or q.shape[3] > WIDEST_HEAD or k.numel() == 0 or p.scale <= 0:
        raise Declined(f"attention takes some keys, a positive scale and one head size of up to {WIDEST_HEAD}")
    if any(x.stride(3) != 1 for x in (q, k, v)):
        raise Declined("a head's channels are not contiguous")


class AttentionPlan(Plan):
    def __init__(self, gpu: Gpu, p: Attention) -> None:
        _check(gpu, p)
        batch, heads, queries, channels = p.q.shape
        keys, block = p.k.shape[2], max(16, power_of_2(channels))
        widened = gpu.tuning.widens(p.q.dtype)
        tile = gpu.tuning.attention_widened if widened else gpu.tuning.attention
        if block > 128:
            tile = tile._replace(m=max(16, tile.m // 4), n=max(16, tile.n // 2))
            if gpu.arch.startswith("gfx11") and triton_version() < (3, 6):  # which spills a whole head there
                tile = tile._replace(k=64)
        self._out = placeholder((batch, queries, heads, channels), p.q.dtype).transpose(1, 2)
        unit = common_unit(channels, p.q, p.k, p.v)
        strides = {
            f"stride_{name}{axis}": stride // unit
            for name, x in zip("qkv", p[:3], strict=True)
            for axis, stride in zip("bht", steps(x), strict=False)
        }
        # A second launch pays only for a large problem, and only where rescaling is a fair share of the loop.
        fixed = p.q.dtype == torch.bfloat16 and not widened and size_class(p.workload()[1]) == "large"
        maxima = ("fixed", "running") if fixed else ("running",)
        work = 4 * tile.m * keys * block  # two products, at half a GEMM's rate
        self.launches = [
            Launch(
                gpu, attention_kernel, batch * heads * cdiv(queries, tile.m), (p.q, p.k, p.v, self._out),
                warps=tile.warps, stages=tile.stages, waves_per_eu=tile.waves_per_eu,
                at_once=gpu.tuning.programs_at_once(p.q.dtype, work),
                **strides, heads=heads, group=heads // p.k.shape[1], queries=queries, keys=keys,
                scale=p.scale * math.log2(math.e), UNIT=unit, CHANNELS=channels, BLOCK=block, M=tile.m, N=tile.n,
                K=tile.k, WIDEN=widened, MAXIMUM=maximum, recompute=int(fixed),
            )
            for maximum in maxima
        ]  # fmt: skip

    def __call__(self, p: Attention) -> Tensor:
        out = allocate(self._out, p.q.device)
        for launch in self.launches:
            launch(p.q, p.k, p.v, out)
        return out
