"""Which of the table's ops a layer will call, known before it is loaded."""

from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor

from ..formats import dense, fp8
from ..formats.base import Format
from ..formats.table import BY_LAYOUT
from ..internals.of_kitchen import QUANTIZED, quantized_parts
from . import gguf
from .borrow import is_emulated
from .weights import stored_weight


def linear_ops(layer: Any, dtype: torch.dtype, fused: bool = False) -> set[str]:
    """For an input of this dtype, and none for a module that is no linear. `fused` is for a fused block's."""
    tensor = _weight_of(layer)
    if gguf.is_gguf(layer) and (blocks := gguf.format_of(layer)):
        return _named(blocks.float_linear if blocks.packed or dtype == torch.float32 else None)
    if type(tensor) is not QuantizedTensor:
        if dtype == torch.float32 and (halves := dense.BY_DTYPE.get(getattr(tensor, "dtype", dtype))):
            return _named(halves.float_linear)
        unscaled = fp8.BY_DTYPE.get(getattr(tensor, "dtype", dtype))
        return _named(unscaled.float_linear) if unscaled and not isinstance(layer, comfy.ops.fp8_ops.Linear) else set()
    format, weight = _format_of(tensor), stored_weight(tensor)
    if format is None:
        return set()
    dequantizer = format.dequantizer if weight is None else format.dequantizer_for(weight)
    same_dtype = dtype == tensor.params.orig_dtype
    if not is_emulated(layer):
        if format.int8_linear:
            return _named(format.int8_linear, format.fused_gemm if fused else None)
        return _named(format.input_quantizer, None if same_dtype else dequantizer)
    if format.int8_linear and same_dtype:
        return _named(format.int8_linear, dequantizer)  # which of them depends on the version of ComfyUI
    return _named(format.float_linear if weight is not None and format.float_linear else dequantizer)


def merge_ops(layer: Any) -> set[str]:
    """What merging a LoRA into it calls, in ComfyUI's dtype for LoRAs."""
    tensor = _weight_of(layer)
    if type(tensor) is not QuantizedTensor:
        unscaled = None if tensor is None else fp8.BY_DTYPE.get(tensor.dtype)
        return _named(unscaled.requantizer) if unscaled else set()
    format, weight = _format_of(tensor), stored_weight(tensor)
    if format is None:
        return set()
    if weight is None:
        return set(format.merge_ops())
    return set(format.merge_ops(weight.rotation > 0, weight.scale is not None and weight.scale.ndim > 0))


def _format_of(tensor: QuantizedTensor) -> Format | None:
    if QUANTIZED.misfit:
        return None
    layout, _, _ = quantized_parts(tensor)
    return BY_LAYOUT.get(layout)


def _weight_of(layer: Any) -> Any:
    weight = getattr(layer, "weight", None)
    return weight if hasattr(layer, "in_features") and isinstance(weight, torch.Tensor) else None


def _named(*names: str | None) -> set[str]:
    return {name for name in names if name}
