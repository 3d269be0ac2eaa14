"""What the convolution kernels compute, as plain values. Images are [batch, channels, *one to three axes]."""

from typing import NamedTuple

import torch
from torch import Tensor

QUERIES = 4096  # pixels whose attention scores exist at one time
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

_ROW_PIXELS = 16  # so that "small" ends at 16x16 pixels, and "large" begins short of a 1024x1024 image's latent


def _workload(x: Tensor) -> tuple[torch.dtype, int]:
    return x.dtype, len(x) * x.shape[2:].numel() // _ROW_PIXELS


class Conv(NamedTuple):
    """`residual + scale * leaky_relu(convolve(x, weight) + bias, slope)`."""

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
    padding_mode: str = "zeros"
    # The weight is then [channels, outputs of a group, *taps], and `padding` is cut off the result. Where less is cut
    # after an axis than before it, the difference is torch's `output_padding`.
    transposed: bool = False
    slope: float = 1.0
    scale: float = 1.0
    out: Tensor | None = None  # takes the result. It shares no element with x

    @property
    def outputs(self) -> int:
        return self.weight.shape[1] * self.groups if self.transposed else len(self.weight)

    @property
    def depthwise(self) -> bool:
        """Whether each of several channels is a group of its own."""
        return 1 < self.groups == self.x.shape[1]

    def workload(self) -> tuple[torch.dtype, int]:
        return _workload(self.x)


class Norm(NamedTuple):
    """`normalised x * gain + bias`, then SiLU if asked. The result has its channels last."""

    x: Tensor
    # "group": over a group's channels and pixels. "rms" and "pixel": over a pixel's channels, and they differ in `eps`
    kind: str | None = None
    gain: Tensor | None = None
    bias: Tensor | None = None
    groups: int = 1
    eps: float = 0.0  # added to the variance or the mean square; for "rms", the least that a pixel's length counts for
    silu: bool = False
    out: Tensor | None = None  # takes the result: a run of frames in a longer video, with its channels last

    def workload(self) -> tuple[torch.dtype, int]:
        return _workload(self.x)


class PixelAttention(NamedTuple):
    """Every pixel of an image attends to all of them, with the channels as one head."""

    q: Tensor
    k: Tensor
    v: Tensor

    def workload(self) -> tuple[torch.dtype, int]:
        return _workload(self.q)
