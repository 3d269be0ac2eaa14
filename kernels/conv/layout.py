"""Images as the kernels address them: by image, pixel and channel.

Triton may specialise on the stride between pixels alone, because the others change with the resolution. With the
channels last they are counted in pixels, which shows it their alignment all the same.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..language import tl, triton
from ..plan import Declined, cdiv, placeholder

SPAN = 2**31  # bytes from which a launch needs 64-bit offsets: another binary, and on AMD a slower one


@triton.jit
def address(
    image: tl.tensor, pixel: tl.tensor, channel: tl.tensor,
    stride_image: tl.tensor, stride_channel: tl.tensor, stride_pixel: tl.tensor, LAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if LAST:
        offset = (image * stride_image + pixel) * stride_pixel + channel
    else:
        offset = image * stride_image + pixel * stride_pixel + channel * stride_channel
    return offset


class Layout(NamedTuple):
    image: int
    channel: int
    pixel: int


def pixel_stride(x: Tensor, alone: int = 0) -> int | None:
    """None unless the pixels, or a weight's taps, lie at even steps. `alone` is for a single one."""
    axes = [(size, stride) for size, stride in zip(x.shape[2:], x.stride()[2:], strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return None
    return axes[-1][1] if axes else alone


def layout_of(x: Tensor) -> Layout | None:
    """The arguments of `address`, or None for strides that it cannot follow."""
    channels = x.shape[1]
    image, channel = x.stride(0) * (len(x) > 1), x.stride(1) if channels > 1 else 1
    pixel = pixel_stride(x, channels if channel == 1 else 1)
    if pixel is None:
        return None
    if pixel <= 1:
        return Layout(image, channel, pixel)
    return Layout(image // pixel, 1, pixel) if channel == 1 and image % pixel == 0 else None


def strides(**tensors: Tensor | None) -> dict[str, int]:
    """A kernel's stride arguments for these tensors."""
    values: dict[str, int] = {}
    for name, x in tensors.items():
        layout = Layout(0, 0, 0) if x is None else layout_of(x)
        if layout is None:
            raise Declined(f"a {name} with these strides")
        values |= zip((f"stride_{name}_image", f"stride_{name}_channel", f"STRIDE_{name.upper()}"), layout, strict=True)
    return values


def blank_image(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = True) -> Tensor:
    return (
        placeholder((shape[0], *shape[2:], shape[1]), dtype).movedim(-1, 1)
        if channels_last
        else placeholder(shape, dtype)
    )


def require_destination(out: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if (out.shape, out.dtype) != (tuple(shape), dtype):
        raise ValueError(f"a {dtype} result of shape {list(shape)} does not fit {out.dtype} of shape {list(out.shape)}")


def aligned(x: Tensor) -> Tensor:
    """Contiguous, and at an address like those of the blanks that a launch was compiled for."""
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else x.contiguous()


class Piece(NamedTuple):
    images: slice
    part: slice  # of one axis


def pieces(length: int, unit: int, *tensors: Tensor) -> list[Piece]:
    """The whole batch if it stays under `SPAN`. Else each image, cut into `unit`s along an axis of this length."""
    images = len(tensors[0])
    # Some of a wider image's channels span as much as all of them.
    largest = max(x.numel() * x.itemsize * max((pixel_stride(x) or 0) / x.shape[1], 1) for x in tensors)
    if largest < SPAN:
        return [Piece(slice(None), slice(0, length))]
    step = cdiv(length, cdiv(int(largest) // images, SPAN * 3 // 4) * unit) * unit  # with room for a kernel's overlap
    parts = [slice(first, min(first + step, length)) for first in range(0, length, step)]
    return [Piece(slice(image, image + 1), part) for image in range(images) for part in parts]
