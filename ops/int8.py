"""int8 weights, with and without ConvRot: the quantizers, the dequantizers and the linears."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from comfy_kitchen import registry
from comfy_kitchen.backends.eager.quantization import DTYPE_CODE_TO_DTYPE, DTYPE_TO_CODE
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..formats.base import Format
from ..formats.int8 import INT8, TILED_INT8
from ..kernels.plan import Declined
from ..kernels.problems import Decode, Encode, Linear, Rows, Weight
from .op import Call, Op, Plans, case, timed
from .reference import hadamard
from .sample import KREA2_TOKENS, Sample
from .shared import (
    ANY_TILE,
    DECODE,
    ENCODE,
    INT8_GEMM,
    ROWS,
    activated,
    linear_cases,
    seed_of,
    stream_cases,
    with_residual,
)

_known_hadamards = WeakIdKeyDictionary()  # comparing a matrix waits for the GPU, so each is compared once


def quantize_int8_rowwise(x: Tensor, stochastic_rounding: int | None = 0) -> Rows:
    return Rows(x, levels=127, seed=seed_of(stochastic_rounding))


def quantize_and_rotate_rowwise(x: Tensor, h: Tensor, group_size: int, stochastic_rounding: int | None = 0) -> Rows:
    if h.shape != (group_size, group_size):
        raise ValueError(f"h of shape {list(h.shape)} does not fit groups of {group_size}")
    if not h.is_meta and h not in _known_hadamards:
        if not torch.equal(h, hadamard(group_size, h.device, h.dtype)):
            raise Declined("h is not ConvRot's Hadamard matrix")
        _known_hadamards[h] = True
    return quantize_int8_convrot_weight(x, group_size, stochastic_rounding)


def quantize_int8_convrot_weight(weight: Tensor, group_size: int, stochastic_rounding: int | None = 0) -> Rows:
    return Rows(weight, rotation=group_size, levels=127, seed=seed_of(stochastic_rounding))


def quantize_int8_tensorwise(x: Tensor, scale: Any = None, stochastic_rounding: int | None = 0) -> Encode:
    if not (scale is None or isinstance(scale, Tensor) or scale == "recalculate"):
        raise Declined("a scale that is not a tensor")
    return Encode(x, INT8, scale if isinstance(scale, Tensor) else None, seed=seed_of(stochastic_rounding), levels=127)


def dequantize_int8_convrot_weight_dtype(q: Tensor, scale: Tensor, group_size: int, output_dtype_code: int) -> Decode:
    if scale.ndim > q.ndim or (scale.numel() > 1 and scale.shape != (len(q), 1)):
        raise Declined("a scale that is neither one value nor a column")
    return Decode(Weight(INT8, q, scale, rotation=group_size), DTYPE_CODE_TO_DTYPE[output_dtype_code])


def dequantize_int8_convrot_weight(q: Tensor, scale: Tensor, group_size: int) -> Decode:
    return dequantize_int8_convrot_weight_dtype(q, scale, group_size, DTYPE_TO_CODE[torch.float32])


def dequantize_int8_simple_dtype(q: Tensor, scale: Tensor, output_dtype_code: int) -> Decode:
    return dequantize_int8_convrot_weight_dtype(q, scale, 0, output_dtype_code)


def dequantize_int8_simple(q: Tensor, scale: Tensor) -> Decode:
    return dequantize_int8_convrot_weight(q, scale, 0)


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Linear:
    group = convrot_groupsize if convrot else 0
    rows = activated(x, input_act, input_act_weight, input_act_eps, group, 127)
    stored = Weight(INT8, weight, weight_scale, rotation=group)
    return with_residual(rows, stored, bias, out_dtype, residual, residual_scale)


@wraps(int8_linear, assigned=())
def int8_linear_tiled_weight(**call: Any) -> Linear:
    p = int8_linear(**call)
    return p._replace(weight=p.weight._replace(format=TILED_INT8))


def _stock_for_tiled(backend: str, call: Call) -> Callable[..., Tensor]:
    """Only comfy-kitchen's HIP backend has this op."""
    if backend != "eager":
        return registry.get_implementation("int8_linear_tiled_weight", backend, call)
    linear = registry.get_implementation("int8_linear", backend)
    return lambda weight, **call: linear(weight=TILED_INT8.codes(Weight(TILED_INT8, weight)), **call)


def int8_linear_rms_modulated(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_eps: float,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
) -> Linear:
    p = int8_linear_modulated(x, modulation_scale, weight, weight_scale, bias, out_dtype, convrot, convrot_groupsize)
    return p._replace(rows=p.rows._replace(norm="rms", eps=norm_eps, gain=norm_weight))


def int8_linear_modulated(
    x: Tensor,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
) -> Linear:
    if modulation_scale.numel() != x.shape[-1]:
        raise ValueError(f"modulation of shape {list(modulation_scale.shape)} is not one row of {list(x.shape)}")
    p = int8_linear(x, weight, weight_scale, bias, out_dtype, convrot, convrot_groupsize)
    return p._replace(rows=p.rows._replace(scale=modulation_scale.reshape(-1)))


