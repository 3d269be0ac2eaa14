"""Attention, with a mask or causal or neither.

Eager stands for the attention function that ComfyUI has chosen in this program, which is usually SDPA.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.attention.operands import head_groups, in_groups
from ..kernels.attention.other_tiles import SecondAttention, ThirdAttention
from ..kernels.attention.plan import AttentionInParts, AttentionPlan, check, result_of
from ..kernels.attention.problems import Attention, is_for_each_query
from ..kernels.gpu import Gpu
from ..kernels.plan import Declined, Plan, allocate
from ..kernels.tuning import size_class
from . import peers
from .accuracy import IN_PARTS
from .op import Call, Op, case
from .reference import formula
from .sample import KREA2_TOKENS, Sample

_SCORES = 2**24  # that the formula holds at once
_SMALL = 2**17  # elements of q, under which ComfyUI leaves the choice of backend to torch
# In ComfyUI's order.
_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_USABLE = {"flash": cuda.can_use_flash_attention, "cudnn": cuda.can_use_cudnn_attention}  # the benchmark's other peers


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, mask: Tensor | None = None, causal: bool = False
) -> Attention:
    return Attention(q, k, v, max(q.shape[-1], 1) ** -0.5 if scale is None else scale, mask, causal)


@formula.register
def _attention(p: Attention, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    (batch, heads, queries, _), keys = p.q.shape, p.k.shape[2]
    mask = torch.ones(queries, keys, dtype=torch.bool, device=p.q.device).tril_() if p.causal else p.mask
    out, step = p.q.new_empty(p.q.shape, dtype=dtype), max(1, _SCORES // max(1, batch * keys))
    for head in range(heads):
        k, v = (x[:, head * p.k.shape[1] // heads].to(dtype) for x in (p.k, p.v))
        for first in range(0, queries, step):
            rows = slice(None), head, slice(first, first + step)
            scores = (p.q[rows].to(dtype) @ k.mT).mul_(p.scale)
            if mask is not None:
                part = mask.expand(batch, heads, queries, keys)[rows]
                scores += part.to(dtype).log() if part.dtype == torch.bool else part
            out[rows] = scores.softmax(-1).masked_fill_(scores.isneginf().all(-1, keepdim=True), 0) @ v
    return (out,)


def _sdpa(p: Attention, backend: str = "eager") -> Tensor:
    """As ComfyUI calls it."""
    allowed = [*_BACKENDS.values()] if backend == "eager" else [_BACKENDS[backend]]
    with nullcontext() if backend == "eager" and p.q.numel() < _SMALL else sdpa_kernel(allowed, set_priority=True):
        return torch.nn.functional.scaled_dot_product_attention(*p[:3], p.mask, is_causal=p.causal, scale=p.scale)


def _unshared(p: Attention) -> Attention:
    """As Krea2 does: not every backend takes grouped heads."""
    group = p.q.shape[1] // p.k.shape[1]
    return p if group == 1 else p._replace(k=p.k.repeat_interleave(group, 1), v=p.v.repeat_interleave(group, 1))


def _parameters(p: Attention) -> cuda.SDPAParams:
    return cuda.SDPAParams(*p[:3], p.mask, 0.0, p.causal, False)


def _holds_every_score(p: Attention) -> bool:
    call = _parameters(p)
    return p.q.is_cuda and not (cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call))


def _as_stock(backend: str, **call: Any) -> Tensor:
    p = _unshared(attention(**call))
    # ComfyUI's other functions have no causal form, and add a boolean mask as ones.
    sdpa_only = p.causal or (p.mask is not None and p.mask.dtype == torch.bool) or call.get("scale") is not None
    if backend == "eager" and peers.attention_function and not sdpa_only:
        return peers.attention_function(*p[:3], p.q.shape[1], p.mask, skip_reshape=True, skip_output_reshape=True)
    if size_class(p.workload()[1]) == "long" and p.mask is None and _holds_every_score(p):
        heads = in_groups(p.q.shape[1], *p[:3])  # all at once would not fit in the self-test's memory
        return torch.cat([_sdpa(Attention(q, k, v, *p[3:]), backend) for q, k, v in heads], 1)
    return _sdpa(p, backend)


def _stock(backend: str, call: Call) -> Callable[..., Tensor]:
    if backend != "eager" and backend not in _USABLE:
        raise Declined("comfy-kitchen has no exact attention")
    if backend in _USABLE and not _USABLE[backend](_parameters(_unshared(attention(**call)))):
        raise Declined(f"SDPA's {backend} backend does not take this call")
    return partial(_as_stock, backend)


class ContiguousSdpa(Plan):
    """SDPA on copies of k and v, a few heads at a time. On gfx1151, gaps between tokens slow it 4 to 8 times.

    It takes contiguous ones too, since the next candidate in line may be slower than SDPA is on those.
    """

    launches = ()

    def __init__(self, gpu: Gpu, p: Attention) -> None:
        check(p)
        if size_class(p.workload()[1]) != "long" or peers.current.attention != peers.SDPA:
            raise Declined("it is for long sequences, where ComfyUI uses SDPA")
        self._out, self._groups = result_of(p), head_groups(p)

    def __call__(self, p: Attention) -> Tensor:
        out = allocate(self._out, p.q.device)
        for q, k, v, part in in_groups(self._groups, *p[:3], out):
            part.copy_(_sdpa(_unshared(Attention(q, k.contiguous(), v.contiguous(), *p[3:]))))
        return out


def _call(
    s: Sample, queries: int, heads: tuple[int, int], channels: int = 128, keys: int = 0, batch: int = 1, **options: Any
) -> Call:
    queries, keys = s.rows(queries), s.rows(keys or queries)
    k, v = (s.normal(batch, heads[1], keys, channels) for _ in "kv")
    return {"q": s.normal(batch, queries, heads[0], channels).transpose(1, 2), "k": k, "v": v, **options}


def _video(s: Sample, queries: int, heads: tuple[int, int]) -> Call:
    """Heads of a video model's projections, which lie token by token and are as wide as Wan's."""
    q, k, v = s.normal(3, 1, s.rows(queries), max(40, *heads), 128).transpose(2, 3)
    return {"q": q[:, : heads[0]], "k": k[:, : heads[1]], "v": v[:, : heads[1]]}


def _padded_prompt(s: Sample, **sizes: Any) -> Call:
    """The unused end of a prompt lies before the image's tokens."""
    call = _call(s, **sizes)
    batch, _, keys, _ = call["k"].shape
    mask = call["k"].new_zeros(batch, 1, 1, keys)
    mask[0, ..., keys // 20 : keys // 4] = -torch.finfo(s.dtype).max
    return call | {"mask": mask}


def _earlier_tokens(s: Sample, boolean: bool = False, **sizes: Any) -> Call:
    """A language model's causal mask, which ComfyUI writes out."""
    call = _call(s, **sizes)
    hidden = call["q"].new_full((call["q"].shape[2],) * 2, torch.finfo(s.dtype).min / 4).triu_(1)
    return call | {"mask": hidden == 0 if boolean else hidden}


def _biased(s: Sample, **sizes: Any) -> Call:
    call = _call(s, **sizes)
    return call | {"mask": s.normal(call["q"].shape[2], call["k"].shape[2])}


def _late_peak(s: Sample, **sizes: Any) -> Call:
    """For every other query, the last key scores far above the rest."""
    call = _call(s, **sizes)
    call["q"][:, :, ::2, 0], call["k"][:, :, -1, 0] = 8, 256
    return call


_CASES = (
    case("12 tokens", _call, "time", queries=12, heads=(4, 4), batch=3),
    case("301 tokens", _call, "time", queries=301, heads=(24, 24)),
    # Few heads, because the math fallback holds every score.
    case("3001 tokens", _call, "time", queries=3001, heads=(8, 2)),
    case("9001 tokens of a video", _video, "time", queries=9001, heads=(4, 4)),
    case("cross-attention, heads of 64", _call, queries=1024, keys=77, heads=(4, 4), channels=64, batch=2),
    case("heads of 160", _call, queries=301, heads=(2, 2), channels=160),
    case("a late, high score", _late_peak, queries=801, heads=(2, 1)),
    case("a padded prompt", _padded_prompt, queries=801, heads=(2, 2), batch=2),
    case("a language model's mask", _earlier_tokens, queries=301, heads=(4, 1)),
    case("a boolean mask", _earlier_tokens, queries=301, heads=(2, 2), channels=64, boolean=True),
    case("causal", _call, queries=301, heads=(2, 2), channels=64, causal=True),
    case("Krea2", _call, "bench", queries=KREA2_TOKENS, heads=(48, 12)),
    case("Flux", _call, "bench", queries=KREA2_TOKENS, heads=(24, 24)),
    case("SDXL", _call, "bench", queries=4096, heads=(10, 10), channels=64, batch=2),
    case("Qwen-Image, with a padded prompt", _padded_prompt, "bench", queries=7145, heads=(24, 24)),
    case("Qwen3-VL's text", _earlier_tokens, "bench", queries=2000, heads=(32, 8)),
    *(
        case(f"Wan, {tokens} tokens", _video, "bench", queries=tokens, heads=(40, 40))
        for tokens in (1000, 33600, 75600)
    ),
    case("past 2 GiB", _call, "compile", queries=151200, heads=(40, 40), batch=2),
)

_BIASED_CASES = (
    *(case(f"{tokens} tokens", _biased, "time", queries=tokens, heads=(8, 8)) for tokens in (12, 301, 2101)),
    case("cross-attention, heads of 64", _biased, queries=1024, keys=77, heads=(4, 2), channels=64, batch=2),
    case("heads of 160", _biased, queries=301, heads=(2, 2), channels=160),
    case("Flux, with regional prompts", _biased, "bench", queries=KREA2_TOKENS, heads=(24, 24)),
)
_PLANS = {
    "triton": AttentionPlan,
    "triton-tile2": SecondAttention,
    "triton-tile3": ThirdAttention,
    "triton-parts": AttentionInParts,
    "sdpa-contiguous": ContiguousSdpa,
}
_op = partial(Op, family="attention", problem=attention, stock=_stock, other_peers=tuple(_USABLE), tolerance=IN_PARTS)
ATTENTION, BIASED_ATTENTION = OPS = (
    _op("attention", plans=_PLANS, cases=_CASES),
    _op("biased_attention", plans={"triton": AttentionPlan}, cases=_BIASED_CASES),
)


def op_for(q: Tensor, mask: Tensor | None) -> Op:
    """No fp16 number is low enough to skip a key for, so such a mask is read for every score, and is timed apart."""
    biased = mask is not None and mask.dtype == q.dtype == torch.float16 and is_for_each_query(mask)
    return BIASED_ATTENTION if biased else ATTENTION
