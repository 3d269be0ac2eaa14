"""Copies of a block that can run without calling another pack's code, loading a weight or merging a LoRA."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.scope import current_scope
from ..ops.sample import Sample
from .kind import is_foreign, is_linear

Listener = Callable[[Tensor], None]


class _Linear(nn.Module):
    """Each output mixes two inputs. That shows where a layer's result goes as well as a matrix would, without one."""

    weight = bias = None

    def __init__(self, layer: Any, draw: Sample, listener: Listener | None) -> None:
        super().__init__()
        self.in_features, self.out_features, self._listener = layer.in_features, layer.out_features, listener
        self._sources = draw.near(self.in_features, 2, self.out_features).long() % self.in_features
        self._factors = draw.normal(2, self.out_features) * 0.5**0.5

    def forward(self, input: Tensor) -> Tensor:
        if current_scope().withheld is not None:
            return input.new_empty(*input.shape[:-1], self.out_features)
        if self._listener:
            self._listener(input)
        return (input[..., self._sources] * self._factors).sum(-2, dtype=input.dtype)


class _LayerNorm(nn.LayerNorm):
    """For another pack's. Fused code takes this one for foreign too."""

    def __init__(self, layer: Any, listener: Listener) -> None:
        super().__init__(layer.normalized_shape, layer.eps, elementwise_affine=False)
        self._listener = listener

    def forward(self, input: Tensor) -> Tensor:
        self._listener(input)
        return super().forward(input)


def shallow_copy(module: Any, **attributes: Any) -> Any:
    """For the host's code to run with something swapped, and the module itself untouched."""
    twin = copy.copy(module)
    vars(twin).update(attributes)
    return twin


def _is_patched_when_lent(layer: Any) -> bool:
    patches = ("weight_function", "bias_function", "weight_lowvram_function", "bias_lowvram_function")
    return any(map(vars(layer).get, patches))


def _random_like(parameter: Tensor, draw: Sample) -> Tensor:
    """A vector is a gain or a bias. Neither may be 0 or 1, or leaving it out would not show."""
    shape = parameter.shape
    if shape[1:].numel() == 1:
        return draw.near(0.75, *shape, dtype=draw.dtype)
    return draw.normal(*shape).mul_(shape[1:].numel() ** -0.5)


def stand_in(
    module: Any, draw: Sample, callable_kinds: tuple[type, ...], heard: Callable[[str, Tensor], None], real: bool
) -> Any:
    """The same classes and settings, with random weights. `heard` gets each input of another pack's layer.

    With `real`, the weights stay wherever using them changes nothing and calls no one.
    """

    def make(part: Any, path: str) -> Any:
        if part is None:
            return None
        listener = (lambda x: heard(path, x)) if path and is_foreign(part, callable_kinds) else None
        keep = real and not listener and not _is_patched_when_lent(part)
        children = {name: make(child, f"{path}.{name}") for name, child in part._modules.items()}
        if keep and children == part._modules:
            return part
        if is_linear(part):
            return _Linear(part, draw, listener)
        if listener:
            return _LayerNorm(part, listener)
        twin = shallow_copy(part, _modules=children, _forward_hooks={}, _forward_pre_hooks={})
        state = vars(twin)
        for name, value in vars(part).items():
            if getattr(value, "__self__", None) is part:  # a method that is bound to the original
                del state[name]
        if not keep:
            for name in [name for name in state if name.startswith(("_v", "_prefetch")) or name.endswith("_function")]:
                del state[name]
            state["_parameters"] = {
                name: value if value is None else _random_like(value, draw) for name, value in part._parameters.items()
            }
        return twin

    with torch.no_grad():
        return make(module, "")
