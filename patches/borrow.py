"""A layer's weight in its stored form, on loan from ComfyUI for one GEMM.

Offloading reuses one buffer for each stream, so nothing borrowed may outlive its `with` unless the loan is `resident`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy.model_management
import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..dispatch.backend import claimed_elsewhere
from ..dispatch.candidates import PLAIN_TENSORS, is_plain
from ..dispatch.decide import ours_leads, run
from ..dispatch.scope import current_scope
from ..dispatch.table import OPS
from ..formats import dense
from ..formats.base import Format
from ..internals.of_comfyui import DYNAMIC_HANDLE, FULL_PRECISION, INNER_FORWARD, QUANTIZED_LINEARS, loaded_dtype
from ..internals.of_kitchen import QUANTIZED
from ..internals.of_torch import parameters_of
from ..kernels.low_rank import add_low_rank, dense_linear
from ..kernels.problems import FLOATS, Weight
from ..ops.float_linears import float_call, with_epilogue
from ..ops.op import Call, Op
from . import gguf
from .lora import LowRank, Term, Unmerged, is_patched, stacked, terms_of, unmerged
from .origin import has_stock_forward, is_own_method, is_stock
from .weights import stored_weight

NATIVE = "ComfyUI multiplies it in its own format"
_PATCHED = "its weight is patched on every call"
_FEWEST_AT_ONCE = 2048  # rows that keep a GPU busy


def has_plain_forward(layer: Any) -> bool:
    """Whether its class's `forward` does nothing but the GEMM, so that a loan can stand in for all of it."""
    kind = type(layer)
    if not hasattr(kind, "forward_comfy_cast_weights"):
        return False
    return "pre_quant_scale" not in parameters_of(layer) if has_stock_forward(kind) else gguf.is_gguf(layer)


def is_plain_linear(layer: Any) -> bool:
    """The same of the layer itself, whose `forward` a bypass LoRA replaces."""
    return has_plain_forward(layer) and ("forward" not in vars(layer) or is_own_method(layer, "forward"))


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
    low_rank: LowRank | None = None  # LoRAs that `weight` lacks

    def call(self, input: Tensor) -> tuple[Op, Call]:
        """The table's op and its arguments, for a `Weight`. With `int8_rows`, it leaves out `low_rank`."""
        weight: Any = self.weight
        if self.int8_rows:
            return OPS[weight.format.int8_linear], weight.format.int8_call(input, weight, self.bias)
        call = float_call(input, weight, self.bias)
        if self.low_rank:
            call |= self.low_rank._asdict()
        if input.dtype == torch.float32 and current_scope().setting.one_pass:
            call["one_pass"] = True
        return OPS[weight.format.float_linear], call

    def linear(self, input: Tensor, **epilogue: Tensor) -> Tensor:
        """`epilogue` is as for `with_epilogue`."""
        weight, low_rank = self.weight, self.low_rank
        if not isinstance(weight, Weight):
            if low_rank:
                return with_epilogue(dense_linear(input, weight, self.bias, *low_rank), **epilogue)
            return with_epilogue(torch.nn.functional.linear(input, weight, self.bias), **epilogue)
        op, call = self.call(input)
        if self.int8_rows:
            y = run(op, call)
            return with_epilogue(add_low_rank(y, input, *low_rank) if low_rank else y, **epilogue)
        if input.dtype == torch.float32 and not epilogue and input.is_contiguous():
            at_once = max(len(weight.data), _FEWEST_AT_ONCE)
            if input.shape[:-1].numel() > at_once:
                return _in_pieces(op, call, at_once)
        return run(op, call | epilogue if epilogue else call)

    def outputs(self, part: slice) -> "Borrowed | None":
        """The layer with only some of its outputs. None where that would rotate the input again, or split a block."""
        weight, bias = self.weight, None if self.bias is None else self.bias[part]
        low_rank = self.low_rank and self.low_rank._replace(up=self.low_rank.up[part])
        if not isinstance(weight, Weight):
            return Borrowed(weight[part], bias, False, low_rank) if is_plain(weight) else None
        if weight.block_scales is not None or (weight.rotation and not self.int8_rows):
            return None
        if any(edge % weight.format.rows_together for edge in part.indices(len(weight.data))[:2]):
            return None
        scale = weight.scale if weight.scale is None or weight.scale.numel() == 1 else weight.scale[part]
        return Borrowed(weight._replace(data=weight.data[part], scale=scale), bias, self.int8_rows, low_rank)


