"""comfy-kitchen's private names."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import registry
from comfy_kitchen.tensor import QuantizedTensor, TensorCoreFP8Layout
from torch import Tensor

from .fit import private

# Backends' names in order; those switched off; each one's ops; each one's module.
registry_tables = partial(attrgetter("_priority", "_disabled", "_capabilities", "_backends"), registry)
# A `QuantizedTensor`'s layout by name, its stored data, and the layout's parameters.
quantized_parts = attrgetter("_layout_cls", "_qdata", "_params")


def priority() -> list[str]:
    return registry._priority


def chosen_backend() -> str | None:
    """By `use_backend`, in this thread."""
    return registry._thread_local.__dict__.get("backend_override")


def implementation(name: str, backend: str) -> Callable[..., Any]:
    """As `registry.get_implementation`, without running another pack's hook on that a second time."""
    return getattr(registry._backends[backend], name)


def remove_backend(backend: str) -> None:
    """The registry has no call for this."""
    registry.set_priority([name for name in registry._priority if name != backend])
    registry._backends.pop(backend, None)
    for name in registry._capabilities.pop(backend, ()):
        del registry._constraints[backend, name]


def check_rope_in_place(*xs: Tensor, readonly: tuple[Tensor, ...]) -> None:
    """Raises as comfy-kitchen's own in-place ropes do, for tensors that overlap."""
    comfy_kitchen._rope_utils.check_rope_inplace(*xs, readonly=readonly)


@private("comfy-kitchen", "registry", "its ops, and the blocks that call them, run as in stock")
def REGISTRY() -> bool:
    order, disabled, capabilities, _ = registry_tables()
    with registry.use_backend("eager"):
        obeyed = chosen_backend() == "eager"
    listed = "apply_rope" in capabilities["eager"] and ("eager", "apply_rope") in registry._constraints
    kinds = isinstance(order, list) and isinstance(disabled, set)
    return obeyed and listed and kinds and callable(implementation("apply_rope", "eager"))


@private("comfy-kitchen", "QuantizedTensor", "quantized linears run as in stock")
def QUANTIZED() -> bool:
    data = torch.empty(1, 1, dtype=torch.float8_e4m3fn, device="cpu")
    params = TensorCoreFP8Layout.Params(torch.ones((), device="cpu"), orig_dtype=torch.float32, orig_shape=(1, 1))
    layout, stored, found = quantized_parts(QuantizedTensor(data, "TensorCoreFP8Layout", params))
    return layout == "TensorCoreFP8Layout" and stored is data and found is params


@private("comfy-kitchen", "_rope_utils", "in-place ropes run as in stock")
def ROPE_CHECK() -> bool:
    if hasattr(comfy_kitchen, "apply_rope_"):  # older releases have neither
        check_rope_in_place(torch.zeros(1, 1, 1, 2, device="cpu"), readonly=())
    return True
