"""What the fused blocks of VAEs and UNets are made of.

A norm and its SiLU are one pass, and a residual or an upsampling is part of the convolution beside it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ..dispatch.candidates import plan_of
from ..dispatch.decide import ours_leads, run
from ..dispatch.scope import current_scope
from ..internals.of_torch import CONVOLUTIONS
from ..kernels.gpu import Gpu, gpu_of
from ..kernels.plan import Declined
from ..kernels.tuning import MEDIUM_ROWS
from ..ops.conv import CONV, IMAGE_NORM, VAE_ATTENTION
from ..ops.op import Op
from ..ops.sample import Sample
from ..patches.borrow import Parameters
from ..patches.context import holding
from ..patches.conv.calls import any_layout, channels_last_after
from ..patches.conv.layers import convolve
from .guard import Fusion, NotWanted
from .kind import is_linear
from .proof import Probe
from .stand_ins import shallow_copy

BLOCK_OPS = (CONV.name, IMAGE_NORM.name)
HALVING: dict[str, Any] = {"padding": ((0, 1), (0, 1)), "padding_mode": "zeros"}  # before a stride of 2
DRY_FRAMES = 9  # of a video: enough for its first chunk and a later one

_LAYERS = {nn.Module, nn.ModuleList, nn.Sequential, nn.Identity, nn.SiLU, nn.Dropout, nn.Upsample, nn.ZeroPad2d}
_LAYERS |= {
    getattr(ops, name)
    for ops in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for name in ("Conv2d", "Conv3d", "GroupNorm", "LayerNorm")
}


@cache
def _can_plan(op: Op, gpu: Gpu, dtype: torch.dtype) -> bool:
    meta = torch.device("meta")
    try:
        return bool(plan_of(op, "triton", replace(gpu, device=meta), op.cases[0].build(Sample(meta, dtype))))
    except Declined:
        return False


def runs_on_ours(op: Op, x: Tensor) -> bool:
    """For large layers. It may wait for the self-test."""
    gpu = gpu_of(x.device)
    return gpu is not None and _can_plan(op, gpu, x.dtype) and ours_leads(op, x, MEDIUM_ROWS + 1)


def require_our_convolution(block: Any, x: Tensor) -> None:
    """Channels-last would only slow torch's down."""
    if not runs_on_ours(CONV, x):
        raise NotWanted("our convolution is not the one that runs on this card")


def _vet(own: tuple[str, ...], part: Any) -> None:
    kind = type(part)
    if not (kind in _LAYERS or is_linear(part) or f"{kind.__module__}:{kind.__name__}" in own):
        raise NotWanted(f"we do not know its {kind.__name__}")


def fusions_among(*own: str) -> Callable[..., Fusion]:
    """`Fusion`, for blocks made of the usual layers and of these classes, which all take any layout."""
    vet, needs = partial(_vet, own), (CONVOLUTIONS,)
    return partial(Fusion, family=CONV.family, requires=require_our_convolution, vet=vet, dry_run=False, needs=needs)


def in_known_model(*args: Any, **kwargs: Any) -> bool:
    """Our norms put the channels last, which only a known model may be given."""
    return any_layout.get()


def is_image(block: Any, x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return x.ndim == 4


def probe_pixels(probe: Probe, x: Tensor, **_: Any) -> None:
    probe.call(x=probe.pixels(x, *[2] * (x.ndim - 4)))


def group_norm(layer: Any, x: Tensor, **options: Any) -> Tensor:
    """`options` are `silu` and `out`."""
    with Parameters(layer, x) as (gain, bias):
        call = {"x": x, "kind": "group", "gain": gain, "bias": bias, "groups": layer.num_groups, "eps": layer.eps}
        return run(IMAGE_NORM, call | options)


def rms_norm(layer: Any, x: Tensor, **options: Any) -> Tensor:
    """Over the channels, as Wan's and Hunyuan's VAEs have it."""
    if not vars(layer).get("channel_first", True) or layer.scale != x.shape[1] ** 0.5:
        raise Declined("a norm has unusual settings")
    gain, bias = layer.gamma.to(x), getattr(layer, "bias", None)
    call = {"x": x, "kind": "rms", "gain": gain, "bias": None if bias is None else bias.to(x), "eps": 1e-12}
    return run(IMAGE_NORM, call | options)


def blank_like(x: Tensor, channels: int, *sizes: int) -> Tensor:
    """With its channels last."""
    return x.new_empty(len(x), *sizes, channels).movedim(-1, 1)


def repeat_pixels(x: Tensor, video: Tensor) -> None:
    """Fills a larger video. x has an axis after its frames, rows and columns, for the places that each becomes."""
    frames, height, width = x.shape[2::2]
    video.unflatten(4, (width, -1)).unflatten(3, (height, -1)).unflatten(2, (frames, -1)).copy_(x)


def after_frames(norm: Callable[..., Tensor], x: Tensor, before: Tensor | int, after: int = 0) -> Tensor:
    """`silu(norm(x))`, written straight into the video that a causal convolution reads.

    `before` is the frames that precede it, or how often its first is repeated there. Its last is repeated `after`.
    """
    _, channels, frames, *size = x.shape
    first = before if isinstance(before, int) else before.shape[2]
    video = blank_like(x, channels, first + frames + after, *size)
    own = norm(x, silu=True, out=video[:, :, first : first + frames])
    if first:
        video[:, :, :first] = own[:, :, :1] if isinstance(before, int) else before
    if after:
        video[:, :, -after:] = own[:, :, -1:]
    return video


def last_frames(video: Tensor, count: int) -> Tensor:
    """For the next chunk. A view would keep all of this one in memory."""
    return video if video.shape[2] <= count else video[:, :, -count:].clone()


def join(conv: Any, h: Tensor, shortcut: Any, x: Tensor, **fused: Any) -> Tensor:
    """`conv(h) + shortcut(x)`, with both terms in the layout of the result."""
    last, plain = channels_last_after(x), shortcut is None or type(shortcut) is nn.Identity
    return convolve(conv, h, last, residual=x if plain else convolve(shortcut, x, last), **fused)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = run(VAE_ATTENTION, {"q": q, "k": k, "v": v})
    return out if channels_last_after(q) else out.contiguous()


def attention_block(block: Any, x: Tensor, *, stock: Callable[..., Tensor]) -> Tensor:
    if "optimized_attention" not in vars(block):
        raise Declined("it chooses its attention in a way that we do not know")
    return stock(shallow_copy(block, optimized_attention=_attend), x)


def in_any_layout(stock: Callable[..., Any], model: Any, x: Tensor, **others: Any) -> Any:
    """The host's own code, with the channels last throughout."""
    if x.ndim == 5 and current_scope().withheld is not None:
        x = x[:, :, :DRY_FRAMES]
    with holding(any_layout, True):
        result = stock(model, x, **others)
    return None if result is None else result.contiguous()


def whole_encoder(model: Any, x: Tensor, *, stock: Callable[..., Tensor]) -> Tensor:
    return in_any_layout(stock, model, x)


def whole_decoder(model: Any, z: Tensor, *, stock: Callable[..., Tensor]) -> Tensor:
    return in_any_layout(stock, model, z)


def norm_alone(layer: Any, x: Tensor) -> Tensor:
    return rms_norm(layer, x)
