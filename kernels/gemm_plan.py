"""The GEMM's launches: its checks, its tile, and how rows that share a gate are cut into spans."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .gemm import gemm_kernel
from .gpu import Gpu
from .plan import Declined, Launch, Plan, allocate, cdiv, placeholder, power_of_2, require_floats
from .problems import Epilogue, Weight
from .stored import depth_of, weight_tensors, weight_values
from .strides import RowStrides, before_split, vector_stride
from .tuning import SMALL_ROWS, Tile

DEEPEST = 2**17  # 128 * 128 * depth must fit the int32 accumulator

_SHORT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class Operands(NamedTuple):
    """The rows, as whatever went before the GEMM has left them."""

    a: Tensor
    row_scales: Tensor | None = None
    low: Tensor | None = None  # contiguous, for an epilogue with a LoRA


def row_arguments(strides: RowStrides, **tensors: Tensor | None) -> dict[str, Any]:
    """With the column strides as run-time values: a transposed input has another for each length."""
    values = {name: value for name, value in strides.values.items() if name.islower()}
    for name, tensor in zip(tensors, strides.planned(*tensors.values()), strict=True):
        values[f"stride_{name}"] = tensor.stride(-1) if tensor is not None and tensor.shape[-1:] > (1,) else 0
    return values


def _tile(gpu: Gpu, dtype: torch.dtype, weight: Weight, rows: int, parts: int, widens_rank: bool) -> Tile:
    tuning = gpu.tuning
    if rows == 1 or (rows <= SMALL_ROWS and not tuning.can_dot(dtype)):
        tile = tuning.one_row
        if weight.codebook is not None:
            tile = tile._replace(unroll=min(tile.unroll, tuning.codebook_unroll))
    elif tuning.can_dot(dtype):
        tiles = tuning.int8 if weight.format.plain and dtype == torch.int8 else tuning.packed
        tiles = tuning.two_parts if parts == 2 else tiles
        # For gfx11, Triton gives the small tile's fp32 LoRA product a barrier that does not wait for shared memory.
        tile = tiles.for_rows(max(rows, tiles.few_rows + 1) if widens_rank else rows)
    else:
        raise Declined(f"{gpu.arch} has no fast {dtype} GEMM in Triton")
    return tile._replace(k=min(tile.k, max(32, power_of_2(weight.columns))))


def _is_like(tensor: Tensor, result: Tensor) -> bool:
    return tensor.is_contiguous() and (tensor.shape, tensor.dtype) == (result.shape, result.dtype)


class Normed(NamedTuple):
    """One float row's RMS norm, and the weights that share that row with the first. See `Linear`."""

    gain: Tensor
    eps: float
    others: tuple[Weight, ...]
    gated: bool


def _normed_tensors(normed: Normed | None) -> list[Tensor | None]:
    if normed is None:
        return [None] * 7
    tensors: list[Tensor | None] = [normed.gain]
    for other in normed.others:
        tensors += other.data, other.block_scales, other.scale
    return tensors + [None] * (7 - len(tensors))


def _storage(w: Weight) -> tuple[Any, ...]:
    return weight_values(w), [None if tensor is None else tensor.dtype for tensor in weight_tensors(w)]


def can_share_a_launch(weights: Sequence[Weight]) -> bool:
    """Whether one loop can read them all, for a `Normed` row.

    Integer formats are left out: nearly all their weights are rotated, so the row needs a pass of its own anyway.
    """
    if len(weights) > 3 or any(w.format.int8_linear or w.rotation for w in weights):
        return False
    return all(_storage(w) == _storage(weights[0]) for w in weights[1:])


def _starts(weight: Weight, normed: Normed, e: Epilogue) -> list[int]:
    """Checks them, and gives the output that each further weight begins at, and then the number of outputs."""
    weights = [weight, *normed.others]
    require_floats(normed.gain)
    if normed.gain.shape != (depth_of(weight),) or any(depth_of(w) != depth_of(weight) for w in weights):
        raise ValueError(f"a gain or a weight does not fit rows of {depth_of(weight)}")
    lengths = [len(w.data) for w in weights]
    if normed.gated and lengths != lengths[:1] * 2:
        raise ValueError(f"a SwiGLU takes two weights of one length, not {lengths}")
    if not can_share_a_launch(weights) or not normed.gain.is_contiguous() or 0 in lengths:
        raise Declined("weights that are stored differently, or a gain with gaps")
    if e.up is not None or (normed.others and e.bias is not None):
        raise Declined("a LoRA after a norm, or a bias for several weights")
    return lengths[:1] if normed.gated else list(accumulate(lengths))


