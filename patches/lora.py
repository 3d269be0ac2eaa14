"""LoRAs that ComfyUI would merge into a weight on every call, or run beside its layer, as low-rank terms.

A merged weight is left alone. So is any patch but a plain LoRA, and any code of another pack's that applies one.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.weight_adapter
import torch
from torch import Tensor

from ..dispatch.candidates import PLAIN_TENSORS
from ..dispatch.scope import current_scope
from ..internals.fit import Misfit
from ..internals.of_comfyui import BYPASS_FORWARD, is_streamed
from ..kernels.plan import cdiv
from .origin import is_own_method, is_stock
from .undo import Patches

ON_TRANSFER = "weight_lowvram_function"  # dynamic VRAM's patch, which it applies each time that it moves the weight
_ALL = slice(None)
_RANK_STEP = 16  # a multiple of this lets a GEMM load whole vectors

_lending: ContextVar["Unmerged | None"] = ContextVar("amd_kernels_unmerged", default=None)
_installed = False


class Term(NamedTuple):
    """`weight[rows, columns] += scale * up @ down`"""

    up: Tensor
    down: Tensor
    scale: float
    rows: slice = _ALL
    columns: slice = _ALL


class LowRank(NamedTuple):
    """`weight += up @ down`"""

    down: Tensor
    up: Tensor


def _term(adapter: Any, strength: Any, shape: Sequence[int], offset: Any = None) -> Term | None:
    if type(adapter) is not comfy.weight_adapter.LoRAAdapter or not isinstance(strength, int | float):
        return None
    up, down, alpha, *others = adapter.weights
    if any(other is not None for other in others) or not isinstance(alpha, int | float | None):
        return None  # Tucker, DoRA, or a weight that it enlarges
    if type(up) not in PLAIN_TENSORS or type(down) not in PLAIN_TENSORS or down.ndim != 2 or not len(down):
        return None
    sizes, parts = list(shape), [_ALL, _ALL]
    if offset is not None:
        axis, start, length = offset
        if axis not in (0, 1) or not 0 <= start <= shape[axis] - length:
            return None
        sizes[axis], parts[axis] = length, slice(start, start + length)
    if (*up.shape, down.shape[1]) != (sizes[0], len(down), sizes[1]):
        return None
    return Term(up, down, strength * (1 if alpha is None else alpha / len(down)), *parts)


def _all_or_none(terms: list[Term | None]) -> list[Term] | None:
    found = [term for term in terms if term]
    serves = _installed and current_scope().setting.kernel_for("linear") != "eager"
    return found if serves and len(found) == len(terms) else None


def terms_of(patches: Iterable[Any], shape: Sequence[int]) -> list[Term] | None:
    """For a `ModelPatcher`'s patches of one weight. None unless they all are such terms."""
    if not (is_stock(comfy.lora.calculate_weight) and is_stock(comfy.weight_adapter.LoRAAdapter.calculate_weight)):
        return None
    terms = [
        _term(adapter, strength, shape, offset) if base_strength == 1 and function is None else None
        for strength, adapter, base_strength, offset, function in patches
    ]
    return _all_or_none(terms)


def bypass_terms(layer: Any) -> list[Term] | None:
    """What a linear's own `forward` attribute adds to its class's. None if that is anything but bypass LoRAs."""
    forward, terms = vars(layer).get("forward"), []
    if forward is None:
        return []
    shape = layer.out_features, layer.in_features
    while isinstance(forward, MethodType) and forward.__name__ == BYPASS_FORWARD and is_stock(forward):
        hook: Any = forward.__self__
        adapter = hook.adapter
        stock = all(is_stock(getattr(adapter, name, None)) for name in ("h", "g", "bypass_forward"))
        terms.append(_term(adapter, getattr(adapter, "multiplier", 1.0), shape) if stock else None)
        forward = hook.original_forward
    if not is_own_method(layer, "forward", forward):
        return None
    return _all_or_none(terms) if terms else []


