"""A convolution's weight as the product reads it: [outputs, taps, channels]. It is borrowed, so each call does this.

A 3x3 kernel on an image upsampled 2x2 meets only 2x2 different pixels. Each of the four positions in a repeated
pixel is therefore a 2x2 convolution of the small image, with its own sums of weights, rounded once: 4/9 of the work.
Such a weight is folded to [2, 2, outputs, 2, 2, channels]. A transposed convolution's is likewise dealt out to its
phases, as [phases, outputs, taps, channels], with zeros where a phase has fewer taps than the others.

For matrix units, each output's row of an fp32 weight becomes its two bf16 `halves`, one after the other.
"""

import math

import torch
from torch import Tensor

from ..gpu import INTERPRETED, Gpu
from ..language import tl, triton
from ..numerics import index, load, store
from ..plan import Launch, Plan, allocate, cdiv, placeholder
from .geometry import axes_of, per_axis
from .layout import aligned, pixel_stride
from .matmul import halves
from .problems import Conv

ROWS, CHUNK = (128, 128) if INTERPRETED else (2, 128)  # outputs and channels of a program


@triton.jit
def _part(
    outputs: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's outputs and channels, and which of them exist."""
    program, chunks = index(tl.program_id(0), WIDE), tl.cdiv(channels, CHUNK)
    output = program // chunks * ROWS + tl.arange(0, ROWS)[:, None]
    channel = program % chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    return output, channel, (output < outputs) & (channel < channels)


@triton.jit
def _put(
    out_ptr: tl.tensor, row: tl.tensor, at: tl.tensor, depth: tl.tensor, value: tl.tensor, live: tl.tensor,
    SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    if SPLIT:
        high, low = halves(value)
        tl.store(out_ptr + 2 * row * depth + at, high, live)
        tl.store(out_ptr + (2 * row + 1) * depth + at, low, live)
    elif value.dtype == out_ptr.dtype.element_ty:
        tl.store(out_ptr + row * depth + at, value, live)
    else:
        store(out_ptr + row * depth + at, value, live)


@triton.jit(do_not_specialize=["outputs", "stride_output", "stride_channel"])
def reorder_kernel(
    weight_ptr: tl.tensor, out_ptr: tl.tensor, outputs: tl.tensor, channels: tl.tensor,
    stride_output: tl.tensor, stride_channel: tl.tensor,
    STRIDE_TAP: tl.constexpr, TAPS: tl.constexpr, FOLD: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
    SPLIT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    output, channel, live = _part(outputs, channels, ROWS, CHUNK, WIDE)
    weight_ptr += output * stride_output + channel * stride_channel
    if FOLD:
        taps = ()
        for tap in tl.static_range(9):
            taps = taps + (load(weight_ptr + tap * STRIDE_TAP, live),)  # type: ignore[assignment]
        for phase in tl.static_range(4):
            for folded in tl.static_range(4):
                total = tl.zeros((ROWS, CHUNK), tl.float32)
                for tap in tl.static_range(9):
                    if (tap // 3 + 1 - phase // 2) // 2 * 2 + (tap % 3 + 1 - phase % 2) // 2 == folded:
                        total += taps[tap]
                _put(out_ptr, phase * outputs + output, folded * channels + channel, 4 * channels, total, live, SPLIT)
    else:
        for tap in tl.range(TAPS, loop_unroll_factor=9):
            value = tl.load(weight_ptr + tap * STRIDE_TAP, live)
            _put(out_ptr, output, tap * channels + channel, TAPS * channels, value, live, SPLIT)


@triton.jit
def _source(
    phase: tl.tensor, tap: tl.tensor, SIZE: tl.constexpr, DILATION: tl.constexpr, UP: tl.constexpr, SHIFT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis, which of the weight's `SIZE` taps a phase's tap is, and whether it is any."""
    at = (phase + SHIFT) % UP + ((SIZE - 1) * DILATION // UP - tap) * UP
    return at // DILATION, (at % DILATION == 0) & (at // DILATION < SIZE)


@triton.jit(do_not_specialize=["outputs", "group", "stride_output", "stride_channel"])
def phases_kernel(
    weight_ptr: tl.tensor, out_ptr: tl.tensor, outputs: tl.tensor, group: tl.tensor, channels: tl.tensor,
    stride_output: tl.tensor, stride_channel: tl.tensor, STRIDE_TAP: tl.constexpr,
    SIZE_T: tl.constexpr, SIZE_Y: tl.constexpr, SIZE_X: tl.constexpr,
    DILATION_T: tl.constexpr, DILATION_Y: tl.constexpr, DILATION_X: tl.constexpr,
    TAPS_T: tl.constexpr, TAPS_Y: tl.constexpr, TAPS_X: tl.constexpr,
    UP_T: tl.constexpr, UP_Y: tl.constexpr, UP_X: tl.constexpr,
    SHIFT_T: tl.constexpr, SHIFT_Y: tl.constexpr, SHIFT_X: tl.constexpr,
    ROWS: tl.constexpr, CHUNK: tl.constexpr, SPLIT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    TAPS: tl.constexpr = TAPS_T * TAPS_Y * TAPS_X
    output, channel, live = _part(outputs, channels, ROWS, CHUNK, WIDE)
    weight_ptr += output % group * stride_output + (output // group * channels + channel) * stride_channel
    for step in range(UP_T * UP_Y * UP_X * TAPS):
        phase, tap = step // TAPS, step % TAPS
        t, has_t = _source(phase // (UP_Y * UP_X), tap // (TAPS_Y * TAPS_X), SIZE_T, DILATION_T, UP_T, SHIFT_T)
        y, has_y = _source(phase // UP_X % UP_Y, tap // TAPS_X % TAPS_Y, SIZE_Y, DILATION_Y, UP_Y, SHIFT_Y)
        x, has_x = _source(phase % UP_X, tap % TAPS_X, SIZE_X, DILATION_X, UP_X, SHIFT_X)
        source = weight_ptr + ((t * SIZE_Y + y) * SIZE_X + x) * STRIDE_TAP
        value = tl.load(source, live & (has_t & has_y & has_x), other=0.0)
        _put(out_ptr, phase * outputs + output, tap * channels + channel, TAPS * channels, value, live, SPLIT)


def _blank(rows: int, depth: int, dtype: torch.dtype, split: bool) -> Tensor:
    return placeholder((rows, 2 * depth), torch.bfloat16) if split else placeholder((rows, depth), dtype)


class ReorderPlan(Plan):
    def __init__(self, gpu: Gpu, weight: Tensor, fold: bool, split: bool = False) -> None:
        (outputs, channels), taps = weight.shape[:2], weight.shape[2:].numel()
        self.out = _blank(outputs * (4 if fold else 1), channels * (4 if fold else taps), weight.dtype, split)
        self._tangled, self.launches = pixel_stride(weight) is None, []
        if fold or split or not (weight.movedim(1, -1).is_contiguous() and weight.data_ptr() % 16 == 0):
            source = placeholder(weight.shape, weight.dtype) if self._tangled else weight
            self.launches = [
                Launch(
                    gpu, reorder_kernel, cdiv(outputs, ROWS) * cdiv(channels, CHUNK), (source, self.out), warps=4,
                    outputs=outputs, channels=channels, stride_output=source.stride(0), stride_channel=source.stride(1),
                    STRIDE_TAP=pixel_stride(source), TAPS=taps, FOLD=fold, ROWS=ROWS, CHUNK=CHUNK, SPLIT=split,
                )
            ]  # fmt: skip

    def __call__(self, weight: Tensor) -> Tensor:
        if not self.launches:
            return weight
        out = allocate(self.out, weight.device)
        self.launches[0](aligned(weight) if self._tangled else weight, out)
        return out


class PhasesPlan(ReorderPlan):
    """For a transposed convolution."""

    def __init__(self, gpu: Gpu, p: Conv, split: bool) -> None:
        (taps, _, _, _, up, shift), channels = zip(*axes_of(p), strict=True), len(p.weight) // p.groups
        self.out = _blank(math.prod(up) * p.outputs, math.prod(taps) * channels, p.weight.dtype, split)
        self._tangled = pixel_stride(p.weight) is None
        source = placeholder(p.weight.shape, p.weight.dtype) if self._tangled else p.weight
        self.launches = [
            Launch(
                gpu, phases_kernel, cdiv(p.outputs, ROWS) * cdiv(channels, CHUNK), (source, self.out), warps=4,
                outputs=p.outputs, group=source.shape[1], channels=channels,
                stride_output=source.stride(1), stride_channel=source.stride(0), STRIDE_TAP=pixel_stride(source),
                **per_axis("SIZE", source.shape[2:]), **per_axis("DILATION", p.dilation), **per_axis("TAPS", taps),
                **per_axis("UP", up), **per_axis("SHIFT", shift), ROWS=ROWS, CHUNK=CHUNK, SPLIT=split,
            )
        ]  # fmt: skip
