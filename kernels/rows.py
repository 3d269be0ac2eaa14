"""The row kernel: activation, norm, modulation, rotation and quantization in one read of a row.

    scale = max(max|row| / levels, 1e-30)
    code  = rint(row / scale)

A row stays in registers as fp32 until its maximum is known, so the only rounding is the last one. It is held as
several chunks, because one tile would pad 6144 columns to 8192. A row with a NaN gets a NaN scale.
"""

# The kernel grows tuples as its loops unroll.
# mypy: disable-error-code="assignment,misc"

from typing import Any

import torch
from torch import Tensor

from .convrot import check_group, rotate, rotated_columns
from .gpu import Gpu
from .language import tl, triton
from .numerics import activate, divide, index, load, magnitude, rint, round_randomly, row_start, store
from .plan import Declined, Launch, Plan, allocate, cdiv, placeholder, power_of_2, require_floats
from .problems import Rows
from .strides import RowStrides, before_split, count_indexed, first_of, vector_stride
from .tuning import Tuning

WIDEST_ROW = 32768
_BY_ROW = ("x", "other", "lead", "scale", "shift", "out")


@triton.jit
def _across(column: tl.tensor, stride: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """See `RowStrides.any_columns`."""
    if STRIDE is None:
        offset = column * stride
    else:
        offset = column * STRIDE
    return offset


@triton.jit(
    do_not_specialize=["rows", "inner", "tokens", "split", "vectors", "seed", *(f"stride_{name}" for name in _BY_ROW)]
)
def rows_kernel(
    x_ptr: tl.tensor, other_ptr: tl.tensor, lead_ptr: tl.tensor, scale_ptr: tl.tensor, shift_ptr: tl.tensor,
    gain_ptr: tl.tensor, index_ptr: tl.tensor, out_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    rows: tl.tensor, inner: tl.tensor, tokens: tl.tensor, split: tl.tensor, vectors: tl.tensor,
    eps: tl.tensor, seed: tl.tensor,
    stride_x_outer: tl.tensor, stride_x_inner: tl.tensor,
    stride_other_outer: tl.tensor, stride_other_inner: tl.tensor,
    stride_lead_outer: tl.tensor, stride_lead_inner: tl.tensor,
    stride_scale_outer: tl.tensor, stride_scale_inner: tl.tensor,
    stride_shift_outer: tl.tensor, stride_shift_inner: tl.tensor,
    stride_out_outer: tl.tensor, stride_out_inner: tl.tensor,
    stride_x: tl.tensor, stride_other: tl.tensor, stride_lead: tl.tensor, stride_scale: tl.tensor,
    stride_shift: tl.tensor, stride_out: tl.tensor,
    STRIDE_X: tl.constexpr, STRIDE_OTHER: tl.constexpr, STRIDE_LEAD: tl.constexpr, STRIDE_SCALE: tl.constexpr,
    STRIDE_SHIFT: tl.constexpr, STRIDE_GAIN: tl.constexpr, STRIDE_OUT: tl.constexpr,
    SCALE_STEP: tl.constexpr, SHIFT_STEP: tl.constexpr, COLUMNS: tl.constexpr, LEAD: tl.constexpr, FINITE: tl.constexpr,
    SPREAD: tl.constexpr,
    ACTIVATION: tl.constexpr, NORM: tl.constexpr, GAIN_BASE: tl.constexpr, BASE: tl.constexpr, GROUP: tl.constexpr,
    LEVELS: tl.constexpr, DITHER: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    CHUNKS: tl.constexpr = (COLUMNS + CHUNK - 1) // CHUNK
    SHRINK: tl.constexpr = GROUP**-0.5 if GROUP else 1.0
    row = index(tl.program_id(0), WIDE) * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < rows
    row = tl.minimum(row, rows - 1)  # surplus rows repeat the last one, so that loads need no mask for them
    lane = index(tl.arange(0, CHUNK), WIDE)[None, :]

    values = ()
    for chunk in tl.static_range(CHUNKS):
        column = chunk * CHUNK - LEAD + lane
        mask = (column >= 0) & (column < COLUMNS - LEAD)
        x_ptrs = x_ptr + row_start(row, inner, stride_x_outer, stride_x_inner)
        x = load(x_ptrs + _across(column, stride_x, STRIDE_X), mask)
        other = x
        if other_ptr is not None:
            other_ptrs = other_ptr + row_start(row, inner, stride_other_outer, stride_other_inner)
            other_column = column // SPREAD if SPREAD > 1 else column
            other = load(other_ptrs + _across(other_column, stride_other, STRIDE_OTHER), mask)
        x = activate(x, other, ACTIVATION)
        if chunk * CHUNK < LEAD:
            lead_ptrs = lead_ptr + row_start(row, inner, stride_lead_outer, stride_lead_inner)
            x += load(lead_ptrs + _across(column + LEAD, stride_lead, STRIDE_LEAD), column < 0)
        if FINITE:
            x = tl.where(x == x, tl.minimum(tl.maximum(x, -65504.0), 65504.0), 0.0)
        values = values + (x,)

    if NORM == "layer":
        # The mean goes first: mean(x^2) - mean(x)^2 cancels when a row sits far from zero.
        # A second round takes out the first one's rounding, which is all that is left of a constant row. With bf16's
        # few digits, such a row's sum is exact.
        for _ in tl.static_range(1 if x_ptr.dtype.element_ty == tl.bfloat16 else 2):
            total = values[0]
            for chunk in tl.static_range(1, CHUNKS):
                total += values[chunk]
            mean = tl.div_rn(tl.sum(total, 1, keep_dims=True), COLUMNS * 1.0)
            centred = ()
            for chunk in tl.static_range(CHUNKS):
                centred = centred + (tl.where(chunk * CHUNK + lane < COLUMNS, values[chunk] - mean, 0.0),)
            values = centred
    if NORM is not None:
        squares = values[0] * values[0]
        for chunk in tl.static_range(1, CHUNKS):
            squares += values[chunk] * values[chunk]
        inverse_rms = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) * (1.0 / COLUMNS) + eps)

    if index_ptr is not None:
        vector = tl.load(index_ptr + row % tokens)
        vector = tl.minimum(tl.maximum(vector, 0), vectors - 1)  # the host cannot check it without waiting
    else:
        vector = (row % tokens >= split).to(tl.int32)

    results = ()
    for chunk in tl.static_range(CHUNKS):
        column = chunk * CHUNK + lane
        x = values[chunk]
        if NORM is not None:
            x *= inverse_rms
        if gain_ptr is not None:
            gain = load(gain_ptr + column * STRIDE_GAIN, column < COLUMNS)
            x *= GAIN_BASE + gain if GAIN_BASE != 0 else gain
        if scale_ptr is not None:
            scale_ptrs = scale_ptr + row_start(row, inner, stride_scale_outer, stride_scale_inner)
            scale_ptrs += index(vector, WIDE) * SCALE_STEP
            x *= BASE + load(scale_ptrs + _across(column, stride_scale, STRIDE_SCALE), column < COLUMNS)
        if shift_ptr is not None:
            shift_ptrs = shift_ptr + row_start(row, inner, stride_shift_outer, stride_shift_inner)
            shift_ptrs += index(vector, WIDE) * SHIFT_STEP
            x += load(shift_ptrs + _across(column, stride_shift, STRIDE_SHIFT), column < COLUMNS)
        results = results + (rotate(x, GROUP),)

    if LEVELS:
        largest = magnitude(results[0])
        for chunk in tl.static_range(1, CHUNKS):
            largest = tl.maximum(largest, magnitude(results[chunk]))
        row_scale = tl.div_rn(tl.max(largest, 1, keep_dims=True).to(tl.float32, bitcast=True), LEVELS / SHRINK)
        row_scale = tl.where(row_scale < 1e-30, 1e-30, row_scale)
        tl.store(row_scales_ptr + row, row_scale, live)
        inverse = tl.div_rn(SHRINK, row_scale)

    out_ptrs = out_ptr + row_start(row, inner, stride_out_outer, stride_out_inner)
    for chunk in tl.static_range(CHUNKS):
        column = chunk * CHUNK + index(rotated_columns(CHUNK, GROUP), WIDE)[None, :]
        mask = live & (chunk * CHUNK + lane < COLUMNS)
        if LEVELS:
            if DITHER:
                codes = round_randomly(results[chunk] * inverse, row * COLUMNS + chunk * CHUNK, seed, CHUNK)
            elif GROUP:
                codes = rint(results[chunk] * inverse)  # sums this long have rounded already: no tie is left to keep
            else:
                codes = rint(divide(results[chunk], row_scale))
            tl.store(out_ptrs + _across(column, stride_out, STRIDE_OUT), codes.to(tl.int8), mask)
        else:
            store(out_ptrs + _across(column, stride_out, STRIDE_OUT), results[chunk] * SHRINK, mask)


