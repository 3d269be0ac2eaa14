"""When a restated VAE or UNet block may stand in for ComfyUI's.

Its modules must be plain, and a block of its kind must have given the stock result. That is tried once, on a few
random pixels: at full size the stock block would need the very memory that ours saves.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import comfy.ops
import torch
from comfy.ldm.modules.diffusionmodules import model as kl
from comfy.ldm.modules.diffusionmodules import openaimodel as unet
from comfy.ldm.wan import vae as wan
from torch import Tensor, nn

from ...dispatch.backend import takes
from ...dispatch.candidates import plan_of
from ...dispatch.decide import log_once, ours_leads
from ...dispatch.scope import current_scope
from ...kernels.gpu import Gpu, gpu_of
from ...kernels.plan import Declined
from ...kernels.tuning import MEDIUM_ROWS
from ...ops.conv import CONV, torch_convolutions
from ...ops.op import Op
from ...ops.sample import Sample
from ..context import holding
from ..origin import has_stock_forward, is_hooked, is_stock
from .layers import any_layout, is_inference, reaches_us, stays_with_miopen

Forward = Callable[..., Tensor]

TOLERANCE = 0.03  # each side rounds in its own places

_OPS = (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
_KNOWN = {
    *(nn.Module, nn.ModuleList, nn.Sequential, nn.Identity, nn.SiLU, nn.Dropout, nn.Upsample, nn.ZeroPad2d),
    *(getattr(ops, name) for ops in _OPS for name in ("Conv2d", "GroupNorm")),
    *(kl.Encoder, kl.Decoder, kl.ResnetBlock, kl.AttnBlock, kl.Upsample, kl.Downsample, unet.ResBlock, unet.Upsample),
    *(wan.WanVAE, wan.Encoder3d, wan.Decoder3d, wan.ResidualBlock, wan.AttentionBlock, wan.Resample),
    *(wan.RMS_norm, wan.CausalConv3d),
}

matches: dict[Hashable, bool | None] = {}


def _once(forward: Forward, block: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return forward(block, x, *args, **kwargs)


class Recipe(NamedTuple):
    name: str
    block: type
    fused: Forward  # takes the stock method's arguments, and raises `Declined` before it changes any of them
    method: str = "forward"
    rehearse: Forward = _once  # runs either method on a stand-in for x, and leaves the other arguments as they are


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


def is_wanted(x: Any) -> bool:
    """Whether to do more than swap single convolutions. Channels-last would only slow torch's down."""
    return is_allowed(x) and runs_on_ours(CONV, x)


def is_allowed(x: Any) -> bool:
    if torch.compiler.is_compiling() or type(x) is not Tensor or not takes({"x": x}):
        return False
    if current_scope().setting.kernel_for(CONV.family) == "eager" or stays_with_miopen(x):
        return False
    return not torch.is_grad_enabled() and is_inference(x)


def objection(model: nn.Module) -> str | None:
    """Why the model's layers are not just ComfyUI's own, as we know them."""
    layers: list[Any] = [model]
    kinds, restated = set(), []
    for layer in layers:
        kind, state = type(layer), vars(layer)
        if "in_features" in state:  # a linear is only called, so it may be anyone's
            continue
        if kind not in kinds:
            if kind not in _KNOWN or not has_stock_forward(kind) or ("padding_mode" in state and not reaches_us(layer)):
                return f"a {kind.__name__} is not as we know it"
            kinds.add(kind)
        restated.append(layer)
        if state["_modules"]:
            layers += [part for part in state["_modules"].values() if part is not None]
        elif _is_altered(kind, state):
            return f"a {kind.__name__} has unusual settings, as for seamless tiling or for training"
    return "a layer is hooked or wrapped" if is_hooked(restated) else None


def _is_altered(kind: type, state: dict[str, Any]) -> bool:
    if "padding_mode" in state:
        return state["padding_mode"] != "zeros" or isinstance(state["padding"], str)
    if kind is wan.RMS_norm:
        return not state["channel_first"] or state["scale"] != state["_parameters"]["gamma"].shape[0] ** 0.5
    return bool(state["training"] and state["p"]) if kind is nn.Dropout else state.get("affine") is False


def _rehearse(recipe: Recipe, original: Forward, block: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> bool | None:
    """None when the stock result is not finite, and so shows nothing."""
    pixels = Sample(x.device, x.dtype).normal(len(x), *x.shape[2:-2], 3, 5, x.shape[1]).movedim(-1, 1) / 4
    with holding(any_layout, False), torch_convolutions(miopen=False):
        try:
            ours = recipe.rehearse(recipe.fused, block, pixels, *args, **kwargs).float()
        except (AttributeError, LookupError, TypeError, ValueError):  # a block or a call that we do not know
            ours = None
        stock = recipe.rehearse(original, block, pixels, *args, **kwargs).float()
    if not stock.isfinite().all():
        return None
    return ours is not None and ours.shape == stock.shape and bool((ours - stock).norm() <= TOLERANCE * stock.norm())


def forward(recipe: Recipe, original: Forward, block: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not (args and is_wanted(args[0]) and type(block) in _KNOWN):
        return original(block, *args, **kwargs)
    try:
        if reason := None if any_layout.get() else objection(block):
            raise Declined(reason)
        if not is_stock(original):
            raise Declined("another pack has replaced it")
        parts = tuple(
            (type(part), *map(type, part._modules.values())) for part in block._modules.values() if part is not None
        )
        kind = (recipe, parts, args[0].dtype, *map(type, args), *kwargs, *map(type, kwargs.values()))
        if matches.get(kind) is None:
            matches[kind] = _rehearse(recipe, original, block, *args, **kwargs)
        if matches[kind] is None:
            raise Declined("the stock one gave no finite result to compare with")
        if not matches[kind]:
            log_once(f"{recipe.name} is not fused: it did not match the stock one")
            raise Declined("it did not match the stock one")
        out = recipe.fused(block, *args, **kwargs)
    except Declined as refusal:
        current_scope().served.setdefault((recipe.name, "stock"), str(refusal))
    else:
        current_scope().served.setdefault((recipe.name, "fused"), "it matched the stock one")
        return out
    return original(block, *args, **kwargs)
