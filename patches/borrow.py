"""A layer's weight in its stored form, on loan from ComfyUI for one GEMM.

Offloading reuses one buffer for each stream, so nothing borrowed may outlive its `with` unless the loan is `resident`.
"""

import dataclasses
from functools import cache
from typing import Any, NamedTuple

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..dispatch.backend import claimed_elsewhere
from ..dispatch.candidates import PLAIN_TENSORS, is_plain
from ..dispatch.decide import ours_leads, run
from ..dispatch.table import OPS
from ..formats import fp8
from ..formats.base import Format
from ..formats.table import BY_LAYOUT
from ..internals.of_comfyui import DYNAMIC_HANDLE, FULL_PRECISION, INNER_FORWARD, QUANTIZED_LINEARS, loaded_dtype
from ..internals.of_kitchen import QUANTIZED, quantized_parts
from ..internals.of_torch import parameters_of
from ..kernels.plan import Declined
from ..kernels.problems import FLOATS, Weight
from ..ops.float_linears import float_call, with_epilogue
from ..ops.op import Call, Op
from .allocations import unrecorded
from .origin import has_stock_forward, is_stock


@cache
def _one(device: torch.device) -> Tensor:
    with unrecorded():
        return torch.ones((), dtype=torch.float32, device=device)


@cache
def _other_parameters(kind: type, format: Format) -> tuple[tuple[str, Any], ...]:
    """With their defaults. Any other value, as of `transposed` or `tiled`, means bytes in an order of its own."""
    known = ("orig_dtype", "orig_shape", *format.parameters)
    return tuple((field.name, field.default) for field in dataclasses.fields(kind) if field.name not in known)


def stored_weight(tensor: Any) -> Weight | None:
    """A layer's weight as our kernels read it. None for a dense one, a padded one, or a layout that we do not know."""
    if type(tensor) in PLAIN_TENSORS:
        unscaled = fp8.BY_DTYPE.get(tensor.dtype)
        return None if unscaled is None else Weight(unscaled, tensor, _one(tensor.device))
    if type(tensor) is not QuantizedTensor or QUANTIZED.misfit:
        return None
    layout, data, params = quantized_parts(tensor)
    if (format := BY_LAYOUT.get(layout)) is None:
        return None
    kind: type = type(params)
    for name, default in _other_parameters(kind, format):
        if getattr(params, name) is not default:
            return None
    try:
        weight = format.of_layer(data, params)
    except (Declined, ValueError):
        return None
    return weight if data.ndim == 2 and (data.shape[0], weight.columns) == params.orig_shape else None


def is_plain_linear(layer: Any) -> bool:
    """Whether its `forward` does nothing but the GEMM, so that a loan can stand in for all of it."""
    kind = type(layer)
    return (
        hasattr(kind, "forward_comfy_cast_weights")
        and has_stock_forward(kind)
        and "pre_quant_scale" not in parameters_of(layer)
    )


def _is_resident(layer: Any, weight: Tensor, bias: Tensor | None, input: Tensor) -> bool:
    """Whether ComfyUI would lend these as they are. Asking it takes a fifth of a one-row GEMM's time."""
    device = input.device
    return weight.device == device and (bias is None or bias.device == device) and DYNAMIC_HANDLE not in vars(layer)


def _parameter(layer: Any, name: str) -> Any:
    """As `getattr`, which in a module first fails to find an attribute."""
    parameters = parameters_of(layer)
    return parameters[name] if name in parameters else getattr(layer, name)


def _flag(layer: Any, name: str, default: bool) -> bool:
    """Set on the layer or on its class. A module is slow to find that it lacks an attribute."""
    return getattr(layer, name) if name in vars(layer) or hasattr(type(layer), name) else default


def is_emulated(layer: Any) -> bool:
    """Whether ComfyUI dequantizes the layer's `QuantizedTensor`, rather than multiply it in its own format."""
    return _flag(layer, FULL_PRECISION, True) or _flag(layer, "comfy_force_cast_weights", False)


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


class Borrowed(NamedTuple):
    """Dynamic VRAM can hand over a dense weight for a quantized layer too, while it merges a LoRA."""

    weight: Weight | Tensor
    bias: Tensor | None
    int8_rows: bool = False  # whether the layer quantizes its input

    def call(self, input: Tensor) -> tuple[Op, Call]:
        """The table's op that computes the layer, and its arguments. For a weight that is not dense."""
        weight: Any = self.weight
        if self.int8_rows:
            return OPS[weight.format.int8_linear], weight.format.int8_call(input, weight, self.bias)
        return OPS[weight.format.float_linear], float_call(input, weight, self.bias)

    def linear(self, input: Tensor, **epilogue: Tensor) -> Tensor:
        """`epilogue` is as for `with_epilogue`."""
        if not isinstance(self.weight, Weight):
            return with_epilogue(torch.nn.functional.linear(input, self.weight, self.bias), **epilogue)
        op, call = self.call(input)
        if not epilogue:
            return run(op, call)
        return with_epilogue(run(op, call), **epilogue) if self.int8_rows else run(op, call | epilogue)

    def outputs(self, part: slice) -> "Borrowed | None":
        """The layer with only some of its outputs. None where that would rotate the input again, or split a block."""
        weight, bias = self.weight, None if self.bias is None else self.bias[part]
        if not isinstance(weight, Weight):
            return Borrowed(weight[part], bias)
        if weight.block_scales is not None or weight.scale is None or (weight.rotation and not self.int8_rows):
            return None
        scale = weight.scale if weight.scale.numel() == 1 else weight.scale[part]
        return self._replace(weight=weight._replace(data=weight.data[part], scale=scale), bias=bias)


