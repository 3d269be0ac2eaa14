"""Changes that make the installed ComfyUI behave as releases after 0.42 do. Apply them before the pack is installed.

They are our own few lines, with the newer calling conventions and side effects. Import this after ComfyUI.
"""

import sys
from types import ModuleType

import comfy.ops
import comfy_kitchen
import torch
from comfy.ldm.flux import layers as flux
from comfy.ldm.krea2 import model as krea2
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import model as kl
from comfy.ldm.wan import vae as wan
from torch.nn import functional

from .helpers import written_in


def _put(monkeypatch, module, owner, **functions):
    for name, function in functions.items():
        monkeypatch.setattr(owner, name, written_in(module, function), raising=False)


def named_attention(monkeypatch):
    """Krea2's attention may name its kernel, which only an override beats. q, k and v come in boxes."""

    class ComfyAttention(torch.nn.Module):
        function = None

    class Box:
        def __init__(self, tensor):
            self.take = [tensor].pop

    def choose(q, k, v, heads, preferred_attention=None, **kwargs):
        override = kwargs["transformer_options"].get("optimized_attention_override")
        if hasattr(override, "container_function"):
            return override.container_function(q, k, v, heads, **kwargs)
        if override is None and preferred_attention is not None and preferred_attention.function:
            return preferred_attention.function(q.take(), k.take(), v.take(), heads, **kwargs)
        return attention.attention_basic(q.take(), k.take(), v.take(), heads, **kwargs)

    def forward(self, x, freqs=None, mask=None, transformer_options=None):
        q, k, v = (layer(x).unflatten(-1, (-1, self.headdim)).transpose(1, 2) for layer in (self.wq, self.wk, self.wv))
        q, k = self.qknorm(q, k)
        if freqs is not None:
            q, k = krea2.apply_rope(q, k, freqs)
        k, v = (shared.repeat_interleave(self.heads // self.kvheads, 1) for shared in (k, v))
        boxes = map(attention.AttentionTensorContainer, (q, k, v))
        mixed = krea2.optimized_attention_masked(
            *boxes, self.heads, mask=mask, skip_reshape=True, preferred_attention=self.comfy_attention,
            transformer_options=transformer_options,
        )  # fmt: skip
        return self.wo(mixed * self.gate(x).sigmoid())

    def initialise(self, *args, older=krea2.Attention.__init__, **kwargs):
        older(self, *args, **kwargs)
        self.comfy_attention = ComfyAttention()

    monkeypatch.setattr(attention, "AttentionTensorContainer", Box, raising=False)
    _put(monkeypatch, attention, krea2, optimized_attention_masked=choose)
    _put(monkeypatch, krea2, krea2.Attention, forward=forward, __init__=initialise)


def flux_norms(monkeypatch):
    """Flux's single block no longer calls its layer norm: it gives the norm's eps to comfy-kitchen."""

    def modulated_norm(x, norm, modulation):
        return comfy_kitchen.adaln(x, modulation.scale, modulation.shift, norm.eps)

    def forward(self, x, vec, pe, transformer_options=None):
        modulation, width = self.modulation(vec)[0], 3 * self.hidden_size
        wide = self.linear1(flux.modulated_norm(x, self.pre_norm, modulation))
        q, k, v = (part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in wide[..., :width].chunk(3, -1))
        mixed = flux.attention(*self.norm(q, k, v), v, pe, transformer_options=transformer_options or {})
        return x.addcmul_(self.linear2(torch.cat([mixed, self.mlp_act(wide[..., width:])], -1)), modulation.gate)

    _put(monkeypatch, flux, flux, modulated_norm=modulated_norm)
    _put(monkeypatch, flux, flux.SingleStreamBlock, forward=forward)


def flux2_vae(monkeypatch, decoder, served):
    """Where the card is `served`, the decoder hands its blocks full-size buffers, and they overwrite their input."""
    block, upsample, decode = kl.ResnetBlock.forward, kl.Upsample.forward, kl.Decoder.forward

    def buffered_block(self, x, temb=None, conv_carry_in=None, conv_carry_out=None, hidden=None):
        result = block(self, x, temb, conv_carry_in, conv_carry_out)
        if hidden is not None:
            hidden.copy_(result)
        return x.copy_(result) if served and result.shape == x.shape else result

    def buffered_upsample(self, x, conv_carry_in=None, conv_carry_out=None, out=None):
        result = upsample(self, x, conv_carry_in, conv_carry_out)
        return result if out is None else out.copy_(result)

    def buffered_decode(self, z, **kwargs):
        if not kl.fused_norm_served(z.device, z.dtype):
            return decode(self, z, **kwargs)
        h = self.mid.block_2(self.mid.attn_1(self.mid.block_1(self.conv_in(z), None)), None)
        for level in reversed(self.up):
            for layer in level.block:
                h = layer(h, None, hidden=h.new_empty(len(h), layer.out_channels, *h.shape[2:]))
            if level is not self.up[0]:
                h = level.upsample(h, out=h.new_empty(*h.shape[:2], 2 * h.shape[2], 2 * h.shape[3]))
        return self.conv_out(functional.silu(self.norm_out(h)))

    _put(monkeypatch, kl, kl, fused_norm_served=lambda device, dtype: served)
    _put(monkeypatch, kl, kl.ResnetBlock, forward=buffered_block)
    _put(monkeypatch, kl, kl.Upsample, forward=buffered_upsample)
    _put(monkeypatch, kl, kl.Decoder, forward=buffered_decode)
    for layer in decoder.modules():
        if isinstance(layer, kl.Decoder | kl.ResnetBlock | kl.Upsample):
            layer.fused_norm = True


def wan_vae(monkeypatch, strip_elements):
    """Blocks add to their input, a causal layer takes no list, and a large downsampling indexes its layers."""
    causal, resample = wan.CausalConv3d.forward, wan.Resample.forward

    def listless(self, x, cache_x=None):
        return causal(self, x, cache_x)

    def accumulating(self, x, feat_cache=None, feat_idx=None, final=False):
        h = x
        for layer in self.residual:
            if feat_cache is not None and isinstance(layer, comfy.ops.disable_weight_init.Conv3d):
                earlier, feat_cache[feat_idx[0]] = feat_cache[feat_idx[0]], h[:, :, -2:].clone()
                h = layer(h, earlier)
                feat_idx[0] += 1
            else:
                h = layer(h)
        return x.add_(h) if self.in_dim == self.out_dim else h.add_(self.shortcut(x))

    def in_strips(self, x, feat_cache=None, feat_idx=None, final=False):
        if feat_cache is None and self.mode.startswith("down") and x.numel() > wan.STRIP_ELEMS:
            rows = functional.pad(x[:, :, 0], (0, 1, 0, 1))
            middle = x.shape[3] // 4 * 2
            strips = rows[:, :, : middle + 1], rows[:, :, middle:]
            return torch.cat([self.resample[1](strip) for strip in strips], 2)[:, :, None]
        out = resample(self, x, feat_cache, feat_idx, final)
        return None if out is None else out.clone()  # it may be in the cache, and the next block overwrites it

    monkeypatch.setattr(wan, "STRIP_ELEMS", strip_elements, raising=False)
    _put(monkeypatch, wan, wan.CausalConv3d, forward=listless)
    _put(monkeypatch, wan, wan.ResidualBlock, forward=accumulating)
    _put(monkeypatch, wan, wan.Resample, forward=in_strips)


def qwen_image21(monkeypatch):
    """Qwen-Image 2.1's block, with its names and its calls. Gives its class."""

    def attend(self, x, pe, attn_fn):
        q, k, v = (layer(x).unflatten(-1, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v))
        q, k = comfy_kitchen.rms_rope(q, k, pe, self.norm_q.weight, self.norm_k.weight, self.norm_q.eps)
        boxes = map(attention.AttentionTensorContainer, (q, k, v))
        return self.to_out[0](attn_fn(*boxes, self.heads, preferred_attention=self.comfy_attention))

    def feed(self, x):
        if self.fused:
            return comfy.ops.linear_input_act(self.out, self.gate_up(x), "swiglu")
        return self.out(functional.silu(self.gate_layer(x)) * self.proj(x))

    def forward(self, x, mod, pe, attn_fn, prefix_len, transformer_options=None):
        runs = slice(prefix_len), slice(prefix_len, None)
        branches = (self.img_norm1, lambda h: self.attn(h, pe, attn_fn)), (self.img_norm2, self.img_mlp)
        for (norm, branch), scales, gates in zip(branches, mod[0:4:2], mod[1:4:2], strict=True):
            normed = functional.layer_norm(x, x.shape[-1:], eps=norm.eps)
            y = branch(torch.cat([normed[:, run] * (1 + scale) for run, scale in zip(runs, scales, strict=True)], 1))
            for run, gate in zip(runs, gates, strict=True):
                x[:, run].addcmul_(y[:, run], gate)
        return x.clamp_(-65504, 65504) if x.dtype == torch.float16 else x

    def module(name, function=None):
        return type(name, (torch.nn.Module,), {"forward": written_in(flux, function)} if function else {})

    def initialise(self, width, heads, channels, operations, fused_mlp=True):
        def linear(inputs=width, outputs=width):
            return operations.Linear(inputs, outputs, bias=False)

        torch.nn.Module.__init__(self)
        self.img_norm1, self.img_norm2 = (operations.LayerNorm(width, 1e-6, False) for _ in range(2))
        attn, mlp = self.attn, self.img_mlp = module("Attention", attend)(), module("FeedForward", feed)()
        attn.heads, attn.comfy_attention, attn.to_out = (
            heads,
            module("ComfyAttention")(),
            torch.nn.ModuleList([linear()]),
        )
        attn.to_q, attn.to_k, attn.to_v = (linear() for _ in "qkv")
        attn.norm_q, attn.norm_k = (operations.RMSNorm(channels, 1e-6) for _ in "qk")
        mlp.fused, mlp.out = fused_mlp, linear(3 * width)
        for name in ("gate_up",) if fused_mlp else ("gate_layer", "proj"):
            setattr(mlp, name, linear(width, 3 * width * (1 + fused_mlp)))

    file = ModuleType("comfy.ldm.qwen_image21.model")
    kind = file.QwenImage21TransformerBlock = module("QwenImage21TransformerBlock", forward)
    kind.__init__ = initialise
    monkeypatch.setitem(sys.modules, file.__name__, file)
    return kind