def stacked(terms: Sequence[Term], shape: Sequence[int], like: Tensor) -> LowRank | None:
    """In new tensors of `like`'s type and device."""
    rank = sum(len(term.down) for term in terms)
    if not rank:
        return None
    gaps = rank % _RANK_STEP or any(term.rows is not _ALL or term.columns is not _ALL for term in terms)
    make, padded = torch.zeros if gaps else torch.empty, cdiv(rank, _RANK_STEP) * _RANK_STEP
    down, up = (make(size, dtype=like.dtype, device=like.device) for size in ((padded, shape[1]), (shape[0], padded)))
    non_blocking, first = comfy.model_management.device_supports_non_blocking(like.device), 0
    for term in terms:
        ranks = slice(first, first := first + len(term.down))
        down[ranks, term.columns].copy_(term.down, non_blocking)
        scaled = up[term.rows, ranks].copy_(term.up, non_blocking)
        if term.scale != 1:
            scaled.mul_(term.scale)
    return LowRank(down, up)


def is_patched(layer: Any) -> bool:
    """Whether ComfyUI may change its weight or its bias in the course of lending them."""
    return bool(layer.weight_function or layer.bias_function or vars(layer).get(ON_TRANSFER))


def _is_comfyuis(function: Any) -> bool:
    kind = type(function)
    return kind is comfy.model_patcher.LowVramPatch and is_stock(kind.__call__)


def _terms_in(functions: Sequence[Any], shape: Sequence[int]) -> list[Term] | None:
    """Dynamic VRAM has `prepared` a copy on the GPU by the time that it merges."""
    if not all(map(_is_comfyuis, functions)):
        return None
    lists = (getattr(each, "prepared_patches", None) or each.patches[each.key] for each in functions)
    return terms_of([patch for patches in lists for patch in patches], shape)


class Unmerged:
    """Inside the `with`, ComfyUI lends a layer's weight without the LoRAs that it would merge just for this call.

    From then on, `low_rank` holds them, if there were any.
    """

    def __init__(self, layer: Any, input: Tensor, terms: list[Term]) -> None:
        self.layer, self._input, self._terms = layer, input, terms
        self.low_rank: LowRank | None = None

    def take(self, terms: list[Term]) -> None:
        self.low_rank = stacked(self._terms + terms, self.layer.weight.shape, self._input)

    def __enter__(self) -> "Unmerged":
        self.take([])
        self._functions = self.layer.weight_function
        if self._functions:
            vars(self.layer)["weight_function"] = []
        self._token = _lending.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _lending.reset(self._token)
        if self._functions:
            vars(self.layer)["weight_function"] = self._functions


def unmerged(layer: Any, input: Tensor, bypass: Sequence[Term] = ()) -> Unmerged | None:
    """None for a layer whose weight or bias has a function that is not of ComfyUI's LoRAs."""
    terms = _terms_in(layer.weight_function, layer.weight.shape) if layer.weight_function else []
    if terms is None or not all(map(_is_comfyuis, layer.bias_function)):
        return None
    return Unmerged(layer, input, [*terms, *bypass])


def _resolve(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Only here is it known whether dynamic VRAM has found room for the weight. If so, it merges once."""
    lending, state = _lending.get(), vars(layer)
    if lending is None or lending.layer is not layer or not state.get(ON_TRANSFER) or not is_streamed(layer):
        return original(layer, *args, **kwargs)
    function = state[ON_TRANSFER]
    if terms := _terms_in([function], layer.weight.shape):
        lending.take(terms)
        state[ON_TRANSFER] = None
    try:
        return original(layer, *args, **kwargs)
    finally:
        state[ON_TRANSFER] = function


def _merges_as_we_do() -> bool:
    up, down = torch.arange(6.0, device="cpu").view(2, 3), torch.arange(12.0, device="cpu").view(3, 4)
    adapter, offset = comfy.weight_adapter.LoRAAdapter(set(), (up, down, 6.0, None, None, None)), (0, 1, 2)
    patches = [(0.25, adapter, 1.0, offset, None)]
    merged = comfy.model_patcher.LowVramPatch("weight", {"weight": patches})(down.new_zeros(3, 4))
    term = _term(adapter, 0.25, merged.shape, offset)
    ours = stacked([term] if term else [], merged.shape, merged)
    return ours is not None and torch.equal(ours.up @ ours.down, merged)


def install(patches: Patches) -> None:
    def serve(installed: bool) -> None:
        global _installed
        _installed = installed

    if not _merges_as_we_do():
        raise Misfit("this ComfyUI merges a LoRA in another way")
    patches.wrap(comfy.ops, "resolve_cast_module_with_vbar", _resolve)
    patches.callback(serve, False)
    serve(True)
