"""The double and the single block of Flux.1 and Flux.2."""

from functools import cache
from typing import Any

import torch
from comfy.ldm.flux import layers, math
from torch import Tensor, nn

from ..fusion.guard import Recipe, require_plain_call
from ..fusion.linear import add_gated, project
from ..fusion.steps import Heads, Input, shared_eps
from ..kernels.plan import Declined
from ..patches.attention import attend
from ..patches.borrow import Parameters


def _normed(norm: Any, x: Tensor, modulation: Any) -> Input:
    if not isinstance(norm, nn.LayerNorm) or norm.weight is not None:
        raise Declined("a norm that is not a bare layer norm")
    return Input(x, norm="layer", eps=norm.eps, scale=modulation.scale, shift=modulation.shift)


def _modulations(modulation: Any, vec: Tensor) -> list[Any]:
    """As the module would, but without the 0.1 ms that a quantized layer spends in dispatch."""
    rows = Input(nn.functional.silu(vec[:, None] if vec.ndim == 2 else vec))
    vectors = project(modulation.lin, rows).chunk(modulation.multiplier, -1)
    return [layers.ModulationOut(*vectors[at : at + 3]) for at in range(0, len(vectors), 3)]


def _activated(activation: Any, x: Tensor, lead: Tensor | None = None) -> Input:
    if type(activation) is nn.GELU and activation.approximate == "tanh":
        return Input(x, activation="gelu_tanh", lead=lead)
    if type(activation) is layers.SiLUActivation:
        gate, other = x.chunk(2, -1)
        return Input(gate, activation="swiglu", other=other, lead=lead)
    raise Declined("an activation that is neither Flux.1's nor Flux.2's")


@cache
def _default_eps(dtype: torch.dtype, device: torch.device) -> float:
    """`rms_norm` without an eps takes that of fp32 or of its input, depending on the release of torch."""
    small = torch.full((8,), 2**-10, dtype=dtype, device=device)
    return torch.finfo(torch.float32 if nn.functional.rms_norm(small, (8,))[0] > 0.5 else dtype).eps


def _gain(norm: Any, x: Tensor) -> Tensor:
    with Parameters(norm, x) as (gain, _):
        return gain if gain is norm.weight else gain.clone()  # the next loan may reuse its memory


def _heads(block: Any, x: Tensor, tokens: int, pe: Tensor) -> Heads:
    return Heads(x, tokens, block.num_heads, block.num_heads, block.hidden_size // block.num_heads, pe)


def _append(heads: Heads, norm: Any, qkv: Tensor) -> None:
    norms = norm.query_norm, norm.key_norm
    eps = shared_eps(*norms) or _default_eps(qkv.dtype, qkv.device)
    heads.append(qkv.chunk(3, -1), [_gain(norm, qkv) for norm in norms], eps)


def _finite(x: Tensor) -> Tensor:
    """Flux's streams overflow fp16."""
    return x.nan_to_num_() if x.dtype == torch.float16 else x


def _finish_stream(x: Tensor, mixed: Tensor, attn: Any, norm: Any, mlp: Any, modulations: Any) -> Tensor:
    first, second = modulations
    up, activation, down = mlp
    x = add_gated(attn.proj, Input(mixed), x, first.gate)
    return add_gated(down, _activated(activation, project(up, _normed(norm, x, second))), x, second.gate)


def _double_block(
    block: Any,
    img: Tensor,
    txt: Tensor,
    vec: Any,
    pe: Tensor,
    attn_mask: Tensor | None = None,
    *unknown: Any,
    transformer_options: dict[str, Any] | None = None,
    **unsupported: Any,
) -> tuple[Tensor, Tensor]:
    options = transformer_options or {}
    require_plain_call(options, *unknown, attn_mask=attn_mask, **unsupported)
    if type(block.img_mlp) is not nn.Sequential:
        raise Declined("an MLP that is neither Flux.1's nor Flux.2's")
    img_mods, txt_mods = (_modulations(m, vec) for m in (block.img_mod, block.txt_mod)) if block.modulation else vec
    words = txt.shape[1]
    heads = _heads(block, img, words + img.shape[1], pe)
    _append(heads, block.txt_attn.norm, project(block.txt_attn.qkv, _normed(block.txt_norm1, txt, txt_mods[0])))
    _append(heads, block.img_attn.norm, project(block.img_attn.qkv, _normed(block.img_norm1, img, img_mods[0])))
    mixed = attend(math.optimized_attention, heads.q, heads.k, heads.v, options)
    del heads
    img = _finish_stream(img, mixed[:, words:], block.img_attn, block.img_norm2, block.img_mlp, img_mods)
    txt = _finish_stream(txt, mixed[:, :words], block.txt_attn, block.txt_norm2, block.txt_mlp, txt_mods)
    return img, _finite(txt)


def _single_block(
    block: Any,
    x: Tensor,
    vec: Any,
    pe: Tensor,
    attn_mask: Tensor | None = None,
    *unknown: Any,
    transformer_options: dict[str, Any] | None = None,
    **unsupported: Any,
) -> Tensor:
    options = transformer_options or {}
    require_plain_call(options, *unknown, attn_mask=attn_mask, **unsupported)
    modulation = _modulations(block.modulation, vec)[0] if block.modulation else vec
    projected = project(block.linear1, _normed(block.pre_norm, x, modulation))
    heads = _heads(block, x, x.shape[1], pe)
    _append(heads, block.norm, projected[..., : 3 * block.hidden_size])
    mixed = attend(math.optimized_attention, heads.q, heads.k, heads.v, options)
    rows = _activated(block.mlp_act, projected[..., 3 * block.hidden_size :], lead=mixed)
    del heads, projected, mixed
    return _finite(add_gated(block.linear2, rows, x, modulation.gate))


_FUNCTIONS = ((layers, "attention"), (layers, "apply_mod"), (math, "apply_rope"))
DOUBLE_BLOCK = Recipe("flux_double_block", layers.DoubleStreamBlock, _double_block, ("img", "txt"), _FUNCTIONS)
SINGLE_BLOCK = Recipe("flux_single_block", layers.SingleStreamBlock, _single_block, ("x",), _FUNCTIONS)
