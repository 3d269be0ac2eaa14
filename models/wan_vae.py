"""The VAEs of Wan 2.1 and 2.2, for images and video. Krea2 and Qwen-Image use the first too."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from comfy.ldm.wan import vae as host
from comfy.ldm.wan import vae2_2 as host_22
from torch import Tensor, nn

from ..fusion import images
from ..fusion.guard import Fusion, Guard, NotWanted
from ..fusion.images import (
    BLOCK_OPS,
    after_frames,
    blank_like,
    in_known_model,
    join,
    last_frames,
    probe_pixels,
    rms_norm,
)
from ..fusion.proof import Probe
from ..fusion.stand_ins import shallow_copy
from ..internals.of_torch import CHILDREN, children_of
from ..patches.context import no_fallback
from ..patches.conv import memory
from ..patches.conv.layers import convolve
from ..patches.undo import Patches
from . import Model

Stock = Callable[..., Tensor]

# Live at the peak of an image and of a video, in tensors of one frame's size and the model's smallest width.
PEAKS = {
    (host.WanVAE, "decode"): (3.25, 38),
    (host.WanVAE, "encode"): (3.25, 23),
    (host_22.WanVAE, "decode"): (4.25, 14.5),
    (host_22.WanVAE, "encode"): (2.5, 9.5),
}


def _is_whole(block: Any, x: Tensor, feat_cache: Any = None, *args: Any, **kwargs: Any) -> bool:
    """Later ComfyUI runs a large block in strips of rows, which need less memory than we do. They still run on our
    convolutions and norms. Wan 2.2's VAE has them for an image alone.
    """
    file = host_22 if isinstance(block, host_22.ResidualBlock) else host
    if (file is host or feat_cache is None) and x.numel() > getattr(file, "STRIP_ELEMS", math.inf):
        raise NotWanted("ComfyUI runs it in strips, in less memory")
    return True


def _read_by_layer(norm: Any, x: Tensor, cache: list[Any] | None, position: Any, tops_up: bool) -> Tensor:
    """x's frames follow on from those of the chunk before, and leave their last for the next.

    Wan 2.2 `tops_up` a short chunk's with earlier ones.
    """
    if cache is None:
        return rms_norm(norm, x, silu=True)
    at = position[0]
    video = after_frames(partial(rms_norm, norm), x, 0 if cache[at] is None else cache[at])
    cache[at], position[0] = None, at + 1  # its memory serves the next
    cache[at] = last_frames(video, host.CACHE_T if tops_up else min(host.CACHE_T, x.shape[2]))
    return video


def _block(block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, final: bool = False) -> Tensor:
    norm1, _, conv1, norm2, _, _, conv2 = block.residual
    read = partial(_read_by_layer, cache=feat_cache, position=feat_idx, tops_up=type(block) is host_22.ResidualBlock)
    wanted = x.shape[2] + host.CACHE_T
    # The stock block could not start from a cache that is half updated.
    with nullcontext() if feat_cache is None else no_fallback():
        h = read(norm1, x)
        h = convolve(conv1, h, before=wanted - h.shape[2])
        h = read(norm2, h)
        return join(conv2, h, block.shortcut, x, before=wanted - h.shape[2])


def _probe_chunks(probe: Probe, x: Tensor, feat_cache: Any, chunks: Sequence[int] = (1, 1, 3, 2), **_: Any) -> None:
    if feat_cache is None:
        return probe.call(x=probe.pixels(x, 1))
    cache = [None] * 2
    for frames in chunks:
        probe.call(x=probe.pixels(x, frames), feat_cache=cache, feat_idx=[0])


class _Resampling(nn.Sequential):
    """In place of an upsampling or a padding and the convolution after it. ComfyUI's strips may index it."""

    def forward(self, x: Tensor) -> Tensor:
        first, conv = self
        if type(first) is nn.Upsample:
            return convolve(conv, x, upsample=True)
        return convolve(conv, x, **images.HALVING)


def _resample(
    block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, final: bool = False, *, stock: Stock
) -> Tensor:
    twin = shallow_copy(block, **{CHILDREN: children_of(block) | {"resample": _Resampling(*block.resample)}})
    with no_fallback():
        return stock(twin, x, feat_cache, feat_idx, *(final,) * final)  # Wan 2.2's does not take it


def _probe_resampling(probe: Probe, x: Tensor, feat_cache: Any, **_: Any) -> None:
    _probe_chunks(probe, x, feat_cache, chunks=(1, 2, 2))


