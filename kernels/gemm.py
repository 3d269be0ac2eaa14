"""The GEMM, straight from a stored weight.

    out = residual + gate * ((a @ codes.T) * row scale * weight scale + bias)

int8 rows accumulate in int32 and float rows in fp32, and the epilogue is fp32, so the only rounding is the store's.
The depth is a compile-time constant: its loop then needs no mask, and loops with a run-time count have been
miscompiled on gfx1151. Rows and weight rows are not, so a new length reuses the binary.

With one row, a launch costs as much as a small weight. So that row's RMS norm can be part of the GEMM, and up to three
weights can share the launch, each read where it lies.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.int8 import INT8
from .gpu import Gpu
from .language import tl, triton
from .numerics import activate, dot, exactly_as, index, load, round_to, row_start, store, widen
from .plan import Declined, Launch, Plan, allocate, cdiv, placeholder, power_of_2, require_floats
from .problems import Epilogue, Weight
from .stored import load_columns, load_runs, scale_codes, weight_tensors, weight_values
from .strides import RowStrides, before_split, vector_stride
from .tuning import SMALL_ROWS, Tile

DEEPEST = 2**17  # 128 * 128 * depth must fit the int32 accumulator


@triton.jit
def tile_of(
    program: tl.tensor, rows: tl.tensor, outputs: tl.tensor, M: tl.constexpr, N: tl.constexpr, BAND: tl.constexpr = 8
) -> tuple[tl.tensor, tl.tensor]:
    """Programs sweep the weight in bands of row tiles, so that those running together share both operands in L2."""
    band_programs = BAND * tl.cdiv(outputs, N)
    first = program // band_programs * BAND
    height = tl.minimum(tl.cdiv(rows, M) - first, BAND)
    return first + program % band_programs % height, program % band_programs // height


@triton.jit
def _pick(
    n: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, SECOND: tl.constexpr, THIRD: tl.constexpr
) -> tl.tensor:
    """Whichever belongs to the weight that has output `n`. The later two begin at outputs `SECOND` and `THIRD`."""
    if third is not None:
        second = tl.where(n < THIRD, second, third)
    return tl.where(n < SECOND, first, second)


@triton.jit(do_not_specialize=["first_program", "inner", "spans", "span", "start", "end"])
def gemm_kernel(
    a_ptr: tl.tensor, residual_ptr: tl.tensor, gate_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    data_ptr: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor, scale_ptr: tl.tensor,
    offsets_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, gain_ptr: tl.tensor,
    data2_ptr: tl.tensor, block_scales2_ptr: tl.tensor, scale2_ptr: tl.tensor,
    data3_ptr: tl.tensor, block_scales3_ptr: tl.tensor, scale3_ptr: tl.tensor,
    first_program: tl.tensor, inner: tl.tensor, spans: tl.tensor, span: tl.tensor, start: tl.tensor, end: tl.tensor,
    gate_offset: tl.tensor, outputs: tl.tensor,
    stride_a_outer: tl.tensor, stride_a_inner: tl.tensor,
    stride_residual_outer: tl.tensor, stride_residual_inner: tl.tensor,
    stride_gate_outer: tl.tensor, stride_gate_inner: tl.tensor,
    STRIDE_A: tl.constexpr, STRIDE_RESIDUAL: tl.constexpr, STRIDE_GATE: tl.constexpr, STRIDE_BIAS: tl.constexpr,
    COLUMNS: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, STRIDE_SCALE: tl.constexpr,
    ONE_GATE: tl.constexpr, SWIGLU: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    EPS: tl.constexpr, GATED: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    UNROLL: tl.constexpr, BAND: tl.constexpr, REGROUP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    A: tl.constexpr = a_ptr.dtype.element_ty
    SUM: tl.constexpr = tl.int32 if A == tl.int8 else tl.float32
    UNIT: tl.constexpr = FORMAT.unit
    # A launch covers rows `start` to `end` of each span, and no tile crosses spans. That lets an image's gate be one
    # vector: a whole tile of it beside the residual's would spill.
    span_tiles = tl.cdiv(end - start, M)
    tile_m, tile_n = tile_of(first_program + tl.program_id(0), spans * span_tiles * M, outputs, M, N, BAND)
    span_start = index(tile_m // span_tiles, WIDE) * span
    m = span_start + start + tile_m % span_tiles * M + tl.arange(0, M)
    n = index(tile_n, WIDE) * N + tl.arange(0, N)
    # Surplus rows start over, so that the loop's loads need no mask. All on the last row, they would queue for one
    # cache line.
    a_row = tl.minimum(tl.where(m < span_start + end, m, m - (end - start)), span_start + end - 1)[:, None]
    w_row = tl.minimum(n, outputs - 1)[:, None]
    a_ptrs = a_ptr + row_start(a_row, inner, stride_a_outer, stride_a_inner)
    skipped = 0  # outputs of the weights before this tile's
    if SECOND:
        skipped = _pick(tile_n * N, 0, SECOND, THIRD, SECOND, THIRD)
        w_row -= skipped
        data_ptr = _pick(skipped, data_ptr, data2_ptr, data3_ptr, SECOND, THIRD)
        if block_scales_ptr is not None:
            block_scales_ptr = _pick(skipped, block_scales_ptr, block_scales2_ptr, block_scales3_ptr, SECOND, THIRD)
        if scale_ptr is not None:
            scale_ptr = _pick(skipped, scale_ptr, scale2_ptr, scale3_ptr, SECOND, THIRD)

    if M == 1 and gain_ptr is None:
        a_ptrs = tl.broadcast_to(a_ptrs, (N, 1))

    acc = tl.zeros((N, K) if M == 1 else (M, N), SUM)
    acc2, squares = acc, tl.zeros((1, K), tl.float32)
    for first in tl.range(0, COLUMNS, K, loop_unroll_factor=UNROLL):
        # a is [M, K] and w is [N, K]. A single row is repeated to [N, K], and summed after the loop.
        if M == 1 and A != tl.int8:
            a = load_runs(a_ptrs, first, K, COLUMNS, STRIDE_A, WIDE)
        else:
            a = load_columns(a_ptrs, first, K, COLUMNS, STRIDE_A, WIDE)
        if gain_ptr is not None:
            # The norm's divisor is the same for the whole row, so it waits for the sums.
            a = widen(a)
            squares += a * a
            a *= widen(load_runs(gain_ptr + tl.zeros((1, 1), tl.int32), first, K, COLUMNS, 1, WIDE))
        w = FORMAT.load(
            FORMAT, data_ptr + w_row * STRIDE_ROW, block_scales_ptr, codebook_ptr, w_row, first,
            K, COLUMNS, BLOCK, STRIDE_ROW, STRIDE_COLUMN, WIDE,
        )  # fmt: skip
        if offsets_ptr is not None:
            w = scale_codes(w, scale_ptr, offsets_ptr, w_row, first, outputs, K, COLUMNS, BLOCK, STRIDE_SCALE)
        if M == 1:
            acc += a.to(SUM) * w.to(SUM) if A == tl.int8 else widen(a) * widen(w)
        else:
            if offsets_ptr is not None:
                w = round_to(w, A)
            acc = dot(a, tl.trans(w if w.dtype == A else exactly_as(widen(w), A)), acc)
        if GATED:
            acc2 += widen(a) * widen(FORMAT.load(
                FORMAT, data2_ptr + w_row * STRIDE_ROW, block_scales2_ptr, codebook_ptr, w_row, first,
                K, COLUMNS, BLOCK, STRIDE_ROW, STRIDE_COLUMN, WIDE,
            ))  # fmt: skip

    # [M, N]
    y = (tl.sum(acc, 1)[None, :] if M == 1 else acc).to(tl.float32)
    m, n = m[:, None], n[None, :]
    live, exists = m < span_start + end, n < outputs
    if row_scales_ptr is not None:
        y *= tl.load(row_scales_ptr + a_row)
    if scale_ptr is not None and offsets_ptr is None:
        y *= load(scale_ptr + (n - skipped) * STRIDE_SCALE, exists)
    if UNIT != 1:
        y *= UNIT
    if gain_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(squares, 1)[None, :] / COLUMNS + EPS)
        y *= inverse_rms
        if GATED:
            y2 = tl.sum(acc2, 1)[None, :] * UNIT * inverse_rms
            if scale2_ptr is not None:
                y2 *= load(scale2_ptr + n * STRIDE_SCALE, exists)
            y = activate(y, y2, "swiglu")
    if bias_ptr is not None:
        y += load(bias_ptr + n * STRIDE_BIAS, exists)
    if SWIGLU:
        y = activate(load(out_ptr + m * outputs + n, live & exists), y, "swiglu")  # the result takes the gate's place
    elif gate_ptr is not None:
        gate_ptr += gate_offset + row_start(span_start if ONE_GATE else m, inner, stride_gate_outer, stride_gate_inner)
        y *= load(gate_ptr + n * STRIDE_GATE, exists if ONE_GATE else live & exists)
    if residual_ptr is not None:
        residual_ptr += row_start(m, inner, stride_residual_outer, stride_residual_inner)
        y += load(residual_ptr + n * STRIDE_RESIDUAL, live & exists)
    if REGROUP:
        store(out_ptr + tl.trans(m) * outputs + tl.trans(n), tl.trans(y), tl.trans(live) & tl.trans(exists))
    else:
        store(out_ptr + m * outputs + n, y, live & exists)


def _tile(gpu: Gpu, dtype: torch.dtype, weight: Weight, rows: int) -> Tile:
    tuning = gpu.tuning
    if rows == 1 or (rows <= SMALL_ROWS and not tuning.can_dot(dtype)):
        tile = tuning.one_row
        if weight.codebook is not None:
            tile = tile._replace(unroll=min(tile.unroll, tuning.codebook_unroll))
    elif tuning.can_dot(dtype):
        tile = (tuning.int8 if weight.format is INT8 and dtype == torch.int8 else tuning.packed).for_rows(rows)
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
    if normed.gain.shape != (weight.columns,) or any(w.columns != weight.columns for w in weights):
        raise ValueError(f"a gain or a weight does not fit rows of {weight.columns}")
    lengths = [len(w.data) for w in weights]
    if normed.gated and lengths != lengths[:1] * 2:
        raise ValueError(f"a SwiGLU takes two weights of one length, not {lengths}")
    if not can_share_a_launch(weights) or not normed.gain.is_contiguous() or 0 in lengths:
        raise Declined("weights that are stored differently, or a gain with gaps")
    if normed.others and e.bias is not None:
        raise Declined("a bias for several weights")
    return lengths[:1] if normed.gated else list(accumulate(lengths))


class GemmPlan(Plan):
    """Takes the operands as whatever went before has left them."""

    def __init__(
        self, gpu: Gpu, a: Tensor, row_scales: Tensor | None, weight: Weight, e: Epilogue, normed: Normed | None = None
    ) -> None:
        values = weight_values(weight)
        require_floats(e.bias, e.residual, e.gate, placeholder((), e.dtype))
        *starts, outputs = _starts(weight, normed, e) if normed else [len(weight.data)]
        depth = weight.columns
        if depth >= DEEPEST:
            raise Declined(f"a GEMM {depth} deep")
        if a.dtype == torch.int8:
            self.risk = gpu.tuning.int8_gemm_risk
        self._out = placeholder((*a.shape[:-1], outputs), e.dtype)
        gate, gate_split = before_split(e.gate, e.split)
        self._strides = RowStrides(a.shape[:-1], a=(a, depth), residual=(e.residual, outputs), gate=(gate, outputs))
        if self._strides.tangled and e.split:
            raise Declined("rows that take more than two strides")
        out = e.destination
        if (e.swiglu or out is not None) and not (out is not None and _is_like(out, self._out)):
            raise Declined("a SwiGLU gate or an output that is not laid out like the result")
        if row_scales is not None and not (row_scales.is_contiguous() and row_scales.numel() == self._strides.rows):
            raise ValueError(f"row scales of shape {list(row_scales.shape)} do not fit shape {list(a.shape)}")
        by_row = self._strides.planned(a, e.residual, e.gate)
        rows, strides = self._strides.rows, self._strides.values
        tile = _tile(gpu, a.dtype, weight, rows)
        if normed:
            tile = tile._replace(unroll=gpu.tuning.normed_unroll)
        if normed and not normed.gated:
            # Weight rows that share a program share the norm's work, as a gate and its partner do. No tile may
            # cross from one weight to the next.
            tile = tile._replace(n=math.gcd(2 * tile.n, *starts))
        second, third = [*starts, outputs, outputs][:2] if starts else (0, 0)
        one_gate = strides["stride_gate_inner"] == 0
        span = max(1, strides["inner"] if one_gate and strides["stride_gate_outer"] else rows)
        parts = [(0, span, 0)]
        if gate_split:
            span = max(1, a.shape[-2])
            parts = [(0, min(e.split, span), 0), (min(e.split, span), span, gate_split)]
        tensors = (*by_row, row_scales, *weight_tensors(weight), e.bias, self._out if out is None else out)
        tensors += (*_normed_tensors(normed),)
        self.launches = [
            Launch(
                gpu, gemm_kernel, rows // span * cdiv(end - start, tile.m) * cdiv(outputs, tile.n), tensors,
                warps=tile.warps, stages=tile.stages, waves_per_eu=tile.waves_per_eu,
                at_once=cdiv(gpu.tuning.launch_work, tile.m * tile.n * depth),
                **values, **strides, spans=rows // span, span=span, start=start, end=end, gate_offset=gate_offset,
                outputs=outputs, STRIDE_BIAS=vector_stride("the bias", e.bias, outputs), ONE_GATE=one_gate,
                SWIGLU=e.swiglu, M=tile.m, N=tile.n, K=tile.k,
                EPS=normed.eps if normed else 0.0, GATED=bool(normed and normed.gated), SECOND=second, THIRD=third,
                UNROLL=tile.unroll, BAND=gpu.tuning.band, REGROUP=tile.regroup,
            )
            for start, end, gate_offset in parts
        ]  # fmt: skip

    def multiply(
        self, a: Tensor, row_scales: Tensor | None, weight: Weight, e: Epilogue, normed: Normed | None = None
    ) -> Tensor:
        out = e.destination
        if out is None:
            out = allocate(self._out, a.device)
        by_row = self._strides.untangle(a, e.residual, e.gate)
        for launch in self.launches:
            launch(*by_row, row_scales, *weight_tensors(weight), e.bias, out, *_normed_tensors(normed))
        return out
