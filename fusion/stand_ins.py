"""Copies of a block that can run without calling another pack's code, loading a weight or merging a LoRA."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..dispatch.scope import current_scope
from ..internals.of_comfyui import DYNAMIC_HANDLES
from ..internals.of_torch import CHILDREN, HOOKS, PARAMETERS, children_of, parameters_of
from ..ops.sample import Sample
from ..patches.borrow import borrow, is_plain_linear
from ..patches.gguf import is_bare_norm
from .kind import WEIGHT_PATCHES, is_foreign, is_linear

Listener = Callable[[Tensor], None]


class _Linear(nn.Module):
    """Each output mixes two inputs. That shows where a layer's result goes as well as a matrix would, without one."""

    weight = bias = None
    comfy_force_forward = True  # or a newer `linear_input_act` may go for the weight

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

    def __init__(self, layer: Any, listener: Listener | None) -> None:
        super().__init__(layer.normalized_shape, layer.eps, elementwise_affine=False)
        self._listener = listener

    def forward(self, input: Tensor) -> Tensor:
        if self._listener:
            self._listener(input)
        return super().forward(input)


def shallow_copy(module: Any, **attributes: Any) -> Any:
    """For the host's code to run with something swapped, and the module itself untouched."""
    twin = copy.copy(module)
    vars(twin).update(attributes)
    return twin


def _is_patched_when_lent(layer: Any) -> bool:
    return any(map(vars(layer).get, WEIGHT_PATCHES))


def _random_like(parameter: Tensor, draw: Sample) -> Tensor:
    """A vector is a gain or a bias. Neither may be 0 or 1, or leaving it out would not show."""
    shape = parameter.shape
    if shape[1:].numel() == 1:
        return draw.near(0.75, *shape, dtype=draw.dtype)
    return draw.normal(*shape).mul_(shape[1:].numel() ** -0.5)


class StandIn(NamedTuple):
    """Makes a copy of a block with the same classes and settings, and random weights."""

    draw: Sample
    callable_kinds: tuple[type, ...]
    heard: Callable[[str, Tensor], None] | None = None  # gets each input of another pack's layer
    real: bool = False  # keeps the weights wherever using them changes nothing and calls no one

    def of(self, part: Any, path: str = "") -> Any:
        if part is None:
            return None
        foreign = bool(path) and is_foreign(part, self.callable_kinds)
        listener = partial(self.heard, path) if foreign and self.heard else None
        keep = self.real and not foreign and not _is_patched_when_lent(part)
        if is_linear(part):  # one that cannot be borrowed may reach another pack's kernel
            keep = keep and is_plain_linear(part) and not isinstance(borrow(part, self.draw.normal(0)), str)
            return part if keep else _Linear(part, self.draw, listener)
        if foreign:
            return part if self.real and is_bare_norm(part) else _LayerNorm(part, listener)
        children = {name: self.of(child, f"{path}.{name}") for name, child in children_of(part).items()}
        if keep and children == children_of(part):
            return part
        twin = shallow_copy(part, **{CHILDREN: children}, **{name: {} for name in HOOKS})
        state = vars(twin)
        for name, value in vars(part).items():
            bound = getattr(value, "__self__", None) is part
            if bound or (not keep and (name in DYNAMIC_HANDLES or name in WEIGHT_PATCHES)):
                del state[name]
        if not keep:
            state[PARAMETERS] = {
                name: value if value is None else _random_like(value, self.draw)
                for name, value in parameters_of(part).items()
            }
        return twin
