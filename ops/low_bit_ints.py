"""Weights of 3 to 6 bits: W4A8 and its relatives, and ConvRot W4A4."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.plan import Declined
from ..kernels.problems import Decode, Linear, Rows, Weight
from .op import Call, Case, Op, case
from .sample import Sample
from .shared import (
    DECODE,
    DIRECT_OR_EXPANDED,
    EXPAND_FOR_MANY_ROWS,
    activated,
    float_linear,
    linear_cases,
    stream_cases,
    with_residual,
)


def w4a8_weight(
    qdata: Tensor,
    s_rel: Tensor,
    s_channel: Tensor,
    codebook: Tensor | None,
    correction: Tensor | None,
    group_size: int,
    rotation: int,
) -> Weight:
    # The storage names no bit depth: it follows from the width of a packed row.
    bits, spare = divmod(qdata.shape[-1] * 8, max(s_rel.shape[-1] * group_size, 1))
    if spare or not 3 <= bits <= 6 or s_channel.shape != qdata.shape[:1]:
        shapes = f"{list(qdata.shape)}, {list(s_rel.shape)} and {list(s_channel.shape)}"
        raise ValueError(f"a packed weight and its scales of shapes {shapes} do not fit groups of {group_size}")
    if bits != 4 and (correction is not None or (codebook is None) == (bits == 3)):
        raise Declined(f"{bits}-bit storage with this codebook and correction")
    return Weight(f"w{bits}", qdata, s_channel, s_rel, group_size, codebook, correction, rotation)


def dequantize_w4a8_int8_weight(
    qdata: Tensor,
    s_rel: Tensor,
    s_channel: Tensor,
    codebook: Tensor | None = None,
    correction: Tensor | None = None,
    group_size: int = 16,
    convrot_groupsize: int = 256,
    output_dtype: torch.dtype = torch.bfloat16,
) -> Decode:
    weight = w4a8_weight(qdata, s_rel, s_channel, codebook, correction, group_size, convrot_groupsize)
    return Decode(weight, output_dtype)


def w4a8_int8_linear(
    x: Tensor,
    qdata: Tensor,
    s_rel: Tensor,
    s_channel: Tensor,
    codebook: Tensor | None = None,
    correction: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int = 16,
    convrot_groupsize: int = 256,
    out_dtype: torch.dtype = torch.bfloat16,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Linear:
    weight = w4a8_weight(qdata, s_rel, s_channel, codebook, correction, group_size, convrot_groupsize)
    # A correction takes the weight off the int8 grid. Stock then multiplies in floats, and so do we.
    levels = 127 if correction is None else 0
    rows = activated(x, input_act, input_act_weight, input_act_eps, convrot_groupsize, levels)
    return with_residual(rows, weight, bias, out_dtype, residual, residual_scale)


def dequantize_convrot_w4a4_weight(
    qdata: Tensor,
    scales: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    output_dtype: torch.dtype = torch.float32,
) -> Decode:
    if quant_group_size != 64:
        raise Declined(f"a quant_group_size of {quant_group_size}")
    return Decode(Weight("int4", qdata, scales, rotation=convrot_groupsize), output_dtype)


def convrot_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None = None,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    linear_dtype: str = "int4",
) -> Linear:
    if linear_dtype not in ("int4", "int8"):
        raise Declined(f"a linear_dtype of {linear_dtype!r}")
    weight = dequantize_convrot_w4a4_weight(qweight, wscales, convrot_groupsize, quant_group_size).weight
    # Our product is int8 either way, so rounding the rows to 4 bits, as eager does, would only lose accuracy.
    rows = Rows(x, rotation=convrot_groupsize, levels=127)
    return Linear(rows, weight, bias, x.dtype)


def w4a8_storage(s: Sample, rows: int, columns: int, bits: int = 4, correction: bool = False) -> Call:
    has_codebook = bits <= 4 and not correction
    return {
        "qdata": s.codes(rows, columns * bits // 8),
        "s_rel": s.near(80 if has_codebook else 80 / 2 ** (bits - 1), rows, columns // 16, dtype=torch.float8_e4m3fn),
        "s_channel": s.near(columns**-0.5 / 48, rows),
        "codebook": torch.linspace(-1, 1, 2**bits, device=s.device).sin() if has_codebook else None,
        "correction": s.normal(columns // 16, rows) * columns**-0.5 if correction else None,
    }


def _w4a8_linear_call(s: Sample, rows: int, outputs: int, depth: int, bias: bool = False, **form: Any) -> Call:
    outputs = s.outputs(outputs)
    call = {"x": s.normal(1, s.rows(rows), depth), "bias": s.normal(outputs) if bias else None, "out_dtype": s.dtype}
    return call | w4a8_storage(s, outputs, depth, **form)


def _w4a8_weight_call(s: Sample, rows: int, columns: int, **form: Any) -> Call:
    return w4a8_storage(s, s.rows(rows), columns, **form) | {"output_dtype": s.dtype}


def _w4a8_forms(build: Any, **shape: int) -> tuple[Case, ...]:
    widths = (case(f"{bits} bits", build, bits=bits, **shape) for bits in (3, 5, 6))
    return (*widths, case("correction", build, correction=True, **shape))


def _w4a4_linear_call(s: Sample, rows: int, outputs: int, depth: int, bias: bool = False) -> Call:
    outputs = s.outputs(outputs)
    return {
        "x": s.normal(1, s.rows(rows), depth),
        "qweight": s.codes(outputs, depth // 2),
        "wscales": s.near(depth**-0.5 / 5, outputs),
        "bias": s.normal(outputs) if bias else None,
    }


def _w4a4_weight_call(s: Sample, rows: int, columns: int) -> Call:
    return {"qdata": s.codes(s.rows(rows), columns // 2), "scales": s.near(0.01, s.rows(rows)), "output_dtype": s.dtype}


OPS = (
    Op(
        "w4a8_int8_linear",
        "linear",
        w4a8_int8_linear,
        DIRECT_OR_EXPANDED,
        linear_cases(_w4a8_linear_call, krea2=True) + _w4a8_forms(_w4a8_linear_call, rows=7, outputs=1008, depth=6144),
        EXPAND_FOR_MANY_ROWS,
        eager_needs_int_mm=True,
    ),
    Op(
        "dequantize_w4a8_int8_weight",
        "quantize",
        dequantize_w4a8_int8_weight,
        DECODE,
        stream_cases(_w4a8_weight_call) + _w4a8_forms(_w4a8_weight_call, rows=77, columns=6144),
    ),
    float_linear(
        "w4a8_float_linear",
        dequantize_w4a8_int8_weight,
        lambda dtype, stored: ("dequantize_w4a8_int8_weight", stored | {"output_dtype": dtype}),
        w4a8_storage,
        needs="dequantize_w4a8_int8_weight",
    ),
    Op(
        "convrot_w4a4_linear",
        "linear",
        convrot_w4a4_linear,
        DIRECT_OR_EXPANDED,
        linear_cases(_w4a4_linear_call),
        EXPAND_FOR_MANY_ROWS,
        stock_levels=7,
    ),
    Op(
        "dequantize_convrot_w4a4_weight",
        "quantize",
        dequantize_convrot_w4a4_weight,
        DECODE,
        stream_cases(_w4a4_weight_call),
    ),
)
