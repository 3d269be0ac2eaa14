"""Linears that stock ComfyUI would run by copying or expanding the whole weight, sent to the table's ops instead."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from ..dispatch.backend import takes
from ..dispatch.decide import decision_for, ours_leads, traits_of
from ..dispatch.table import OPS
from ..internals.of_comfyui import is_paged_in
from ..internals.of_torch import parameters_of
from ..kernels.gemm_plan import can_share_a_launch
from ..kernels.low_rank import add_low_rank
from ..kernels.problems import Weight
from ..ops.float_linears import normed_call, with_epilogue
from ..ops.op import Call
from .borrow import NATIVE, GgufLoan, Loan, borrow, has_plain_forward, is_dense, is_plain_linear
from .context import no_fallback
from .gguf import is_gguf
from .lora import is_patched, unmerged
from .origin import is_stock
from .undo import Patches


def _serves(input: Tensor) -> bool:
    if comfy.model_management.in_training or not takes({"input": input}):
        return False
    return not (input.requires_grad or torch.is_autocast_enabled(input.device.type))


def _direct_loan(layer: Any, input: Tensor, quantized: bool = False) -> Loan | GgufLoan | None:
    if torch.compiler.is_compiling() or (is_dense(layer) and input.dtype != torch.float32 and not is_patched(layer)):
        return None
    if not _serves(input):
        return None
    loan = borrow(layer, input)
    return None if isinstance(loan, str) or not (loan.expands or quantized) else loan


def direct_linear(layer: Any, input: Tensor, quantized: bool = False, **epilogue: Tensor) -> Tensor | None:
    """None where the call stays with ComfyUI. `quantized` says that it would reach the same op, by a slower way."""
    loan = _direct_loan(layer, input, quantized)
    if loan is None:
        return None
    with loan as borrowed:
        return borrowed.linear(input, **epilogue)


def _form(input: Tensor, epilogue: dict[str, Tensor]) -> tuple[Any, ...]:
    form = type(input), traits_of(input)
    return (*form, *epilogue, *map(traits_of, epilogue.values())) if epilogue else form


def repeated_product(layer: Any, example: Tensor, **epilogue: Tensor) -> Callable[..., Tensor]:
    """Calls a layer that has no hooks, many times in one run. Each call may have an epilogue, as for `with_epilogue`.

    For a weight that stays on the GPU, the loan and the decision are made once, which is two thirds of a one-row
    GEMM's time. The result then keeps that weight alive.
    """

    def by_the_layer(input: Tensor, **epilogue: Tensor) -> Tensor:
        with no_fallback():
            return with_epilogue(layer.forward(input), **epilogue)

    def anew(input: Tensor, **epilogue: Tensor) -> Tensor:
        result = direct_linear(layer, input, False, **epilogue)
        return by_the_layer(input, **epilogue) if result is None else result

    if not is_plain_linear(layer) or is_dense(layer):
        return by_the_layer
    loan = _direct_loan(layer, example)
    if loan is None or not loan.resident:
        return anew
    with loan as borrowed:
        if not isinstance(borrowed.weight, Weight):
            return anew
        op, call = borrowed.call(example)
        return _kept([layer], decision_for(op, call | epilogue).run, call, epilogue, anew)


def _kept(
    layers: Sequence[Any], gemm: Callable[..., Tensor], call: Call, rest: dict[str, Tensor], anew: Callable[..., Any]
) -> Callable[..., Any]:
    """Repeats a call on resident weights with a new input and a new `rest`, until the layers or the layouts change."""
    form = _form(call["input"], rest)
    # Detached, a parameter keeps its memory even if the layer is moved.
    stored = {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in call.items()
        if name != "input" and name not in rest
    }
    held = [(layer, layer.weight, layer.bias) for layer in layers]

    def again(input: Tensor, **rest: Tensor) -> Any:
        for layer, weight, bias in held:
            parameters = parameters_of(layer)
            same = parameters.get("weight") is weight and parameters.get("bias") is bias
            if not same or layer.weight_function or layer.bias_function:
                return anew(input, **rest)
        return gemm(input=input, **stored, **rest) if _form(input, rest) == form else anew(input, **rest)

    return again


class NormedProducts:
    """One row's RMS norm and two or three layers without hooks, in one launch, many times in one run.

    A call gives the layers' results side by side, or if `gated` their SwiGLU. It gives None, and has done nothing,
    unless all the weights are on the GPU together and stored alike, and our GEMM is the choice for them.
    """

    def __init__(self, layers: Sequence[Any], eps: float, gated: bool = False) -> None:
        self._layers, self._eps, self._gated = layers, eps, gated
        self._possible = all(is_plain_linear(layer) and layer.bias is None for layer in layers)
        self._again: Callable[..., Tensor | None] | None = None

    def __call__(self, input: Tensor, gain: Tensor) -> Tensor | None:
        if self._again and (result := self._again(input, gain=gain)) is not None:
            return result
        self._again = None
        if not self._possible or input.numel() != input.shape[-1]:
            return None
        # Asked first because it is quick: a weight that is streamed for each call gets here for every token.
        if not all(is_paged_in(layer) or layer.weight.device == input.device for layer in self._layers):
            return None
        result = self._borrowing(input, gain)
        self._possible = result is not None
        return result

    def _borrowing(self, input: Tensor, gain: Tensor) -> Tensor | None:
        with ExitStack() as stack:
            weights, resident = [], True
            for layer in self._layers:
                loan = _direct_loan(layer, input)
                if loan is None or not (loan.resident or is_paged_in(layer)):
                    return None
                weight, _, _, low_rank = stack.enter_context(loan)
                if low_rank or not isinstance(weight, Weight):
                    return None
                weights.append(weight)
                resident &= loan.resident
            op = OPS[weights[0].format.float_linear or ""]
            if not (can_share_a_launch(weights) and ours_leads(op, input, 1)):
                return None
            call = normed_call(input, gain, self._eps, weights, self._gated)
            decision = decision_for(op, call)
            if decision.implementation not in op.plans:
                return None
            if resident:
                self._again = _kept(self._layers, decision.run, call, {"gain": gain}, lambda *_, **__: None)
            return decision.run(**call)


def _linear(original: Callable[..., Tensor], layer: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Every release casts the weight in this method, wherever it then dequantizes it.
    result = None
    if not torch.compiler.is_compiling() and is_stock(original):
        # Outside inference mode, torch splits some GEMMs up, and comfy-kitchen then dequantizes for them.
        quantized = kwargs.get("weight_only_quant") is True and torch.is_inference_mode_enabled()
        result = direct_linear(layer, input, quantized)
    return original(layer, input, *args, **kwargs) if result is None else result


def _gguf_forward(original: Callable[..., Tensor], layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """ComfyUI-GGUF's linears inherit this method, and replace what it calls."""
    if not torch.compiler.is_compiling() and is_gguf(layer) and len(args) == 1 and not kwargs and is_stock(original):
        comfy.ops.run_every_op()
        if (result := direct_linear(layer, args[0])) is not None:
            return result
    return original(layer, *args, **kwargs)


