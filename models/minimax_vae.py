"""The decoder of MiniMax H3's video VAE, which is a transformer over tiles of the latent."""

from importlib import import_module
from typing import Any

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..fusion.guard import Fusion, NotWanted, require_none
from ..fusion.linear import add_gated, may_overwrite, packed_swiglu, project_all
from ..fusion.proof import Probe
from ..fusion.steps import Input, attention, eps_of, raw, rms, run_step
from . import Model, where_present

_HOST = "comfy.ldm.minimax.vae"


def _attention(attn: Any, rows: Input, freqs: Tensor) -> Input:
    """Each head's q, k and v lie side by side in the projection."""
    require_none(gains=attn.norm_q.weight)
    (packed,) = project_all([attn.to_qkv], rows)
    packed = packed if may_overwrite(attn.to_qkv) else packed.clone()
    qkv = list(packed.unflatten(-1, (attn.heads, -1)).chunk(3, -1))
    ones, eps = packed.new_ones(attn.dim_head), eps_of(packed, attn.norm_q, attn.norm_k)
    run_step("fused_rope_", q=qkv[0], k=qkv[1], freqs_cis=freqs, q_scale=ones, k_scale=ones, eps=eps, split_half=True)
    qkv = [x.transpose(1, 2) for x in qkv]
    mixed = attention(import_module(_HOST).optimized_attention, attn, qkv, attn.heads, skip_reshape=True)
    return Input(mixed.nan_to_num_())


def _block(block: Any, x: Tensor, rotary_pos_emb: Tensor, *, in_place: bool = False) -> Tensor:
    mixed = _attention(block.attn, Input(x, **rms(block.norm1, x)), rotary_pos_emb)
    h = add_gated(block.attn.to_out, mixed, x, raw(block.scale1, x))
    hidden = packed_swiglu(block.ff.w1, Input(h, **rms(block.norm2, h)))
    return add_gated(block.ff.w2, hidden, h, raw(block.scale2, x), out=x if in_place else h)


def _require_exact_attention(block: Any, x: Tensor) -> None:
    has_int8 = getattr(import_module(_HOST), "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE", False)
    if has_int8 and isinstance(block.attn.to_qkv.weight, QuantizedTensor):
        raise NotWanted("ComfyUI gives a quantized decoder comfy-kitchen's int8 attention")


def _probe(probe: Probe, x: Tensor, rotary_pos_emb: Tensor) -> None:
    probe.call(x=probe.stream(2, 5, x.shape[-1]), rotary_pos_emb=probe.rotations(rotary_pos_emb, 5).transpose(1, 2))


BLOCK = Fusion(
    "MiniMax H3 VAE block", f"{_HOST}:TransformerBlock", _block, _probe, ("fused_rows", "fused_rope_", "attention"),
    requires=_require_exact_attention,
)  # fmt: skip
MODEL = Model("MiniMax H3 VAE", (f"{_HOST}:MiniMaxH3VideoVAE",), where_present(BLOCK))
