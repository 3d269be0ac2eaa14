"""Convolutions that stock code asks of torch directly, through `torch.nn` layers or functions.

torch itself is not patched. A function mode watches one thread while one stock model runs, at a few microseconds for
each of that model's torch calls.
"""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from ...dispatch.backend import takes
from ...dispatch.scope import current_scope
from ...ops.op import Call
from ..context import holding
from ..undo import Patches
from .calls import serve

Result = TypeVar("Result")

# Outside VAEs and upscale models, the modules whose `forward` convolves in this way. No ComfyUI has them all.
MODULES = (
    "comfy.ops:disable_weight_init.ConvTranspose1d",
    "comfy.ops:disable_weight_init.ConvTranspose2d",
    "comfy.controlnet:ControlLoraOps.Conv2d",
    "comfy.t2i_adapter.adapter:Adapter",
    "comfy.t2i_adapter.adapter:Adapter_light",
    "comfy.audio_encoders.wav2vec2:PositionalConvEmbedding",
    "comfy.ldm.lightricks.latent_upsampler:BlurDownsample",
    "comfy.ldm.wan.model_animate:Blur",
    "comfy.ldm.wan.model_animate:EqualConv2d",
)

watching: ContextVar[bool] = ContextVar("amd_kernels_watching", default=False)


def _each(value: Any, axes: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    values *= axes if len(values) == 1 else 1
    if len(values) != axes or not all(type(each) is int for each in values):
        raise TypeError
    return values


def _plain(
    axes: int, input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Call:  # fmt: skip
    stride, dilation = _each(stride, axes), _each(dilation, axes)
    if not input.ndim == weight.ndim == axes + 2:
        raise TypeError
    if padding == "same" and max(stride) == 1:
        totals = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], dilation, strict=True)]
        sides = tuple((total // 2, total - total // 2) for total in totals)
    else:
        sides = tuple((side, side) for side in _each(0 if padding == "valid" else padding, axes))
    return {
        "x": input, "weight": weight, "bias": bias, "stride": stride, "padding": sides, "dilation": dilation,
        "groups": groups,
    }  # fmt: skip


def _transposed(
    axes: int, input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Call:  # fmt: skip
    pairs = zip(_each(padding, axes), _each(output_padding, axes), strict=True)
    sides = tuple((side, side - extra) for side, extra in pairs)
    return _plain(axes, input, weight, bias, stride, 0, dilation, groups) | {"padding": sides, "transposed": True}


_READERS = {
    getattr(torch, f"{name}{axes}d"): partial(reader, axes)
    for name, reader in (("conv", _plain), ("conv_transpose", _transposed))
    for axes in (1, 2, 3)
}


class _Watcher(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or (read := _READERS.get(function)) is None:
            return function(*args, **kwargs or {})
        stock = partial(function, *args, **kwargs or {})
        try:
            call = read(*args, **kwargs or {})
        except TypeError:  # torch either knows more forms, or has the better message
            return stock()
        return serve(call["x"], call, stock) if takes(call) else stock()


def watched(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Calls it, and serves whatever it convolves."""
    if torch.compiler.is_compiling() or watching.get() or not current_scope().setting.enabled:
        return function(*args, **kwargs)
    with holding(watching, True), _Watcher():
        return function(*args, **kwargs)


def unwatched(work: Callable[[], Result]) -> Result:
    """For our own code, whose every look at a tensor would pass through the mode. torch lifts a mode to call it."""
    if not (watching.get() and has_torch_function((work,))):
        return work()
    with holding(watching, False):
        return handle_torch_function(work, ())


def install(patches: Patches) -> None:
    for module in MODULES:
        with suppress(ImportError, AttributeError):
            patches.wrap(pkgutil.resolve_name(module), "forward", watched)
