"""Where a convolution's windows lie. Every kind is brought to one form, along frames, lines and columns.

A transposed convolution of stride s is s plain ones along each axis, its phases, whose results interleave. So is a 3x3
kernel on an image upsampled 2x2. A cell is one result of each phase.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ..plan import Declined, cdiv, require_floats
from .problems import PADDING_MODES, Conv

Value = TypeVar("Value")


class Axis(NamedTuple):
    """Result `cell * up + phase` reads `cell * step - pad + (phase + shift) // up + tap * dilation`."""

    taps: int = 1
    step: int = 1
    dilation: int = 1
    pad: int = 0
    up: int = 1
    shift: int = 0


def in_three_axes(values: Sequence[Value], missing: Value) -> tuple[Value, ...]:
    """A sequence lies along the lines, where a long one can be cut into bands."""
    return (missing, *values, missing)[:3] if len(values) < 3 else tuple(values)


def per_axis(name: str, values: Sequence[int], missing: int = 1) -> dict[str, int]:
    """A kernel's arguments for these values."""
    axes = "TYX" if name.isupper() else "tyx"
    return {f"{name}_{axis}": value for axis, value in zip(axes, in_three_axes(values, missing), strict=True)}


def axes_of(p: Conv) -> tuple[Axis, ...]:
    if p.upsample:
        return in_three_axes([Axis(taps=2, pad=1, up=2, shift=1)] * 2, Axis())
    axes = []
    for taps, stride, (before, _), dilation in zip(p.weight.shape[2:], p.stride, p.padding, p.dilation, strict=True):
        if p.transposed:
            taps = cdiv((taps - 1) * dilation + 1, stride)
            axes.append(Axis(taps, pad=taps - 1 - before // stride, up=stride, shift=before % stride))
        else:
            axes.append(Axis(taps, stride, dilation, before))
    return in_three_axes(axes, Axis())


def _check_padding(p: Conv) -> None:
    if p.padding_mode not in PADDING_MODES or (p.transposed and p.padding_mode != "zeros"):
        raise ValueError(f"this convolution cannot be padded by {p.padding_mode!r}")
    for size, (before, after), stride, dilation in zip(p.x.shape[2:], p.padding, p.stride, p.dilation, strict=True):
        if before < 0 or (after < 0 and not p.transposed):
            raise ValueError("padding must not be negative")
        if p.transposed and not 0 <= before - after < max(stride, dilation):
            raise ValueError("output padding must be less than the stride or the dilation")
        size *= 1 + p.upsample
        if max(before, after) > {"reflect": size - 1, "circular": size}.get(p.padding_mode, max(before, after)):
            raise ValueError(f"x of shape {list(p.x.shape)} is too small for {p.padding_mode} padding of {p.padding}")


def _check(p: Conv) -> None:
    require_floats(p.x, p.residual)
    if p.x.ndim not in (3, 4, 5) or not (p.x.numel() and p.weight.numel()):
        raise Declined("a convolution that is empty, or not over a batch of sequences, images or videos")
    if any(tensor is not None and tensor.dtype != p.x.dtype for tensor in (p.weight, p.bias, p.residual, p.out)):
        raise Declined("tensors of different types")
    if p.groups < 1 or len(p.weight) % p.groups:
        raise ValueError(f"a weight of shape {list(p.weight.shape)} does not divide into {p.groups} groups")
    if p.weight.ndim != p.x.ndim or p.x.shape[1] != (len(p.weight) if p.transposed else p.weight.shape[1] * p.groups):
        raise ValueError(f"a weight of shape {list(p.weight.shape)} does not fit x of shape {list(p.x.shape)}")
    if min(*p.stride, *p.dilation) < 1:
        raise ValueError("stride and dilation must be positive")
    _check_padding(p)
    plain = (p.weight.shape[2:], p.stride, p.padding, p.dilation) == ((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
    if p.upsample and (p.transposed or not plain):
        raise Declined("upsampling before anything but a plain 3x3 convolution")


def out_shape(p: Conv) -> tuple[int, ...]:
    """Raises for a problem that does not fit, or that we do not take."""
    _check(p)
    sizes = []
    axes = zip(p.x.shape[2:], p.weight.shape[2:], p.stride, p.padding, p.dilation, strict=True)
    for size, taps, stride, padding, dilation in axes:
        window = (taps - 1) * dilation + 1
        if p.transposed:
            sizes.append((size - 1) * stride + window - sum(padding))
        else:
            sizes.append((size * (1 + p.upsample) + sum(padding) - window) // stride + 1)
    if min(sizes) < 1:
        raise ValueError(f"x of shape {list(p.x.shape)} is too small for a weight of shape {list(p.weight.shape)}")
    return (len(p.x), p.outputs, *sizes)
