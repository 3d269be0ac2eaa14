"""The residual block and the upsampling of ComfyUI's UNet, as in SD 1.5, SDXL and their ControlNets."""

from typing import Any

from torch import Tensor

from ..fusion.images import BLOCK_OPS, fusions_among, group_norm, is_image, join
from ..fusion.proof import Probe
from ..internals.of_comfyui import INNER_FORWARD
from ..kernels.plan import Declined
from ..patches.conv.calls import channels_last_after
from ..patches.conv.layers import convolve
from . import Model

_HOST = "comfy.ldm.modules.diffusionmodules.openaimodel"


def _block(block: Any, x: Tensor, emb: Tensor) -> Tensor:
    if block.updown or block.use_scale_shift_norm or block.skip_t_emb or block.exchange_temb_dims:
        raise Declined("it resamples, modulates or is for video")
    (norm1, _, conv1), (norm2, _, _, conv2) = block.in_layers, block.out_layers
    shift = block.emb_layers(emb).to(x.dtype)[:, :, None, None]
    h = group_norm(norm2, convolve(conv1, group_norm(norm1, x, silu=True), residual=shift), silu=True)
    return join(conv2, h, block.skip_connection, x)


def _probe_block(probe: Probe, x: Tensor, emb: Tensor) -> None:
    probe.call(x=probe.pixels(x), emb=probe.normal(2, emb.shape[-1], dtype=emb.dtype))


def _doubled(x: Tensor) -> tuple[int, ...]:
    return (*x.shape[:2], *(2 * side for side in x.shape[2:]))


def _upsample(block: Any, x: Tensor, output_shape: Any = None) -> Tensor:
    if not block.use_conv or x.ndim != 4 or (output_shape is not None and tuple(output_shape[2:]) != _doubled(x)[2:]):
        raise Declined("it is not a doubling before a convolution")
    return convolve(block.conv, x, channels_last_after(x), upsample=True)


def _probe_upsample(probe: Probe, x: Tensor, output_shape: Any) -> None:
    x = probe.pixels(x, *[2] * (x.ndim - 4))
    probe.call(x=x, output_shape=output_shape and _doubled(x))


_fusion = fusions_among(f"{_HOST}:ResBlock", f"{_HOST}:Upsample")
MODEL = Model(
    "UNet",
    (f"{_HOST}:UNetModel",),
    (
        _fusion(
            "UNet block", f"{_HOST}:ResBlock", _block, _probe_block, BLOCK_OPS, method=INNER_FORWARD, applies=is_image,
            dry_run=True,
        ),
        _fusion("UNet upsampling", f"{_HOST}:Upsample", _upsample, _probe_upsample, ("conv",), dry_run=True),
    ),
)  # fmt: skip
