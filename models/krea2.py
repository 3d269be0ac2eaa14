"""Krea2's block. Its norms store their gains centred on zero."""

from typing import Any

import comfy.model_management
import torch
from comfy.ldm.krea2 import model
from torch import Tensor

from ..fusion.guard import Recipe, require_plain_call
from ..fusion.linear import add_gated, project, swiglu
from ..fusion.steps import Heads, Input, shared_eps
from ..kernels.problems import FLOATS
from ..patches.attention import attend


def _gain(norm: Any, x: Tensor) -> Tensor:
    return comfy.model_management.cast_to(norm.scale, None if norm.scale.dtype in FLOATS else torch.float32, x.device)


def _normed(norm: Any, x: Tensor, scale: Tensor, shift: Tensor, split: int) -> Input:
    return Input(x, norm="rms", eps=norm.eps, gain=_gain(norm, x), gain_base=1.0, scale=scale, shift=shift, split=split)


def _attention(attn: Any, x: Tensor, rows: Input, freqs: Tensor, options: dict[str, Any]) -> Input:
    norms = (attn.qknorm.qnorm, attn.qknorm.knorm)
    heads = Heads(x, x.shape[1], attn.heads, attn.kvheads, attn.headdim, freqs)
    gains, eps = [_gain(norm, x) for norm in norms], shared_eps(*norms)
    heads.append([project(linear, rows) for linear in (attn.wq, attn.wk, attn.wv)], gains, eps, gain_base=1.0)
    mixed = attend(model.optimized_attention_masked, heads.q, heads.k, heads.v, options)
    del heads
    return Input(project(attn.gate, rows), activation="sigmoid", other=mixed)


def _block(
    block: Any,
    x: Tensor,
    vec: Tensor,
    freqs: Tensor,
    mask: Tensor | None = None,
    *unknown: Any,
    timestep_zero_index: int | None = None,
    transformer_options: dict[str, Any] | None = None,
    **unsupported: Any,
) -> Tensor:
    options = transformer_options or {}
    require_plain_call(options, *unknown, mask=mask, **unsupported)
    modulations, split = block.mod(vec), timestep_zero_index or 0
    if timestep_zero_index is not None:
        # The second half of the batch modulates the style reference, whose tokens come last.
        modulations = [vectors.view(2, len(x), -1).transpose(0, 1) for vectors in modulations]
    scale1, shift1, gate1, scale2, shift2, gate2 = modulations

    mixed = _attention(block.attn, x, _normed(block.prenorm, x, scale1, shift1, split), freqs, options)
    x = add_gated(block.attn.wo, mixed, x, gate1, split)
    del mixed
    hidden = swiglu(block.mlp.gate, block.mlp.up, _normed(block.postnorm, x, scale2, shift2, split))
    return add_gated(block.mlp.down, Input(hidden), x, gate2, split)


BLOCK = Recipe("krea2_block", model.SingleStreamBlock, _block, ("x",), ((model, "apply_rope"),))
