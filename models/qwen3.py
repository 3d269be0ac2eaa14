"""Qwen3's decoder block for one new token.

With the weights read directly, a token's time goes to launching small kernels. This puts the norms of q and k, their
rope and both writes to the cache in one launch, in place of twelve.
"""

from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from ..fusion.guard import Fusion, require_none
from ..fusion.proof import Probe
from ..fusion.steps import run_step, shared_eps
from ..kernels.plan import Declined
from ..patches.context import no_fallback
from ..patches.linear import repeated_product
from ..patches.runs import KEY
from ..patches.undo import Patches
from . import Model

Cache = tuple[Tensor, Tensor, int]  # keys and values as [batch, heads, capacity, channels], and how many are filled

_latest: list[tuple[Any, Tensor]] = []  # every block of a token gets the same angles


def _rotations(angles: Any) -> Tensor:
    """ComfyUI's (cos, sin, -sin) as 2x2 matrices."""
    for known, matrices in _latest:
        if known is angles:
            return matrices
    cos, sin, minus_sin = angles
    first, second = cos.chunk(2, -1)
    matrices = torch.stack([first, minus_sin, sin, second], -1).unflatten(-1, (2, 2))
    _latest[:] = [(angles, matrices)]
    return matrices


def _gain(norm: Any, x: Tensor) -> Tensor:
    if norm.add:
        raise Declined("a norm whose gain is centred on zero")
    return comfy.model_management.cast_to(norm.weight, x.dtype, x.device)


def _normed(norm: Any, x: Tensor) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], _gain(norm, x), norm.eps)


class _Products(dict[Any, Callable[[Tensor], Tensor]]):
    """A block's linears. It hangs on the block's cache of keys, and so lasts for one generation."""

    def __call__(self, linear: Any, x: Tensor) -> Tensor:
        if linear not in self:
            self[linear] = repeated_product(linear, x)
        return self[linear](x)


def _block(
    block: Any,
    *,
    x: Tensor,
    freqs_cis: Any,
    optimized_attention: Callable[..., Tensor],
    past_key_value: Cache,
    attention_mask: Tensor | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Cache]:
    require_none(attention_mask=attention_mask)
    attn, mlp = block.self_attn, block.mlp
    keys, values, filled = past_key_value
    project = vars(keys).get(KEY) or vars(keys).setdefault(KEY, _Products())
    comfy.ops.run_every_op()
    rows, by_head = _normed(block.input_layernorm, x), (len(x), -1, 1, attn.head_dim)
    q, k, v = (project(linear, rows).view(by_head) for linear in (attn.q_proj, attn.k_proj, attn.v_proj))
    q_norm, k_norm = attn.q_norm, attn.k_norm
    run_step(
        "fused_rope", q=q, k=k, v=v, freqs_cis=_rotations(freqs_cis), q_scale=_gain(q_norm, x),
        k_scale=_gain(k_norm, x), eps=shared_eps(q_norm, k_norm), split_half=True,
        q_out=q, k_out=keys.narrow(2, filled, 1), v_out=values.narrow(2, filled, 1),
    )  # fmt: skip
    k, v = keys.narrow(2, 0, filled + 1), values.narrow(2, 0, filled + 1)
    sharing = {} if attn.num_kv_heads == attn.num_heads else {"enable_gqa": True}
    with no_fallback():
        mixed = optimized_attention(q, k, v, attn.num_heads, mask=None, skip_reshape=True, **sharing)
    stream = project(attn.o_proj, mixed).add_(x)
    rows = _normed(block.post_attention_layernorm, stream)
    hidden = mlp.activation(project(mlp.gate_proj, rows)).mul_(project(mlp.up_proj, rows))
    return torch.add(stream, project(mlp.down_proj, hidden), out=x if in_place else stream), (keys, values, filled + 1)


def _is_new_token(block: Any, *args: Any, **kwargs: Any) -> bool:
    match kwargs:
        case {"x": Tensor(shape=(_, 1, _)), "past_key_value": (Tensor() as keys, Tensor(), int(filled))} if not args:
            return filled < keys.shape[2] and getattr(block.self_attn, "q_norm", None) is not None
    return False


def _probe(probe: Probe, x: Tensor, freqs_cis: Any, past_key_value: Cache, **_: Any) -> None:
    _batch, heads, _capacity, channels = past_key_value[0].shape
    angles = probe.normal(1, 1, 1, channels // 2, dtype=freqs_cis[0].dtype)
    probe.call(
        x=probe.stream(2, 1, x.shape[-1]), freqs_cis=(angles.cos().tile(2), angles.sin(), -angles.sin()),
        past_key_value=(*(probe.normal(2, heads, 5, channels) for _ in "kv"), 3), optimized_attention=probe.attention,
    )  # fmt: skip


def _install(patches: Patches, guards: Any) -> None:
    patches.callback(_latest.clear)


BLOCK = Fusion(
    "qwen3_token", "comfy.text_encoders.llama:TransformerBlock", _block, _probe, ("fused_rope",),
    applies=_is_new_token, dry_run=False,
)  # fmt: skip
MODEL = Model("Qwen3", (), (BLOCK,), _install)