def _native_forward(original: Callable[..., Tensor], layer: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Where the card multiplies the format itself, that GEMM stays ComfyUI's, and the LoRAs are added to its result."""
    if torch.compiler.is_compiling() or not is_patched(layer) or args or kwargs:
        return original(layer, input, *args, **kwargs)
    native = is_stock(original) and has_plain_forward(layer) and _serves(input) and borrow(layer, input) is NATIVE
    if not native or (lora := unmerged(layer, input)) is None:
        return original(layer, input)
    with lora:
        result = original(layer, input)
    return add_low_rank(result, input, *lora.low_rank) if lora.low_rank else result


def install(patches: Patches) -> None:
    # ComfyUI makes new classes for each quantized model. Each holds its own patch, so that the two are freed together.
    kinds: WeakSet[Any] = WeakSet()

    def patch(operations: Any, forward: Callable[..., Tensor] = _native_forward) -> Any:
        kind = operations.Linear
        if kind not in kinds:
            kinds.add(kind)
            kind.amd_kernels_patches = Patches()
            kind.amd_kernels_patches.wrap(kind, "forward_comfy_cast_weights", _linear)
            kind.amd_kernels_patches.wrap(kind, "forward", forward)
        return operations

    @patches.callback
    def undo() -> None:
        for kind in kinds:
            kind.amd_kernels_patches.close()
            del kind.amd_kernels_patches

    patch(comfy.ops.disable_weight_init, _gguf_forward)
    patches.wrap(comfy.ops.fp8_ops.Linear, "forward_comfy_cast_weights", _linear)
    patches.wrap(comfy.ops, "mixed_precision_ops", lambda original, *args, **kwargs: patch(original(*args, **kwargs)))
    for operations in comfy.ops.manual_cast.__subclasses__():
        if operations.__module__ == "comfy.ops" and operations.__name__ == "MixedPrecisionOps":
            patch(operations)
