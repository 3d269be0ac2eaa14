"""ComfyUI's Conv1d, Conv2d and Conv3d, sent to the decision.

The patch sits below a layer's `forward`, so casting, offloading, LoRAs, causal caches and interrupts stay ComfyUI's.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...dispatch.backend import takes
from ...dispatch.decide import run
from ...internals.of_torch import CONV_METHOD, conv_method_of, sides_of
from ...kernels.gpu import gpu_of
from ...ops.conv import CONV
from ...ops.op import Call
from ..borrow import Parameters
from ..origin import is_stock
from ..undo import Patches
from .calls import miopen_is_on, op_for, serve
from .direct import unwatched

_BASES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def ops_of(layers: Iterable[Any]) -> set[str]:
    """That these convolutions need tested. A patch embedding needs none."""
    tested = (layer for layer in layers if layer.kernel_size != layer.stride or max(layer.stride) == 1)
    return {op_for(layer.groups, layer.in_channels).name for layer in tested}


def _call(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Call:
    if layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        padding = tuple(zip(layer.padding, layer.padding, strict=True))
    else:
        sides = sides_of(layer)
        padding = tuple(zip(sides[-2::-2], sides[::-2], strict=True))
    return {
        "x": x, "weight": weight, "bias": bias, "stride": layer.stride, "padding": padding, "dilation": layer.dilation,
        "groups": layer.groups, "padding_mode": layer.padding_mode,
    }  # fmt: skip


def convolve(layer: Any, x: Tensor, channels_last: bool = True, before: int = 0, **fused: Any) -> Tensor:
    """Computes a layer that a guard has admitted, with more of the op's arguments. `before` adds frames of zeros."""
    comfy.ops.run_every_op()
    lends = hasattr(type(layer), "comfy_cast_weights")
    with Parameters(layer, x) if lends else nullcontext((layer.weight, layer.bias)) as (weight, bias):
        call = _call(layer, x, weight, bias)
        if before and x.shape[2] == 1:  # no other tap meets anything but zeros
            call["weight"] = weight[:, :, -1:]
        elif before:
            call["padding"] = ((before, 0), *call["padding"][1:])
        return run(CONV, call | fused | {"channels_last": channels_last, "miopen": miopen_is_on(gpu_of(x.device))})


def _call_if_known(base: type[Any], layer: Any, args: Any, kwargs: Any) -> Call | str:
    known = len(args) == 3 and kwargs in ({}, {"autopad": None}, {"autopad": "causal_zero"})
    if not known or args[0].ndim != args[1].ndim or not isinstance(layer.stride, tuple):
        return "a convolution is called in a way that we do not know"
    (x, weight, bias), function = args, getattr(functional, base.__name__.lower())
    if not (is_stock(conv_method_of(layer)) and is_stock(conv_method_of(base)) and is_stock(function)):
        return "another pack has replaced the convolution"
    return _call(layer, x, weight[:, :, -x.shape[2] :] if kwargs.get("autopad") else weight, bias)


def _conv_forward(
    base: type[Any], inherits: bool, original: Callable[..., Tensor], layer: Any, *args: Any, **kwargs: Any
) -> Tensor:
    original = conv_method_of(base) if inherits else original  # another pack may patch torch's class after us
    if torch.compiler.is_compiling() or not args or not takes({"x": args[0]}):
        return original(layer, *args, **kwargs)
    stock = partial(original, layer, *args, **kwargs)
    return unwatched(lambda: serve(args[0], _call_if_known(base, layer, args, kwargs), stock))


def install(patches: Patches) -> None:
    miopen_is_on.cache_clear()
    for base in _BASES:
        layer = getattr(comfy.ops.disable_weight_init, base.__name__)
        patches.wrap(layer, CONV_METHOD, partial(_conv_forward, base, CONV_METHOD not in vars(layer)))