def _in_pieces(op: Op, call: Call, at_once: int) -> Tensor:
    """fp32 rows are copied into 16-bit parts. This keeps that copy to the size of the weight that stock expands."""
    input, outputs = call["input"], len(call["data"])
    result = input.new_empty(*input.shape[:-1], outputs)
    for rows, out in zip(input.flatten(0, -2).split(at_once), result.view(-1, outputs).split(at_once), strict=True):
        run(op, call | {"input": rows, "out": out})
    return result


class Loan:
    """`with loan as borrowed:` has the layer's weight and bias on the input's device."""

    __slots__ = ("_input", "_int8_rows", "_layer", "_lent", "_stored", "_tensor", "_unmerged")

    def __init__(
        self, layer: Any, input: Tensor, tensor: Tensor, stored: Weight | None, int8_rows: bool,
        unmerged: Unmerged | None,
    ) -> None:  # fmt: skip
        self._layer, self._input, self._tensor, self._stored, self._int8_rows = layer, input, tensor, stored, int8_rows
        self._unmerged = unmerged

    @property
    def expands(self) -> bool:
        """Whether stock would, or might, make a copy of the whole weight for this call."""
        return self._unmerged is not None or (self._stored is not None and not self._int8_rows)

    @property
    def resident(self) -> bool:
        """Whether it lends the layer's own memory and nothing else, which then outlasts the loan."""
        bias = _parameter(self._layer, "bias")
        return self._unmerged is None and _is_resident(self._layer, self._tensor, bias, self._input)

    def __enter__(self) -> Borrowed:
        if self._unmerged is None:
            return self._lend()
        with self._unmerged as unmerged:
            return self._lend()._replace(low_rank=unmerged.low_rank)

    def _lend(self) -> Borrowed:
        layer, input, tensor, stored = self._layer, self._input, self._tensor, self._stored
        dtype, bias = input.dtype, _parameter(layer, "bias")
        if _is_resident(layer, tensor, bias, input) and not layer.bias_function:
            self._lent, bias = None, bias if bias is None or bias.dtype == dtype else bias.to(dtype)
        else:
            # Asked for its own dtype, ComfyUI moves a weight without dequantizing it.
            self._lent = tensor, bias, _ = comfy.ops.cast_bias_weight(
                layer,
                dtype=dtype if stored is None else tensor.dtype,
                device=input.device,
                bias_dtype=dtype,
                offloadable=True,
                compute_dtype=dtype,
                want_requant=self._int8_rows,
            )
            if stored is not None:  # the copy may have been laid out anew, or merged into floats
                same = type(tensor) in PLAIN_TENSORS and tensor.dtype == stored.data.dtype
                stored = stored._replace(data=tensor) if same else stored_weight(tensor)
        if stored is not None and (self._int8_rows or stored.format.float_linear):
            return Borrowed(stored, bias, self._int8_rows)
        tensor = tensor.to(dtype)
        if type(tensor) is QuantizedTensor and not self._int8_rows:  # comfy-kitchen's GEMM would quantize the rows
            tensor = tensor.dequantize()
        return Borrowed(tensor, bias)

    def __exit__(self, *error: object) -> None:
        if self._lent:
            comfy.ops.uncast_bias_weight(self._layer, *self._lent)


class GgufLoan(NamedTuple):
    """A `Loan` of a layer that moves its own weight."""

    stored: gguf.Stored
    input: Tensor
    terms: list[Term]
    as_stored: bool  # or else cast to the input's type, for torch's GEMM
    expands: bool = True

    @property
    def resident(self) -> bool:
        return not self.terms and self.stored.weight.data.device == self.input.device

    def __enter__(self) -> Borrowed:
        (weight, bias, _), input = self.stored, self.input
        non_blocking = comfy.model_management.device_supports_non_blocking(input.device)
        if weight.data.device != input.device:
            weight = weight._replace(data=weight.data.to(input.device, non_blocking=non_blocking))
        bias = None if bias is None else bias.to(input.device, input.dtype, non_blocking)
        low_rank = stacked(self.terms, (len(weight.data), weight.columns), input)
        return Borrowed(weight if self.as_stored else weight.data.to(input.dtype), bias, False, low_rank)

    def __exit__(self, *error: object) -> None:
        pass


