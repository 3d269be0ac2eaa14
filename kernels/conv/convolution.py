"""Convolution as an implicit GEMM that gathers its rows straight from the image, so there is no column buffer.

    out[pixel, n] = residual + scale * leaky(bias[n] + sum over (tap, c) of x[pixel + tap, c] * weight[n, tap, c])

x has its channels last, or is first copied so. `geometry.py` places the windows, and `weights.py` orders the weight.
A depthwise convolution has no sum over channels for matrix units to take: it multiplies and adds, from x in any layout.
Sums are fp32, and the only rounding is the store's.
"""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..gemm import tile_of
from ..gpu import Gpu
from ..language import tl, triton
from ..numerics import index, load, store
from ..plan import Declined, Launch, Plan, allocate, cdiv
from ..strides import broadcast, vector_stride
from ..tuning import size_class
from .geometry import axes_of, in_three_axes, out_shape, per_axis
from .layout import SPAN, address, blank_image, layout_of, pieces, require_destination, strides
from .matmul import halves, matmul
from .norm import NormPlan
from .problems import Conv, Norm
from .tiles import conv_tile, depthwise_tile, dot_mode
from .weights import PhasesPlan, ReorderPlan

MOST_MASKED_TAPS = 30  # along the three axes together: each takes a bit of an int32


