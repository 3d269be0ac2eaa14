"""The blocks of the Wan, Flux and SDXL VAEs and of a UNet, restated with their passes fused.

A norm and its SiLU are one pass, and a residual or an upsampling is part of the convolution beside it.
"""

import copy
from functools import partial
from typing import Any

import comfy.ops
import torch
from comfy.ldm.modules.diffusionmodules import model as kl
from comfy.ldm.modules.diffusionmodules import openaimodel as unet
from comfy.ldm.wan import vae as wan
from torch import Tensor, nn

from ...dispatch.decide import run
from ...kernels.plan import Declined
from ...ops.conv import IMAGE_NORM, VAE_ATTENTION
from ..borrow import Parameters
from ..context import holding
from ..origin import is_stock
from ..undo import Patches
from . import trust
from .layers import any_layout, channels_last_after, convolve
from .trust import Forward, Recipe


def _twin(module: nn.Module, **attributes: Any) -> nn.Module:
    """For ComfyUI's own `forward` to run with a part swapped, and the module itself untouched."""
    twin = copy.copy(module)
    vars(twin).update(attributes)
    return twin


def _group_norm(layer: Any, x: Tensor, silu: bool = False) -> Tensor:
    with Parameters(layer, x) as (gain, bias):
        call = {"x": x, "kind": "group", "gain": gain, "bias": bias, "groups": layer.num_groups, "eps": layer.eps}
        return run(IMAGE_NORM, call | {"silu": silu})


def _rms_norm(layer: Any, x: Tensor, silu: bool = False) -> Tensor:
    gain, bias = layer.gamma.to(x), None if layer.bias is None else layer.bias.to(x)
    return run(IMAGE_NORM, {"x": x, "kind": "rms", "gain": gain, "bias": bias, "eps": 1e-12, "silu": silu})


def _join(conv: Any, h: Tensor, shortcut: Any, x: Tensor) -> Tensor:
    """`conv(h) + shortcut(x)`, with both terms in the layout of the result."""
    last, plain = channels_last_after(x), shortcut is None or type(shortcut) is nn.Identity
    return convolve(conv, h, last, residual=x if plain else convolve(shortcut, x, last))


def _resnet_block(
    block: Any, x: Tensor, temb: Any = None, conv_carry_in: Any = None, conv_carry_out: Any = None
) -> Tensor:
    if temb is not None or x.ndim != 4:
        raise Declined("it has a time embedding, or no batch")
    h = convolve(block.conv1, _group_norm(block.norm1, x, silu=True))
    h = _group_norm(block.norm2, h, silu=True)
    shortcut = block._modules.get("nin_shortcut") or block._modules.get("conv_shortcut")
    return _join(block.conv2, h, shortcut, x)


def _upsample(block: Any, x: Tensor, conv_carry_in: Any = None, conv_carry_out: Any = None) -> Tensor:
    if not block.with_conv or block.scale_factor != 2 or x.ndim != 4:
        raise Declined("it is not a doubling before a convolution")
    return convolve(block.conv, x, channels_last_after(x), upsample=True)


def _unet_block(block: Any, x: Tensor, emb: Tensor) -> Tensor:
    if block.updown or block.use_scale_shift_norm or block.skip_t_emb or block.exchange_temb_dims or x.ndim != 4:
        raise Declined("it resamples, modulates or is for video")
    (norm1, _, conv1), (norm2, _, _, conv2) = block.in_layers, block.out_layers
    shift = block.emb_layers(emb).to(x.dtype)[:, :, None, None]
    h = _group_norm(norm2, convolve(conv1, _group_norm(norm1, x, silu=True), residual=shift), silu=True)
    return _join(conv2, h, block.skip_connection, x)


def _unet_upsample(block: Any, x: Tensor, output_shape: Any = None) -> Tensor:
    if not block.use_conv or (output_shape is not None and output_shape[2:] != tuple(2 * n for n in x.shape[2:])):
        raise Declined("it is not a doubling before a convolution")
    return convolve(block.conv, x, channels_last_after(x), upsample=True)


def _rehearse_doubling(forward: Forward, block: Any, x: Tensor, output_shape: Any = None) -> Tensor:
    return forward(block, x, output_shape and (*x.shape[:2], *(2 * n for n in x.shape[2:])))