def _check(p: Rows) -> None:
    require_floats(p.x, p.other, p.lead, p.gain, p.scale, p.addend, p.out)
    if p.shift is not None and p.residual is not None:
        raise Declined("both a shift and a residual")
    if p.out is not None and (p.levels or p.out.shape != p.shape):
        raise ValueError(f"an output of shape {list(p.out.shape)} is not for floats of shape {list(p.shape)}")
    if p.x.ndim == 0 or not 0 < p.shape[-1] <= WIDEST_ROW:
        raise Declined(f"the row kernel takes rows of 1 to {WIDEST_ROW} columns")
    check_group(p.rotation, p.shape[-1])


def _shape(tuning: Tuning, columns: int, group: int) -> tuple[int, int, int]:
    """Rows a program, columns a chunk, warps. A thread takes 16 columns of a chunk: one 128-bit store of codes."""
    span = 16 * tuning.lanes
    if columns <= 2 * span:
        return 2 * span // max(power_of_2(columns), 16), max(power_of_2(columns), 16), 2
    choices = [warps for warps in (1, 2, 4, 8, 16) if warps * span >= group]
    roomy = [warps for warps in choices if cdiv(columns, warps * span) * 16 <= tuning.row_values] or choices[-1:]
    warps = min(roomy, key=lambda warps: cdiv(columns, warps * span) * warps)
    return 1, warps * span, warps


