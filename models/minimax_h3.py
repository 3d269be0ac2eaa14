"""MiniMax H3's block. Text, audio and video are runs of one sequence with no batch, each with its own modulation."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..fusion.guard import Fusion, require_none
from ..fusion.linear import add_gated, packed_swiglu, project, project_all
from ..fusion.proof import Probe
from ..fusion.steps import Input, attention, by_runs, eps_of, raw, rms, rope_
from ..patches.attention import by_head
from . import Model, where_present

_HOST = "comfy.ldm.minimax.model"


def _attention(attn: Any, rows: Input, freqs: Tensor, options: dict[str, Any]) -> Input:
    """q, k and v stay in their projection, which is the block's largest tensor but for the MLP's."""
    qkv = list(project_all([attn.qkv_proj], rows)[0][None].chunk(3, -1))
    q_scale, k_scale = (raw(norm.weight, rows.like) for norm in (attn.q_norm, attn.k_norm))
    eps = eps_of(rows.like, attn.q_norm, attn.k_norm)
    rope_(freqs, attn.head_dim, *qkv[:2], q_scale=q_scale, k_scale=k_scale, eps=eps, split_half=True)
    qkv = [by_head(x, attn.head_dim) for x in qkv]
    mixed = attention(
        import_module(_HOST).optimized_attention, attn, qkv, attn.heads,
        boxed=True, mask=None, skip_reshape=True, transformer_options=options,
    )  # fmt: skip
    return Input(mixed[0])


def _block(
    block: Any,
    x: Tensor,
    t_emb: Tensor,
    mod_segments: list[Any],
    rope_freqs: Tensor,
    *,
    transformer_options: dict[str, Any] | None = None,
    attention: Any = None,
    in_place: bool = False,
) -> Tensor:
    require_none(attention=attention)
    adaln, by = block.adaln_proj, by_runs(mod_segments, x)
    vectors = project(adaln.linear, Input(torch.nn.functional.silu(t_emb) if adaln.apply_silu else t_emb))
    shift1, scale1, gate1, shift2, scale2, gate2 = vectors.to(x.dtype).view(-1, 6, x.shape[-1]).unbind(1)
    rows = Input(x, **rms(block.norm1, x), scale=scale1, shift=shift1, **by)
    h = add_gated(
        block.attn.out_proj, _attention(block.attn, rows, rope_freqs, transformer_options or {}), x, gate1, **by
    )
    hidden = packed_swiglu(block.mlp.fc1, Input(h, **rms(block.norm2, h), scale=scale2, shift=shift2, **by))
    return add_gated(block.mlp.fc2, hidden, h, gate2, out=x if in_place else None, **by)


def _probe(probe: Probe, x: Tensor, t_emb: Tensor, rope_freqs: Tensor, **_: Any) -> None:
    runs = [(0, 2, 1), (2, 3, 5), (3, 6, torch.arange(0, 6, 2, device=x.device))]
    probe.call(
        x=probe.stream(6, x.shape[-1]), t_emb=probe.normal(2, t_emb.shape[-1], dtype=t_emb.dtype), mod_segments=runs,
        rope_freqs=probe.rotations(rope_freqs, 6)[:1].transpose(1, 2),
    )  # fmt: skip


BLOCK = Fusion("minimax_h3_block", f"{_HOST}:DiTBlock", _block, _probe, ("fused_rows", "fused_rope_", "attention"))
MODEL = Model("MiniMax H3", (f"{_HOST}:MiniMaxH3Model",), where_present(BLOCK))
