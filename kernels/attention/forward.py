"""Attention without the score matrix: a tile of queries sweeps the keys, summing `2^(score - maximum) * v`.

Any `maximum` gives the same quotient, unless a sum overflows. The usual one is the running maximum of an online
softmax, at the price of rescaling every sum for each tile of keys. bf16 has fp32's range, so a large problem takes a
fixed maximum from the first keys. A row whose sum leaves that range is stored as NaN, and a second launch recomputes
such tiles in the usual way. One kernel with both sweeps would take more registers than either.

The mixed tiles of keys come first: the ragged last one, those on a causal diagonal, or those that `masks.py` lists.
The plain ones follow, in a loop with no bounds and no mask. The other way round, q would hold its LDS through that
loop. Past the last token a tile repeats it, which takes fewer registers than a masked load.

Inputs are [batch, heads, tokens, channels] with any strides but the last, which is 1. The result lies token by token,
as the projection after it wants. Scores and sums are fp32. With `WIDEN` the operands are multiplied as fp32 too, and
otherwise as they are. With `PARTS`, each token's row is that many fp16 parts and has a scale: see `operands.py`.
"""

from ..language import tl, triton
from ..numerics import LOWEST, dot, exactly_as, index, load, store, truncate, widen
from .masks import COUNTS, load_bias

# A fixed maximum lies this many octaves above the first keys' highest score. Later scores may then be 140 higher,
# and v as small as 2^-80.
HEADROOM = tl.constexpr(40.0)
SMALLEST_SUM, LARGEST_SUM = tl.constexpr(2.0**-60), tl.constexpr(2.0**100)
LOG2_E = tl.constexpr(1.4426950408889634)
FP16_TOP = tl.constexpr(2.0**15)  # what a weight of 1 becomes before it is cut into parts