@triton.jit
def _cell(
    m: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor, AXES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A row's image, frame, line and column. A division is dozens of instructions, so a missing axis gets none."""
    t, x = tl.zeros_like(m), tl.zeros_like(m)
    if AXES > 1:
        x, m = m % width, m // width
    y, m = m % height, m // height
    if AXES > 2:
        t, m = m % frames, m // frames
    return m, t, y, x


@triton.jit
def _inside(start: tl.tensor, size: tl.tensor, TAPS: tl.constexpr, DILATION: tl.constexpr) -> tl.tensor:
    """A bit for each tap along one axis, set where it falls inside the image."""
    bits = tl.zeros(start.shape, tl.int32)
    for tap in tl.static_range(TAPS):
        bits |= tl.where((start + tap * DILATION >= 0) & (start + tap * DILATION < size), 1 << tap, 0)
    return bits


@triton.jit
def _padded(at: tl.tensor, size: tl.tensor, live: tl.tensor, PADDING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The pixel that stands at a place along one axis, and `live` without the places that are zeros."""
    if PADDING == "reflect":
        at = size - 1 - tl.abs(size - 1 - tl.abs(at))
    elif PADDING == "replicate":
        at = tl.minimum(tl.maximum(at, 0), size - 1)
    elif PADDING == "circular":
        at = tl.where(at < 0, at + size, tl.where(at < size, at, at - size))
    else:
        live = live & (at >= 0) & (at < size)
    return at, live


@triton.jit
def _way_in(
    is_outside: tl.tensor, tap: tl.tensor, size: tl.tensor, stride: tl.tensor, PADDING: tl.constexpr
) -> tl.tensor:
    """From padding one pixel wide to the pixel that it repeats. Only a window's first or last tap can lie there."""
    if PADDING == "circular":
        stride *= size
    elif PADDING == "reflect":
        stride *= 2
    return tl.where(is_outside, tl.where(tap == 0, stride, -stride), 0)


@triton.jit
def _weights(
    weight_ptr: tl.tensor, n: tl.tensor, k: tl.tensor,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[K, N] as it is loaded. After `tl.trans`, AMD's compiler would leave it unswizzled in shared memory."""
    ptrs = weight_ptr + (tl.minimum(n, OUTPUTS - 1)[None, :] * (PARTS * DEPTH) + k[:, None])
    tile = tl.load(ptrs, k[:, None] < DEPTH, other=0.0) if DEPTH % K else tl.load(ptrs)
    if PARTS == 2:
        low = tl.load(ptrs + DEPTH, k[:, None] < DEPTH, other=0.0) if DEPTH % K else tl.load(ptrs + DEPTH)
        tile = (tile, low)
    return tile


@triton.jit(
    do_not_specialize=[
        "first_program", "rows", "frames", "height", "width", "out_frames", "out_height", "out_width",
        "pad_t", "pad_y", "pad_x", "stride_x_image", "stride_x_channel",
        "stride_residual_image", "stride_residual_channel", "stride_out_image", "stride_out_channel",
    ]
)  # fmt: skip
def conv_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, residual_ptr: tl.tensor, out_ptr: tl.tensor,
    first_program: tl.tensor, rows: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor,
    out_frames: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    pad_t: tl.tensor, pad_y: tl.tensor, pad_x: tl.tensor, stride_x_image: tl.tensor, stride_x_channel: tl.tensor,
    stride_residual_image: tl.tensor, stride_residual_channel: tl.tensor,
    stride_out_image: tl.tensor, stride_out_channel: tl.tensor,
    STRIDE_X: tl.constexpr, STRIDE_BIAS: tl.constexpr, STRIDE_RESIDUAL: tl.constexpr, STRIDE_OUT: tl.constexpr,
    GROUPS: tl.constexpr, CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, SPREAD: tl.constexpr,
    AXES: tl.constexpr, PADDING: tl.constexpr, MASKED: tl.constexpr,
    SLOPE: tl.constexpr, SCALE: tl.constexpr, PER_IMAGE: tl.constexpr,
    TAPS_T: tl.constexpr, TAPS_Y: tl.constexpr, TAPS_X: tl.constexpr,
    STEP_T: tl.constexpr, STEP_Y: tl.constexpr, STEP_X: tl.constexpr,
    DILATION_T: tl.constexpr, DILATION_Y: tl.constexpr, DILATION_X: tl.constexpr,
    UP_T: tl.constexpr, UP_Y: tl.constexpr, UP_X: tl.constexpr,
    SHIFT_T: tl.constexpr, SHIFT_Y: tl.constexpr, SHIFT_X: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, TAIL: tl.constexpr, K: tl.constexpr, DOT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`CHANNELS` and `OUTPUTS` are one group's. Depthwise, all are one group, with `SPREAD` outputs a channel."""
    TAPS: tl.constexpr = TAPS_T * TAPS_Y * TAPS_X
    DEPTH: tl.constexpr = TAPS * CHANNELS
    # All taps take one cache line of channels before the next, so that a tap finds what its neighbour has just read.
    LINE: tl.constexpr = (1024 // x_ptr.dtype.element_ty.primitive_bitwidth + K - 1) // K
    RUN: tl.constexpr = LINE if CHANNELS % (LINE * K) == 0 else 1  # steps
    TILES: tl.constexpr = (OUTPUTS + N + TAIL - 1) // (N + TAIL)
    PARTS: tl.constexpr = 2 if DOT == "halves" else 1
    PHASES: tl.constexpr = UP_T * UP_Y * UP_X
    tile_m, tile_n = tile_of(first_program + tl.program_id(0), rows, PHASES * GROUPS * TILES, M, 1)
    phase = tile_n // (GROUPS * TILES) if PHASES > 1 else 0
    group = tile_n // TILES % GROUPS if GROUPS > 1 else 0
    phase_t, phase_y, phase_x = phase // (UP_Y * UP_X), phase // UP_X % UP_Y, phase % UP_X
    weight_ptr += (phase * GROUPS + group) * OUTPUTS * PARTS * DEPTH
    first_n = tile_n % TILES * (N + TAIL)
    n = first_n + tl.arange(0, N)
    cells_t, cells_y, cells_x = tl.cdiv(out_frames, UP_T), tl.cdiv(out_height, UP_Y), tl.cdiv(out_width, UP_X)

    # [M, 1]: the corner of each row's window
    m = index(tile_m, WIDE) * M + tl.arange(0, M)[:, None]
    image, t, y, x = _cell(m, cells_t, cells_y, cells_x, AXES)
    t = t * STEP_T - pad_t + (phase_t + SHIFT_T) // UP_T
    y = y * STEP_Y - pad_y + (phase_y + SHIFT_Y) // UP_Y
    x = x * STEP_X - pad_x + (phase_x + SHIFT_X) // UP_X
    start = image * stride_x_image * STRIDE_X + group * CHANNELS
    # Where it can, one register a row says which taps are padding. Else each step works its pixels out anew.
    if MASKED:
        corner = start + ((t * height + y) * width + x) * STRIDE_X
        inside = _inside(t, frames, TAPS_T, DILATION_T) << TAPS_Y | _inside(y, height, TAPS_Y, DILATION_Y)
        inside = tl.where(m < rows, inside << TAPS_X | _inside(x, width, TAPS_X, DILATION_X), 0)
        frame_lines = index(tl.cast(height, tl.int32), WIDE)

    acc = tl.zeros((M, N), tl.float32)
    if TAIL:
        tail_n = first_n + N + tl.arange(0, TAIL)
        tail = tl.zeros((M, TAIL), tl.float32)
    for step in range((DEPTH + K - 1) // K):
        k = step * K + tl.arange(0, K)
        if SPREAD:
            tap, channel = step, index(n, WIDE)[None, :] // SPREAD
            channel = channel if STRIDE_X > 1 else channel * stride_x_channel
        elif CHANNELS % K == 0:
            tap = step // RUN % TAPS
            channel = (step // (RUN * TAPS) * RUN + step % RUN) * K + tl.arange(0, K)
            k, channel = tap * CHANNELS + channel, channel[None, :]
        else:
            tap, channel = k[None, :] // CHANNELS, k[None, :] % CHANNELS
        dt, dy, dx = tap // (TAPS_Y * TAPS_X), tap // TAPS_X % TAPS_Y, tap % TAPS_X
        if MASKED:
            # Past the last tap, `dt` asks for a bit that no row has.
            wanted = 1 << (tl.minimum(dt, TAPS_T) + TAPS_Y + TAPS_X) | 1 << (dy + TAPS_X) | 1 << dx
            shift = (frame_lines * dt * DILATION_T + dy * DILATION_Y) * width + dx * DILATION_X
            offset, live = corner + (shift * STRIDE_X + channel), inside & wanted == wanted
            if PADDING != "zeros":
                live, line = (m < rows) & (dt < TAPS_T), index(tl.cast(width, tl.int32), WIDE) * STRIDE_X
                offset += _way_in(inside & 1 << (dy + TAPS_X) == 0, dy, height, line, PADDING)
                if AXES > 1:
                    offset += _way_in(inside & 1 << dx == 0, dx, width, STRIDE_X, PADDING)
        else:
            pixel, live = _padded(y + dy * DILATION_Y, height, (m < rows) & (dt < TAPS_T), PADDING)
            if AXES > 2:
                frame, live = _padded(t + dt * DILATION_T, frames, live, PADDING)
                pixel += frame * height
            if AXES > 1:
                column, live = _padded(x + dx * DILATION_X, width, live, PADDING)
                pixel = pixel * width + column
            offset = start + pixel * STRIDE_X + channel
        if SPREAD:
            # Loaded as a whole tile, the weight takes the layout of x.
            each = tl.broadcast_to(n[None, :], (M, N))
            a = load(x_ptr + offset, live & (each < OUTPUTS))
            acc += a * load(weight_ptr + (each * DEPTH + step), each < OUTPUTS)
        else:
            a = tl.load(x_ptr + offset, live, other=0.0)  # [M, K]
            a = halves(a) if PARTS == 2 else a
            acc = matmul(a, _weights(weight_ptr, n, k, OUTPUTS, DEPTH, K, PARTS), acc, DOT)
            if TAIL:
                tail = matmul(a, _weights(weight_ptr, tail_n, k, OUTPUTS, DEPTH, K, PARTS), tail, DOT)

    # Stored straight from a product, a tile would leave RDNA3 two bytes at a time. Transposed, it leaves in vectors.
    # A planar result is stored as it is: lanes then run along the pixels, as its memory does.
    LAST: tl.constexpr = STRIDE_OUT > 1
    TURNED: tl.constexpr = LAST and SPREAD == 0
    m = index(tile_m, WIDE) * M + tl.expand_dims(tl.arange(0, M), 0 if TURNED else 1)
    if PHASES > 1:
        image, t, y, x = _cell(m, cells_t, cells_y, cells_x, AXES)
        t, y, x = t * UP_T + phase_t, y * UP_Y + phase_y, x * UP_X + phase_x
        place = (t * out_height + y) * out_width + x
        exists = (m < rows) & (t < out_frames) & (y < out_height) & (x < out_width)
    else:
        pixels = index(tl.cast(out_frames, tl.int32), WIDE) * out_height * out_width
        image, place, exists = m // pixels, m % pixels, m < rows
    parts = ((acc, n), (tail, tail_n)) if TAIL else ((acc, n),)
    for part in tl.static_range(2 if TAIL else 1):
        result = tl.trans(parts[part][0]) if TURNED else parts[part][0]
        output = tl.expand_dims(parts[part][1], 1 if TURNED else 0)
        mask, in_group = exists & (output < OUTPUTS), output < OUTPUTS
        output = index(group * OUTPUTS + output, WIDE)
        if bias_ptr is not None:
            result += load(bias_ptr + output * STRIDE_BIAS, in_group)
        if SLOPE != 1:
            result = tl.where(result < 0, result * SLOPE, result)
        if SCALE != 1:
            result *= SCALE
        if residual_ptr is not None:
            at = address(
                image, 0 if PER_IMAGE else place, output, stride_residual_image, stride_residual_channel,
                STRIDE_RESIDUAL, STRIDE_RESIDUAL > 1,
            )  # fmt: skip
            result += load(residual_ptr + at, mask)
        at = address(image, place, output, stride_out_image, stride_out_channel, STRIDE_OUT, LAST)
        store(out_ptr + at, result, mask)


def _residual(residual: Tensor | None) -> dict[str, int]:
    """One vector for each image, as a UNet adds, is addressed as an image of one pixel, and so loads in vectors."""
    layout = None if residual is None else layout_of(residual)
    if residual is None or layout is None or layout.pixel:
        return {**strides(residual=residual), "PER_IMAGE": False}
    return {**strides(residual=residual.flatten(2)[:, :, :1]), "PER_IMAGE": True}


def _piece(x: Tensor, residual: Tensor | None, out: Tensor, read: Any, written: Any) -> tuple[Tensor, Any, Tensor]:
    return x[read], None if residual is None else residual.expand(out.shape)[written], out[written]


def _is_readable(p: Conv) -> bool:
    """Whether x can be read where it lies. Some of a wider image's channels can, as in a dense block."""
    layout = layout_of(p.x)
    if layout is None or p.depthwise:
        return layout is not None and layout.pixel > 0
    return layout.channel == 1 and layout.pixel >= p.x.shape[1]


def _is_masked(p: Conv) -> bool:
    """Whether a bit for each tap says all that there is to know of the padding."""
    axes = axes_of(p)
    frames, *others = in_three_axes([max(sides) for sides in p.padding], 0)
    thin = not frames and all(pad <= min(axis.taps - 1, 1) for pad, axis in zip(others, axes[1:], strict=True))
    return (thin or p.padding_mode == "zeros") and sum(axis.taps for axis in axes) <= MOST_MASKED_TAPS


def _bands(p: Conv, x: Tensor, out: Tensor) -> list[tuple[tuple[Any, Any], int]]:
    """The index of each launch's input and result, and the lines of padding above that input."""
    axis = axes_of(p)[1]
    (frames, _, _), (out_frames, lines, _) = (in_three_axes(each.shape[2:], 1) for each in (x, out))
    cells, columns = cdiv(lines, axis.up), [slice(None)] * (x.ndim > 3)
    # A video's frames lie too far apart to be cut into bands, and other padding than zeros reads far from its place.
    unit = 8 if frames == out_frames == 1 and p.padding_mode == "zeros" else cells
    bands = []
    for images, part in pieces(cells, unit, x, out):
        top = part.start * axis.step - axis.pad
        bottom = (part.stop - 1) * axis.step - axis.pad + (axis.taps - 1) * axis.dilation + 1 + (axis.shift > 0)
        read = slice(max(top, 0) if part.start else 0, max(bottom, 0) if part.stop < cells else None)
        written = slice(part.start * axis.up, part.stop * axis.up)
        bands.append((((images, ..., read, *columns), (images, ..., written, *columns)), read.start - top))
    return bands


class ConvPlan(Plan):
    def __init__(self, gpu: Gpu, p: Conv) -> None:
        self.out = blank_image(out_shape(p), p.x.dtype, p.channels_last)
        if p.out is not None:
            require_destination(p.out, self.out.shape, p.x.dtype)
        taps, step, dilation, pad, up, shift = zip(*axes_of(p), strict=True)
        groups, channels = 1 if p.depthwise else p.groups, p.x.shape[1] // p.groups
        outputs, depth = p.outputs // groups, math.prod(taps) * channels
        if math.prod(up) * p.outputs * depth * p.x.itemsize >= SPAN:
            raise Declined(f"a weight as large as {list(p.weight.shape)}")
        self._relay = None if _is_readable(p) else NormPlan(gpu, Norm(p.x))
        whole_x, whole_out = self._relay.out if self._relay else p.x, self.out if p.out is None else p.out
        whole_residual = None if p.residual is None else broadcast("the residual", p.residual, self.out.shape)
        if p.depthwise:
            tile = depthwise_tile(gpu, outputs, strides(x=whole_x)["STRIDE_X"] > 1)
        else:
            tile = conv_tile(gpu, p.x.dtype, outputs, channels, depth)
        dot = "native" if p.depthwise else dot_mode(gpu, p.x.dtype, "halves")
        split = dot == "halves"
        self._reorder = PhasesPlan(gpu, p, split) if p.transposed else ReorderPlan(gpu, p.weight, p.upsample, split)
        # Where every pixel is doubled, the edge's mirror image is the edge itself.
        mode = "replicate" if p.upsample and p.padding_mode == "reflect" else p.padding_mode
        constants: dict[str, Any] = {
            **per_axis("TAPS", taps), **per_axis("STEP", step), **per_axis("DILATION", dilation),
            **per_axis("UP", up), **per_axis("SHIFT", shift), "AXES": p.x.ndim - 2, "PADDING": mode,
            "MASKED": _is_masked(p),
            "GROUPS": groups, "CHANNELS": channels, "OUTPUTS": outputs, "SPREAD": p.depthwise * outputs // p.groups,
            "STRIDE_BIAS": vector_stride("the bias", p.bias, p.outputs), "SLOPE": p.slope, "SCALE": p.scale,
            "M": tile.m, "N": tile.n, "TAIL": tile.tail, "K": tile.k, "DOT": dot,
        }  # fmt: skip
        programs = cdiv(outputs, tile.n + tile.tail) * groups * math.prod(up)  # for each tile of rows
        work = tile.m * (tile.n + tile.tail) * depth * (256 if p.depthwise else 1)  # there, a load for each product

        self._cuts, self._convolve = [], []
        for where, above in _bands(p, whole_x, whole_out):
            x, residual, out = _piece(whole_x, whole_residual, whole_out, *where)
            (frames, height, width), out_sizes = in_three_axes(x.shape[2:], 1), in_three_axes(out.shape[2:], 1)
            rows = len(x) * math.prod(map(cdiv, out_sizes, up))
            self._cuts.append(where)
            self._convolve.append(
                Launch(
                    gpu, conv_kernel, cdiv(rows, tile.m) * programs, (x, self._reorder.out, p.bias, residual, out),
                    warps=tile.warps, stages=tile.stages, at_once=gpu.tuning.programs_at_once(x.dtype, work),
                    rows=rows, frames=frames, height=height, width=width,
                    out_frames=out_sizes[0], out_height=out_sizes[1], out_width=out_sizes[2],
                    pad_t=pad[0], pad_y=above, pad_x=pad[2], **strides(x=x, out=out), **_residual(residual),
                    **constants,
                )
            )  # fmt: skip
        self.launches = [*(self._relay.launches if self._relay else ()), *self._reorder.launches, *self._convolve]

    def __call__(self, p: Conv) -> Tensor:
        whole_x = self._relay(Norm(p.x)) if self._relay else p.x
        whole = whole_x, p.residual, allocate(self.out, p.x.device) if p.out is None else p.out
        weight = self._reorder(p.weight)
        for launch, where in zip(self._convolve, self._cuts, strict=True):
            x, residual, out = whole if len(self._cuts) == 1 else _piece(*whole, *where)
            launch(x, weight, p.bias, residual, out)
        return whole[2]


class OtherConvPlan(ConvPlan):
    """With another tile for wide layers, for the self-test to set beside the usual one."""

    def __init__(self, gpu: Gpu, p: Conv) -> None:
        tuning, channels = gpu.tuning, p.x.shape[1]
        tile = tuning.other_conv if tuning.can_dot(p.x.dtype) and size_class(p.workload()[1]) == "large" else None
        if tile is None or p.groups > 1 or channels % tile.k or p.outputs % tile.n:
            raise Declined("there is no other tile for this GPU, layer and size")
        super().__init__(replace(gpu, tuning=tuning._replace(conv=(tile,))), p)
