"""The VAEs of HunyuanVideo and HunyuanVideo 1.5, whose convolutions carry two frames from chunk to chunk."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from comfy.ldm.hunyuan_video import vae_refiner as host
from comfy.ldm.modules.diffusionmodules import model as kl
from torch import Tensor, nn

from ..fusion import images
from ..fusion.guard import Fusion, Guard, require_none
from ..fusion.images import BLOCK_OPS, after_frames, blank_like, group_norm, join, rms_norm
from ..fusion.proof import Probe
from ..internals.of_torch import children_of
from ..kernels.plan import Declined
from ..patches.context import no_fallback
from ..patches.conv import memory
from ..patches.conv.layers import convolve
from ..patches.undo import Patches
from . import Model
from .kl_vae import CLASSES

# Live at the peak, in tensors of one frame's size and the model's smallest width.
PEAKS = {"decode": 67, "encode": 47}
_EDGES: dict[str, Any] = {"padding": ((0, 0), (1, 1), (1, 1)), "padding_mode": "replicate"}


def _with_edges(frames: Tensor) -> Tensor:
    """As ComfyUI carries them. torch's own padding would put the channels first."""
    _, channels, count, height, width = frames.shape
    padded = blank_like(frames, channels, count, height + 2, width + 2)
    padded[..., 1:-1, 1:-1] = frames
    padded[..., 1:-1, :: width + 1] = frames[..., :: max(width - 1, 1)]
    padded[..., 0, :], padded[..., -1, :] = padded[..., 1, :], padded[..., -2, :]
    return padded


def _take(carried: list[Tensor]) -> Tensor:
    return carried.pop(0)[..., 1:-1, 1:-1]


def _carry_on(video: Tensor, to_carry: list[Tensor] | None) -> Tensor:
    if to_carry is not None:
        to_carry.append(_with_edges(video[:, :, -2:]))
    return video


def _read_by_layer(norm: Any, x: Tensor, carried: list[Tensor] | None, to_carry: list[Tensor] | None) -> Tensor:
    normalise = partial(group_norm if isinstance(norm, nn.GroupNorm) else rms_norm, norm)
    return _carry_on(after_frames(normalise, x, 2 if carried is None else _take(carried)), to_carry)


def _block(block: Any, x: Tensor, temb: Any = None, conv_carry_in: Any = None, conv_carry_out: Any = None) -> Tensor:
    require_none(temb=temb, conv_shortcut=children_of(block).get("conv_shortcut"))
    read = partial(_read_by_layer, carried=conv_carry_in, to_carry=conv_carry_out)
    shortcut = children_of(block).get("nin_shortcut")
    with no_fallback():  # the stock block could not start from lists that are half updated
        h = read(block.norm2, convolve(block.conv1.conv, read(block.norm1, x), **_EDGES))
        return join(block.conv2.conv, h, shortcut and shortcut.conv, x, **_EDGES)


def _upsample(block: Any, x: Tensor, conv_carry_in: Any = None, conv_carry_out: Any = None) -> Tensor:
    """The pixels are repeated straight into the video that the convolution reads. Its first frame stays single."""
    factors = (block.scale_factor,) * 3 if isinstance(block.scale_factor, int | float) else tuple(block.scale_factor)
    if factors not in ((1, 2, 2), (2, 2, 2)):
        raise Declined("it is not a doubling")
    (_, channels, frames, height, width), times = x.shape, int(factors[0])
    first = 2 if conv_carry_in is not None else 3 - times  # where it is doubled, its twin serves as padding
    video = blank_like(x, channels, first + frames * times, 2 * height, 2 * width)
    images.repeat_pixels(x[:, :, :, None, :, None, :, None], video[:, :, first:])
    with no_fallback():
        video[:, :, :first] = video[:, :, first, None] if conv_carry_in is None else _take(conv_carry_in)
        return convolve(block.conv.conv, _carry_on(video, conv_carry_out), **_EDGES)


def _upsamples_a_video(block: Any, x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return images.in_known_model() and type(children_of(block).get("conv")) is kl.CarriedConv3d


def _carries(block: Any, x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return x.ndim == 5 and type(block.conv1) is kl.CarriedConv3d


def _probe_chunks(probe: Probe, x: Tensor, **_: Any) -> None:
    carried: list[Tensor] | None = None
    for frames, is_last in ((1, False), (1, False), (3, True)):
        to_carry: list[Tensor] | None = None if is_last else []
        probe.call(x=probe.pixels(x, frames), conv_carry_in=carried, conv_carry_out=to_carry)
        carried = to_carry


def _install(patches: Patches, guards: dict[Fusion, Guard]) -> None:
    def peak(vae: Any, way: str, shape: Sequence[int]) -> memory.Peak | None:
        guard = guards[WHOLE[way]]
        model: Any = getattr(vae, f"{way}r", None)
        if type(model) is not guard.owner or len(shape) != 5 or not model.refiner_vae:
            return None
        per_pixel = PEAKS[way] * min(model.block_out_channels)
        return memory.of_video(model, guard, guards.values(), per_pixel, way, shape, attends=1 / 16**2)

    memory.add_estimate(patches, peak)


def _of(name: str) -> str:
    return f"{host.__name__}:{name}"


_fusion = images.fusions_among(
    *CLASSES, *map(_of, ("Encoder", "Decoder", "DnSmpl", "UpSmpl", "RMS_norm")),
    "comfy.ldm.models.autoencoder:DiagonalGaussianRegularizer",
)  # fmt: skip
WHOLE = {
    "encode": _fusion("Hunyuan VAE encoder", _of("Encoder"), images.whole_encoder, None, (), dry_run=True),
    "decode": _fusion("Hunyuan VAE decoder", _of("Decoder"), images.whole_decoder, None, (), ("z",), dry_run=True),
}
MODEL = Model(
    "Hunyuan VAE",
    (_of("Encoder"), _of("Decoder")),
    (
        _fusion("Hunyuan VAE block", f"{kl.__name__}:ResnetBlock", _block, _probe_chunks, BLOCK_OPS, applies=_carries),
        _fusion(
            "Hunyuan VAE upsampling", f"{kl.__name__}:Upsample", _upsample, _probe_chunks, ("conv",),
            applies=_upsamples_a_video,
        ),
        _fusion("RMS norm", _of("RMS_norm"), images.norm_alone, images.probe_pixels, (), applies=images.in_known_model),
        *WHOLE.values(),
    ),
    _install,
)  # fmt: skip