@triton.jit
def _load_tile(ptrs: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`ptrs` are the tokens' addresses, across `channel`, which has this `WIDTH`."""
    if CHANNELS % WIDTH != 0:
        x = tl.load(ptrs + channel, channel < CHANNELS, other=0.0)
    else:
        x = tl.load(ptrs + channel)
    return x


@triton.jit
def _scores(
    q: tl.tensor, k_ptrs: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, K: tl.constexpr, WIDEN: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For one tile of keys. With a `K`, `q` is the queries' addresses.

    k is loaded as [channels, keys]. After a `tl.trans`, RDNA would leave its tile in the LDS unswizzled.
    """
    scores = tl.zeros((q.shape[0], k_ptrs.shape[0]), tl.float32)
    if K:
        # A thread holds whole rows of both operands. Where a head's would spill, it takes K channels at a time.
        for first in range(0, CHANNELS, K):
            channel = first + tl.arange(0, K)
            q_step = _load_tile(q, channel[None, :], CHANNELS, K)
            k_step = _load_tile(k_ptrs[None, :], channel[:, None], CHANNELS, K)
            if PARTS == 2:
                q_rest = _load_tile(q + CHANNELS, channel[None, :], CHANNELS, K)
                k_rest = _load_tile(k_ptrs[None, :] + CHANNELS, channel[:, None], CHANNELS, K)
                scores += _dot_of_parts(q_step, q_rest, k_step, k_rest)
            elif WIDEN:
                scores = dot(widen(q_step), widen(k_step), scores)
            else:
                scores = dot(q_step, k_step, scores)  # [M, K] @ [K, N]
    else:
        k = _load_tile(k_ptrs[None, :], tl.arange(0, BLOCK)[:, None], CHANNELS, BLOCK)
        scores = dot(q, k, scores)  # [M, BLOCK] @ [BLOCK, N]
    return scores


@triton.jit
def _dot_of_parts(a: tl.tensor, a_rest: tl.tensor, b: tl.tensor, b_rest: tl.tensor) -> tl.tensor:
    """Matrix units may truncate as they accumulate. So the small terms go first, into a sum of their own."""
    return dot(a, b, dot(a, b_rest, dot(a_rest, b, tl.zeros((a.shape[0], b.shape[1]), tl.float32))))


@triton.jit
def _accumulate(
    scores: tl.tensor, scale: tl.tensor, v_ptrs: tl.tensor, v_scales: tl.tensor,
    acc: tl.tensor, total: tl.tensor, maximum: tl.tensor,
    MAXIMUM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    WIDEN: tl.constexpr, PARTS: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`scale` turns these scores into octaves."""
    if MAXIMUM == "running":
        # The subtraction comes before the scale. `scores * scale - maximum` would be one fused multiply-add, which
        # leaves the highest score with the maximum's rounding error: for huge scores, enough to overflow.
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        rescale = tl.exp2((maximum - new_maximum) * scale)
        acc, total, maximum = acc * rescale[:, None], total * rescale, new_maximum
        weights = tl.exp2((scores - maximum[:, None]) * scale)
    else:
        weights = tl.exp2(scores * scale - maximum[:, None])  # a fixed maximum is scaled already
    channel = tl.arange(0, BLOCK)[None, :]
    if TRANSPOSED:
        v = tl.load(v_ptrs[:, None] + channel * scores.shape[1])
    else:
        v = _load_tile(v_ptrs[:, None], channel, CHANNELS, BLOCK)
    if PARTS:
        # The keys' scales lie along the sum, so they go into the weights, as shares of the tile's largest.
        largest = tl.max(v_scales)
        scaled = weights * (v_scales / largest * FP16_TOP)[None, :]
        first = scaled.to(tl.float16)
        if PARTS == 2:
            v_rest = _load_tile(v_ptrs[:, None] + CHANNELS, channel, CHANNELS, BLOCK)
            product = _dot_of_parts(first, (scaled - widen(first)).to(tl.float16), v, v_rest)
        else:
            product = dot(first, v, tl.zeros(acc.shape, tl.float32))
        acc += product * (largest / FP16_TOP)
    else:
        if WIDEN:
            v = widen(v)
        elif v.dtype == tl.bfloat16:
            weights = truncate(weights)  # its bias is the same in the total, and so cancels
        acc = dot(exactly_as(weights, v.dtype), v, acc)  # [M, N] @ [N, BLOCK]
    return acc, total + tl.sum(weights, 1), maximum


# All that changes with the length. Strides of q, k and v come in `UNIT`s, so that Triton knows their alignment.
_UNSPECIALISED = ["first_program", "recompute", "heads", "all_heads", "group", "queries", "keys"]
_UNSPECIALISED += [f"stride_{x}{axis}" for x in "qkv" for axis in "bht"]
_UNSPECIALISED += [f"stride_{x}{axis}" for x in "ml" for axis in "bhq"]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def attention_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    q_scales_ptr: tl.tensor, k_scales_ptr: tl.tensor, v_scales_ptr: tl.tensor,
    out_ptr: tl.tensor, mask_ptr: tl.tensor, lists_ptr: tl.tensor,
    first_program: tl.tensor, recompute: tl.tensor, heads: tl.tensor, all_heads: tl.tensor, group: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, scale: tl.tensor,
    stride_qb: tl.tensor, stride_qh: tl.tensor, stride_qt: tl.tensor,
    stride_kb: tl.tensor, stride_kh: tl.tensor, stride_kt: tl.tensor,
    stride_vb: tl.tensor, stride_vh: tl.tensor, stride_vt: tl.tensor,
    stride_mb: tl.tensor, stride_mh: tl.tensor, stride_mq: tl.tensor, stride_mk: tl.tensor,
    stride_lb: tl.tensor, stride_lh: tl.tensor, stride_lq: tl.tensor,
    MAXIMUM: tl.constexpr, CAUSAL: tl.constexpr, WIDEN: tl.constexpr, PARTS: tl.constexpr, TRANSPOSED: tl.constexpr,
    UNIT: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """The launch covers `heads` of the result's `all_heads`. `stride_mq` is None if all queries share a mask."""
    program = index(first_program + tl.program_id(0), WIDE)
    rows, tiles = tl.cdiv(queries, M), tl.cdiv(keys, N)
    batch, head, row = program // rows // heads, program // rows % heads, program % rows
    query = row * M + tl.arange(0, M)[:, None]
    out_ptr += (batch * queries * all_heads + head) * CHANNELS
    if MAXIMUM == "running":
        # `recompute` is 1 after a launch with a fixed maximum: only a tile with a NaN goes on. With 0, all do.
        earlier = load(out_ptr + query * all_heads * CHANNELS, (query < queries) & (recompute != 0))
        if tl.max(tl.where(earlier == earlier, 0, 1)) < recompute:
            return
    inside = tl.minimum(query, queries - 1)
    q = q_ptr + (batch * stride_qb + head * stride_qh + inside * stride_qt) * UNIT
    if not K:
        q = _load_tile(q, tl.arange(0, BLOCK)[None, :], CHANNELS, BLOCK)
    key = index(tl.arange(0, N), WIDE)
    k_ptr += (batch * stride_kb + head // group * stride_kh) * UNIT
    k_stride = index(stride_kt, WIDE) * UNIT
    kv_head = batch * (heads // group) + head // group  # in a copy, which lies head by head
    if TRANSPOSED:
        v_ptr += kv_head * tiles * (N * BLOCK)
        v_stride, v_step = 1, N * BLOCK
    else:
        v_ptr += (batch * stride_vb + head // group * stride_vh) * UNIT
        v_stride = index(stride_vt, WIDE) * UNIT
        v_step = N * v_stride
    if PARTS:
        q_scales = tl.load(q_scales_ptr + (batch * heads + head) * queries + inside)
        k_scales_ptr += kv_head * keys
        v_scales_ptr += kv_head * keys

    if mask_ptr is not None:
        mask_ptr += batch * stride_mb + head * stride_mh
        lists_ptr += batch * stride_lb + head * stride_lh + row * stride_lq
        plain_count, mixed_count = tl.load(lists_ptr), tl.load(lists_ptr + 1)
    elif CAUSAL:
        plain_count = tl.minimum(row * M + 1, keys) // N
        mixed_count = tl.cdiv(tl.minimum(row * M + M, keys), N) - plain_count
    else:
        plain_count, mixed_count = keys // N, (keys % N != 0).to(tl.int32)  # seen to be no loop, it saves registers

    acc = tl.zeros((M, BLOCK), tl.float32)
    total = tl.zeros((M,), tl.float32)
    octaves = scale * LOG2_E
    if MAXIMUM == "fixed":
        first_scores = _scores(q, k_ptr + tl.minimum(key, keys - 1) * k_stride, CHANNELS, BLOCK, K, WIDEN, PARTS)
        maximum = tl.max(first_scores, 1) * octaves + HEADROOM
    else:
        maximum = tl.full((M,), LOWEST, tl.float32)

    for step in tl.range(mixed_count, num_stages=1):
        tile = index(plain_count + step if mask_ptr is None else tl.load(lists_ptr + COUNTS + tiles + step), WIDE)
        at = tile * N + key
        live, read = at < keys, tl.minimum(at, keys - 1)
        scores = _scores(q, k_ptr + read * k_stride, CHANNELS, BLOCK, K, WIDEN, PARTS)
        if PARTS:
            scores *= q_scales * tl.load(k_scales_ptr + read)[None, :]
        if mask_ptr is not None:  # the scores are scaled first: a mask's lowest numbers would overflow in another unit
            if stride_mq is None:
                bias = load_bias(mask_ptr + at * stride_mk, live)[None, :]
            else:
                bias = load_bias(mask_ptr + inside * stride_mq + at[None, :] * stride_mk, live[None, :])
            scores = scores * scale + bias
        elif CAUSAL:
            scores = tl.where(at[None, :] <= query, scores, float("-inf"))
        acc, total, maximum = _accumulate(
            tl.where(live[None, :], scores, float("-inf")), octaves if mask_ptr is None else LOG2_E,
            v_ptr + tile * v_step + key if TRANSPOSED else v_ptr + read * v_stride,
            tl.load(v_scales_ptr + read) if PARTS else None,
            acc, total, maximum, MAXIMUM, CHANNELS, BLOCK, WIDEN, PARTS, TRANSPOSED,
        )  # fmt: skip
    if mask_ptr is not None and MAXIMUM == "running":
        maximum = tl.maximum(maximum / scale, LOWEST)
    for step in range(plain_count):
        tile = index(step if mask_ptr is None else tl.load(lists_ptr + COUNTS + step), WIDE)
        scores = _scores(q, k_ptr + tile * N * k_stride + key * k_stride, CHANNELS, BLOCK, K, WIDEN, PARTS)
        if PARTS:
            scores *= q_scales * tl.load(k_scales_ptr + tile * N + key)[None, :]
        acc, total, maximum = _accumulate(
            scores, octaves, v_ptr + tile * v_step + key * v_stride,
            tl.load(v_scales_ptr + tile * N + key) if PARTS else None,
            acc, total, maximum, MAXIMUM, CHANNELS, BLOCK, WIDEN, PARTS, TRANSPOSED,
        )  # fmt: skip

    if MAXIMUM == "fixed":
        sound = (total > SMALLEST_SUM) & (total + tl.sum(tl.abs(acc), 1) < LARGEST_SUM)
        total = tl.where(sound, total, float("nan"))
    else:
        total = tl.where(total == 0, 1.0, total)  # a query that sees no key gives zeros
    channel = tl.arange(0, BLOCK)[None, :]
    out_ptrs = out_ptr + query * all_heads * CHANNELS + channel
    store(out_ptrs, acc * (1.0 / total)[:, None], (query < queries) & (channel < CHANNELS))
