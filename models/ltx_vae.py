"""The video VAE of LTX-Video and LTX 2. Its layers keep, for each thread, the frames that the next chunk needs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

import comfy.model_management
from comfy.ldm.lightricks.vae import causal_video_autoencoder as host
from torch import Tensor

from ..dispatch.decide import run
from ..dispatch.scope import current_scope
from ..fusion import images
from ..fusion.guard import Fusion, Guard
from ..fusion.images import BLOCK_OPS, after_frames, last_frames
from ..fusion.proof import Probe
from ..internals.of_comfyui import FORWARD_CHUNK
from ..ops.conv import IMAGE_NORM
from ..patches.context import no_fallback
from ..patches.conv import memory
from ..patches.conv.calls import channels_last_after
from ..patches.conv.layers import convolve
from ..patches.undo import Patches
from . import Model

STATE = "temporal_cache_state"
# Live at the peak: frames that each block keeps, further frames of the largest size, and chunks of ComfyUI's size.
PEAKS = {"decode": (6, 28, 11), "encode": (4, 36, 24)}


def _pixel_norm(layer: Any, x: Tensor, **options: Any) -> Tensor:
    return run(IMAGE_NORM, {"x": x, "kind": "pixel", "eps": layer.eps, **options})


def _norm(layer: Any, x: Tensor) -> Tensor:
    return _pixel_norm(layer, x)


def _is_in_known_model(layer: Any, x: Tensor) -> bool:
    """A chunk may be left with no frames."""
    return images.in_known_model() and x.numel() > 0


def _read_by_layer(layer: Any, norm: Callable[..., Tensor], x: Tensor, causal: bool) -> Tensor:
    state = vars(layer)[STATE]
    earlier, ends = state.get(get_ident(), (None, False))
    video = after_frames(norm, x, 1 + causal if earlier is None else earlier, after=ends and not causal)
    state[get_ident()] = (None, True) if ends else (last_frames(video, 2), False)
    return video


def _modulated_norms(block: Any, x: Tensor, timestep: Any) -> list[Callable[..., Tensor]]:
    norms = [partial(_pixel_norm, norm) for norm in (block.norm1, block.norm2)]
    if not block.timestep_conditioning:
        return list(norms)
    shift1, scale1, shift2, scale2 = block.scale_shift_table.to(x) + timestep.view(4, -1)
    return [partial(norms[0], gain=1 + scale1, bias=shift1), partial(norms[1], gain=1 + scale2, bias=shift2)]


def _block(block: Any, input_tensor: Tensor, causal: bool = True, timestep: Any = None) -> Tensor:
    x, (norm1, norm2) = input_tensor, _modulated_norms(block, input_tensor, timestep)
    with no_fallback():  # the stock block could not start from a state that is half updated
        h = convolve(block.conv1.conv, _read_by_layer(block.conv1, norm1, x, causal))
        h = _read_by_layer(block.conv2, norm2, h, causal)
        last, frames, state = channels_last_after(x), h.shape[2] - 2, vars(block)[STATE]
        x, waiting = block.conv_shortcut(block.norm3(x)), state.get(get_ident())
        if waiting is None and frames == x.shape[2]:
            state[get_ident()] = None
            return convolve(block.conv2.conv, h, last, residual=x)
        # A layer that looks ahead gives its frames late, and the shortcut's wait for them.
        h = convolve(block.conv2.conv, h, last) if frames else x[:, :, :0].clone()
        waiting = host.add_exchange_cache(h, waiting, x, dim=2)
        state[get_ident()] = None if waiting is None else waiting.clone()
        return h


def _is_plain(block: Any) -> bool:
    return STATE in vars(block.conv1) and type(block.norm1) is host.PixelNorm and not block.inject_noise


def _is_usual(block: Any, input_tensor: Tensor, causal: bool = True, timestep: Any = None) -> bool:
    """With enough frames for its first convolution to give one."""
    _, channels, frames = input_tensor.shape[:3]
    if not _is_plain(block) or (block.timestep_conditioning and timestep.numel() != 4 * channels):
        return False
    return frames > 1 or (frames == 1 and (causal or get_ident() in vars(block.conv1)[STATE]))


def _probe_chunks(probe: Probe, input_tensor: Tensor, **_: Any) -> None:
    layers = [vars(part) for part in probe.block.modules() if STATE in vars(part)]
    timestep = probe.stream(1, 4 * input_tensor.shape[1], 1, 1, 1) if probe.block.timestep_conditioning else None
    for causal, chunks in ((True, (1, 3)), (False, (2, 1, 2)), (False, (1,))):
        for layer in layers:
            layer[STATE] = {}  # the stand-in came with the real block's
        for count, frames in enumerate(chunks, 1):
            if count == len(chunks):
                host.mark_conv3d_ended(probe.block)
            probe.call(input_tensor=probe.pixels(input_tensor, frames)[:1], causal=causal, timestep=timestep)
            probe.log[STATE].append([dict(layer[STATE]) for layer in layers])


def _encode_chunk(model: Any, sample: Tensor, *, stock: Callable[..., Tensor]) -> Tensor | None:
    with no_fallback():
        return images.in_any_layout(stock, model, sample)


def _decode(
    model: Any, sample: Tensor, timestep: Any = None, output_buffer: Any = None, *, stock: Callable[..., Tensor]
) -> Tensor:
    if current_scope().withheld is not None:
        sample, output_buffer = sample[:, :, :2], None
    return images.in_any_layout(stock, model, sample, timestep=timestep, output_buffer=output_buffer)


def _frame_sizes(model: Any, way: str) -> list[float] | None:
    """The elements of a frame in each block, for a pixel of the picture. None if a block will not be fused."""
    area, sizes = model.patch_size**2, []
    for stage in model.down_blocks if way == "encode" else reversed(model.up_blocks):
        blocks = [part for part in stage.modules() if type(part) is host.ResnetBlock3D]
        if not all(map(_is_plain, blocks)):
            return None
        sizes += [block.out_channels / area for block in blocks]
        if not blocks:
            area *= math.prod((getattr(stage, "stride", None) or stage.conv.stride)[1:])
    return sizes


def _install(patches: Patches, guards: dict[Fusion, Guard]) -> None:
    def peak(vae: Any, way: str, shape: Sequence[int]) -> memory.Peak | None:
        guard, (kept, others, chunks) = guards[WHOLE[way]], PEAKS[way]
        model: Any = getattr(vae, f"{way}r", None)
        if type(model) is not guard.owner or not (sizes := _frame_sizes(model, way)):
            return None
        # Only the latent's own few layers see the whole video. The picture goes to the host chunk by chunk.
        whole = 4 * shape[2] if way == "decode" else shape[2] / 16
        chunk = host.get_max_chunk_size(comfy.model_management.vae_device())
        per_pixel = kept * sum(sizes) + others * max(sizes) + whole
        return memory.Peak(model, guard, guards.values(), per_pixel, keys_each=0, fixed=chunks * chunk)

    if hasattr(host, "get_max_chunk_size"):
        memory.add_estimate(patches, peak)


def _of(name: str) -> str:
    return f"{host.__name__}:{name}"


_OWN = ("Encoder", "Decoder", "UNetMidBlock3D", "ResnetBlock3D", "SpaceToDepthDownsample", "DepthToSpaceUpsample")
_PIXEL_NORM = "comfy.ldm.lightricks.vae.pixel_norm:PixelNorm"
_EMBEDDING = ("PixArtAlphaCombinedTimestepSizeEmbeddings", "Timesteps", "TimestepEmbedding")
_fusion = images.fusions_among(
    *map(_of, (*_OWN, "LayerNorm")), _PIXEL_NORM, "comfy.ldm.lightricks.vae.causal_conv3d:CausalConv3d",
    *(f"comfy.ldm.lightricks.model:{name}" for name in _EMBEDDING),
)  # fmt: skip
WHOLE = {
    "encode": _fusion("LTX VAE encoder", _of("Encoder"), _encode_chunk, None, (), ("sample",), method=FORWARD_CHUNK),
    "decode": _fusion("LTX VAE decoder", _of("Decoder"), _decode, None, (), ("sample",), dry_run=True),
}
MODEL = Model(
    "LTX VAE",
    (_of("VideoVAE"),),
    (
        _fusion(
            "LTX VAE block", _of("ResnetBlock3D"), _block, _probe_chunks, BLOCK_OPS, ("input_tensor",),
            applies=_is_usual,
        ),
        _fusion("pixel norm", _PIXEL_NORM, _norm, images.probe_pixels, (), applies=_is_in_known_model),
        *WHOLE.values(),
    ),
    _install,
)  # fmt: skip
