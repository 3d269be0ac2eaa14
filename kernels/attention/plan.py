"""Which launches an attention problem takes."""

import torch
from torch import Tensor

from ..gpu import Gpu, triton_version
from ..plan import Declined, Launch, Plan, allocate, cdiv, placeholder, require_floats
from ..strides import broadcast
from ..tuning import Tile, size_class
from .forward import attention_kernel
from .masks import TileLists, as_read
from .operands import Operands, Parts, TransposedValues, block_of, head_groups, in_groups
from .problems import WIDEST_HEAD, Attention, is_for_each_query

_NO_MASK = dict.fromkeys(("stride_mb", "stride_mh", "stride_mq", "stride_mk", "stride_lb", "stride_lh", "stride_lq"), 0)


def check(p: Attention) -> None:
    q, k, v = p[:3]
    require_floats(q, k, v, None if p.mask is None or p.mask.dtype == torch.bool else p.mask)
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and len(q) == len(k) == len(v)):
        raise Declined("attention takes one dtype and batch size, and four axes")
    if k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3] or q.shape[1] % max(k.shape[1], 1):
        raise ValueError(f"attention cannot pair shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}")
    if p.mask is not None:
        broadcast("the mask", p.mask, (*q.shape[:3], k.shape[2]))
    if v.shape[3] != q.shape[3] or q.shape[3] > WIDEST_HEAD or k.numel() == 0 or not p.scale > 0:
        raise Declined(f"attention takes some keys, a positive scale and one head size of up to {WIDEST_HEAD}")
    if any(x.stride(3) != 1 for x in (q, k, v)):
        raise Declined("a head's channels are not contiguous")
    if p.causal and p.mask is not None:
        raise Declined("attention is causal or has a mask, not both")


def result_of(p: Attention) -> Tensor:
    batch, heads, queries, channels = p.q.shape
    return placeholder((batch, queries, heads, channels), p.q.dtype).transpose(1, 2)


def is_large(tokens: int) -> bool:
    """Whether a copy, or a second launch, pays."""
    return size_class(tokens) in ("large", "long")


def _fitted(gpu: Gpu, p: Attention, tile: Tile, block: int, native: bool) -> Tile:
    """Cut down for wide heads and masks, with which it would spill inside its loop."""
    each_query = is_for_each_query(p.mask)
    on_gfx11, old = native and gpu.arch.startswith("gfx11"), triton_version() < (3, 6)
    if block > 128:
        if old and each_query and native and gpu.arch.startswith(("gfx10", "gfx11")):
            raise Declined("this Triton spills a wide head beside a mask for each query")
        tile = tile._replace(m=max(16, tile.m // 4), n=max(16, tile.n // 2), k=64 if on_gfx11 else tile.k)
    elif block == 128 and on_gfx11 and old and each_query:
        tile = tile._replace(m=32)
    if each_query:
        tile = tile._replace(n=min(tile.n, gpu.tuning.most_masked_keys))
    return tile._replace(k=min(tile.k, block))


class AttentionPlan(Plan):
    def __init__(self, gpu: Gpu, p: Attention) -> None:
        check(p)
        if not gpu.tuning.dot:
            raise Declined(f"{gpu.arch} has no fast product in Triton")
        form, tile = self._method(gpu, p)
        block, keys = block_of(p.q.shape[3]), p.k.shape[2]
        native = form is not Parts and gpu.tuning.can_dot(p.q.dtype)
        tile = _fitted(gpu, p, tile, block, native)
        fixed = native and p.q.dtype == torch.bfloat16 and is_large(p.workload()[1]) and not p.causal

        self._out, self._groups = result_of(p), 1 if form is Operands else head_groups(p)
        q, k, v, out = in_groups(self._groups, *p[:3], self._out)[0]
        self._operands = form(gpu, tile, q, k, v)
        self._lists = None if p.mask is None else TileLists(gpu, p, p.mask, tile)
        masks = (as_read(p.mask), self._lists.lists) if self._lists and p.mask is not None else (None, None)
        self._sweeps = [
            Launch(
                gpu, attention_kernel, q.shape[:2].numel() * cdiv(q.shape[2], tile.m),
                (*self._operands.planned(q, k, v), out, *masks),
                warps=tile.warps, stages=tile.stages, waves_per_eu=tile.waves_per_eu,
                at_once=gpu.tuning.programs_at_once(q.dtype, 2 * tile.m * keys * block),
                **self._operands.values, **(self._lists.values if self._lists else _NO_MASK), scale=float(p.scale),
                heads=q.shape[1], all_heads=p.q.shape[1], group=q.shape[1] // k.shape[1], queries=q.shape[2], keys=keys,
                MAXIMUM=maximum, recompute=int(fixed), CAUSAL=bool(p.causal), WIDEN=not native and form is not Parts,
                M=tile.m, N=tile.n, K=tile.k,
            )
            for maximum in (("fixed", "running") if fixed else ("running",))
        ]  # fmt: skip
        self.launches = [*([self._lists.launch] if self._lists else []), *self._operands.launches, *self._sweeps]

    def _method(self, gpu: Gpu, p: Attention) -> tuple[type[Operands], Tile]:
        """The tile is for heads of up to 128 channels."""
        if not gpu.tuning.can_dot(p.q.dtype):
            return Operands, gpu.tuning.attention_widened
        tile = gpu.tuning.attention
        copies = tile.transposed and is_large(p.q.shape[2]) and p.q.shape[3] <= 128
        return TransposedValues if copies else Operands, tile

    def __call__(self, p: Attention) -> Tensor:
        out = allocate(self._out, p.q.device)
        masks = self._lists(p.mask) if self._lists and p.mask is not None else (None, None)
        for q, k, v, part in in_groups(self._groups, *p[:3], out):
            operands = self._operands(q, k, v)
            for sweep in self._sweeps:
                sweep(*operands, part, *masks)
            del operands  # before the next group's are made
        return out


class AttentionInParts(AttentionPlan):
    """With fp16 products, for a type that the card would multiply as fp32. It costs three more launches."""

    def _method(self, gpu: Gpu, p: Attention) -> tuple[type[Operands], Tile]:
        tuning = gpu.tuning
        pays = tuning.matrix_units if p.q.dtype == torch.float32 else tuning.widens(p.q.dtype)
        if not (pays and tuning.attention_in_parts and p.q.shape[3] <= 128):
            raise Declined("fp16 parts gain nothing for this GPU, type and head size")
        if gpu.amd and p.mask is not None and p.q.dtype == torch.float32 and triton_version() < (3, 7):
            raise Declined("this Triton spills two parts beside a mask")
        return Parts, tuning.attention_in_parts