class GemmPlan(Plan):
    """`parts` lie side by side in each row. `floats` is the type that int8 rows are multiplied in, if not their own."""

    def __init__(
        self, gpu: Gpu, operands: Operands, weight: Weight, e: Epilogue, normed: Normed | None = None,
        parts: int = 1, floats: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        a, row_scales, low = operands
        values = weight_values(weight)
        require_floats(e.bias, e.residual, e.gate, placeholder((), e.dtype))
        *starts, outputs = _starts(weight, normed, e) if normed else [len(weight.data)]
        depth, dtype = depth_of(weight), floats or a.dtype
        if depth >= DEEPEST:
            raise Declined(f"a GEMM {depth} deep")
        if dtype == torch.int8:
            self.risk = gpu.tuning.int8_gemm_risk
        self._out = placeholder((*a.shape[:-1], outputs), e.dtype)
        gate, gate_split = before_split(e.gate, e.split)
        self._strides = RowStrides(
            a.shape[:-1], a=(a, parts * depth), residual=(e.residual, outputs), gate=(gate, outputs)
        )
        if self._strides.tangled and e.split:
            raise Declined("rows that take more than two strides")
        out = e.destination
        if (e.swiglu or out is not None) and not (out is not None and _is_like(out, self._out)):
            raise Declined("a SwiGLU gate or an output that is not laid out like the result")
        if row_scales is not None and not (row_scales.is_contiguous() and row_scales.numel() == self._strides.rows):
            raise ValueError(f"row scales of shape {list(row_scales.shape)} do not fit shape {list(a.shape)}")
        by_row = self._strides.planned(a, e.residual, e.gate)
        rows, strides = self._strides.rows, row_arguments(self._strides, a=a, residual=e.residual, gate=gate)
        widens_rank = low is not None and not gpu.tuning.can_dot(low.dtype)
        tile = _tile(gpu, dtype, weight, rows, parts, widens_rank)
        if normed:
            tile = tile._replace(unroll=gpu.tuning.normed_unroll)
        if normed and not normed.gated:
            # Weight rows that share a program share the norm's work, as a gate and its partner do. No tile may
            # cross from one weight to the next.
            tile = tile._replace(n=math.gcd(2 * tile.n, *starts))
        second, third = [*starts, outputs, outputs][:2] if starts else (0, 0)
        one_gate = strides["stride_gate_inner"] == 0
        span = max(1, strides["inner"] if one_gate and strides["stride_gate_outer"] else rows)
        pieces = [(0, span, 0)]
        if gate_split:
            span = max(1, a.shape[-2])
            pieces = [(0, min(e.split, span), 0), (min(e.split, span), span, gate_split)]
        tensors = (*by_row, row_scales, *weight_tensors(weight), e.bias, self._out if out is None else out)
        tensors += (low, e.up, *_normed_tensors(normed))
        rank = 0 if low is None else low.shape[-1]
        self.launches = [
            Launch(
                gpu, gemm_kernel, rows // span * cdiv(end - start, tile.m) * cdiv(outputs, tile.n), tensors,
                warps=tile.warps, stages=tile.stages, waves_per_eu=tile.waves_per_eu,
                at_once=cdiv(gpu.tuning.launch_work, tile.m * tile.n * depth * parts),
                **values, **strides, spans=rows // span, span=span, start=start, end=end, gate_offset=gate_offset,
                outputs=outputs, STRIDE_BIAS=vector_stride("the bias", e.bias, outputs), ONE_GATE=one_gate,
                DEPTH=depth, PARTS=parts, AS=floats and _SHORT_NAMES[floats],
                rank=rank, RANK=rank and max(32, power_of_2(rank)),
                WIDEN_RANK=widens_rank,
                SWIGLU=e.swiglu, M=tile.m, N=tile.n, K=tile.k,
                EPS=normed.eps if normed else 0.0, GATED=bool(normed and normed.gated), SECOND=second, THIRD=third,
                UNROLL=tile.unroll, BAND=gpu.tuning.band, REGROUP=tile.regroup,
            )
            for start, end, gate_offset in pieces
        ]  # fmt: skip

    def multiply(self, operands: Operands, weight: Weight, e: Epilogue, normed: Normed | None = None) -> Tensor:
        a, row_scales, low = operands
        out = e.destination
        if out is None:
            out = allocate(self._out, a.device)
        by_row = self._strides.untangle(a, e.residual, e.gate)
        for launch in self.launches:
            launch(*by_row, row_scales, *weight_tensors(weight), e.bias, out, low, e.up, *_normed_tensors(normed))
        return out
