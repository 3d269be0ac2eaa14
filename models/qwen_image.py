"""The block of Qwen-Image, its Edit and Layered models, and their ControlNets."""

from typing import Any, NamedTuple

import torch
from comfy.ldm.qwen_image import model
from torch import Tensor

from ..fusion.guard import Fusion
from ..fusion.linear import add_gated, gelu, project, project_all
from ..fusion.proof import Probe
from ..fusion.steps import Heads, Input, attention, eps_of, gain_of, layer_normed
from . import Model


class _Modulation(NamedTuple):
    shift: Tensor
    scale: Tensor
    gate: Tensor
    split: int

    def of(self, norm: Any, x: Tensor) -> Input:
        return layer_normed(norm, x, scale=self.scale, shift=self.shift, split=self.split)


def _modulations(layers: Any, temb: Tensor, batch: int, split: int = 0) -> list[_Modulation]:
    """With a `split`, the second half of `temb` is for the reference images, whose tokens come last."""
    vectors = project(layers[1], Input(torch.nn.functional.silu(temb)))
    vectors = vectors.view(2, batch, -1).transpose(0, 1) if split else vectors[:, None]
    shift1, scale1, gate1, shift2, scale2, gate2 = vectors.chunk(6, -1)
    return [_Modulation(shift1, scale1, gate1, split), _Modulation(shift2, scale2, gate2, split)]


def _fill(heads: Heads, qkv: list[Tensor], norms: tuple[Any, Any], start: int) -> None:
    heads.fill(qkv, [gain_of(norm, qkv[0]) for norm in norms], eps_of(qkv[0], *norms), start=start)
    qkv.clear()


def _mlp(mlp: Any, norm: Any, x: Tensor, modulation: _Modulation) -> Tensor:
    up, _, down = mlp.net
    return add_gated(down, gelu(up.proj, modulation.of(norm, x)), x, modulation.gate, modulation.split, out=x)


def _block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Tensor,
    timestep_zero_index: int | None = None,
    *,
    transformer_options: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    img, txt, attn, split = hidden_states, encoder_hidden_states, block.attn, timestep_zero_index or 0
    batch, words = txt.shape[:2]
    tokens, mask = words + img.shape[1], None
    img1, img2 = _modulations(block.img_mod, temb, batch, split)
    txt1, txt2 = _modulations(block.txt_mod, temb.chunk(2)[0] if split else temb, batch)
    if encoder_hidden_states_mask is not None:
        mask = img.new_zeros(batch, 1, tokens)
        mask[:, 0, :words] = encoder_hidden_states_mask

    qkv = project_all((attn.to_q, attn.to_k, attn.to_v), img1.of(block.img_norm1, img))
    heads = Heads(img, tokens, attn.heads, attn.heads, attn.dim_head, image_rotary_emb)
    _fill(heads, qkv, (attn.norm_q, attn.norm_k), words)
    qkv = project_all((attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), txt1.of(block.txt_norm1, txt))
    _fill(heads, qkv, (attn.norm_added_q, attn.norm_added_k), 0)
    mixed = attention(
        model.optimized_attention_masked, attn, heads.qkv, attn.heads, mask,
        transformer_options=transformer_options or {}, skip_reshape=True,
    )  # fmt: skip
    img = add_gated(attn.to_out[0], Input(mixed[:, words:]), img, img1.gate, split)
    txt = add_gated(attn.to_add_out, Input(mixed[:, :words]), txt, txt1.gate)
    del mixed
    return _mlp(block.txt_mlp, block.txt_norm2, txt, txt2), _mlp(block.img_mlp, block.img_norm2, img, img2)


def _probe(probe: Probe, hidden_states: Tensor, temb: Tensor, image_rotary_emb: Tensor, **real: Any) -> None:
    img, txt = (probe.stream(2, tokens, hidden_states.shape[-1]) for tokens in (3, 2))
    edited, mask = real["timestep_zero_index"] is not None, real["encoder_hidden_states_mask"]
    probe.call(
        hidden_states=img, encoder_hidden_states=txt, encoder_hidden_states_mask=probe.mask(mask, 2, 2),
        temb=probe.normal(4 if edited else 2, temb.shape[-1]), image_rotary_emb=probe.rotations(image_rotary_emb, 5),
        timestep_zero_index=2 if edited else None,
    )  # fmt: skip


_HOST = "comfy.ldm.qwen_image.model"
BLOCK = Fusion(
    "qwen_image_block", f"{_HOST}:QwenImageTransformerBlock", _block, _probe, ("fused_rows", "fused_rope", "attention"),
    streams=("hidden_states",), calls=(torch.nn.LayerNorm,),
)  # fmt: skip
MODEL = Model("Qwen-Image", (f"{_HOST}:QwenImageTransformer2DModel",), (BLOCK,))
