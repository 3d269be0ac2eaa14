"""The block of Z-Image and Lumina 2. It norms each branch's result, so the residual cannot be a GEMM's epilogue."""

from typing import Any

import torch
from comfy.ldm.lumina import model
from torch import Tensor

from ..fusion.guard import Fusion
from ..fusion.linear import project, project_all, project_normed, swiglu
from ..fusion.proof import Probe
from ..fusion.steps import Heads, Input, Steps, attention, eps_of, gain_of, rms
from . import Model


def _modulations(block: Any, x: Tensor, adaln_input: Tensor | None, zeroed: Any) -> list[Steps]:
    """Before and after attention, and before and after the MLP."""
    if not block.modulation:
        return [{}] * 4
    *activation, linear = block.adaLN_modulation
    assert adaln_input is not None
    vectors = project(linear, Input(torch.nn.functional.silu(adaln_input) if activation else adaln_input))
    by = {}
    if zeroed is None:
        vectors = vectors[:, None]
    else:  # the second half of the batch modulates these runs of tokens
        vectors, by["index"] = vectors.view(2, len(x), -1).transpose(0, 1), x.new_zeros(x.shape[1], dtype=torch.int32)
        for start, stop in zeroed:
            by["index"][start:stop] = 1
    scale1, gate1, scale2, gate2 = vectors.chunk(4, -1)
    gates = [{"scale": gate.tanh(), "base": 0.0, **by} for gate in (gate1, gate2)]
    return [{"scale": scale1, **by}, gates[0], {"scale": scale2, **by}, gates[1]]


def _attention(attn: Any, rows: Input, mask: Any, freqs: Tensor, options: dict[str, Any]) -> Input:
    counts, norms = (attn.n_local_heads, attn.n_local_kv_heads), (attn.q_norm, attn.k_norm)
    (projected,) = project_all([attn.qkv], rows)
    heads = Heads(projected, projected.shape[1], *counts, attn.head_dim, freqs.transpose(1, 2))
    widths = [count * attn.head_dim for count in (*counts, counts[1])]
    heads.fill(projected.split(widths, -1), [gain_of(norm, projected) for norm in norms], eps_of(projected, *norms))
    del projected
    if counts[0] != counts[1]:
        heads.qkv[1:] = [x.repeat_interleave(counts[0] // counts[1], 1) for x in heads.qkv[1:]]
    host = model.optimized_attention_masked
    return Input(attention(host, attn, heads.qkv, counts[0], mask, skip_reshape=True, transformer_options=options))


def _add_normed(linear: Any, rows: Input, norm: Any, x: Tensor, finite: bool, gate: Steps) -> Tensor:
    rows.last_use = True
    return project_normed(linear, rows, norm, finite=finite, **gate, residual=x)


def _block(
    block: Any,
    x: Tensor,
    x_mask: Tensor | None,
    freqs_cis: Tensor,
    adaln_input: Tensor | None = None,
    timestep_zero_index: Any = None,
    *,
    transformer_options: dict[str, Any] | None = None,
) -> Tensor:
    attn, mlp, fp16 = block.attention, block.feed_forward, x.dtype == torch.float16
    scale1, gate1, scale2, gate2 = _modulations(block, x, adaln_input, timestep_zero_index)
    rows = Input(x, **rms(block.attention_norm1, x), **scale1)
    rows = _attention(attn, rows, x_mask, freqs_cis, transformer_options or {})
    x = _add_normed(attn.out, rows, block.attention_norm2, x, fp16, gate1)
    rows = swiglu(mlp.w1, mlp.w3, Input(x, **rms(block.ffn_norm1, x), **scale2), fp16)
    return _add_normed(mlp.w2, rows, block.ffn_norm2, x, fp16 and bool(block.modulation), gate2)


def _probe(probe: Probe, x: Tensor, x_mask: Any, freqs_cis: Tensor, adaln_input: Any, **real: Any) -> None:
    edited = real["timestep_zero_index"] is not None
    probe.call(
        x=probe.stream(2, 5, x.shape[-1]), x_mask=probe.mask(x_mask, 5, 5),
        freqs_cis=probe.rotations(freqs_cis, 5).transpose(1, 2),
        adaln_input=None if adaln_input is None else probe.normal(4 if edited else 2, adaln_input.shape[-1]),
        timestep_zero_index=[(3, 4), (0, 1)] if edited else None,
    )  # fmt: skip


_HOST = "comfy.ldm.lumina.model"
BLOCK = Fusion(
    "z_image_block", f"{_HOST}:JointTransformerBlock", _block, _probe, ("fused_rows", "fused_rope", "attention")
)
MODEL = Model("Z-Image", ("comfy.supported_models:ZImage",), (BLOCK,), relatives=(("Lumina 2", f"{_HOST}:NextDiT"),))
