"""Weights of 3 to 6 bits: W4A8 and its relatives, and ConvRot W4A4."""

from typing import Any

import torch
from torch import Tensor

from ..formats.int4 import INT4
from ..formats.w4a8 import BY_BITS, w4a8_weight
from ..kernels.plan import Declined
from ..kernels.problems import Decode, Epilogue, Linear, Rows, Weight
from .accuracy import IN_PARTS
from .op import Call, Case, Op, case
from .sample import Sample
from .shared import (
    DECODE,
    EXPAND_FOR_MANY_ROWS,
    INT8_ROWS,
    activated,
    dequantizer_call,
    linear_cases,
    linear_input,
    stream_cases,
    with_residual,
)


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
    return Decode(Weight(INT4, qdata, scales, rotation=convrot_groupsize), output_dtype)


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
    # Our GEMM is int8 either way, so rounding the rows to 4 bits, as eager does, would only lose accuracy.
    rows = Rows(x, rotation=convrot_groupsize, levels=127)
    return Linear(rows, weight, Epilogue(x.dtype, bias))


def _w4a8_linear_call(
    s: Sample, rows: int, outputs: int, depth: int, bias: bool = False, bits: int = 4, correction: bool = False
) -> Call:
    x, biases = linear_input(s, rows, outputs, depth, bias)
    return BY_BITS[bits].int8_call(x, BY_BITS[bits].sample(s, s.outputs(outputs), depth, correction), biases)


def _w4a8_weight_call(s: Sample, rows: int, columns: int, bits: int = 4, correction: bool = False) -> Call:
    return BY_BITS[bits].dequantizer_call(BY_BITS[bits].sample(s, s.rows(rows), columns, correction), s.dtype)


def _w4a8_forms(build: Any, **shape: int) -> tuple[Case, ...]:
    widths = (case(f"{bits} bits", build, bits=bits, **shape) for bits in (3, 5, 6))
    return (*widths, case("correction", build, correction=True, **shape))


def _w4a4_linear_call(s: Sample, rows: int, outputs: int, depth: int, bias: bool = False) -> Call:
    x, biases = linear_input(s, rows, outputs, depth, bias)
    return INT4.int8_call(x, INT4.sample(s, s.outputs(outputs), depth), biases)


OPS = (
    Op(
        "w4a8_int8_linear",
        "linear",
        w4a8_int8_linear,
        INT8_ROWS,
        linear_cases(_w4a8_linear_call, krea2=True) + _w4a8_forms(_w4a8_linear_call, rows=7, outputs=1008, depth=6144),
        EXPAND_FOR_MANY_ROWS,
        eager_needs_int_mm=True,
        tolerance=IN_PARTS,  # with a correction, its rows stay floats
    ),
    Op(
        "dequantize_w4a8_int8_weight",
        "quantize",
        dequantize_w4a8_int8_weight,
        DECODE,
        stream_cases(_w4a8_weight_call) + _w4a8_forms(_w4a8_weight_call, rows=77, columns=6144),
    ),
    Op(
        "convrot_w4a4_linear",
        "linear",
        convrot_w4a4_linear,
        INT8_ROWS,
        linear_cases(_w4a4_linear_call),
        EXPAND_FOR_MANY_ROWS,
        stock_levels=7,
    ),
    Op(
        "dequantize_convrot_w4a4_weight",
        "quantize",
        dequantize_convrot_w4a4_weight,
        DECODE,
        stream_cases(dequantizer_call, format=INT4),
    ),
)