def _destination(p: Rows) -> Tensor | None:
    if not p.in_place:
        return p.out
    # No code is known until the whole row has been read.
    return p.x.view(torch.int8)[..., : p.x.shape[-1]] if p.levels else p.x


class RowsPlan(Plan):
    def __init__(self, gpu: Gpu, p: Rows, dtype: torch.dtype | None = None) -> None:
        """With a `dtype`, `levels` or a `lead` the result is contiguous. Otherwise it is laid out like x."""
        _check(p)
        *leading, columns = p.shape
        lead = columns - p.x.shape[-1]
        if p.in_place and (lead or (p.levels and p.x.stride(-1) != 1)):
            raise Declined("a result that does not fit in its input's place")
        if (given := _destination(p)) is not None:
            self.out = given
        elif p.levels or dtype or lead:
            self.out = placeholder(p.shape, torch.int8 if p.levels else dtype or p.dtype)
        else:
            self.out = torch.empty_like(p.x, dtype=p.dtype, device="meta")
        vectors = 0 if p.index is None else count_indexed(p.index, leading, p.scale, p.shift)
        (scale, scale_step), (shift, shift_step) = (
            first_of(each) if vectors else before_split(each, p.split) for each in (p.scale, p.shift)
        )
        self._strides = RowStrides(
            leading, x=(p.x, columns - lead), other=(p.other, (columns - lead) // p.spread), lead=(p.lead, lead),
            scale=(scale, columns), shift=(p.residual if shift is None else shift, columns), out=(self.out, columns),
        )  # fmt: skip
        if self._strides.tangled:
            if given is not None or p.split or vectors:
                raise Declined("rows that take more than two strides")
            self.out = placeholder(p.shape, self.out.dtype)
        self.row_scales = placeholder((*leading, 1), torch.float32) if p.levels else None
        inputs = self._strides.planned(p.x, p.other, p.lead, p.scale, p.addend)
        strides: dict[str, Any] = self._strides.any_columns(*_BY_ROW)
        rows, chunk, warps = _shape(gpu.tuning, columns, p.rotation)
        self.launches = [
            Launch(
                gpu, rows_kernel, cdiv(self._strides.rows, rows), (*inputs, p.gain, p.index, self.out, self.row_scales),
                warps=warps, **strides, eps=float(p.eps), seed=p.seed % (2**31 - 1),
                split=p.split, vectors=vectors, STRIDE_GAIN=vector_stride("the norm weight", p.gain, columns),
                SCALE_STEP=scale_step, SHIFT_STEP=shift_step, COLUMNS=columns, LEAD=lead, FINITE=p.finite,
                SPREAD=p.spread, ACTIVATION=p.activation, NORM=p.norm, BASE=p.base,
                GAIN_BASE=p.gain_base, GROUP=p.rotation, LEVELS=p.levels, DITHER=p.seed > 0, ROWS=rows, CHUNK=chunk,
            )
        ]  # fmt: skip
        self.out = self.out.to("meta")

    def __call__(self, p: Rows) -> Tensor | tuple[Tensor, Tensor]:
        if (out := _destination(p)) is None:
            out = allocate(self.out, p.x.device)
        row_scales = None if self.row_scales is None else allocate(self.row_scales, p.x.device)
        inputs = self._strides.untangle(p.x, p.other, p.lead, p.scale, p.addend)
        self.launches[0](*inputs, p.gain, p.index, out, row_scales)
        return out if row_scales is None else (out, row_scales)
