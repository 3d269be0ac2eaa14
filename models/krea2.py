"""Krea2's block. Its norms store their gains centred on zero."""

from collections.abc import Callable
from typing import Any

import comfy.model_base
import comfy.model_management
import torch
from comfy.ldm.krea2 import model
from torch import Tensor

from ..dispatch.scope import current_scope
from ..fusion.guard import Fusion, require_none
from ..fusion.linear import add_gated, project, swiglu
from ..fusion.proof import Probe
from ..fusion.steps import Heads, Input, shared_eps
from ..kernels.gpu import gpu_of
from ..kernels.problems import FLOATS
from ..patches.attention import attend
from ..patches.undo import Patches
from . import Model


def _gain(norm: Any, x: Tensor) -> Tensor:
    return comfy.model_management.cast_to(norm.scale, None if norm.scale.dtype in FLOATS else torch.float32, x.device)


def _normed(norm: Any, x: Tensor, scale: Tensor, shift: Tensor, split: int) -> Input:
    return Input(x, norm="rms", eps=norm.eps, gain=_gain(norm, x), gain_base=1.0, scale=scale, shift=shift, split=split)


def _attention(attn: Any, x: Tensor, rows: Input, freqs: Tensor, options: dict[str, Any]) -> Input:
    norms = (attn.qknorm.qnorm, attn.qknorm.knorm)
    heads = Heads(x, x.shape[1], attn.heads, attn.kvheads, attn.headdim, freqs)
    gains, eps = [_gain(norm, x) for norm in norms], shared_eps(*norms)
    heads.fill([project(linear, rows) for linear in (attn.wq, attn.wk, attn.wv)], gains, eps, gain_base=1.0)
    mixed = attend(model.optimized_attention_masked, heads.q, heads.k, heads.v, options, attn)
    del heads
    return Input(project(attn.gate, rows), activation="sigmoid", other=mixed)


def _block(
    block: Any,
    x: Tensor,
    vec: Tensor,
    freqs: Tensor,
    mask: Tensor | None = None,
    *,
    timestep_zero_index: int | None = None,
    transformer_options: dict[str, Any] | None = None,
) -> Tensor:
    options = transformer_options or {}
    require_none(mask=mask)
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


def _probe(probe: Probe, x: Tensor, vec: Tensor, freqs: Tensor, timestep_zero_index: int | None, **_: Any) -> None:
    styled = timestep_zero_index is not None
    probe.call(
        x=probe.stream(2, 5, x.shape[-1]), vec=probe.normal(4 if styled else 2, *vec.shape[1:]) / 2,
        freqs=probe.rotations(freqs, 5), **{"timestep_zero_index": 3} if styled else {},
    )  # fmt: skip


def _conditions(original: Callable[..., Any], base: Any, **kwargs: Any) -> Any:
    """Krea2's prompt takes 120 KB a token, which stock copies on the CPU and then uploads, in every step."""
    prompt, device, setting = kwargs.get("cross_attn"), kwargs.get("device"), current_scope().setting
    fusing = setting.enabled and setting.kernel_for("fusion") != "eager"
    if fusing and type(prompt) is torch.Tensor and isinstance(device, torch.device) and gpu_of(device):
        kwargs["cross_attn"] = prompt.to(device).to(base.get_dtype_inference())
    return original(base, **kwargs)


def _install(patches: Patches, guards: Any) -> None:
    patches.wrap(comfy.model_base.Krea2, "extra_conds", _conditions)


_OPS = ("fused_rows", "fused_rope", "attention")
BLOCK = Fusion("krea2_block", "comfy.ldm.krea2.model:SingleStreamBlock", _block, _probe, _OPS)
MODEL = Model("Krea2", ("comfy.ldm.krea2.model:SingleStreamDiT",), (BLOCK,), _install)
