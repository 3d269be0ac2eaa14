"""fp8, nvfp4 and mxfp8: quantizers and dequantizers, and our own linears for where ComfyUI emulates a format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.plan import Declined, cdiv
from ..kernels.problems import FP8, Decode, Encode, Weight
from .op import Call, Op, case
from .sample import Sample
from .shared import DECODE, ENCODE, float_linear, stream_cases

E4M3 = FP8["e4m3"]
_FORMATS = {dtype: name for name, dtype in FP8.items()}


def _fp8(dtype: torch.dtype) -> str:
    if dtype not in _FORMATS:
        raise Declined(f"{dtype} is neither e4m3fn nor e5m2")
    return _FORMATS[dtype]


def quantize_per_tensor_fp8(x: Tensor, scale: Tensor, output_type: torch.dtype = E4M3) -> Encode:
    return Encode(x, _fp8(output_type), scale)


def stochastic_rounding_fp8(x: Tensor, rng: Tensor, output_type: torch.dtype = E4M3) -> Encode:
    return Encode(x, _fp8(output_type), noise=rng)


def dequantize_per_tensor_fp8(x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16) -> Decode:
    if scale.numel() != 1 or scale.ndim > x.ndim:
        raise Declined("more than one scale for the tensor")
    return Decode(Weight(_fp8(x.dtype), x, scale), output_type)


def quantize_nvfp4(x: Tensor, per_tensor_scale: Tensor, pad_16x: bool = False, hi_first: bool = True) -> Encode:
    return Encode(x, "nvfp4" if hi_first else "nvfp4_low_first", per_tensor_scale, pad=pad_16x)


def dequantize_nvfp4(
    qx: Tensor,
    per_tensor_scale: Tensor,
    block_scales: Tensor,
    output_type: torch.dtype = torch.bfloat16,
    hi_first: bool = True,
) -> Decode:
    if per_tensor_scale.numel() != 1 or block_scales.dtype != E4M3:
        raise Declined("nvfp4 takes one scale for the tensor and e4m3 for its blocks")
    return Decode(
        Weight("nvfp4" if hi_first else "nvfp4_low_first", qx, per_tensor_scale, block_scales, 16), output_type
    )


def quantize_mxfp8(x: Tensor, pad_32x: bool = False) -> Encode:
    return Encode(x, "mxfp8", pad=pad_32x)


def dequantize_mxfp8(qx: Tensor, block_scales: Tensor, output_type: torch.dtype = torch.bfloat16) -> Decode:
    return Decode(Weight("mxfp8", qx, None, block_scales, 32), output_type)


def _emulated_linear(name: str, dequantizer: Op, storage: Callable[..., Call]) -> Op:
    def dequantizing(dtype: torch.dtype, stored: Call) -> tuple[str, Call]:
        return dequantizer.name, stored | {"output_type": dtype}

    return float_linear(name, dequantizer.problem, dequantizing, storage)


def _block_scales(s: Sample, rows: int, blocks: int, low: int, high: int) -> Tensor:
    return s.bytes(cdiv(rows, 128) * 128, cdiv(blocks, 4) * 4, low=low, high=high)


def _fp8_storage(s: Sample, rows: int, columns: int, dtype: torch.dtype = E4M3) -> Call:
    return {"x": s.normal(rows, columns).mul_(50).to(dtype), "scale": s.near(columns**-0.5 / 50)}


def _nvfp4_storage(s: Sample, rows: int, columns: int) -> Call:
    return {
        "qx": s.bytes(rows, columns // 2),
        "per_tensor_scale": s.near(columns**-0.5 / 300),
        "block_scales": _block_scales(s, rows, columns // 16, 96, 120).view(E4M3),
    }


def _mxfp8_storage(s: Sample, rows: int, columns: int) -> Call:
    block_scales = _block_scales(s, rows, columns // 32, 113, 117).view(torch.float8_e8m0fnu)
    return {"qx": _fp8_storage(s, rows, columns)["x"], "block_scales": block_scales}


def _dequantizer(problem: Any, storage: Callable[..., Call], **variant: Any) -> Op:
    def build(s: Sample, rows: int, columns: int, **options: Any) -> Call:
        return storage(s, s.rows(rows), columns, **options) | {"output_type": s.dtype}

    extra = (case("e5m2", build, rows=77, columns=6144, **variant),) if variant else ()
    return Op(problem.__name__, "quantize", problem, DECODE, stream_cases(build) + extra)


def _quantizer(problem: Any, arguments: Callable[[Sample, Tensor], Call], **variant: Any) -> Op:
    def build(s: Sample, rows: int, columns: int, **options: Any) -> Call:
        x = s.normal(s.rows(rows), columns)
        return {"x": x, **arguments(s, x), **options}

    extra = (case("e5m2", build, rows=77, columns=6144, **variant),) if variant else ()
    return Op(problem.__name__, "quantize", problem, ENCODE, stream_cases(build) + extra)


_FP8 = _dequantizer(dequantize_per_tensor_fp8, _fp8_storage, dtype=FP8["e5m2"])
_NVFP4 = _dequantizer(dequantize_nvfp4, _nvfp4_storage)
_MXFP8 = _dequantizer(dequantize_mxfp8, _mxfp8_storage)

OPS = (
    _quantizer(quantize_per_tensor_fp8, lambda s, x: {"scale": s.near(0.03)}, output_type=FP8["e5m2"]),
    _quantizer(stochastic_rounding_fp8, lambda s, x: {"rng": s.bytes(*x.shape)}, output_type=FP8["e5m2"]),
    _quantizer(quantize_nvfp4, lambda s, x: {"per_tensor_scale": s.near(0.005), "pad_16x": True}),
    _quantizer(quantize_mxfp8, lambda s, x: {"pad_32x": True}),
    _FP8,
    _NVFP4,
    _MXFP8,
    _emulated_linear("fp8_linear", _FP8, _fp8_storage),
    _emulated_linear("nvfp4_linear", _NVFP4, _nvfp4_storage),
    _emulated_linear("mxfp8_linear", _MXFP8, _mxfp8_storage),
)
