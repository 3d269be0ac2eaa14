"""ComfyUI's Conv2d and Conv3d, sent to the decision.

The patch sits below a layer's `forward`, so casting, offloading, LoRAs, causal caches and interrupts stay ComfyUI's.
A result is laid out as torch would lay it out, unless the caller is known to take channels last.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from itertools import pairwise
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...dispatch.backend import takes
from ...dispatch.decide import decision_for, run
from ...dispatch.scope import current_scope
from ...internals.of_torch import CONV_METHOD, conv_method_of
from ...kernels.gpu import Gpu, gpu_of
from ...ops.conv import CONV, torch_convolutions
from ...ops.op import Call
from ..borrow import Parameters
from ..context import holding
from ..origin import is_stock
from ..undo import Patches

Conv2d, Conv3d = comfy.ops.disable_weight_init.Conv2d, comfy.ops.disable_weight_init.Conv3d

WITH_MIOPEN = "auto leaves convolutions to MIOpen on this card"
_UNKNOWN_CALL = "a convolution is called in a way that we do not know"

# True inside a model whose every layer is known to take any layout.
any_layout: ContextVar[bool] = ContextVar("amd_kernels_any_layout", default=False)
_fused: ContextVar[Call | None] = ContextVar("amd_kernels_fused", default=None)


def channels_last_after(x: Tensor) -> bool:
    if any_layout.get():
        return True
    return x.stride(1) == 1 and not x.is_contiguous() and all(a >= b for a, b in pairwise(x.stride()[2:]))


def is_inference(x: Tensor) -> bool:
    """Without the training and the autocast that only torch's own ops follow."""
    return not (comfy.model_management.in_training or torch.is_autocast_enabled(x.device.type))


def reaches_us(layer: nn.Module) -> bool:
    """Whether the layer's convolution is the plain one, with no other pack's code above or below ours."""
    base, function = (nn.Conv2d, functional.conv2d) if isinstance(layer, nn.Conv2d) else (nn.Conv3d, functional.conv3d)
    stock = is_stock(conv_method_of(layer)) and is_stock(conv_method_of(base)) and is_stock(function)
    return stock and not isinstance(layer.padding, str)


def convolve(layer: Callable[[Tensor], Tensor], x: Tensor, channels_last: bool = True, **fused: Any) -> Tensor:
    """Computes a layer that a guard has admitted, with more of the op's arguments."""
    fused |= {"channels_last": channels_last, "miopen": _miopen_is_on(gpu_of(x.device))}
    if not isinstance(layer, nn.Conv2d):  # a causal layer's own `forward` pads and caches
        with holding(_fused, fused):
            return layer(x)
    comfy.ops.run_every_op()
    with Parameters(layer, x) as (weight, bias):
        return run(CONV, _call(layer, x, weight, bias) | fused)


@cache
def _miopen_by_default(gpu: Gpu | None) -> bool:
    older = getattr(comfy.model_management, "AMD_RDNA2_AND_OLDER_ARCH", ())
    return gpu is not None and any(name in gpu.arch for name in older)


def _miopen_is_on(gpu: Gpu | None) -> bool:
    """As ComfyUI decides it, whatever another pack has done to torch's flag since."""
    return _asked_for_miopen() or _miopen_by_default(gpu)


@cache
def _asked_for_miopen() -> bool:
    return os.environ.get("COMFYUI_ENABLE_MIOPEN") == "1"


def stays_with_miopen(x: Tensor) -> bool:
    """Where stock uses MIOpen, `auto` leaves it be: the self-test may not time it, so ours might be the slower."""
    by_default = _miopen_by_default(gpu_of(x.device))
    return by_default and torch.backends.cudnn.enabled and current_scope().setting.kernel_for(CONV.family) == "auto"


def _call(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, autopad: str | None = None) -> Call:
    padding = tuple(zip(layer.padding, layer.padding, strict=True))
    if layer.padding_mode != "zeros":
        x = functional.pad(x, [side for sides in reversed(padding) for side in sides], layer.padding_mode)
        padding = ((0, 0),) * len(padding)
    return {
        "x": x, "weight": weight[:, :, -x.shape[2] :] if autopad else weight, "bias": bias, "stride": layer.stride,
        "padding": padding, "dilation": layer.dilation, "groups": layer.groups,
    }  # fmt: skip


def _why_not_ours(layer: Any, x: Tensor, admitted: bool) -> str | None:
    if admitted:
        return None
    if not is_inference(x):
        return "training or autocast is on"
    if not reaches_us(layer):
        return "another pack has replaced the convolution, or its padding is given by name"
    return WITH_MIOPEN if stays_with_miopen(x) else None


def _conv_forward(
    inherits: type[Any] | None, original: Callable[..., Tensor], layer: Any, *args: Any, **kwargs: Any
) -> Tensor:
    original = conv_method_of(inherits) if inherits else original  # another pack may patch torch's class after us
    if torch.compiler.is_compiling() or not args or not takes({"x": args[0]}):
        return original(layer, *args, **kwargs)
    x, fused = args[0], _fused.get()
    miopen = _miopen_is_on(gpu_of(x.device))
    known = len(args) == 3 and kwargs in ({}, {"autopad": None}, {"autopad": "causal_zero"})
    reason = _why_not_ours(layer, x, bool(fused)) if known and x.ndim == args[1].ndim else _UNKNOWN_CALL
    if reason is None:
        call = _call(layer, x, args[1], args[2], kwargs.get("autopad"))
        if fused:
            return run(CONV, call | fused)
        call |= {"channels_last": channels_last_after(x), "miopen": miopen}
        if (decision := decision_for(CONV, call)).implementation != "eager":
            return decision.run(**call)
        del call
    elif fused:
        raise TypeError(reason)
    else:
        current_scope().served.setdefault((CONV.name, "eager"), reason)
    with torch_convolutions(miopen):
        return original(layer, *args, **kwargs)


def install(patches: Patches) -> None:
    _asked_for_miopen.cache_clear()
    for layer, base in ((Conv2d, nn.Conv2d), (Conv3d, nn.Conv3d)):
        patches.wrap(layer, CONV_METHOD, partial(_conv_forward, None if CONV_METHOD in vars(layer) else base))
