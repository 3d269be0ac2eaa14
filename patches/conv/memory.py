"""The memory that a VAE tells ComfyUI to make room for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import comfy.sd
import torch
from comfy.ldm.modules.diffusionmodules import model as kl
from comfy.ldm.wan import vae as wan

from ...dispatch.decide import stored_verdict
from ...dispatch.scope import Scope, current_scope
from ...kernels.conv.problems import QUERIES
from ...kernels.gpu import INTERPRETED, gpu_of
from ...ops.conv import CONV, IMAGE_NORM
from ...ops.conv import OPS as CONV_OPS
from ..origin import is_stock
from ..runs import KEY
from ..undo import Patches
from . import trust
from .vae import estimates

# Live at the peak, in tensors of the picture's size and the model's narrowest width.
PEAKS = {
    ("image", "decode"): 5.25,
    ("image", "encode"): 3.25,
    ("wan", "decode"): 3.25,
    ("wan", "encode"): 3.25,
    ("wan video", "decode"): 40,
    ("wan video", "encode"): 25,
}
HEADROOM = 1.4  # for the gaps that torch's allocator leaves
ALWAYS_FREE = 0.8 * 2**30  # bytes that ComfyUI makes room for anyway, so that a lower estimate gains nothing
FIXED = 2**27  # bytes of reordered weights and small tensors


def _is_ours(vae: Any, model: Any) -> bool:
    """Whether large layers will run on our kernels. Any other way needs what ComfyUI says."""
    x, dtype = torch.empty(0, dtype=vae.vae_dtype, device=vae.device), vae.vae_dtype
    gpu = gpu_of(x.device)
    if gpu is None or not trust.is_allowed(x) or trust.objection(model) or False in trust.matches.values():
        return False
    # Asking for a ranking would start the self-test now, before ComfyUI has made room for it.
    tests = not INTERPRETED and current_scope().setting.kernel_for(CONV.family) == "auto"
    if tests and any(stored_verdict(op, gpu, dtype, current_scope()).untested for op in CONV_OPS):
        return False
    return all(trust.runs_on_ours(op, x) for op in (CONV, IMAGE_NORM))


def _needed(vae: Any, way: str, shape: Sequence[int], dtype: torch.dtype) -> float | None:
    """Bytes for one picture or one video, if we know."""
    whole = vae.first_stage_model
    model, height, width = getattr(whole, f"{way}r", None), *shape[-2:]
    if type(whole) is wan.WanVAE and len(shape) == 5:
        frames = shape[2] if way == "encode" else 4 * shape[2] - 3
        kind, channels, model = "wan video" if frames > 4 else "wan", whole.dim, whole
    elif type(model) in (kl.Encoder, kl.Decoder) and len(shape) == 4:
        kind, channels, frames = "image", model.ch, 1  # type: ignore[union-attr]
    else:
        return None
    # A scope apart from the run's: one that has consulted a verdict counts as begun.
    setting = getattr(vae, KEY, current_scope()).setting
    with torch.no_grad(), Scope(setting).active():
        if not _is_ours(vae, model):
            return None
    pixels = height * width * (vae.spacial_compression_decode() ** 2 if way == "decode" else 1)
    scores = QUERIES / 8**2  # attention runs at an eighth of the size
    # The picture itself is held in the model's type, in pieces and joined, and in fp32.
    picture = frames * vae.output_channels * (2 * dtype.itemsize + 4)
    return FIXED + HEADROOM * pixels * (max(PEAKS[kind, way] * channels, 2 * scores) * dtype.itemsize + picture)


def _estimate(vae: Any, way: str, stock: Callable[..., float], shape: Sequence[int], dtype: torch.dtype) -> float:
    # A run asks again only after it has run out of memory, to size its tiles: then our figure has proved too low.
    earlier, needed = estimates.get(), stock(shape, dtype)
    if not earlier and needed > ALWAYS_FREE:
        needed = _needed(vae, way, shape, dtype) or needed
    if earlier is not None:
        earlier.append(needed)
    return needed


def _estimator(name: str, way: str) -> property:
    """Each VAE keeps its own estimate under this name. A property of the class reaches them all, and alters none."""

    def get(vae: Any) -> Callable[..., float]:
        if name not in vars(vae):
            raise AttributeError(name)
        stock = vars(vae)[name]
        return partial(_estimate, vae, way, stock) if hasattr(vae, "patcher") and is_stock(stock) else stock

    return property(get, lambda vae, estimate: vars(vae).update({name: estimate}))


def install(patches: Patches) -> None:
    for way in ("encode", "decode"):
        if not hasattr(comfy.sd.VAE, name := f"memory_used_{way}"):
            setattr(comfy.sd.VAE, name, _estimator(name, way))
            patches.callback(delattr, comfy.sd.VAE, name)
