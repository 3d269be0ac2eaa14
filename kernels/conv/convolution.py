"""Convolution as an implicit GEMM that gathers its rows straight from the image, so there is no column buffer.

    out[pixel, n] = residual + bias[n] + sum over (tap, c) of x[pixel + tap, c] * weight[n, tap, c]

x has its channels last, or is first copied so. `weights.py` orders the weight, and folds an upsampling into it.
Sums are fp32, and the only rounding is the store's.
"""

import math
from typing import Any

from torch import Tensor

from ..gemm import tile_of
from ..gpu import Gpu
from ..language import tl, triton
from ..numerics import dot, exactly_as, index, load, store, truncate, widen
from ..plan import Declined, Launch, Plan, allocate, cdiv, require_floats
from ..strides import broadcast, vector_stride
from .layout import address, blank_image, layout_of, pieces, strides
from .norm import NormPlan
from .problems import Conv, Norm
from .tiles import conv_tile, dot_mode
from .weights import ReorderPlan

MOST_MASKED_TAPS = tl.constexpr(30)  # along the three axes together: each takes a bit of an int32


@triton.jit
def _thirds(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bf16 tiles that add up to an fp32 one. Cutting bits off is exact, and cheaper on AMD than rounding."""
    high = truncate(x)
    middle = truncate(x - high)
    return exactly_as(x, tl.bfloat16), exactly_as(middle, tl.bfloat16), exactly_as(x - high - middle, tl.bfloat16)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """Splitting takes fp32 to matrix units that have none: six bf16 products keep all but the last bit or two."""
    if DOT == "split":
        a0, a1, a2 = _thirds(a)
        b0, b1, b2 = _thirds(b)
        small = dot(a1, b1, dot(a0, b2, dot(a2, b0, tl.zeros_like(acc))))
        acc += dot(a0, b0, dot(a0, b1, dot(a1, b0, small)))
    elif DOT == "widened":
        acc = dot(widen(a), widen(b), acc)
    else:
        acc = dot(a, b, acc)
    return acc


@triton.jit
def _inside(start: tl.tensor, size: tl.tensor, TAPS: tl.constexpr, DILATION: tl.constexpr) -> tl.tensor:
    """A bit for each tap along one axis, set where it falls inside the image."""
    bits = tl.zeros(start.shape, tl.int32)
    for tap in tl.static_range(TAPS):
        bits |= tl.where((start + tap * DILATION >= 0) & (start + tap * DILATION < size), 1 << tap, 0)
    return bits


@triton.jit
def _weights(
    weight_ptr: tl.tensor, n: tl.tensor, k: tl.tensor, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    ptrs = weight_ptr + tl.minimum(n, OUTPUTS - 1)[:, None] * DEPTH + k
    return tl.trans(tl.load(ptrs, k < DEPTH, other=0.0) if DEPTH % K else tl.load(ptrs))


@triton.jit(
    do_not_specialize=[
        "first_program", "rows", "frames", "height", "width", "out_frames", "out_height", "out_width",
        "pad_t", "pad_y", "pad_x", "stride_x_image",
        "stride_residual_image", "stride_residual_channel", "stride_out_image", "stride_out_channel",
    ]
)  # fmt: skip
def conv_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, residual_ptr: tl.tensor, out_ptr: tl.tensor,
    first_program: tl.tensor, rows: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor,
    out_frames: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    pad_t: tl.tensor, pad_y: tl.tensor, pad_x: tl.tensor, stride_x_image: tl.tensor,
    stride_residual_image: tl.tensor, stride_residual_channel: tl.tensor,
    stride_out_image: tl.tensor, stride_out_channel: tl.tensor,
    STRIDE_X: tl.constexpr, STRIDE_BIAS: tl.constexpr, STRIDE_RESIDUAL: tl.constexpr, STRIDE_OUT: tl.constexpr,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, UP: tl.constexpr, PER_IMAGE: tl.constexpr,
    TAPS_T: tl.constexpr, TAPS_Y: tl.constexpr, TAPS_X: tl.constexpr,
    STEP_T: tl.constexpr, STEP_Y: tl.constexpr, STEP_X: tl.constexpr,
    DILATION_T: tl.constexpr, DILATION_Y: tl.constexpr, DILATION_X: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, TAIL: tl.constexpr, K: tl.constexpr, DOT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    DEPTH: tl.constexpr = TAPS_T * TAPS_Y * TAPS_X * CHANNELS
    TILES: tl.constexpr = (OUTPUTS + N + TAIL - 1) // (N + TAIL)
    tile_m, tile_n = tile_of(first_program + tl.program_id(0), rows, UP * UP * TILES, M, 1)
    phase = tile_n // TILES if UP > 1 else 0
    weight_ptr += phase * OUTPUTS * DEPTH
    first_n = tile_n % TILES * (N + TAIL)
    n = first_n + tl.arange(0, N)

    m = index(tile_m, WIDE) * M + tl.arange(0, M)[:, None]
    line, frame = m // out_width, m // out_width // out_height
    image = frame // out_frames
    t = frame % out_frames * STEP_T - pad_t
    y = line % out_height * STEP_Y - pad_y + phase // UP
    x = m % out_width * STEP_X - pad_x + phase % UP
    corner = (image * stride_x_image + (t * height + y) * width + x) * STRIDE_X
    # One register a row says which taps are padding. A weight with more taps than that holds has no padding.
    MASKED: tl.constexpr = TAPS_T + TAPS_Y + TAPS_X <= MOST_MASKED_TAPS
    if MASKED:
        inside = _inside(t, frames, TAPS_T, DILATION_T) << TAPS_Y | _inside(y, height, TAPS_Y, DILATION_Y)
        inside = tl.where(m < rows, inside << TAPS_X | _inside(x, width, TAPS_X, DILATION_X), 0)
    frame_lines = index(tl.cast(height, tl.int32), WIDE)

    acc = tl.zeros((M, N), tl.float32)
    if TAIL:
        tail_n = first_n + N + tl.arange(0, TAIL)
        tail = tl.zeros((M, TAIL), tl.float32)
    for step in range((DEPTH + K - 1) // K):
        k = step * K + tl.arange(0, K)[None, :]
        if CHANNELS % K == 0:
            tap = step // (CHANNELS // K)
            channel = step % (CHANNELS // K) * K + tl.arange(0, K)[None, :]
        else:
            tap, channel = k // CHANNELS, k % CHANNELS
        dt, dy, dx = tap // (TAPS_Y * TAPS_X), tap // TAPS_X % TAPS_Y, tap % TAPS_X
        shift = (frame_lines * dt * DILATION_T + dy * DILATION_Y) * width + dx * DILATION_X
        if MASKED:
            # Past the last tap, `dt` asks for a bit that no row has.
            wanted = 1 << (tl.minimum(dt, TAPS_T) + TAPS_Y + TAPS_X) | 1 << (dy + TAPS_X) | 1 << dx
            a = tl.load(x_ptr + (corner + (shift * STRIDE_X + channel)), inside & wanted == wanted, other=0.0)
        else:
            a = tl.load(x_ptr + (corner + (shift * STRIDE_X + channel)), (m < rows) & (k < DEPTH), other=0.0)
        acc = matmul(a, _weights(weight_ptr, n, k, OUTPUTS, DEPTH, K), acc, DOT)
        if TAIL:
            tail = matmul(a, _weights(weight_ptr, tail_n, k, OUTPUTS, DEPTH, K), tail, DOT)

    # Stored straight from a product, a tile would leave RDNA3 two bytes at a time. Transposed, it leaves in vectors.
    # A planar result is stored as it is: lanes then run along the pixels, as its memory does.
    LAST: tl.constexpr = STRIDE_OUT > 1
    m = index(tile_m, WIDE) * M + tl.expand_dims(tl.arange(0, M), 0 if LAST else 1)
    image, line = m // out_width // (out_frames * out_height), m // out_width % (out_frames * out_height)
    pixel = ((line * UP + phase // UP) * out_width + m % out_width) * UP + phase % UP
    parts = ((acc, n), (tail, tail_n)) if TAIL else ((acc, n),)
    for part in tl.static_range(2 if TAIL else 1):
        result = tl.trans(parts[part][0]) if LAST else parts[part][0]
        output = tl.expand_dims(parts[part][1], 1 if LAST else 0)
        mask = (m < rows) & (output < OUTPUTS)
        if bias_ptr is not None:
            result += load(bias_ptr + output * STRIDE_BIAS, output < OUTPUTS)
        if residual_ptr is not None:
            at = address(
                image, 0 if PER_IMAGE else pixel, output, stride_residual_image, stride_residual_channel,
                STRIDE_RESIDUAL, STRIDE_RESIDUAL > 1,
            )  # fmt: skip
            result += load(residual_ptr + at, mask)
        at = address(image, pixel, output, stride_out_image, stride_out_channel, STRIDE_OUT, LAST)
        store(out_ptr + at, result, mask)


def _out_shape(p: Conv) -> tuple[int, ...]:
    require_floats(p.x, p.residual)
    if p.x.ndim not in (4, 5) or p.groups != 1 or not (p.x.numel() and p.weight.numel()):
        raise Declined("a convolution that is grouped, empty, or not over a batch of images or videos")
    if p.weight.dtype != p.x.dtype or any(t is not None and t.dtype != p.x.dtype for t in (p.bias, p.residual)):
        raise Declined("tensors of different types")
    if p.weight.ndim != p.x.ndim or p.weight.shape[1] != p.x.shape[1]:
        raise ValueError(f"a weight of shape {list(p.weight.shape)} does not fit x of shape {list(p.x.shape)}")
    if min(*p.stride, *p.dilation) < 1 or min(map(min, p.padding)) < 0:
        raise ValueError("stride and dilation must be positive, and padding must not be negative")
    usual = ((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
    if p.upsample and (p.weight.shape[2:], p.stride, p.padding, p.dilation) != usual:
        raise Declined("upsampling before anything but a plain 3x3 convolution")
    if p.weight.numel() >= 2**28:
        raise Declined(f"a weight as large as {list(p.weight.shape)}")
    if sum(_per_axis("TAPS", p.weight.shape[2:]).values()) > MOST_MASKED_TAPS.value and any(map(any, p.padding)):
        raise Declined(f"padding around a weight as large as {list(p.weight.shape)}")
    axes = zip(p.x.shape[2:], p.weight.shape[2:], p.stride, p.padding, p.dilation, strict=True)
    sizes = [
        (size * (1 + p.upsample) + sum(padding) - (taps - 1) * dilation - 1) // stride + 1
        for size, taps, stride, padding, dilation in axes
    ]
    if min(sizes) < 1:
        raise ValueError(f"x of shape {list(p.x.shape)} is too small for a weight of shape {list(p.weight.shape)}")
    return (len(p.x), len(p.weight), *sizes)


def _per_axis(name: str, values: tuple[int, ...], missing: int = 1) -> dict[str, int]:
    axes = "TYX" if name.isupper() else "tyx"
    return {f"{name}_{axis}": value for axis, value in zip(axes, (missing, *values)[-3:], strict=True)}


def _residual(residual: Tensor | None) -> dict[str, int]:
    """One vector for each image, as a UNet adds, is addressed as an image of one pixel, and so loads in vectors."""
    layout = None if residual is None else layout_of(residual)
    if residual is None or layout is None or layout.pixel:
        return {**strides(residual=residual), "PER_IMAGE": False}
    return {**strides(residual=residual.flatten(2)[:, :, :1]), "PER_IMAGE": True}


def _piece(x: Tensor, residual: Tensor | None, out: Tensor, read: Any, written: Any) -> tuple[Tensor, Any, Tensor]:
    return x[read], None if residual is None else residual.expand(out.shape)[written], out[written]


class ConvPlan(Plan):
    def __init__(self, gpu: Gpu, p: Conv) -> None:
        self.out = blank_image(_out_shape(p), p.x.dtype, p.channels_last)
        outputs, channels = p.weight.shape[:2]
        up, taps = (2, (2, 2)) if p.upsample else (1, p.weight.shape[2:])
        depth = math.prod(taps) * channels
        tile = conv_tile(gpu, p.x.dtype, outputs, channels, depth)
        layout = layout_of(p.x)
        self._relay = None if layout and layout[1:] == (1, channels) else NormPlan(gpu, Norm(p.x))
        whole_x = self._relay.out if self._relay else p.x
        whole_residual = None if p.residual is None else broadcast("the residual", p.residual, self.out.shape)
        self._reorder = ReorderPlan(gpu, p.weight, p.upsample)
        pads = _per_axis("pad", tuple(before for before, _ in p.padding), 0)

        # A video's frames lie too far apart to be cut into bands of lines.
        lines = self.out.shape[-2] // up
        unit = 8 if whole_x.shape[2:-2].numel() == self.out.shape[2:-2].numel() == 1 else lines
        self._cuts, self._convolve = [], []
        for images, part in pieces(lines, unit, whole_x, self.out):
            top = part.start * p.stride[-2] - pads["pad_y"]
            bottom = (part.stop - 1) * p.stride[-2] - pads["pad_y"] + (p.weight.shape[-2] - 1) * p.dilation[-2] + 1
            read = slice(max(top, 0), bottom if part.stop < lines else None)
            where = (images, ..., read, slice(None)), (images, ..., slice(part.start * up, part.stop * up), slice(None))
            x, residual, out = _piece(whole_x, whole_residual, self.out, *where)
            frames, height, width = (1, *x.shape[2:])[-3:]
            out_frames, out_height, out_width = (1, *(size // up for size in out.shape[2:]))[-3:]
            rows = len(x) * out_frames * out_height * out_width
            self._cuts.append(where)
            self._convolve.append(
                Launch(
                    gpu, conv_kernel, cdiv(rows, tile.m) * cdiv(outputs, tile.n + tile.tail) * up * up,
                    (x, self._reorder.out, p.bias, residual, out),
                    warps=tile.warps, stages=tile.stages,
                    at_once=gpu.tuning.programs_at_once(x.dtype, tile.m * (tile.n + tile.tail) * depth),
                    rows=rows, frames=frames, height=height, width=width,
                    out_frames=out_frames, out_height=out_height, out_width=out_width,
                    **(pads | {"pad_y": max(-top, 0)}), **strides(x=x, out=out), **_residual(residual),
                    **_per_axis("TAPS", taps), **_per_axis("STEP", p.stride), **_per_axis("DILATION", p.dilation),
                    STRIDE_BIAS=vector_stride("the bias", p.bias, outputs), CHANNELS=channels, OUTPUTS=outputs, UP=up,
                    M=tile.m, N=tile.n, TAIL=tile.tail, K=tile.k, DOT=dot_mode(gpu, x.dtype),
                )
            )  # fmt: skip
        self.launches = [*(self._relay.launches if self._relay else ()), *self._reorder.launches, *self._convolve]

    def __call__(self, p: Conv) -> Tensor:
        whole = self._relay(Norm(p.x)) if self._relay else p.x, p.residual, allocate(self.out, p.x.device)
        weight = self._reorder(p.weight)
        for launch, where in zip(self._convolve, self._cuts, strict=True):
            x, residual, out = whole if len(self._cuts) == 1 else _piece(*whole, *where)
            launch(x, weight, p.bias, residual, out)
        return whole[2]
