"""ESRGAN and Real-ESRGAN, as spandrel builds them.

A dense block's convolutions read all that came before them. Each writes its channels beside the earlier ones, in one
image, so nothing is concatenated.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..fusion import images
from ..fusion.proof import Probe
from ..fusion.stand_ins import shallow_copy
from ..internals.of_spandrel import BLOCKS, ESRGAN
from ..internals.of_torch import CHILDREN
from ..kernels.plan import Declined
from ..patches.conv.direct import unwatched, watching
from ..patches.conv.layers import convolve
from . import Model

RESIDUAL_SCALE = 0.2


def _dense(block: Any, image: Tensor, out: Tensor) -> Tensor:
    """`image` holds the block's input in its first channels."""
    (conv5,) = block.conv5
    x = image[:, : conv5.out_channels]
    for number, (conv, activation) in enumerate((block.conv1, block.conv2, block.conv3, block.conv4), 1):
        first, last = conv.in_channels, conv.in_channels + conv.out_channels
        residual = None
        if block.conv1x1 and number % 2 == 0:  # ESRGAN+
            growth = conv.out_channels
            residual = convolve(block.conv1x1, x) if number == 2 else image[:, first - 2 * growth : first - growth]
        convolve(conv, image[:, :first], slope=activation.negative_slope, residual=residual, out=image[:, first:last])
    return convolve(conv5, image, scale=RESIDUAL_SCALE, residual=x, out=out)


def _nested_dense(block: Any, x: Tensor) -> Tensor:
    width = x.shape[1]
    one, other = (images.blank_like(x, block.RDB1.conv5[0].in_channels, *x.shape[2:]) for _ in range(2))
    one[:, :width] = x
    _dense(block.RDB1, one, other[:, :width])
    _dense(block.RDB2, other, one[:, :width])
    return torch.add(x, _dense(block.RDB3, one, other[:, :width]), alpha=RESIDUAL_SCALE)


def _in_turn(layers: Iterable[Any], x: Tensor, residual: Tensor | None = None) -> Tensor:
    """An upsampling, an activation, and at the end the residual, join the convolution beside them."""
    pending, doubled = list(layers), False
    while pending:
        layer = pending.pop(0)
        kind = type(layer).__name__
        if kind == "Conv2d":
            slope = pending.pop(0).negative_slope if pending and type(pending[0]) is nn.LeakyReLU else 1.0
            x = convolve(layer, x, upsample=doubled, slope=slope, residual=None if pending else residual)
            doubled = False
        elif doubled or (residual is not None and not pending):
            raise Declined(f"a {kind} stands where we expect a convolution")
        elif kind == "Upsample" and (layer.scale_factor, layer.mode) == (2, "nearest") and pending:
            doubled = True
        elif kind == "ShortcutBlock":
            x = _in_turn(layer.sub, x, residual=x)
        else:
            x = _nested_dense(layer, x) if kind == "RRDB" else layer(x)
    return x


def _network(model: Any, x: Tensor, *, stock: Callable[..., Tensor]) -> Tensor:
    twin = shallow_copy(model, **{CHILDREN: {}}, model=partial(_in_turn, model.model))
    return unwatched(partial(stock, twin, x))


def _probe(probe: Probe, x: Tensor) -> None:
    probe.call(x=probe.normal(1, x.shape[1], 5, 6))


_NETWORK = f"{ESRGAN}:RRDBNet"
_fusion = images.fusions_among(
    _NETWORK, *(f"{BLOCKS}:{name}" for name in ("ShortcutBlock", "RRDB", "ResidualDenseBlock_5C")),
    *(f"{kind.__module__}:{kind.__name__}" for kind in (nn.Conv2d, nn.LeakyReLU, nn.PixelShuffle)),
)  # fmt: skip
MODEL = Model(
    "ESRGAN",
    (_NETWORK,),
    (_fusion("ESRGAN", _NETWORK, _network, _probe, ("conv",), applies=lambda *_, **__: watching.get(), dry_run=True),),
)
