"""Qwen-Image 2.1's block, from after ComfyUI 0.33. Text and references come first, and have a timestep of 0."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fusion.guard import Fusion
from ..fusion.linear import add_gated, may_overwrite, packed_swiglu, project_all, swiglu
from ..fusion.proof import Probe
from ..fusion.steps import Input, attention, eps_of, gain_of, is_dry_run, layer_normed, rope_
from . import Model, where_present


def _attention(attn: Any, rows: Input, pe: Tensor, attn_fn: Callable[..., Tensor]) -> Input:
    layers = attn.to_q, attn.to_k
    qkv = project_all((*layers, attn.to_v), rows)
    qkv[:2] = (x if may_overwrite(layer) else x.clone() for layer, x in zip(layers, qkv[:2], strict=True))
    q_scale, k_scale = (gain_of(norm, rows.like) for norm in (attn.norm_q, attn.norm_k))
    eps = eps_of(rows.like, attn.norm_q, attn.norm_k)
    rope_(pe, qkv[0].shape[-1] // attn.heads, *qkv[:2], q_scale=q_scale, k_scale=k_scale, eps=eps)
    if is_dry_run():  # `attn_fn` may fill a cache
        return Input(qkv[0])
    qkv = [x.unflatten(-1, (attn.heads, -1)) for x in qkv]
    return Input(attention(attn_fn, attn, qkv, attn.heads))


def _block(
    block: Any,
    x: Tensor,
    mod: Any,
    pe: Tensor,
    attn_fn: Callable[..., Tensor],
    prefix_len: int,
    transformer_options: dict[str, Any] | None = None,
    in_place: bool = False,
) -> Tensor:
    (*pairs, shift), mlp = mod, block.img_mlp
    scale1, gate1, scale2, gate2 = (
        torch.cat(torch.broadcast_tensors(prefix, target), 1) if prefix_len else target for prefix, target in pairs
    )
    rows = layer_normed(block.img_norm1, x, call_foreign=False, scale=scale1, shift=shift, split=prefix_len)
    h = add_gated(block.attn.to_out[0], _attention(block.attn, rows, pe, attn_fn), x, gate1, prefix_len)
    rows = layer_normed(block.img_norm2, h, call_foreign=False, scale=scale2, shift=shift, split=prefix_len)
    hidden = packed_swiglu(mlp.gate_up, rows) if mlp.fused else swiglu(mlp.gate_layer, mlp.proj, rows)
    h = add_gated(mlp.out, hidden, h, gate2, prefix_len, out=x if in_place else h)
    return h.clamp_(-65504, 65504) if h.dtype == torch.float16 else h


def _probe(probe: Probe, x: Tensor, pe: Tensor, **_: Any) -> None:
    def attend(q: Any, k: Any, v: Any, heads: int, **kwargs: Any) -> Tensor:
        probe.log["attn_fn"].append([isinstance(q, Tensor), *kwargs])
        q, k, v = ((each if isinstance(each, Tensor) else each.take()).flatten(2) for each in (q, k, v))
        return probe.attention(q, k, v, heads)

    width = x.shape[-1]
    for prefix_len in (0, 2):
        pairs = ((probe.normal(1, 1, width) / 2, probe.normal(2, 1, width) / 2) for _ in range(4))
        probe.call(
            x=probe.stream(2, 5, width), mod=(*pairs, x.new_zeros(1, 1, width)),
            pe=probe.rotations(pe, 5).transpose(1, 2), attn_fn=attend, prefix_len=prefix_len,
        )  # fmt: skip


_TARGET = "comfy.ldm.qwen_image21.model:QwenImage21TransformerBlock"
BLOCK = Fusion(
    "qwen_image21_block", _TARGET, _block, _probe, ("fused_rows", "fused_rope_", "attention"),
    calls=(torch.nn.LayerNorm,),
)  # fmt: skip
MODEL = Model("Qwen-Image 2.1", (_TARGET,), where_present(BLOCK))
