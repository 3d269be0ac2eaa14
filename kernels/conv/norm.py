"""Group norm or RMS norm, gain, bias and SiLU in one pass, which also puts the channels last.

    group: (x - mean) / sqrt(variance + eps)        rms: x * sqrt(channels) / max(length of the pixel, eps)
    pixel: x / sqrt(mean of the pixel's squares + eps)

A group norm first reads x once more, for the mean and the squared deviations of each channel in each run of pixels.
These are then merged for a group. No step subtracts two large sums, and there are no atomics, so results repeat.
The channel count is a run-time value: a UNet has many, and each binary takes a second to compile.
"""

from typing import Any

import torch
from torch import Tensor

from ..gpu import Gpu
from ..language import tl, triton
from ..numerics import index, load, store
from ..plan import Declined, Launch, Plan, allocate, cdiv, placeholder, power_of_2, require_floats
from ..strides import vector_stride
from .layout import address, blank_image, layout_of, pieces, require_destination, strides
from .problems import Norm

RUN = 256  # pixels
TILE = 2048  # elements
WIDEST = 4096  # channels that an RMS norm or a group may have

_SIZES = ["pixels", "stride_image", "stride_channel"]


@triton.jit
def _place(
    pixels: tl.tensor, channels: tl.tensor, PIXELS: tl.constexpr, CHUNK: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's image, first pixel and channels."""
    chunks = tl.cdiv(channels, CHUNK)
    program = index(tl.program_id(0), WIDE)
    run, runs = program // chunks, tl.cdiv(pixels, PIXELS)
    return run // runs, run % runs * PIXELS, program % chunks * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit(do_not_specialize=_SIZES)
def moments_kernel(
    x_ptr: tl.tensor, moments_ptr: tl.tensor, pixels: tl.tensor, channels: tl.tensor,
    stride_image: tl.tensor, stride_channel: tl.tensor, stride_pixel: tl.tensor,
    LAST: tl.constexpr, RUN: tl.constexpr, PIXELS: tl.constexpr, CHUNK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    image, first, channel = _place(pixels, channels, RUN, CHUNK, WIDE)
    live = channel < channels
    pivot = load(x_ptr + address(image, first, channel, stride_image, stride_channel, stride_pixel, LAST), live)
    sums = tl.zeros((PIXELS, CHUNK), tl.float32)
    squares = tl.zeros((PIXELS, CHUNK), tl.float32)
    for step in range(0, RUN, PIXELS):
        pixel = first + step + tl.arange(0, PIXELS)[:, None]
        mask = live & (pixel < pixels)
        x = load(x_ptr + address(image, pixel, channel, stride_image, stride_channel, stride_pixel, LAST), mask)
        x = tl.where(mask, x - pivot, 0.0)
        sums += x
        squares += x * x
    total = tl.sum(sums, 0, keep_dims=True)
    offset = total / tl.minimum(pixels - first, RUN).to(tl.float32)
    moments_ptr += (image * tl.cdiv(pixels, RUN) + first // RUN) * 2 * channels + channel
    tl.store(moments_ptr, pivot + offset, live)
    tl.store(moments_ptr + channels, tl.sum(squares, 0, keep_dims=True) - total * offset, live)


@triton.jit(do_not_specialize=["pixels", "channels", "group"])
def merge_kernel(
    moments_ptr: tl.tensor, stats_ptr: tl.tensor, pixels: tl.tensor, channels: tl.tensor, group: tl.tensor,
    eps: tl.tensor, RUN: tl.constexpr, RUNS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(0) // (channels // group)
    lane = tl.arange(0, CHUNK)[None, :]
    channel = tl.program_id(0) % (channels // group) * group + lane
    runs = tl.cdiv(pixels, RUN)
    moments_ptr += image * runs * 2 * channels + channel
    mean, variance = 0.0, 0.0
    for deviations in tl.static_range(2):
        sums = tl.zeros((RUNS, CHUNK), tl.float32)
        first = 0
        while first < runs:
            run = first + tl.arange(0, RUNS)[:, None]
            mask = (run < runs) & (lane < group)
            count = tl.where(mask, tl.minimum(pixels - run * RUN, RUN), 0).to(tl.float32)
            away = load(moments_ptr + run * 2 * channels, mask) - mean
            if deviations:
                sums += count * away * away + load(moments_ptr + run * 2 * channels + channels, mask)
            else:
                sums += count * away
            first += RUNS
        average = tl.div_rn(tl.sum(sums), pixels.to(tl.float32) * group)
        if deviations:
            variance = average
        else:
            mean = average
    stats_ptr += image * 2 * channels + channel
    tl.store(stats_ptr, mean, lane < group)
    tl.store(stats_ptr + channels, tl.rsqrt(tl.maximum(variance, 0.0) + eps), lane < group)


@triton.jit(do_not_specialize=[*_SIZES, "out_pixels"])
def norm_kernel(
    x_ptr: tl.tensor, stats_ptr: tl.tensor, gain_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    pixels: tl.tensor, out_pixels: tl.tensor, channels: tl.tensor, eps: tl.tensor,
    stride_image: tl.tensor, stride_channel: tl.tensor, stride_pixel: tl.tensor,
    LAST: tl.constexpr, STRIDE_GAIN: tl.constexpr, STRIDE_BIAS: tl.constexpr,
    KIND: tl.constexpr, SILU: tl.constexpr, PIXELS: tl.constexpr, CHUNK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    image, first, channel = _place(pixels, channels, PIXELS, CHUNK, WIDE)
    pixel = first + tl.arange(0, PIXELS)[:, None]
    # Loaded as a whole tile, each vector takes the layout of x. As a row, it would make x take its own.
    channel = tl.broadcast_to(channel, (PIXELS, CHUNK))
    live = channel < channels
    mask = live & (pixel < pixels)
    x = load(x_ptr + address(image, pixel, channel, stride_image, stride_channel, stride_pixel, LAST), mask)
    if KIND == "group":
        stats_ptr += image * 2 * channels + channel
        x = (x - load(stats_ptr, live)) * load(stats_ptr + channels, live)
    elif KIND == "rms":
        length = tl.sqrt(tl.sum(x * x, 1, keep_dims=True))
        x *= tl.sqrt(tl.cast(channels, tl.float32)) / tl.where(length < eps, eps, length)
    elif KIND == "pixel":
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / tl.cast(channels, tl.float32) + eps)
    if gain_ptr is not None:
        x *= load(gain_ptr + channel * STRIDE_GAIN, live)
    if bias_ptr is not None:
        x += load(bias_ptr + channel * STRIDE_BIAS, live)
    if SILU:
        x *= tl.sigmoid(x)
    store(out_ptr + (image * out_pixels + pixel) * channels + channel, x, mask)


def _check(p: Norm) -> None:
    require_floats(p.x, p.gain, p.bias)
    if p.x.ndim < 3 or not p.x.numel():
        raise Declined("an input without pixels")
    if p.groups < 1 or p.x.shape[1] % p.groups:
        raise ValueError(f"x of shape {list(p.x.shape)} does not divide into {p.groups} groups")
    if p.kind and p.x.shape[1] // p.groups > WIDEST:
        raise Declined(f"a norm over more than {WIDEST} channels")
    if p.out is not None:
        require_destination(p.out, p.x.shape, p.x.dtype)
        layout = layout_of(p.out)
        if layout is None or layout[1:] != (1, p.x.shape[1]):
            raise Declined("a destination that does not have its channels last")


def _strides(x: Tensor) -> dict[str, int]:
    image, channel, pixel = strides(x=x).values()
    return {"stride_image": image, "stride_channel": channel, "stride_pixel": pixel, "LAST": pixel > 1}


class NormPlan(Plan):
    def __init__(self, gpu: Gpu, p: Norm) -> None:
        _check(p)
        (images, channels), pixels = p.x.shape[:2], p.x.shape[2:].numel()
        self.out = blank_image(p.x.shape, p.x.dtype)
        self._tangled = layout_of(p.x) is None
        self._pieces = pieces(pixels, RUN, p.x)
        whole_out = self.out if p.out is None else p.out
        grouped, group = p.kind == "group", channels // p.groups
        self._moments = placeholder((images, cdiv(pixels, RUN), 2, channels), torch.float32) if grouped else None
        self._stats = placeholder((images, 2, channels), torch.float32) if grouped else None
        chunk = power_of_2(channels)
        chunk = chunk if p.kind in ("rms", "pixel") else min(chunk, 64 if channels % 128 else 128)
        step = min(cdiv(TILE, chunk), RUN)
        shared: dict[str, Any] = {"warps": 4, "eps": float(p.eps), "channels": channels}

        measure, self._apply = [], []
        for x, moments, stats, out in self._cut(
            whole_out if self._tangled else p.x, self._moments, self._stats, whole_out
        ):
            count, columns = x.shape[2:].numel(), len(x) * cdiv(channels, chunk)
            reading = {**shared, **_strides(x), "pixels": count, "PIXELS": step, "CHUNK": chunk}
            if grouped:
                measure.append(
                    Launch(gpu, moments_kernel, columns * cdiv(count, RUN), (x, moments), **reading, RUN=RUN)
                )
            self._apply.append(
                Launch(
                    gpu, norm_kernel, columns * cdiv(count, step), (x, stats, p.gain, p.bias, out), **reading,
                    out_pixels=_strides(out)["stride_image"],
                    STRIDE_GAIN=vector_stride("the norm weight", p.gain, channels),
                    STRIDE_BIAS=vector_stride("the norm bias", p.bias, channels), KIND=p.kind, SILU=p.silu,
                )
            )  # fmt: skip
        if grouped:
            measure.append(
                Launch(
                    gpu, merge_kernel, images * p.groups, (self._moments, self._stats), **shared, pixels=pixels,
                    group=group, RUN=RUN, RUNS=cdiv(2048, power_of_2(group)), CHUNK=power_of_2(group),
                )
            )  # fmt: skip
        self.launches = [*measure, *self._apply]

    def _cut(self, x: Tensor, moments: Any, stats: Any, out: Tensor) -> list[tuple[Tensor, Any, Any, Tensor]]:
        if len(self._pieces) == 1:
            return [(x, moments, stats, out)]
        return [
            (
                x.flatten(2)[images, :, part],
                None if moments is None else moments[images, part.start // RUN :],
                None if stats is None else stats[images],
                out.flatten(2)[images, :, part],
            )
            for images, part in self._pieces
        ]

    def __call__(self, p: Norm) -> Tensor:
        out = allocate(self.out, p.x.device) if p.out is None else p.out
        moments, stats = (None if like is None else allocate(like, out.device) for like in (self._moments, self._stats))
        cuts = self._cut(out.copy_(p.x) if self._tangled else p.x, moments, stats, out)
        if stats is not None:
            for launch, cut in zip(self.launches, cuts, strict=False):
                launch(*cut[:2])
            self.launches[len(cuts)](moments, stats)
        for launch, (x, _, its_stats, its_out) in zip(self._apply, cuts, strict=True):
            launch(x, its_stats, p.gain, p.bias, its_out)
        return out
