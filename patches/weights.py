"""Reading a loaded layer's weight as one of our formats."""

import dataclasses
from functools import cache
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..dispatch.candidates import PLAIN_TENSORS
from ..formats import fp8
from ..formats.base import Format
from ..formats.table import BY_LAYOUT
from ..internals.of_kitchen import QUANTIZED, quantized_parts
from ..kernels.plan import Declined
from ..kernels.problems import Weight
from .allocations import unrecorded


@cache
def _one(device: torch.device) -> Tensor:
    with unrecorded():
        return torch.ones((), dtype=torch.float32, device=device)


@cache
def _other_parameters(kind: type, format: Format) -> tuple[tuple[str, Any], ...]:
    """With their defaults. Any other value, as of `transposed`, means bytes in an order of its own."""
    known = ("orig_dtype", "orig_shape", *format.parameters)
    return tuple((field.name, field.default) for field in dataclasses.fields(kind) if field.name not in known)


def stored_weight(tensor: Any) -> Weight | None:
    """A layer's weight as our kernels read it. None for a dense one, or a layout that we do not know."""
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
    if data.ndim != 2 or len(params.orig_shape) != 2:
        return None
    rows, columns = params.orig_shape
    if (rows, columns) == (len(data), weight.columns):
        return weight
    # A format that fixes its block is padded to whole ones, along both axes.
    padded = 0 <= len(data) - rows < format.block and 0 <= weight.columns - columns < format.block
    return weight._replace(data=data[:rows], padding=weight.columns - columns) if padded else None
