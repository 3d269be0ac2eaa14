"""A layer's weight in its stored form, on loan from ComfyUI for one product.

Offloading reuses one buffer for each stream, so nothing borrowed may outlive its `with` unless the loan is `resident`.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..dispatch.candidates import PLAIN_TENSORS
from ..dispatch.table import OPS
from ..kernels.problems import FLOATS, FP8
from ..ops.op import Call, Op
from .origin import has_stock_forward, is_stock


class _Product(NamedTuple):
    op: str
    call: Callable[[Tensor, Tensor | None, Tensor, Any], Call]  # from input, bias, stored data and its parameters


def _fp8(input: Tensor, bias: Tensor | None, data: Tensor, p: Any) -> Call:
    return {"input": input, "bias": bias, "x": data, "scale": _one(data.device) if p is None else p.scale}


def _nvfp4(input: Tensor, bias: Tensor | None, data: Tensor, p: Any) -> Call:
    return {"input": input, "bias": bias, "qx": data, "per_tensor_scale": p.scale, "block_scales": p.block_scale}


def _mxfp8(input: Tensor, bias: Tensor | None, data: Tensor, p: Any) -> Call:
    return {"input": input, "bias": bias, "qx": data, "block_scales": p.scale}


def _int8_float(input: Tensor, bias: Tensor | None, data: Tensor, p: Any) -> Call:
    return {"input": input, "bias": bias, "q": data, "scale": p.scale, "group_size": p.convrot * p.convrot_groupsize}


def _int8(input: Tensor, bias: Tensor | None, data: Tensor, p: Any) -> Call:
    rotation = {"convrot": p.convrot, "convrot_groupsize": p.convrot_groupsize}
    return {"x": input, "weight": data, "weight_scale": p.scale, "bias": bias, "out_dtype": input.dtype, **rotation}


def _w4a8_storage(data: Tensor, p: Any) -> Call:
    shared = ("s_channel", "codebook", "correction", "group_size", "convrot_groupsize")
    return {"qdata": data, "s_rel": p.scale, **{name: getattr(p, name) for name in shared}}


def _w4a8_float(input: Tensor, bias: Tensor | None, data: Tensor, p: Any) -> Call:
    return {"input": input, "bias": bias, **_w4a8_storage(data, p)}


def _w4a8(input: Tensor, bias: Tensor | None, data: Tensor, p: Any) -> Call:
    return {"x": input, "bias": bias, "out_dtype": input.dtype, **_w4a8_storage(data, p)}


_FP8 = _Product("fp8_linear", _fp8)
# By comfy-kitchen's name for the layout: the product with a float input, and the one that rounds its input to int8.
_PRODUCTS: dict[str, tuple[_Product, _Product | None]] = {
    "TensorCoreFP8Layout": (_FP8, None),
    "TensorCoreFP8E4M3Layout": (_FP8, None),
    "TensorCoreFP8E5M2Layout": (_FP8, None),
    "TensorCoreNVFP4Layout": (_Product("nvfp4_linear", _nvfp4), None),
    "TensorCoreMXFP8Layout": (_Product("mxfp8_linear", _mxfp8), None),
    "TensorWiseINT8Layout": (_Product("int8_float_linear", _int8_float), _Product("int8_linear", _int8)),
    "AsymW4A8Int8Layout": (_Product("w4a8_float_linear", _w4a8_float), _Product("w4a8_int8_linear", _w4a8)),
}
_KNOWN_PARAMETERS = {"scale", "orig_dtype", "orig_shape", "block_scale", "convrot", "convrot_groupsize"}
_KNOWN_PARAMETERS |= {"s_channel", "codebook", "correction", "group_size"}
_UNSCALED = tuple(FP8.values())


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


@cache
def _other_parameters(kind: type) -> tuple[tuple[str, Any], ...]:
    """With their defaults. Any other value, as of `transposed` or `tiled`, means bytes in an order of its own."""
    return tuple((f.name, f.default) for f in dataclasses.fields(kind) if f.name not in _KNOWN_PARAMETERS)


def _is_canonical(weight: QuantizedTensor) -> bool:
    p, data = weight._params, weight._qdata
    kind: type = type(p)
    for name, default in _other_parameters(kind):
        if getattr(p, name) is not default:
            return False
    if data.ndim != 2:
        return False
    (rows, stored), (outputs, depth) = data.shape, p.orig_shape
    # Only the block floats pad, to a multiple of 16 or 32.
    return rows == outputs and stored <= depth and (weight._layout_cls != "TensorCoreNVFP4Layout" or depth % 16 == 0)


def is_plain_linear(layer: Any) -> bool:
    """Whether its `forward` does nothing but the product, so that a loan can stand in for all of it."""
    kind = type(layer)
    return (
        hasattr(kind, "forward_comfy_cast_weights")
        and has_stock_forward(kind)
        and "pre_quant_scale" not in layer._parameters
    )


def _is_resident(layer: Any, weight: Tensor, bias: Tensor | None, input: Tensor) -> bool:
    """Whether ComfyUI would lend these as they are. Asking it takes a fifth of a one-row product's time."""
    device = input.device
    return weight.device == device and (bias is None or bias.device == device) and "_v" not in vars(layer)


