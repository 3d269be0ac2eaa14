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
from ..patches.conv.layers import WITH_MIOPEN, any_layout, channels_last_after, convolve, stays_with_miopen
from .guard import Fusion, NotWanted
from .kind import is_linear
from .proof import Probe
from .stand_ins import shallow_copy

BLOCK_OPS = (CONV.name, IMAGE_NORM.name)
DRY_FRAMES = 9  # of a video: enough for its first chunk and a later one

_LAYERS = {nn.Module, nn.ModuleList, nn.Sequential, nn.Identity, nn.SiLU, nn.Dropout, nn.Upsample, nn.ZeroPad2d}
_LAYERS |= {
    getattr(ops, name)
    for ops in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for name in ("Conv2d", "GroupNorm")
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
    if stays_with_miopen(x):
        raise NotWanted(WITH_MIOPEN)
    if not runs_on_ours(CONV, x):
        raise NotWanted("our convolution is not the one that runs on this card")


def _vet(own: tuple[str, ...], part: Any) -> None:
    kind, state = type(part), vars(part)
    if not (kind in _LAYERS or is_linear(part) or f"{kind.__module__}:{kind.__name__}" in own):
        raise NotWanted(f"we do not know its {kind.__name__}")
    if "padding_mode" in state and (state["padding_mode"] != "zeros" or isinstance(state["padding"], str)):
        raise NotWanted("a convolution has unusual padding, as for seamless tiling")


def fusions_among(*own: str) -> Callable[..., Fusion]:
    """`Fusion`, for blocks made of the usual layers and of these classes, which all take any layout."""
    vet, needs = partial(_vet, own), (CONVOLUTIONS,)
    return partial(Fusion, family=CONV.family, requires=require_our_convolution, vet=vet, dry_run=False, needs=needs)


def in_known_model(*args: Any, **kwargs: Any) -> bool:
    """Our norms put the channels last, which only a known model may be given."""
    return any_layout.get()


def probe_pixels(probe: Probe, x: Tensor, **_: Any) -> None:
    probe.call(x=probe.pixels(x, *[2] * (x.ndim - 4)))


def group_norm(layer: Any, x: Tensor, silu: bool = False) -> Tensor:
    with Parameters(layer, x) as (gain, bias):
        call = {"x": x, "kind": "group", "gain": gain, "bias": bias, "groups": layer.num_groups, "eps": layer.eps}
        return run(IMAGE_NORM, call | {"silu": silu})


def join(conv: Any, h: Tensor, shortcut: Any, x: Tensor) -> Tensor:
    """`conv(h) + shortcut(x)`, with both terms in the layout of the result."""
    last, plain = channels_last_after(x), shortcut is None or type(shortcut) is nn.Identity
    return convolve(conv, h, last, residual=x if plain else convolve(shortcut, x, last))


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = run(VAE_ATTENTION, {"q": q, "k": k, "v": v})
    return out if channels_last_after(q) else out.contiguous()


def attention_block(block: Any, x: Tensor, *, stock: Callable[..., Tensor]) -> Tensor:
    if "optimized_attention" not in vars(block):
        raise Declined("it chooses its attention in a way that we do not know")
    return stock(shallow_copy(block, optimized_attention=_attend), x)


def whole_model(model: Any, x: Tensor, *, stock: Callable[..., Tensor]) -> Tensor:
    """The host's own code, with the channels last throughout."""
    if x.ndim == 5 and current_scope().withheld is not None:
        x = x[:, :, :DRY_FRAMES]
    with holding(any_layout, True):
        return stock(model, x).contiguous()
