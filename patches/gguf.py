"""The linears of ComfyUI-GGUF, known by what they hold and do. That pack is never imported."""

import copy
import os
from collections.abc import Hashable
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..formats import dense, gguf
from ..formats.base import Format
from ..internals.of_comfyui import DYNAMIC_HANDLE
from ..internals.of_torch import PARAMETERS
from ..kernels.problems import FLOATS, Weight
from ..ops.sample import Sample
from .origin import is_hosts_wrapper, is_stock

_ITS_GEMM = "forward_ggml_cast_weights"
_METHODS = (_ITS_GEMM, "forward_comfy_cast_weights", "cast_bias_weight", "get_weight")
_TAGS = frozenset({"tensor_type", "tensor_shape", "patches", "is_largest_weight"})
_FORMATS: dict[str, Format] = {**gguf.BY_TYPE, "BF16": dense.BF16, "F16": dense.FP16}

# For each class: its code when it was last looked at, and what was found out about that.
_findings: WeakKeyDictionary[type, tuple[list[Any], dict[Hashable, bool]]] = WeakKeyDictionary()


class Stored(NamedTuple):
    """Wherever the layer keeps it."""

    weight: Weight
    bias: Tensor | None
    patches: list[Any]  # a `ModelPatcher`'s, which that pack merges on every call


def is_gguf(layer: Any) -> bool:
    return hasattr(type(layer), _ITS_GEMM) and "in_features" in vars(layer)


def type_of(tensor: Any) -> str:
    return getattr(getattr(tensor, "tensor_type", None), "name", "")


def format_of(layer: Any) -> Format | None:
    return _FORMATS.get(type_of(layer.weight))


def _computes_as_we_do(layer: Any, format: Format) -> bool:
    """On a small weight of this type. Forks have the same names, and may store or compute something else."""
    draw, twin = Sample("cpu", torch.float32), copy.copy(layer)
    weight, input = format.sample(draw, 4, 256), draw.normal(2, 256)
    data = weight.data.view(torch.uint8) if format is dense.BF16 else weight.data
    try:
        tagged = type(layer.weight)(data, tensor_type=layer.weight.tensor_type, tensor_shape=torch.Size((4, 256)))
        # The pack passes over these, which ComfyUI sets when it unloads a part of a model that has a LoRA.
        functions = [torch.neg] * bool(layer.weight_function)
        vars(twin).update({PARAMETERS: {}}, weight=tagged, bias=None, weight_function=functions, bias_function=[])
        theirs, ours = getattr(twin, _ITS_GEMM)(input), input @ format.codes(weight).float().T
        return bool((theirs - ours).norm() < 0.02 * ours.norm())
    except Exception:  # another's code may raise anything
        return False


def _is_one_packs(code: list[Any]) -> bool:
    """Whether no other pack has replaced a part of it. Before torch 2.8, one method has a decorator of torch's."""
    folders = set()
    for function in code:
        while is_hosts_wrapper(function):
            function = function.__wrapped__
        folders.add(os.path.dirname(function.__code__.co_filename) if type(function) is FunctionType else None)
    return len(folders) == 1 and None not in folders


def _is_understood(layer: Any, format: Format) -> bool:
    kind, state = type(layer), vars(layer)
    if DYNAMIC_HANDLE in state or not state.keys().isdisjoint(_METHODS) or not is_stock(kind.forward):
        return False
    code = [getattr(kind, name, None) for name in _METHODS]
    code.append(getattr(code[-1], "__globals__", {}).get("dequantize_tensor"))
    if kind not in _findings or _findings[kind][0] != code:
        _findings[kind] = code, {}
    found, key = _findings[kind][1], (format, bool(layer.weight_function))
    if key not in found:
        found[key] = _is_one_packs(code) and _computes_as_we_do(layer, format)
    return found[key]


def is_bare_norm(layer: Any) -> bool:
    """Whether it is that pack's layer norm with no weight, for which it calls ComfyUI's own."""
    kind = type(layer)
    if not (hasattr(kind, _ITS_GEMM) and isinstance(layer, torch.nn.LayerNorm) and layer.weight is None):
        return False
    code = [getattr(kind, name, None) for name in (*_METHODS, "is_ggml_quantized")]
    if kind not in _findings or _findings[kind][0] != code:
        _findings[kind] = code, {"bare": _is_one_packs(code) and _norms_as_we_do(layer)}
    return _findings[kind][1]["bare"] and is_stock(kind.forward) and vars(layer).keys().isdisjoint(_METHODS)


def _norms_as_we_do(layer: Any) -> bool:
    input = Sample("cpu", torch.float32).normal(2, *layer.normalized_shape) + 1
    try:
        ours = torch.nn.functional.layer_norm(input, layer.normalized_shape, eps=layer.eps)
        return torch.allclose(layer.forward_comfy_cast_weights(input), ours)
    except Exception:  # another's code may raise anything
        return False


def stored(layer: Any, dtype: torch.dtype) -> Stored | str:
    """The layer for an input of this type, or why it stays with its own pack."""
    tensor, bias, format = layer.weight, layer.bias, format_of(layer)
    if format is None:
        return "its GGUF type is not one that we read"
    tags = vars(tensor)
    if not all(name in _TAGS or name[0] == "_" for name in tags) or not _is_understood(layer, format):
        return "its GGUF layer is not as we know it"
    if format is dense.FP16 and (layer.weight_function or layer.bias_function or tags.get("patches")):
        return "its weight is patched on every call"  # by ComfyUI's own code, which takes this type
    if dtype == torch.float32 and format.packed and getattr(layer, "dequant_dtype", None) in ("target", dtype):
        return "its loader is set to dequantize in fp32"
    if bias is not None:
        if type_of(bias) not in ("", "F32", "F16") or vars(bias).get("patches"):
            return "its bias is quantized"
        bias = bias.as_subclass(Tensor)
    data, shape = tensor.as_subclass(Tensor), tuple(tensor.shape)
    if len(shape) != 2 or 0 in shape or not data.is_contiguous() or data.numel() % shape[0]:
        return "its weight is not a matrix"
    weight = Weight(format, data.view(shape[0], -1).view(format.dtypes[0]))
    whole = not isinstance(format, gguf.Gguf) or weight.data.shape[1] % format.size == 0
    if not whole or weight.columns != shape[1] or not (bias is None or bias.dtype in FLOATS):
        return "its rows are not whole blocks"
    return Stored(weight, bias, [patch for patches, _ in tags.get("patches", ()) for patch in patches])