def _parameter(layer: Any, name: str) -> Any:
    """As `getattr`, which in a module first fails to find an attribute."""
    parameters = layer._parameters
    return parameters[name] if name in parameters else getattr(layer, name)


def is_dense(layer: Any) -> bool:
    """Whether its weight is plain floats."""
    weight = _parameter(layer, "weight")
    return type(weight) in PLAIN_TENSORS and weight.dtype in FLOATS


class Parameters:
    """`with Parameters(layer, input) as (weight, bias):` lends a norm's or a convolution's, in the input's type."""

    def __init__(self, layer: Any, input: Tensor) -> None:
        self._layer, self._input = layer, input

    def __enter__(self) -> tuple[Tensor, Tensor | None]:
        layer, input, self._lent = self._layer, self._input, None
        weight, bias = _parameter(layer, "weight"), _parameter(layer, "bias")
        ready = (
            type(weight) in PLAIN_TENSORS
            and weight.dtype == input.dtype
            and (bias is None or bias.dtype == input.dtype)
        )
        if not (ready and _is_resident(layer, weight, bias, input)) or layer.weight_function or layer.bias_function:
            self._lent = weight, bias, _ = comfy.ops.cast_bias_weight(layer, input, offloadable=True)
        return weight, bias

    def __exit__(self, *error: object) -> None:
        if self._lent:
            comfy.ops.uncast_bias_weight(self._layer, *self._lent)


class Loan:
    """`with loan as (op, call):` gives the table's op and the arguments with which it computes the layer.

    For a dense weight `op` is None and `call` suits `torch.nn.functional.linear`. Dynamic VRAM can hand over a dense
    weight for a quantized layer too, while it merges a LoRA.
    """

    __slots__ = ("_input", "_layer", "_lent", "_product", "_weight", "expands")

    def __init__(self, layer: Any, input: Tensor, weight: Tensor, product: _Product | None, expands: bool) -> None:
        self._layer, self._input, self._weight, self._product = layer, input, weight, product
        self.expands = expands  # whether stock would dequantize the whole weight for this call

    @property
    def resident(self) -> bool:
        """Whether it lends the layer's own memory, which then outlasts the loan."""
        return _is_resident(self._layer, self._weight, _parameter(self._layer, "bias"), self._input)

    def __enter__(self) -> tuple[Op | None, Call]:
        input, product = self._input, self._product
        dtype = input.dtype
        weight: Any = self._weight
        bias = _parameter(self._layer, "bias")
        if _is_resident(self._layer, weight, bias, input):
            self._lent, bias = None, bias if bias is None or bias.dtype == dtype else bias.to(dtype)
        else:
            # Asked for its own dtype, ComfyUI moves a weight without dequantizing it.
            self._lent = weight, bias, _ = comfy.ops.cast_bias_weight(
                self._layer,
                dtype=weight.dtype if product else dtype,
                device=input.device,
                bias_dtype=dtype,
                offloadable=True,
                compute_dtype=dtype,
                want_requant=bool(product) and not self.expands,
            )
        if product and type(weight) is QuantizedTensor:
            if weight is self._weight or _is_canonical(weight):  # a resident copy may have been laid out anew
                return OPS[product.op], product.call(input, bias, weight._qdata, weight._params)
        elif product and weight.dtype in _UNSCALED:
            return OPS[product.op], product.call(input, bias, weight, None)
        return None, {"input": input, "weight": weight.to(dtype), "bias": bias}

    def __exit__(self, *error: object) -> None:
        if self._lent:
            comfy.ops.uncast_bias_weight(self._layer, *self._lent)


def borrow(layer: Any, input: Tensor) -> Loan | str:
    """A loan of one of ComfyUI's layers for `input @ weight.T + bias` at stock's precision, or why there is none.

    It does not look at what the layer does to its input first: hooks, an altered `forward`, a `pre_quant_scale`.
    """
    weight = _parameter(layer, "weight")
    if layer.weight_function or layer.bias_function:
        return "its weight is patched on every call"
    state = vars(layer)  # a module is slow to find that it lacks an attribute
    product = state.get("_forward") or getattr(type(layer), "_forward", None)
    if product and not is_stock(product):
        return "another pack computes its product"
    if type(input) is not Tensor or input.dtype not in FLOATS:
        return "its input is not plain floats"
    if type(weight) in PLAIN_TENSORS:
        if weight.dtype in FLOATS:
            return Loan(layer, input, weight, None, False)
        if weight.dtype not in _UNSCALED or getattr(weight, "_model_dtype", weight.dtype) != weight.dtype:
            return f"its weight is {weight.dtype}"
        if isinstance(layer, comfy.ops.fp8_ops.Linear):
            return "ComfyUI multiplies it in fp8"
        return Loan(layer, input, weight, _FP8, True)
    if type(weight) is not QuantizedTensor or weight._layout_cls not in _PRODUCTS or not _is_canonical(weight):
        return "its weight is in a layout that we do not read"
    floats, integers = _PRODUCTS[weight._layout_cls]
    if state.get("_full_precision_mm", True) or state.get("comfy_force_cast_weights"):
        if integers and input.dtype == weight._params.orig_dtype:
            return "whether its input is rounded to int8 depends on the version of ComfyUI"
        return Loan(layer, input, weight, floats, True)
    return Loan(layer, input, weight, integers, False) if integers else "ComfyUI multiplies it in its own format"
