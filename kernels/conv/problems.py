"""What the convolution kernels compute, as plain values. Images are [batch, channels, (frames,) height, width]."""

from typing import NamedTuple

import torch
from torch import Tensor

QUERIES = 4096  # pixels whose attention scores exist at one time

_ROW_PIXELS = 16  # so that "small" ends at 16x16 pixels, and "large" begins short of a 1024x1024 image's latent


def _workload(x: Tensor) -> tuple[torch.dtype, int]:
    return x.dtype, len(x) * x.shape[2:].numel() // _ROW_PIXELS


class Conv(NamedTuple):
    """`residual + convolve(x, weight) + bias`, with zeros for padding."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # before and after each axis
    dilation: tuple[int, ...]
    groups: int = 1
    upsample: bool = False  # every pixel of x is first repeated 2x2
    residual: Tensor | None = None
    channels_last: bool = False  # the layout of the result

    def workload(self) -> tuple[torch.dtype, int]:
        return _workload(self.x)


class Norm(NamedTuple):
    """`normalised x * gain + bias`, then SiLU if asked. The result has its channels last."""

    x: Tensor
    kind: str | None = None  # "group": over a group's channels and pixels. "rms": over a pixel's channels
    gain: Tensor | None = None
    bias: Tensor | None = None
    groups: int = 1
    eps: float = 0.0  # added to a group's variance; the least that a pixel's length counts for
    silu: bool = False

    def workload(self) -> tuple[torch.dtype, int]:
        return _workload(self.x)


class PixelAttention(NamedTuple):
    """Every pixel of an image attends to all of them, with the channels as one head."""

    q: Tensor
    k: Tensor
    v: Tensor

    def workload(self) -> tuple[torch.dtype, int]:
        return _workload(self.q)
