"""Qwen3's decoder block for one new token.

With the weights read directly, a token's time goes to launching small kernels. This puts the norms of q and k, their
rope and both writes to the cache in one launch, in place of twelve, and both residuals in the GEMMs. Where the
weights allow it, each of the block's own norms shares a launch with the linears that read it, the SwiGLU included.

ComfyUI may capture a call as a graph and replay it for later tokens. So with a fixed cache nothing here waits for the
GPU, keeps memory or remembers a tensor's values, and the position is read on the device.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import comfy.model_management
import comfy.ops
import comfy_kitchen
import torch
from comfy.text_encoders import llama
from torch import Tensor

from ..dispatch.decide import ours_leads
from ..dispatch.table import OPS
from ..fusion.guard import Fusion, require_none
from ..fusion.proof import Probe, proving
from ..fusion.steps import eps_of, run_step
from ..internals.of_comfyui import is_combined
from ..kernels.plan import Declined
from ..kernels.problems import NOMINAL_WIDTH
from ..patches.allocations import unrecorded
from ..patches.context import no_fallback
from ..patches.linear import NormedProducts, repeated_product
from ..patches.runs import KEY
from . import Model

# A cache is (keys, values, tokens filled), with tensors of [batch, heads, capacity, channels], or else a `FixedKV`,
# with tensors of [batch, capacity, heads, channels]. Its subclasses have other layouts, and ComfyUI 0.28 lacks it.
_FIXED = getattr(llama, "FixedKV", None)


def _rotations(angles: Any) -> Tensor:
    """As 2x2 matrices. Up to 0.33 they come as (cos, sin, -sin)."""
    if isinstance(angles, Tensor):
        return angles
    cos, sin, minus_sin = angles
    first, second = cos.chunk(2, -1)
    # Flat, because with more than four axes torch copies each part in a launch of its own.
    return torch.stack([part.flatten() for part in (first, minus_sin, sin, second)], -1).view(*sin.shape, 2, 2)


def _shared_rotations(angles: Any, filled: int) -> Tensor:
    """Made once for all the blocks of a token, and freed with the angles. Not for a call that may be replayed."""
    if isinstance(angles, Tensor):
        return angles
    state = vars(angles[0])
    if KEY not in state or state[KEY][0] != filled:
        with unrecorded():
            state[KEY] = filled, _rotations(angles)
    return state[KEY][1]


def _gain(norm: Any, x: Tensor) -> Tensor:
    if norm.add:
        raise Declined("a norm whose gain is centred on zero")
    return comfy.model_management.cast_to(norm.weight, x.dtype, x.device)


def _normed(norm: Any, x: Tensor, gain: Tensor) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], gain, norm.eps)


class _Linears:
    """A block's linears. It hangs on the block's cache of keys, and so lasts for one generation."""

    def __init__(self) -> None:
        self._products: dict[Any, Callable[..., Any]] = {}

    def __call__(self, linear: Any, x: Tensor, **epilogue: Tensor) -> Tensor:
        if linear not in self._products:
            self._products[linear] = repeated_product(linear, x, **epilogue)
        return self._products[linear](x, **epilogue)

    def _together(self, linears: tuple[Any, ...], x: Tensor, gain: Tensor, eps: float, gated: bool) -> Tensor | None:
        if (key := (linears, eps)) not in self._products:
            self._products[key] = NormedProducts(linears, eps, gated)
        return self._products[key](x, gain)

    def qkv(self, norm: Any, attn: Any, x: Tensor) -> Sequence[Tensor]:
        """As [batch, heads, 1, channels]."""
        linears, gain, channels = (attn.q_proj, attn.k_proj, attn.v_proj), _gain(norm, x), attn.head_dim
        by_head = len(x), -1, 1, channels
        if (joined := self._together(linears, x, gain, norm.eps, False)) is not None:
            return joined.view(by_head).split_with_sizes([linear.out_features // channels for linear in linears], 1)
        rows = _normed(norm, x, gain)
        return [self(linear, rows).view(by_head) for linear in linears]

    def hidden(self, norm: Any, mlp: Any, x: Tensor) -> Tensor:
        gate, up, gain = mlp.gate_proj, mlp.up_proj, _gain(norm, x)
        swiglu = mlp.activation is torch.nn.functional.silu
        if swiglu and (hidden := self._together((gate, up), x, gain, norm.eps, True)) is not None:
            return hidden
        rows = _normed(norm, x, gain)
        if swiglu:
            return self(up, rows, swiglu_gate=self(gate, rows))
        return mlp.activation(self(gate, rows)) * self(up, rows)


def _attend_growing(rope: Callable[..., Any], q: Tensor, cache: Any, attention: Callable[..., Tensor]) -> Tensor:
    keys, values, filled = cache
    rope(k_out=keys.narrow(2, filled, 1), v_out=values.narrow(2, filled, 1))
    k, v, heads = keys.narrow(2, 0, filled + 1), values.narrow(2, 0, filled + 1), q.shape[1]
    sharing = {} if k.shape[1] == heads else {"enable_gqa": True}
    with no_fallback():
        return attention(q, k, v, heads, mask=None, skip_reshape=True, **sharing)


def _attend_fixed(rope: Callable[..., Any], q: Tensor, cache: Any) -> Tensor:
    rope(k_out=cache.key.transpose(1, 2), v_out=cache.value.transpose(1, 2), slots=cache.position)
    with no_fallback():
        return comfy_kitchen.flash_attention_decode(q.transpose(1, 2), cache.key, cache.value, cache.seqlen).flatten(2)


def _block(
    block: Any,
    *,
    x: Tensor,
    freqs_cis: Any,
    optimized_attention: Callable[..., Tensor],
    past_key_value: Any,
    attention_mask: Tensor | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Any]:
    require_none(attention_mask=attention_mask)
    attn, mlp, cache, fixed = block.self_attn, block.mlp, past_key_value, type(past_key_value) is _FIXED
    state = vars(cache.key if fixed else cache[0])
    if KEY not in state:
        _require_rope(x, len(x) * attn.num_heads * attn.head_dim)
    project = state.get(KEY) or state.setdefault(KEY, _Linears())
    comfy.ops.run_every_op()

    q, k, v = project.qkv(block.input_layernorm, attn, x)
    rotations = _rotations(freqs_cis) if fixed else _shared_rotations(freqs_cis, cache[2])
    rope = partial(
        run_step, "fused_rope", q=q, k=k, v=v, freqs_cis=rotations, q_scale=_gain(attn.q_norm, x),
        k_scale=_gain(attn.k_norm, x), eps=eps_of(x, attn.q_norm, attn.k_norm), split_half=True, q_out=q,
    )  # fmt: skip
    mixed = _attend_fixed(rope, q, cache) if fixed else _attend_growing(rope, q, cache, optimized_attention)
    stream = project(attn.o_proj, mixed, residual=x)

    hidden = project.hidden(block.post_attention_layernorm, mlp, stream)
    result = project(mlp.down_proj, hidden, residual=stream, **{"out": x} if in_place else {})
    return result, cache if fixed else (cache[0], cache[1], cache[2] + 1)


def _require_rope(x: Tensor, q_size: int) -> None:
    """Declining at the step itself would have the stock block call q, k and v again, which may be another pack's."""
    if not proving.get() and not ours_leads(OPS["fused_rope"], x, q_size // NOMINAL_WIDTH):
        raise Declined("fused_rope is not ours on this GPU")


def _is_new_token(block: Any, *args: Any, **kwargs: Any) -> bool:
    x, cache, attn = kwargs.get("x"), kwargs.get("past_key_value"), block.self_attn
    if args or x is None or x.shape[1] != 1 or not cache or getattr(attn, "q_norm", None) is None:
        return False
    merged = getattr(attn, "merged_qkv", False) or getattr(block.mlp, "merged_mlp", False)
    if merged or is_combined(attn.q_proj) or is_combined(block.mlp.gate_proj):
        raise Declined("its projections are merged")
    if type(cache) is _FIXED:
        return bool(cache.index > 0)
    match cache:
        case (Tensor() as keys, Tensor(), int(filled)):
            return filled < keys.shape[2]
    raise Declined(f"its cache is a {type(cache).__name__}")


def _random_cache(probe: Probe, like: Any) -> Any:
    if type(like) is not _FIXED:
        _, heads, _, channels = like[0].shape
        return probe.normal(2, heads, 5, channels), probe.normal(2, heads, 5, channels), 3
    key, value = (probe.normal(2, 5, *like.key.shape[2:]) for _ in "kv")
    position = torch.arange(2, 4, dtype=like.position.dtype, device=probe.device)
    seqlen = (position + 1).to(like.seqlen.dtype)
    return dataclasses.replace(like, key=key, value=value, index=3, position=position, seqlen=seqlen)


def _probe(probe: Probe, x: Tensor, freqs_cis: Any, past_key_value: Any, **_: Any) -> None:
    real = _rotations(freqs_cis)
    turns = probe.normal(*[1] * (real.ndim - 3), real.shape[-3], dtype=real.dtype)
    angles = turns.cos().tile(2), turns.sin(), -turns.sin()
    probe.call(
        x=probe.stream(2, 1, x.shape[-1]), freqs_cis=_rotations(angles) if isinstance(freqs_cis, Tensor) else angles,
        past_key_value=_random_cache(probe, past_key_value), optimized_attention=probe.attention,
    )  # fmt: skip


BLOCK = Fusion(
    "qwen3_token", "comfy.text_encoders.llama:TransformerBlock", _block, _probe, ("fused_rope",),
    applies=_is_new_token, dry_run=False,
)  # fmt: skip
MODEL = Model("Qwen3", (), (BLOCK,))