def linear_call(
    s: Sample, rows: int, outputs: int, depth: int, bias: bool = False, convrot: bool = True, format: Format = INT8
) -> Call:
    outputs = s.outputs(outputs, format.rows_together)
    return {
        "x": s.normal(1, s.rows(rows), depth),
        "weight": s.codes(outputs, depth),
        "weight_scale": s.near(depth**-0.5 / 74, *((outputs, 1) if convrot else ())),
        "bias": s.normal(outputs) if bias else None,
        "out_dtype": s.dtype,
        "convrot": convrot,
        "convrot_groupsize": 256,
    }


def _fused_call(s: Sample, rows: int, outputs: int, depth: int) -> Call:
    call = linear_call(s, rows, outputs, depth, bias=True)
    rows, outputs = s.rows(rows), s.outputs(outputs)
    fused = {"input_act": "swiglu", "residual": s.normal(1, rows, outputs), "residual_scale": s.normal(outputs)}
    return call | fused | {"x": s.normal(1, rows, 2 * depth)}


def _modulated_call(s: Sample, rows: int, outputs: int, depth: int, bias: bool = False, norm: bool = False) -> Call:
    call = linear_call(s, rows, outputs, depth, bias) | {"modulation_scale": s.normal(1, 1, depth)}
    return call | ({"norm_weight": s.near(1.0, depth, dtype=s.dtype), "norm_eps": 1e-6} if norm else {})


def _rows_call(s: Sample, rows: int, columns: int = 6144, rotate: bool = False) -> Call:
    rotation = {"h": hadamard(256, s.device, s.dtype), "group_size": 256} if rotate else {}
    return {"x": s.normal(s.rows(rows), columns), **rotation}


def _row_cases(rotate: bool) -> tuple[Any, ...]:
    return (
        *timed(_rows_call, rotate=rotate),
        case("wide rows", _rows_call, rows=5, columns=18432, rotate=rotate),
        case("Krea2, K 6144", _rows_call, "bench", rows=KREA2_TOKENS, rotate=rotate),
        case("Krea2, K 16384", _rows_call, "bench", rows=KREA2_TOKENS, columns=16384, rotate=rotate),
        case("Flux, K 3072", _rows_call, "bench", rows=KREA2_TOKENS, columns=3072, rotate=rotate),
    )


def _merged_call(s: Sample, rows: int, columns: int, rotate: bool) -> Call:
    weight = s.normal(s.rows(rows), columns)
    return ({"weight": weight, "group_size": 256} if rotate else {"x": weight}) | {"stochastic_rounding": 7}


def _stored_call(s: Sample, rows: int, columns: int, rotate: bool, typed: bool) -> Call:
    call: Call = {"q": s.codes(s.rows(rows), columns), "scale": s.near(0.01, s.rows(rows), 1)}
    if rotate:
        call["group_size"] = 256
    return call | ({"output_dtype_code": DTYPE_TO_CODE[s.dtype]} if typed else {})


def _with_down_projection(build: Any, **options: Any) -> tuple[Any, ...]:
    """Krea2's widest weight has binaries of its own."""
    down = case("Krea2, N 2101, K 16384", build, "compile", rows=2101, columns=16384, rotate=True, **options)
    return *stream_cases(build, rotate=True, **options), down


def _linear(problem: Any, cases: tuple[Any, ...], plans: Plans = INT8_GEMM, **options: Any) -> Op:
    return Op(problem.__name__, "linear", problem, plans, cases, eager_needs_int_mm=True, **options)


def _streaming(problem: Any, plans: Plans, cases: tuple[Any, ...]) -> Op:
    return Op(problem.__name__, "quantize", problem, plans, cases)


OPS = (
    _streaming(quantize_int8_rowwise, ROWS, _row_cases(rotate=False)),
    _streaming(quantize_and_rotate_rowwise, ROWS, _row_cases(rotate=True)),
    _streaming(quantize_int8_convrot_weight, ROWS, _with_down_projection(_merged_call)),
    _streaming(quantize_int8_tensorwise, ENCODE, stream_cases(_merged_call, rotate=False)),
    _streaming(dequantize_int8_simple, DECODE, stream_cases(_stored_call, rotate=False, typed=False)),
    _streaming(dequantize_int8_simple_dtype, DECODE, stream_cases(_stored_call, rotate=False, typed=True)),
    _streaming(dequantize_int8_convrot_weight, DECODE, stream_cases(_stored_call, rotate=True, typed=False)),
    _streaming(dequantize_int8_convrot_weight_dtype, DECODE, _with_down_projection(_stored_call, typed=True)),
    _linear(
        int8_linear,
        (
            *linear_cases(linear_call, krea2=True, flux=True),
            case("one scale", linear_call, rows=77, outputs=1000, depth=2560, convrot=False),
            case("SwiGLU and residual", _fused_call, rows=1001, outputs=1536, depth=16384),
            case("past 2 GiB", linear_call, "compile", rows=163800, outputs=13824, depth=5120),
        ),
        ANY_TILE,
    ),
    _linear(int8_linear_tiled_weight, linear_cases(linear_call, format=TILED_INT8), ANY_TILE, stock=_stock_for_tiled),
    _linear(int8_linear_modulated, linear_cases(_modulated_call)),
    _linear(int8_linear_rms_modulated, linear_cases(_modulated_call, norm=True)),
)