def _attention(
    block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, final: bool = False, *, stock: Stock
) -> Tensor:
    """It takes the cache only to be called like the other layers."""
    return images.attention_block(block, x, stock=stock)


def _probe_attention(probe: Probe, x: Tensor, feat_cache: Any, **_: Any) -> None:
    probe.call(x=probe.pixels(x, 2), **{} if feat_cache is None else {"feat_cache": [None] * 2, "feat_idx": [0]})


def _spread(layer: Any, x: Tensor, first_chunk: bool = False) -> Tensor:
    """Wan 2.2's shortcut past an upsampling. Stock repeats each channel and deals the copies out to a pixel's places
    in time and space, in two passes. Here a channel is broadcast over those places, and the channels stay last.
    """
    (_, _, frames, height, width), places = x.shape, (layer.factor_t, layer.factor_s, layer.factor_s)
    shared = next((axes for axes in range(4) if math.prod(places[3 - axes :]) == layer.repeats), None)
    if shared is None:
        raise NotWanted("its copies do not fill whole axes")
    out = blank_like(x, layer.out_channels, frames * places[0], height * places[1], width * places[2])
    sources = x.unflatten(1, (-1, *places[: 3 - shared], *[1] * shared))
    images.repeat_pixels(sources.permute(0, 1, 5, 2, 6, 3, 7, 4), out)
    return out[:, :, places[0] - 1 :] if first_chunk else out


def _probe_spread(probe: Probe, x: Tensor, **_: Any) -> None:
    for first_chunk in (False, True):
        probe.call(x=probe.pixels(x, 2), first_chunk=first_chunk)


def _install(patches: Patches, guards: dict[Fusion, Guard]) -> None:
    def peak(vae: Any, way: str, shape: Sequence[int]) -> memory.Peak | None:
        # A ComfyUI that works in strips knows best what they need.
        in_strips = type(vae) is host.WanVAE and hasattr(host, "STRIP_ELEMS")
        if (type(vae), way) not in PEAKS or len(shape) != 5 or in_strips:
            return None
        image, video = PEAKS[type(vae), way]
        tensors = video if shape[2] > (4 if way == "encode" else 1) else image
        width = getattr(vae, f"{way}r").dim
        return memory.of_video(vae, guards[WHOLE[type(vae), way]], guards.values(), tensors * width, way, shape)

    memory.add_estimate(patches, peak)


def _target(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"


_ONLY_22 = ("AvgDown3D", "DupUp3D", "Down_ResidualBlock", "Up_ResidualBlock")
_IN_BOTH = ("WanVAE", "Encoder3d", "Decoder3d", "ResidualBlock", "Resample")
_fusion = images.fusions_among(
    *(f"{host.__name__}:{name}" for name in (*_IN_BOTH, "AttentionBlock", "RMS_norm", "CausalConv3d")),
    *(f"{host_22.__name__}:{name}" for name in (*_IN_BOTH, *_ONLY_22)),
)  # fmt: skip
_WAYS = {"encode": (images.whole_encoder, "x"), "decode": (images.whole_decoder, "z")}
WHOLE = {
    (kind, way): _fusion(f"Wan VAE {way}r", _target(kind), fused, None, (), (stream,), method=way, dry_run=True)
    for kind in (host.WanVAE, host_22.WanVAE)
    for way, (fused, stream) in _WAYS.items()
}
MODEL = Model(
    "Wan VAE",
    (_target(host.WanVAE), _target(host_22.WanVAE)),
    (
        *(
            _fusion("Wan VAE block", _target(kind), _block, _probe_chunks, BLOCK_OPS, applies=_is_whole)
            for kind in (host.ResidualBlock, host_22.ResidualBlock)
        ),
        *(
            _fusion(
                "Wan VAE resampling", _target(kind), _resample, _probe_resampling, ("conv",), applies=in_known_model
            )
            for kind in (host.Resample, host_22.Resample)
        ),
        _fusion("Wan VAE attention", _target(host.AttentionBlock), _attention, _probe_attention, ("vae_attention",)),
        _fusion("RMS norm", _target(host.RMS_norm), images.norm_alone, probe_pixels, (), applies=in_known_model),
        _fusion("Wan VAE shortcut", _target(host_22.DupUp3D), _spread, _probe_spread, (), applies=in_known_model),
        *WHOLE.values(),
    ),
    _install,
)
