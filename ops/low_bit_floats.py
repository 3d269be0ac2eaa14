"""fp8, nvfp4 and mxfp8: comfy-kitchen's quantizers and dequantizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..formats.fp8 import E4M3, E5M2, fp8_of
from ..formats.mxfp8 import MXFP8
from ..formats.nvfp4 import NVFP4, NVFP4_LOW_FIRST
from ..kernels.plan import Declined
from ..kernels.problems import Decode, Encode, Weight
from .op import Call, Case, Op, case
from .sample import Sample
from .shared import DECODE, ENCODE, dequantizer_call, stream_cases


def quantize_per_tensor_fp8(x: Tensor, scale: Tensor, output_type: torch.dtype = torch.float8_e4m3fn) -> Encode:
    return Encode(x, fp8_of(output_type), scale)


def stochastic_rounding_fp8(x: Tensor, rng: Tensor, output_type: torch.dtype = torch.float8_e4m3fn) -> Encode:
    return Encode(x, fp8_of(output_type), noise=rng)


def dequantize_per_tensor_fp8(x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16) -> Decode:
    if scale.numel() != 1 or scale.ndim > x.ndim:
        raise Declined("more than one scale for the tensor")
    return Decode(Weight(fp8_of(x.dtype), x, scale), output_type)


def quantize_nvfp4(x: Tensor, per_tensor_scale: Tensor, pad_16x: bool = False, hi_first: bool = True) -> Encode:
    return Encode(x, NVFP4 if hi_first else NVFP4_LOW_FIRST, per_tensor_scale, pad=pad_16x)


def dequantize_nvfp4(
    qx: Tensor,
    per_tensor_scale: Tensor,
    block_scales: Tensor,
    output_type: torch.dtype = torch.bfloat16,
    hi_first: bool = True,
) -> Decode:
    return Decode(Weight(NVFP4 if hi_first else NVFP4_LOW_FIRST, qx, per_tensor_scale, block_scales, 16), output_type)


def quantize_mxfp8(x: Tensor, pad_32x: bool = False) -> Encode:
    return Encode(x, MXFP8, pad=pad_32x)


def dequantize_mxfp8(qx: Tensor, block_scales: Tensor, output_type: torch.dtype = torch.bfloat16) -> Decode:
    return Decode(Weight(MXFP8, qx, None, block_scales, 32), output_type)


def _dequantizer(problem: Any, cases: tuple[Case, ...]) -> Op:
    return Op(problem.__name__, "quantize", problem, DECODE, cases)


def _quantizer(problem: Any, arguments: Callable[[Sample, Tensor], Call], **variant: Any) -> Op:
    def build(s: Sample, rows: int, columns: int, **options: Any) -> Call:
        x = s.normal(s.rows(rows), columns)
        return {"x": x, **arguments(s, x), **options}

    extra = (case("e5m2", build, rows=77, columns=6144, **variant),) if variant else ()
    return Op(problem.__name__, "quantize", problem, ENCODE, stream_cases(build) + extra)


_E5M2_CASE = case("e5m2", dequantizer_call, rows=77, columns=6144, format=E5M2)

OPS = (
    _quantizer(quantize_per_tensor_fp8, lambda s, x: {"scale": s.near(0.03)}, output_type=torch.float8_e5m2),
    _quantizer(stochastic_rounding_fp8, lambda s, x: {"rng": s.bytes(*x.shape)}, output_type=torch.float8_e5m2),
    _quantizer(quantize_nvfp4, lambda s, x: {"per_tensor_scale": s.near(0.005), "pad_16x": True}),
    _quantizer(quantize_mxfp8, lambda s, x: {"pad_32x": True}),
    _dequantizer(dequantize_per_tensor_fp8, (*stream_cases(dequantizer_call, format=E4M3), _E5M2_CASE)),
    _dequantizer(dequantize_nvfp4, stream_cases(dequantizer_call, format=NVFP4)),
    _dequantizer(dequantize_mxfp8, stream_cases(dequantizer_call, format=MXFP8)),
)
