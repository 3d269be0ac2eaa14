"""Attention without a mask.

Eager stands for the attention function that ComfyUI has chosen in this program, which is usually SDPA.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.attention.forward import AttentionPlan
from ..kernels.attention.other_tiles import SecondAttention, ThirdAttention
from ..kernels.attention.problems import Attention
from ..kernels.plan import Declined
from . import peers
from .op import Call, Op, case
from .reference import formula
from .sample import KREA2_TOKENS, Sample

_SMALL = 2**17  # elements of q, under which ComfyUI leaves the choice of backend to torch
# In ComfyUI's order.
_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Attention:
    return Attention(q, k, v, max(q.shape[-1], 1) ** -0.5 if scale is None else scale)


@formula.register
def _attention(p: Attention, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    group = p.q.shape[1] // p.k.shape[1]
    heads = []
    for head, q in enumerate(p.q.to(dtype).unbind(1)):  # one head's scores at a time
        k, v = (x[:, head // group].to(dtype) for x in (p.k, p.v))
        heads.append((q @ k.mT).mul_(p.scale).softmax(-1) @ v)
    return (torch.stack(heads, 1),)


def _stock(backend: str, call: Call) -> Callable[..., Tensor]:
    if backend != "eager" and backend not in _BACKENDS:
        raise Declined("comfy-kitchen has no exact attention")

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        if k.shape[1] != q.shape[1]:  # as Krea2 does: not every backend takes grouped heads
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        if backend == "eager" and peers.attention_function and scale is None:
            return peers.attention_function(q, k, v, q.shape[1], skip_reshape=True, skip_output_reshape=True)
        allowed = [*_BACKENDS.values()] if backend == "eager" else [_BACKENDS[backend]]
        with nullcontext() if backend == "eager" and q.numel() < _SMALL else sdpa_kernel(allowed, set_priority=True):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)

    return attend


def _call(s: Sample, queries: int, heads: tuple[int, int], channels: int = 128, keys: int = 0, batch: int = 1) -> Call:
    queries, keys = s.rows(queries), s.rows(keys or queries)
    k, v = (s.normal(batch, heads[1], keys, channels) for _ in "kv")
    return {"q": s.normal(batch, queries, heads[0], channels).transpose(1, 2), "k": k, "v": v}


def _late_peak(s: Sample, **sizes: Any) -> Call:
    """For every other query, the last key scores far above the rest."""
    call = _call(s, **sizes)
    call["q"][:, :, ::2, 0], call["k"][:, :, -1, 0] = 8, 256
    return call


_CASES = (
    case("12 tokens", _call, "time", queries=12, heads=(4, 4), batch=3),
    case("301 tokens", _call, "time", queries=301, heads=(24, 24)),
    # Few heads, because the math fallback and the reference hold every score.
    case("3001 tokens", _call, "time", queries=3001, heads=(8, 2)),
    case("cross-attention, heads of 64", _call, queries=1024, keys=77, heads=(4, 4), channels=64, batch=2),
    case("heads of 160", _call, queries=301, heads=(2, 2), channels=160),
    case("a late, high score", _late_peak, queries=801, heads=(2, 1)),
    case("Krea2", _call, "bench", queries=KREA2_TOKENS, heads=(48, 12)),
    case("Flux", _call, "bench", queries=KREA2_TOKENS, heads=(24, 24)),
    case("SDXL", _call, "bench", queries=4096, heads=(10, 10), channels=64, batch=2),
    case("past 2 GiB", _call, "compile", queries=151200, heads=(40, 40), batch=2),
)

OPS = (
    Op(
        "attention",
        "attention",
        attention,
        {
            "triton": AttentionPlan,
            "triton-tile2": SecondAttention,
            "triton-tile3": ThirdAttention,
        },
        _CASES,
        stock=_stock,
        other_peers=("flash", "math"),
    ),
)
