"""Linears that stock ComfyUI would run by dequantizing the whole weight first, sent to the table's ops instead."""

from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from ..dispatch.backend import takes
from ..dispatch.decide import run
from .borrow import borrow, is_dense
from .origin import is_stock
from .undo import Patches


def direct_product(layer: Any, input: Tensor, quantized: bool = False) -> Tensor | None:
    """None where the call stays with ComfyUI. `quantized` says that it would reach the same op, by a slower way."""
    if torch.compiler.is_compiling() or comfy.model_management.in_training or is_dense(layer):
        return None
    loan = borrow(layer, input)
    if isinstance(loan, str) or not (loan.expands or quantized) or not takes({"input": input}):
        return None
    if input.requires_grad or torch.is_autocast_enabled(input.device.type):
        return None
    with loan as (op, call):
        return run(op, call) if op else torch.nn.functional.linear(**call)


def _linear(original: Callable[..., Tensor], layer: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Every release casts the weight in this method, wherever it then dequantizes it.
    stock = not torch.compiler.is_compiling() and is_stock(original)
    result = direct_product(layer, input, kwargs.get("weight_only_quant") is True) if stock else None
    return original(layer, input, *args, **kwargs) if result is None else result


def install(patches: Patches) -> None:
    def patch(operations: Any) -> Any:
        patches.wrap(operations.Linear, "forward_comfy_cast_weights", _linear)
        return operations

    patch(comfy.ops.disable_weight_init)
    # ComfyUI makes new classes for each quantized model.
    patches.wrap(comfy.ops, "mixed_precision_ops", lambda original, *args, **kwargs: patch(original(*args, **kwargs)))
    for operations in comfy.ops.manual_cast.__subclasses__():
        if operations.__module__ == "comfy.ops" and operations.__name__ == "MixedPrecisionOps":
            patch(operations)
