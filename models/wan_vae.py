"""Wan 2.1's VAE, for images and video. Krea2 and Qwen-Image use it too."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from comfy.ldm.wan import vae as host
from torch import Tensor, nn

from ..dispatch.decide import run
from ..fusion import images
from ..fusion.guard import Fusion, Guard, NotWanted
from ..fusion.images import BLOCK_OPS, in_known_model, join, probe_pixels
from ..fusion.proof import Probe
from ..fusion.stand_ins import shallow_copy
from ..internals.of_torch import CHILDREN, children_of
from ..kernels.plan import Declined
from ..ops.conv import IMAGE_NORM
from ..patches.context import no_fallback
from ..patches.conv import memory
from ..patches.conv.layers import convolve
from ..patches.origin import beneath_ours
from ..patches.undo import Patches
from . import Model

Stock = Callable[..., Tensor]

# Live at the peak, in tensors of one frame's size and the model's smallest width.
IMAGE_PEAK = 3.25
VIDEO_PEAKS = {"decode": 40, "encode": 25}


def _strip_size() -> float:
    """Elements, above which newer ComfyUI works in strips of rows."""
    return getattr(host, "STRIP_ELEMS", float("inf"))


def _require_whole_tensors(block: Any, x: Tensor) -> None:
    """Strips need less memory than we do. They still run on our convolutions and norms."""
    if x.numel() > _strip_size():
        raise NotWanted("ComfyUI runs it in strips, in less memory")
    images.require_our_convolution(block, x)


def _rms_norm(layer: Any, x: Tensor, silu: bool = False) -> Tensor:
    if not layer.channel_first or layer.scale != x.shape[1] ** 0.5:
        raise Declined("a norm has unusual settings")
    gain, bias = layer.gamma.to(x), None if layer.bias is None else layer.bias.to(x)
    return run(IMAGE_NORM, {"x": x, "kind": "rms", "gain": gain, "bias": bias, "eps": 1e-12, "silu": silu})


def _norm(layer: Any, x: Tensor) -> Tensor:
    return _rms_norm(layer, x)


@cache
def _empties_its_slot(forward: Any) -> bool:
    """Whether a causal layer can take its cached frames out of the list, which frees them before it convolves."""
    return "cache_list" in inspect.signature(forward).parameters


def _causal(layer: Any, cache: list[Any] | None, position: Any, x: Tensor) -> Tensor:
    """A convolution that follows on from the frames of the chunk before, and leaves its own for the next."""
    if cache is None:
        return layer(x)
    at = position[0]
    if _empties_its_slot(beneath_ours(type(layer).forward)):
        out = layer(x, cache_list=cache, cache_idx=at)
    else:
        out = layer(x, cache[at])
    cache[at], position[0] = x[:, :, -host.CACHE_T :], at + 1
    return out


def _block(block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, final: bool = False) -> Tensor:
    norm1, _, conv1, norm2, _, _, conv2 = block.residual

    def chain() -> Tensor:
        h = convolve(partial(_causal, conv1, feat_cache, feat_idx), _rms_norm(norm1, x, silu=True))
        h = _rms_norm(norm2, h, silu=True)
        return join(partial(_causal, conv2, feat_cache, feat_idx), h, block.shortcut, x)

    if feat_cache is None:
        return chain()
    with no_fallback():  # the stock block could not start from a cache that is half updated
        return chain()


def _probe_chunks(probe: Probe, x: Tensor, feat_cache: Any, **_: Any) -> None:
    if feat_cache is None:
        return probe.call(x=probe.pixels(x, 1))
    cache = [None] * 2
    for frames in (1, 2, 2):
        probe.call(x=probe.pixels(x, frames), feat_cache=cache, feat_idx=[0])


class _Resampling(nn.Sequential):
    """In place of an upsampling or a padding and the convolution after it. ComfyUI's strips may index it."""

    def forward(self, x: Tensor) -> Tensor:
        first, conv = self
        if type(first) is nn.Upsample:
            return convolve(conv, x, upsample=True)
        return convolve(conv, x, padding=((0, 1), (0, 1)))


def _resample(
    block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, final: bool = False, *, stock: Stock
) -> Tensor:
    twin = shallow_copy(block, **{CHILDREN: children_of(block) | {"resample": _Resampling(*block.resample)}})
    with no_fallback():
        return stock(twin, x, feat_cache, feat_idx, final)


def _attention(
    block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, final: bool = False, *, stock: Stock
) -> Tensor:
    """It takes the cache only to be called like the other layers."""
    return images.attention_block(block, x, stock=stock)


def _probe_attention(probe: Probe, x: Tensor, feat_cache: Any, **_: Any) -> None:
    probe.call(x=probe.pixels(x, 2), **{} if feat_cache is None else {"feat_cache": [None] * 2, "feat_idx": [0]})


def _decode(model: Any, z: Tensor, *, stock: Stock) -> Tensor:
    return images.whole_model(model, z, stock=stock)


def _install(patches: Patches, guards: dict[Fusion, Guard]) -> None:
    def peak(vae: Any, way: str, shape: Sequence[int]) -> memory.Peak | None:
        guard = guards[WHOLE[way]]
        # A ComfyUI that works in strips knows best what they need.
        if type(vae) is not guard.owner or len(shape) != 5 or _strip_size() < float("inf"):
            return None
        frames = shape[2] if way == "encode" else 4 * shape[2] - 3
        tensors = VIDEO_PEAKS[way] if frames > 4 else IMAGE_PEAK
        return memory.Peak(vae, guard, guards.values(), tensors * vae.dim, frames)

    memory.add_estimate(patches, peak)
    patches.callback(_empties_its_slot.cache_clear)


def _of(name: str) -> str:
    return f"{host.__name__}:{name}"


_CLASSES = ("WanVAE", "Encoder3d", "Decoder3d", "ResidualBlock", "AttentionBlock", "Resample", "RMS_norm")
_fusion = images.fusions_among(*map(_of, (*_CLASSES, "CausalConv3d")))
WHOLE = {
    "encode": _fusion("Wan VAE encoder", _of("WanVAE"), images.whole_model, None, (), method="encode", dry_run=True),
    "decode": _fusion("Wan VAE decoder", _of("WanVAE"), _decode, None, (), ("z",), method="decode", dry_run=True),
}
MODEL = Model(
    "Wan VAE",
    (_of("WanVAE"),),
    (
        _fusion(
            "Wan VAE block", _of("ResidualBlock"), _block, _probe_chunks, BLOCK_OPS, requires=_require_whole_tensors
        ),
        _fusion("Wan VAE resampling", _of("Resample"), _resample, _probe_chunks, ("conv",), applies=in_known_model),
        _fusion("Wan VAE attention", _of("AttentionBlock"), _attention, _probe_attention, ("vae_attention",)),
        _fusion("RMS norm", _of("RMS_norm"), _norm, probe_pixels, (), applies=in_known_model),
        *WHOLE.values(),
    ),
    _install,
)