def _ours_leads(format: Format, input: Tensor, rows: int) -> bool:
    return ours_leads(OPS[format.float_linear or ""], input, rows)


def _for_fp32_rows(tensor: Tensor, input: Tensor, rows: int) -> Weight | None:
    """A 16-bit weight, if our GEMM is to read it where stock would make an fp32 copy."""
    format = dense.BY_DTYPE.get(tensor.dtype) if input.dtype == torch.float32 else None
    return Weight(format, tensor) if format and tensor.ndim == 2 and _ours_leads(format, input, rows) else None


def _borrow_gguf(layer: Any, input: Tensor, bypass: Sequence[Term], rows: int) -> GgufLoan | str:
    stored = gguf.stored(layer, input.dtype)
    if isinstance(stored, str):
        return stored
    weight = stored.weight
    terms = terms_of(stored.patches, (len(weight.data), weight.columns)) if stored.patches else []
    if terms is None:
        return _PATCHED
    packed, eager = weight.format.packed, current_scope().setting.kernel_for("linear") == "eager"
    if eager or (packed and not _ours_leads(weight.format, input, rows)):
        return "ComfyUI-GGUF's own code is the choice for it"
    return GgufLoan(stored, input, [*terms, *bypass], packed or bool(_for_fp32_rows(weight.data, input, rows)))


def borrow(layer: Any, input: Tensor, bypass: Sequence[Term] = (), rows: int | None = None) -> Loan | GgufLoan | str:
    """A loan of a layer for `input @ weight.T + bias` at stock's precision, or why there is none.

    It does not look at what the layer does to its input first: hooks, an altered `forward`, a `pre_quant_scale`.
    `bypass` is for a caller that stands in for the layer's bypass LoRAs too, and `rows` for an `input` that only
    has the type and the device.
    """
    if not is_plain(input) or input.dtype not in FLOATS:
        return "its input is not plain floats"
    rows = input.shape[:-1].numel() if rows is None else rows
    if gguf.is_gguf(layer):
        return _borrow_gguf(layer, input, bypass, rows)
    tensor, lora = _parameter(layer, "weight"), None
    if (bypass or is_patched(layer)) and (lora := unmerged(layer, input, bypass)) is None:
        return _PATCHED
    gemm = vars(layer).get(INNER_FORWARD) or getattr(type(layer), INNER_FORWARD, None)
    if gemm and not is_stock(gemm):
        return "another pack computes its GEMM"
    if not is_stock(comfy.ops.cast_bias_weight):
        return "another pack lends its weight"
    if type(tensor) in PLAIN_TENSORS and tensor.dtype in FLOATS:
        as_stored = loaded_dtype(tensor) == tensor.dtype
        return Loan(layer, input, tensor, _for_fp32_rows(tensor, input, rows) if as_stored else None, False, lora)
    if type(tensor) is QuantizedTensor and (misfit := QUANTIZED.misfit or QUANTIZED_LINEARS.misfit):
        return misfit
    weight = stored_weight(tensor)
    if weight is None or not (weight.format.float_linear or weight.format.int8_linear):
        return "its weight is in a layout that we do not read"
    if type(tensor) in PLAIN_TENSORS:
        if loaded_dtype(tensor) != tensor.dtype:
            return "its weight is cast as it is loaded"
        if isinstance(layer, comfy.ops.fp8_ops.Linear) and not (layer.weight_function or layer.bias_function):
            return NATIVE
        return Loan(layer, input, tensor, weight, False, lora)
    format, emulated = weight.format, is_emulated(layer)
    if emulated:
        if format.int8_linear and input.dtype == tensor.params.orig_dtype:
            return "whether its input is rounded to int8 depends on the version of ComfyUI"
        stock_op = format.dequantizer_for(weight)
    elif format.int8_linear:
        stock_op = format.int8_linear
    elif format.input_quantizer and _is_one_row(input) and _ours_leads(format, input, 1):
        # One row is bound by reading the weight, so quantizing it for the matrix units only adds launches and error.
        stock_op = format.input_quantizer
    else:
        return NATIVE
    if claimed_elsewhere(OPS[stock_op]):
        return f"another pack, or `use_backend`, has a say in {stock_op}"
    return Loan(layer, input, tensor, weight, stock_op == format.int8_linear, lora)


def _is_one_row(input: Tensor) -> bool:
    return input.ndim > 0 and 0 < input.numel() == input.shape[-1]
