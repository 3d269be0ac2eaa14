"""Rotary embedding of one or two tensors in one launch.

    x     = x * rsqrt(mean(x^2) + eps) * (base + gain) with a gain
    (a,b) = (f00 * a + f01 * b, f10 * a + f11 * b)     for each pair of channels

`x` is [batch, heads, tokens, channels] or [batch, tokens, heads, channels], with any strides; the axis along which
`freqs` does not change is taken for the heads. The only rounding is the store's.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .gpu import Gpu
from .language import tl, triton
from .numerics import index, load, store
from .plan import Declined, Launch, Plan, cdiv, power_of_2, require_floats
from .problems import Rope
from .strides import broadcast, common_unit, steps, vector_stride

WIDEST_HEAD = 1024


@triton.jit
def _rope_tile(
    program: tl.tensor, x_ptr: tl.tensor, out_ptr: tl.tensor, gain_ptr: tl.tensor, freqs_ptr: tl.tensor,
    carried_ptr: tl.tensor, carried_out_ptr: tl.tensor, slots_ptr: tl.tensor, capacity: tl.tensor,
    eps: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    stride_xb: tl.tensor, stride_xh: tl.tensor, stride_xt: tl.tensor,
    stride_ob: tl.tensor, stride_oh: tl.tensor, stride_ot: tl.tensor,
    stride_fb: tl.tensor, stride_fh: tl.tensor, stride_ft: tl.tensor,
    STRIDE_X: tl.constexpr, STRIDE_O: tl.constexpr, STRIDE_GAIN: tl.constexpr,
    STRIDE_FP: tl.constexpr, STRIDE_FI: tl.constexpr, STRIDE_FJ: tl.constexpr,
    UNIT: tl.constexpr, FREQS_UNIT: tl.constexpr, CHANNELS: tl.constexpr, PAIRS: tl.constexpr,
    SPLIT_HALF: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, STEPS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_REST: tl.constexpr, GAIN_BASE: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    head_blocks = tl.cdiv(heads, HEADS * STEPS)
    token_blocks = tl.cdiv(tokens, TOKENS)
    first_head = index(program % head_blocks, WIDE) * (HEADS * STEPS)
    token = index(program // head_blocks % token_blocks, WIDE) * TOKENS + tl.arange(0, TOKENS)[None, :, None]
    batch = index(program // head_blocks // token_blocks, WIDE)

    entry = index(tl.arange(0, 4 * BLOCK_PAIRS), WIDE)[None, None, :]
    if STRIDE_FP == 4 and (STRIDE_FI == 2 and STRIDE_FJ == 1):
        within = entry  # the general form below hides from Triton that these are contiguous
    else:
        within = entry // 4 * STRIDE_FP + entry // 2 % 2 * STRIDE_FI + entry % 2 * STRIDE_FJ
    freqs_ptr += (batch * stride_fb + first_head * stride_fh + token * stride_ft) * FREQS_UNIT
    freqs = load(freqs_ptr + within, (token < tokens) & (entry < 4 * PAIRS))
    times_a, times_b = tl.split(tl.reshape(freqs, (1, TOKENS, BLOCK_PAIRS, 2, 2)))
    f00, f10 = tl.split(times_a)
    f01, f11 = tl.split(times_b)

    pair = index(tl.arange(0, BLOCK_PAIRS), WIDE)[None, None, :]
    channel = index(tl.arange(0, 2 * BLOCK_PAIRS), WIDE)[None, None, :]
    if gain_ptr is not None:
        gain_a, gain_b = _load_pairs(gain_ptr, True, pair, channel, STRIDE_GAIN, PAIRS, SPLIT_HALF)
        if GAIN_BASE != 0:
            gain_a, gain_b = GAIN_BASE + gain_a, GAIN_BASE + gain_b

    out_token = token
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + batch)
        tokens = tl.where((slot >= 0) & (slot < capacity), tokens, 0)  # the host cannot check it without waiting
        out_token = token + index(slot.to(tl.int32), WIDE)

    for step in tl.static_range(STEPS):
        head = first_head + step * HEADS + tl.arange(0, HEADS)[:, None, None]
        live = (head < heads) & (token < tokens)
        source = (batch * stride_xb + head * stride_xh + token * stride_xt) * UNIT
        target = (batch * stride_ob + head * stride_oh + out_token * stride_ot) * UNIT
        x_ptrs, out_ptrs = x_ptr + source, out_ptr + target
        a, b = _load_pairs(x_ptrs, live, pair, channel, STRIDE_X, PAIRS, SPLIT_HALF)
        if carried_ptr is not None:
            carried = tl.load(carried_ptr + source + channel * STRIDE_X, live & (channel < CHANNELS))
            tl.store(carried_out_ptr + target + channel * STRIDE_O, carried, live & (channel < CHANNELS))
        if gain_ptr is not None:
            squares = tl.sum(a * a + b * b, 2, keep_dims=True)
            if BLOCK_REST > 0:
                unturned = 2 * PAIRS + index(tl.arange(0, BLOCK_REST), WIDE)[None, None, :]
                rest = load(x_ptrs + unturned * STRIDE_X, live & (unturned < CHANNELS))
                squares += tl.sum(rest * rest, 2, keep_dims=True)
            inverse_rms = tl.rsqrt(squares * (1.0 / CHANNELS) + eps)
            a = a * inverse_rms * gain_a
            b = b * inverse_rms * gain_b
            if BLOCK_REST > 0:
                rest = rest * inverse_rms * (GAIN_BASE + load(gain_ptr + unturned * STRIDE_GAIN, unturned < CHANNELS))
                store(out_ptrs + unturned * STRIDE_O, rest, live & (unturned < CHANNELS))
        a, b = f00 * a + f01 * b, f10 * a + f11 * b
        if SPLIT_HALF:
            store(out_ptrs + pair * STRIDE_O, a, live & (pair < PAIRS))
            store(out_ptrs + (PAIRS + pair) * STRIDE_O, b, live & (pair < PAIRS))
        else:
            store(out_ptrs + channel * STRIDE_O, tl.interleave(a, b), live & (channel < 2 * PAIRS))


@triton.jit
def _load_pairs(
    ptrs: tl.tensor, live: tl.tensor, pair: tl.tensor, channel: tl.tensor,
    STRIDE: tl.constexpr, PAIRS: tl.constexpr, SPLIT_HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if SPLIT_HALF:
        a = load(ptrs + pair * STRIDE, (pair < PAIRS) & live)
        b = load(ptrs + (PAIRS + pair) * STRIDE, (pair < PAIRS) & live)
    else:
        # Whole rows, split in registers: two loads of every other channel would be 16 bits wide.
        x = load(ptrs + channel * STRIDE, (channel < 2 * PAIRS) & live)
        a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
    return a, b


# All that changes with the prompt's length. Strides come in `UNIT`s, which is how Triton learns their alignment.
_UNSPECIALISED = [
    *("capacity", "q_programs", "q_heads", "q_tokens", "k_heads", "k_tokens"),
    *(f"stride_{tensor}{axis}" for tensor in ("q", "qo", "k", "ko", "f") for axis in "bht"),
]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def rope_kernel(
    q_ptr: tl.tensor, q_out_ptr: tl.tensor, q_gain_ptr: tl.tensor,
    k_ptr: tl.tensor, k_out_ptr: tl.tensor, k_gain_ptr: tl.tensor, freqs_ptr: tl.tensor,
    v_ptr: tl.tensor, v_out_ptr: tl.tensor, slots_ptr: tl.tensor, capacity: tl.tensor,
    eps: tl.tensor, q_programs: tl.tensor,
    q_heads: tl.tensor, q_tokens: tl.tensor, k_heads: tl.tensor, k_tokens: tl.tensor,
    stride_qb: tl.tensor, stride_qh: tl.tensor, stride_qt: tl.tensor,
    stride_qob: tl.tensor, stride_qoh: tl.tensor, stride_qot: tl.tensor,
    stride_kb: tl.tensor, stride_kh: tl.tensor, stride_kt: tl.tensor,
    stride_kob: tl.tensor, stride_koh: tl.tensor, stride_kot: tl.tensor,
    stride_fb: tl.tensor, stride_fh: tl.tensor, stride_ft: tl.tensor,
    STRIDE_Q: tl.constexpr, STRIDE_QO: tl.constexpr, STRIDE_Q_GAIN: tl.constexpr,
    STRIDE_K: tl.constexpr, STRIDE_KO: tl.constexpr, STRIDE_K_GAIN: tl.constexpr,
    STRIDE_FP: tl.constexpr, STRIDE_FI: tl.constexpr, STRIDE_FJ: tl.constexpr,
    UNIT: tl.constexpr, FREQS_UNIT: tl.constexpr, CHANNELS: tl.constexpr, PAIRS: tl.constexpr,
    SPLIT_HALF: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, STEPS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_REST: tl.constexpr, GAIN_BASE: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if program < q_programs:
        _rope_tile(
            program, q_ptr, q_out_ptr, q_gain_ptr, freqs_ptr, None, None, None, None, eps, q_heads, q_tokens,
            stride_qb, stride_qh, stride_qt, stride_qob, stride_qoh, stride_qot, stride_fb, stride_fh, stride_ft,
            STRIDE_Q, STRIDE_QO, STRIDE_Q_GAIN, STRIDE_FP, STRIDE_FI, STRIDE_FJ,
            UNIT, FREQS_UNIT, CHANNELS, PAIRS, SPLIT_HALF, TOKENS, HEADS, STEPS, BLOCK_PAIRS, BLOCK_REST,
            GAIN_BASE, WIDE,
        )  # fmt: skip
    elif k_ptr is not None:
        _rope_tile(
            program - q_programs, k_ptr, k_out_ptr, k_gain_ptr, freqs_ptr, v_ptr, v_out_ptr, slots_ptr, capacity,
            eps, k_heads, k_tokens,
            stride_kb, stride_kh, stride_kt, stride_kob, stride_koh, stride_kot, stride_fb, stride_fh, stride_ft,
            STRIDE_K, STRIDE_KO, STRIDE_K_GAIN, STRIDE_FP, STRIDE_FI, STRIDE_FJ,
            UNIT, FREQS_UNIT, CHANNELS, PAIRS, SPLIT_HALF, TOKENS, HEADS, STEPS, BLOCK_PAIRS, BLOCK_REST,
            GAIN_BASE, WIDE,
        )  # fmt: skip


def _check(p: Rope) -> int:
    """Returns the number of pairs that turn."""
    require_floats(*p.xs, *p.gains, p.freqs)
    if any(not 2 <= x.ndim <= 4 for x in p.xs) or len({x.ndim for x in p.xs}) > 1:
        raise Declined("rope takes tensors with the same number of axes, 2 to 4")
    channels = p.xs[0].shape[-1]
    if p.xs[-1].shape[-1] != channels:
        raise ValueError(f"rope needs one head size, not shapes {[list(x.shape) for x in p.xs]}")
    turned = p.rotated or channels
    if turned % 2 or not 0 <= turned <= channels:
        raise ValueError(f"rope cannot pair {turned} channels of shape {list(p.xs[0].shape)}")
    if not 0 < channels <= WIDEST_HEAD:
        raise Declined(f"rope takes heads of 1 to {WIDEST_HEAD} channels")
    if p.freqs.shape[-2:] != (2, 2) or p.freqs.ndim > p.xs[0].ndim + 2:
        raise Declined("freqs is not one 2x2 matrix a pair")
    for x, gain in zip(p.xs, p.gains, strict=False):
        if gain.shape != (channels,):
            raise ValueError(f"a norm scale of shape {list(gain.shape)} does not fit shape {list(x.shape)}")
    for x in p.xs:
        broadcast(f"rope of {list(x.shape)}: freqs", p.freqs_for(x), (*x.shape[:-1], turned // 2, 2, 2))
    sources = p.xs if p.carried is None else (*p.xs, p.carried)
    outs = p.outs if p.slots is None else _first_slots(p, p.slots)
    if outs and [(x.shape, x.dtype) for x in sources] != [(out.shape, out.dtype) for out in outs]:
        raise ValueError(f"rope of {[list(x.shape) for x in sources]} does not fit {[list(x.shape) for x in p.outs]}")
    if p.carried is not None:
        alike = p.carried.shape == p.xs[1].shape and steps(p.carried) == steps(p.xs[1])
        if not (alike and turned == channels and steps(p.outs[2]) == steps(p.outs[1])):
            raise Declined("v is not laid out like k")
    return turned // 2


def _first_slots(p: Rope, slots: Tensor) -> tuple[Tensor, ...]:
    """The outputs, with each cache cut to one token."""
    if p.carried is None or p.carried.ndim != 4 or p.carried.shape[2] != 1 or steps(_padded(p.freqs, 6))[1]:
        raise Declined("slots are for one token's k and v, as [batch, heads, 1, channels]")
    if slots.shape != p.carried.shape[:1] or p.outs[1].shape != p.outs[2].shape or p.outs[1].ndim != 4:
        raise ValueError(f"slots of shape {list(slots.shape)} do not fit {[list(out.shape) for out in p.outs]}")
    if slots.dtype != torch.int64 or not slots.is_contiguous():
        raise Declined("slots that are not contiguous int64")
    return p.outs[0], p.outs[1][:, :, :1], p.outs[2][:, :, :1]


def _padded(tensor: Tensor, ndim: int) -> Tensor:
    return tensor[(None,) * (ndim - tensor.ndim)]


class RopePlan(Plan):
    def __init__(self, gpu: Gpu, p: Rope) -> None:
        pairs = _check(p)
        channels = p.xs[0].shape[-1]
        outs = p.outs or (p.xs if p.in_place else tuple(torch.empty_like(x, device="meta") for x in p.xs))
        freqs = steps(_padded(p.freqs, 6))
        head_axis, token_axis = (2, 1) if freqs[1] else (1, 2)
        axes = {"b": 0, "h": head_axis, "t": token_axis}

        tokens, heads, turns, warps = gpu.tuning.rope
        if freqs[head_axis]:
            tokens, heads, turns = tokens * heads, 1, 1
        tokens = max(1, tokens * 64 // power_of_2(max(pairs, channels - 2 * pairs)))

        unit = common_unit(channels, *p.xs, *outs)
        freqs_unit = math.gcd(16, 4 * pairs, *freqs[:3])
        values: dict[str, Any] = {f"stride_f{name}": freqs[axis] // freqs_unit for name, axis in axes.items()}
        values["capacity"] = None if p.slots is None else outs[1].shape[2]
        programs = []
        for name, at in (("q", 0), ("k", len(p.xs) - 1)):
            x = _padded(p.xs[at], 4)
            for label, strides in ((name, steps(x)), (f"{name}o", steps(_padded(outs[at], 4)))):
                values |= {f"stride_{label}{letter}": strides[axis] // unit for letter, axis in axes.items()}
                values[f"STRIDE_{label.upper()}"] = strides[3]
            values[f"STRIDE_{name.upper()}_GAIN"] = vector_stride("scale", p.gains[at] if p.gains else None, channels)
            values |= {f"{name}_heads": x.shape[head_axis], f"{name}_tokens": x.shape[token_axis]}
            programs.append(x.shape[0] * cdiv(x.shape[head_axis], heads * turns) * cdiv(x.shape[token_axis], tokens))

        self.launches = [
            Launch(
                gpu, rope_kernel, sum(programs[: len(p.xs)]), self._tensors(p, outs), warps=warps, **values,
                eps=float(p.eps), q_programs=programs[0], STRIDE_FP=freqs[3], STRIDE_FI=freqs[4], STRIDE_FJ=freqs[5],
                UNIT=unit, FREQS_UNIT=freqs_unit, CHANNELS=channels, PAIRS=pairs, SPLIT_HALF=p.split_half,
                TOKENS=tokens, HEADS=heads, STEPS=turns, BLOCK_PAIRS=power_of_2(pairs), GAIN_BASE=p.gain_base,
                BLOCK_REST=power_of_2(channels - 2 * pairs) if channels > 2 * pairs else 0,
            )
        ]  # fmt: skip

    @staticmethod
    def _tensors(p: Rope, outs: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
        gains = p.gains or (None, None)
        k = (p.xs[1], outs[1], gains[1]) if len(p.xs) == 2 else (None, None, None)
        return (p.xs[0], outs[0], gains[0], *k, p.freqs, p.carried, None if p.carried is None else outs[2], p.slots)

    def __call__(self, p: Rope) -> Tensor | tuple[Tensor, ...]:
        outs = p.outs or (p.xs if p.in_place else tuple(map(torch.empty_like, p.xs)))
        self.launches[0](*self._tensors(p, outs))
        return outs if len(outs) > 1 else outs[0]
