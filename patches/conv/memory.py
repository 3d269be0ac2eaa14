"""The memory that a VAE tells ComfyUI to make room for."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import comfy.sd
import torch

from ...dispatch.decide import stored_verdict
from ...dispatch.scope import Scope, current_scope
from ...fusion.guard import Guard
from ...fusion.images import runs_on_ours
from ...kernels.conv.problems import QUERIES
from ...kernels.gpu import INTERPRETED, gpu_of
from ...kernels.plan import cdiv
from ...ops.conv import CONV, IMAGE_NORM, VAE_ATTENTION
from ..origin import is_stock
from ..runs import KEY
from ..undo import Patches
from .vae import estimates

HEADROOM = 1.4  # for the gaps that torch's allocator leaves
ALWAYS_FREE = 0.8 * 2**30  # bytes that ComfyUI makes room for anyway, so that a lower estimate gains nothing
FIXED = 2**27  # bytes of small tensors

_OPS = (CONV, IMAGE_NORM, VAE_ATTENTION)


class Peak(NamedTuple):
    """What a model's file knows of one encode or decode."""

    model: Any  # the module that will run
    guard: Guard  # of that module
    guards: Iterable[Guard]  # of its blocks too
    per_pixel: float  # elements that are live at the peak, for each pixel of a frame
    frames: int = 1  # of the picture, that are on the GPU together
    keys_each: float = 1 / 8**2  # of attention, for each pixel of a frame
    fixed: float = 0  # bytes


def of_video(
    model: Any, guard: Guard, guards: Iterable[Guard], per_pixel: float, way: str, shape: Sequence[int],
    attends: float = 0,
) -> Peak:  # fmt: skip
    """For one with four frames to a latent frame. `attends` is its keys for a pixel, if it does so over time."""
    frames = shape[2] if way == "encode" else 4 * shape[2] - 3
    peak = Peak(model, guard, guards, per_pixel, frames)
    return peak._replace(keys_each=attends * cdiv(frames, 4)) if attends else peak


# Each takes a VAE's network, "encode" or "decode", and the input's shape.
_peaks: list[Callable[[Any, str, Sequence[int]], Peak | None]] = []


def add_estimate(patches: Patches, peak: Callable[[Any, str, Sequence[int]], Peak | None]) -> None:
    _peaks.append(peak)
    patches.callback(_peaks.remove, peak)


def _is_ours(vae: Any, peak: Peak) -> bool:
    """Whether large layers will run on our kernels. Any other way needs what ComfyUI says."""
    x, dtype = torch.empty(0, dtype=vae.vae_dtype, device=vae.device), vae.vae_dtype
    gpu = gpu_of(x.device)
    if gpu is None or any(guard.has_failed for guard in peak.guards):
        return False
    # Asking for a ranking would start the self-test now, before ComfyUI has made room for it.
    tests = not INTERPRETED and current_scope().setting.kernel_for(CONV.family) == "auto"
    if tests and any(stored_verdict(op, gpu, dtype, current_scope()).untested for op in _OPS):
        return False
    return peak.guard.admits(peak.model, x) and runs_on_ours(IMAGE_NORM, x)


def _largest_weight(model: torch.nn.Module) -> int:
    return max(weight.numel() for weight in model.parameters())


def _needed(vae: Any, way: str, shape: Sequence[int], dtype: torch.dtype) -> float | None:
    """Bytes for one picture or one video, if we know."""
    peak = next(filter(None, (known(vae.first_stage_model, way, shape) for known in _peaks)), None)
    if peak is None:
        return None
    height, width = shape[-2:]
    # A scope apart from the run's: one that has consulted a verdict counts as begun.
    setting = getattr(vae, KEY, current_scope()).setting
    with torch.no_grad(), Scope(setting).active():
        if not _is_ours(vae, peak):
            return None
    pixels = height * width * (vae.spacial_compression_decode() ** 2 if way == "decode" else 1)
    # The picture itself is held in the model's type, in pieces and joined, and in fp32.
    picture = peak.frames * vae.output_channels * (2 * dtype.itemsize + 4)
    reordered = _largest_weight(peak.model) * dtype.itemsize
    elements = max(peak.per_pixel, 2 * QUERIES * peak.keys_each)
    return FIXED + reordered + HEADROOM * (peak.fixed + pixels * (elements * dtype.itemsize + picture))


def _estimate(vae: Any, way: str, stock: Callable[..., float], shape: Sequence[int], dtype: torch.dtype) -> float:
    # A run asks again only after it has run out of memory, to size its tiles: then our figure has proved too low.
    earlier, needed = estimates.get(), stock(shape, dtype)
    if not earlier and needed > ALWAYS_FREE:
        needed = min(_needed(vae, way, shape, dtype) or needed, needed)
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