def _causal(layer: Any, cache: list[Any] | None, position: Any, x: Tensor) -> Tensor:
    """A convolution that follows on from the frames of the chunk before, and leaves its own for the next."""
    if cache is None:
        return layer(x)
    out = layer(x, cache_list=cache, cache_idx=position[0])
    cache[position[0]] = x[:, :, -wan.CACHE_T :]
    position[0] += 1
    return out


def _wan_block(block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, final: bool = False) -> Tensor:
    norm1, _, conv1, norm2, _, _, conv2 = block.residual
    h = convolve(partial(_causal, conv1, feat_cache, feat_idx), _rms_norm(norm1, x, silu=True))
    h = _rms_norm(norm2, h, silu=True)
    return _join(partial(_causal, conv2, feat_cache, feat_idx), h, block.shortcut, x)


def _rehearse_chunks(
    forward: Forward, block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, final: bool = False
) -> Tensor:
    """The results of two chunks, and what they leave in a cache of their own."""
    cache: Any = None if feat_cache is None else [None] * 2
    results = [forward(block, chunk, cache, [0], final) for chunk in ((x, -x) if cache else (x,))]
    return torch.cat([part.flatten() for part in (*results, *(cache or ()))])


def _wan_resample(original: Forward, block: Any, *args: Any, **kwargs: Any) -> Tensor:
    known = not torch.compiler.is_compiling() and any_layout.get()
    if known and type(block.resample) is nn.Sequential and len(block.resample) == 2:
        first, conv = block.resample
        if type(first) is nn.Upsample and first.scale_factor == (2, 2) and first.mode.startswith("nearest"):
            block = _twin(block, resample=partial(convolve, conv, upsample=True))
        elif type(first) is nn.ZeroPad2d and first.padding == (0, 1, 0, 1) and conv.padding == (0, 0):
            block = _twin(block, resample=partial(convolve, conv, padding=((0, 1), (0, 1))))
    return original(block, *args, **kwargs)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = run(VAE_ATTENTION, {"q": q, "k": k, "v": v})
    return out if channels_last_after(q) else out.contiguous()


def _attention_block(original: Forward, block: Any, *args: Any, **kwargs: Any) -> Tensor:
    if args and trust.is_wanted(args[0]) and is_stock(getattr(block, "optimized_attention", None)):
        block = _twin(block, optimized_attention=_attend)
    return original(block, *args, **kwargs)


def _lone_norm(recipe: Recipe, original: Forward, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Our norms put the channels last, which only a known model may be given."""
    if torch.compiler.is_compiling() or not any_layout.get():
        return original(layer, *args, **kwargs)
    return trust.forward(recipe, original, layer, *args, **kwargs)


def _whole_model(original: Forward, model: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not (args and trust.is_wanted(args[0]) and is_stock(original)) or trust.objection(model):
        return original(model, *args, **kwargs)
    with holding(any_layout, True):
        return original(model, *args, **kwargs).contiguous()


def install(patches: Patches) -> None:
    patches.callback(trust.matches.clear)
    for recipe in (
        Recipe("VAE block", kl.ResnetBlock, _resnet_block),
        Recipe("VAE upsampling", kl.Upsample, _upsample),
        Recipe("Wan VAE block", wan.ResidualBlock, _wan_block, rehearse=_rehearse_chunks),
        Recipe("UNet block", unet.ResBlock, _unet_block, "_forward"),
        Recipe("UNet upsampling", unet.Upsample, _unet_upsample, rehearse=_rehearse_doubling),
    ):
        patches.wrap(recipe.block, recipe.method, partial(trust.forward, recipe))
    for recipe in (
        Recipe("group norm", comfy.ops.disable_weight_init.GroupNorm, _group_norm),
        Recipe("RMS norm", wan.RMS_norm, _rms_norm),
    ):
        patches.wrap(recipe.block, recipe.method, partial(_lone_norm, recipe))
    patches.wrap(wan.Resample, "forward", _wan_resample)
    for block in (kl.AttnBlock, wan.AttentionBlock):
        patches.wrap(block, "forward", _attention_block)
    for model, method in (
        (kl.Encoder, "forward"),
        (kl.Decoder, "forward"),
        (wan.WanVAE, "encode"),
        (wan.WanVAE, "decode"),
    ):
        patches.wrap(model, method, _whole_model)
