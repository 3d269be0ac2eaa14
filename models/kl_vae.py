"""The VAE of Stable Diffusion, SDXL, Flux.1 and Flux.2. HunyuanVideo's has the blocks of `hunyuan_vae`."""

from collections.abc import Sequence
from typing import Any

from comfy.ldm.modules.diffusionmodules import model as host
from torch import Tensor

from ..fusion import images
from ..fusion.guard import Fusion, Guard, NotWanted, require_none
from ..fusion.images import BLOCK_OPS, group_norm, join, probe_pixels
from ..fusion.proof import Probe
from ..internals.of_torch import children_of
from ..kernels.plan import Declined
from ..patches.conv import memory
from ..patches.conv.calls import channels_last_after
from ..patches.conv.layers import convolve
from ..patches.undo import Patches
from . import Model

# Live at the peak, in tensors of the picture's size and the model's smallest width.
PEAKS = {"decode": 5.25, "encode": 3.25}
VIDEO_PEAKS = {"decode": 93, "encode": 47}


def _require_whole_tensors(block: Any, x: Tensor) -> None:
    """On some cards, newer ComfyUI runs Flux.2's VAE in strips of one buffer, which takes less memory than we do."""
    if getattr(block, "fused_norm", False) and host.fused_norm_served(x.device, x.dtype):
        raise NotWanted("ComfyUI runs it in strips, in less memory")
    images.require_our_convolution(block, x)


def _block(block: Any, x: Tensor, temb: Any = None, conv_carry_in: Any = None, conv_carry_out: Any = None) -> Tensor:
    require_none(temb=temb)
    h = convolve(block.conv1, group_norm(block.norm1, x, silu=True))
    h = group_norm(block.norm2, h, silu=True)
    shortcut = children_of(block).get("nin_shortcut") or children_of(block).get("conv_shortcut")
    return join(block.conv2, h, shortcut, x)


def _upsample(block: Any, x: Tensor, conv_carry_in: Any = None, conv_carry_out: Any = None) -> Tensor:
    if not block.with_conv or block.scale_factor != 2:
        raise Declined("it is not a doubling before a convolution")
    return convolve(block.conv, x, channels_last_after(x), upsample=True)


def _downsample(block: Any, x: Tensor, conv_carry_in: Any = None, conv_carry_out: Any = None) -> Tensor:
    if not block.with_conv:
        raise Declined("it pools")
    return convolve(block.conv, x, channels_last_after(x), **images.HALVING)


def _norm(layer: Any, input: Tensor) -> Tensor:
    return group_norm(layer, input)


def _probe_norm(probe: Probe, input: Tensor) -> None:
    probe.call(input=probe.pixels(input))


def _install(patches: Patches, guards: dict[Fusion, Guard]) -> None:
    def peak(vae: Any, way: str, shape: Sequence[int]) -> memory.Peak | None:
        guard = guards[WHOLE[way]]
        model: Any = getattr(vae, f"{way}r", None)
        if type(model) is not guard.owner:
            return None
        if len(shape) == 4:
            return memory.Peak(model, guard, guards.values(), PEAKS[way] * model.ch)
        if not getattr(model, "carried", False):
            return None
        return memory.of_video(model, guard, guards.values(), VIDEO_PEAKS[way] * model.ch, way, shape, attends=1 / 8**2)

    memory.add_estimate(patches, peak)


def _of(name: str) -> str:
    return f"{host.__name__}:{name}"


CLASSES = tuple(map(_of, ("Encoder", "Decoder", "ResnetBlock", "AttnBlock", "Upsample", "Downsample", "CarriedConv3d")))
_fusion = images.fusions_among(*CLASSES)
_UNLESS_STRIPS = {"requires": _require_whole_tensors}
_OF_IMAGES = {"applies": images.is_image, **_UNLESS_STRIPS}
WHOLE = {
    "encode": _fusion("VAE encoder", _of("Encoder"), images.whole_encoder, None, (), dry_run=True, **_UNLESS_STRIPS),
    "decode": _fusion(
        "VAE decoder", _of("Decoder"), images.whole_decoder, None, (), ("z",), dry_run=True, **_UNLESS_STRIPS
    ),
}
MODEL = Model(
    "KL VAE",
    (_of("Encoder"), _of("Decoder")),
    (
        _fusion("VAE block", _of("ResnetBlock"), _block, probe_pixels, BLOCK_OPS, **_OF_IMAGES),
        _fusion("VAE upsampling", _of("Upsample"), _upsample, probe_pixels, ("conv",), **_OF_IMAGES),
        _fusion("VAE downsampling", _of("Downsample"), _downsample, probe_pixels, ("conv",), **_OF_IMAGES),
        # It runs the host's own code around our attention, so any layers will do: video VAEs have 3-D ones.
        _fusion("VAE attention", _of("AttnBlock"), images.attention_block, probe_pixels, ("vae_attention",), vet=None),
        _fusion(
            "group norm", "comfy.ops:disable_weight_init.GroupNorm", _norm, _probe_norm, (), ("input",),
            applies=images.in_known_model,
        ),
        *WHOLE.values(),
    ),
    _install,
)  # fmt: skip