class Loan:
    """`with loan as borrowed:` has the layer's weight and bias on the input's device."""

    __slots__ = ("_input", "_int8_rows", "_layer", "_lent", "_stored", "_tensor")

    def __init__(self, layer: Any, input: Tensor, tensor: Tensor, stored: Weight | None, int8_rows: bool) -> None:
        self._layer, self._input, self._tensor, self._stored, self._int8_rows = layer, input, tensor, stored, int8_rows

    @property
    def expands(self) -> bool:
        """Whether stock would dequantize the whole weight for this call."""
        return self._stored is not None and not self._int8_rows

    @property
    def resident(self) -> bool:
        """Whether it lends the layer's own memory, which then outlasts the loan."""
        return _is_resident(self._layer, self._tensor, _parameter(self._layer, "bias"), self._input)

    def __enter__(self) -> Borrowed:
        input, tensor, stored = self._input, self._tensor, self._stored
        dtype, bias = input.dtype, _parameter(self._layer, "bias")
        if _is_resident(self._layer, tensor, bias, input):
            self._lent, bias = None, bias if bias is None or bias.dtype == dtype else bias.to(dtype)
        else:
            # Asked for its own dtype, ComfyUI moves a weight without dequantizing it.
            self._lent = tensor, bias, _ = comfy.ops.cast_bias_weight(
                self._layer,
                dtype=dtype if stored is None else tensor.dtype,
                device=input.device,
                bias_dtype=dtype,
                offloadable=True,
                compute_dtype=dtype,
                want_requant=self._int8_rows,
            )
            stored = None if stored is None else stored_weight(tensor)  # the copy may have been laid out anew
        return Borrowed(tensor.to(dtype), bias) if stored is None else Borrowed(stored, bias, self._int8_rows)

    def __exit__(self, *error: object) -> None:
        if self._lent:
            comfy.ops.uncast_bias_weight(self._layer, *self._lent)


def borrow(layer: Any, input: Tensor) -> Loan | str:
    """A loan of one of ComfyUI's layers for `input @ weight.T + bias` at stock's precision, or why there is none.

    It does not look at what the layer does to its input first: hooks, an altered `forward`, a `pre_quant_scale`.
    """
    tensor = _parameter(layer, "weight")
    if layer.weight_function or layer.bias_function:
        return "its weight is patched on every call"
    gemm = vars(layer).get(INNER_FORWARD) or getattr(type(layer), INNER_FORWARD, None)
    if gemm and not is_stock(gemm):
        return "another pack computes its GEMM"
    if not is_stock(comfy.ops.cast_bias_weight):
        return "another pack lends its weight"
    if not is_plain(input) or input.dtype not in FLOATS:
        return "its input is not plain floats"
    if type(tensor) in PLAIN_TENSORS and tensor.dtype in FLOATS:
        return Loan(layer, input, tensor, None, False)
    if type(tensor) is QuantizedTensor and (misfit := QUANTIZED.misfit or QUANTIZED_LINEARS.misfit):
        return misfit
    weight = stored_weight(tensor)
    if weight is None or not weight.format.float_linear:
        return "its weight is in a layout that we do not read"
    if type(tensor) in PLAIN_TENSORS:
        if loaded_dtype(tensor) != tensor.dtype:
            return "its weight is cast as it is loaded"
        if isinstance(layer, comfy.ops.fp8_ops.Linear):
            return "ComfyUI multiplies it in fp8"
        return Loan(layer, input, tensor, weight, False)
    format, emulated = weight.format, is_emulated(layer)
    if emulated:
        if format.int8_linear and input.dtype == tensor.params.orig_dtype:
            return "whether its input is rounded to int8 depends on the version of ComfyUI"
        stock_op = format.dequantizer_for(weight)
    elif format.int8_linear:
        stock_op = format.int8_linear
    elif format.input_quantizer and _is_one_row(input) and ours_leads(OPS[weight.format.float_linear], input, 1):
        # One row is bound by reading the weight, so quantizing it for the matrix units only adds launches and error.
        stock_op = format.input_quantizer
    else:
        return "ComfyUI multiplies it in its own format"
    if claimed_elsewhere(OPS[stock_op]):
        return f"another pack, or `use_backend`, has a say in {stock_op}"
    return Loan(layer, input, tensor, weight, stock_op == format.int8_linear)


def _is_one_row(input: Tensor) -> bool:
    return input.ndim > 0 and 0 < input.numel() == input.shape[-1]
