"""Whether someone else has a say in a comfy-kitchen op, so that its calls must go through the registry."""

from functools import lru_cache
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import registry

from ..internals.of_kitchen import chosen_backend, registry_tables
from ..internals.source import folder_of

NAME = "amd_kernels"  # our backend's

_KITCHEN, _TORCH = folder_of(comfy_kitchen), folder_of(torch)
_public = vars(comfy_kitchen).get


@lru_cache(maxsize=1024)
def _is_kitchens(function: Any) -> bool:
    """By where its code lies, under any of torch's decorators.

    Unlike a host function, a backend's may enclose anything, such as its compiled kernel, and may not be a builtin.
    """
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    if file.startswith(_TORCH) and hasattr(function, "__wrapped__"):
        return _is_kitchens(function.__wrapped__)
    return file.startswith(_KITCHEN)


@lru_cache(maxsize=1024)
def _all_kitchens(*functions: Any) -> bool:
    return all(function is None or _is_kitchens(function) for function in functions)


def has_foreign_kernel(name: str) -> bool:
    """Whether, without us, the registry would offer a call to another pack's kernel before eager."""
    order, disabled, capabilities, modules = registry_tables()
    for backend in order:
        if backend != NAME and backend in capabilities and name in capabilities[backend] and backend not in disabled:
            if not _is_kitchens(getattr(modules[backend], name, None)):
                return True
            if backend == "eager":
                break
    return False


def is_redirected(name: str) -> bool:
    """Whether `use_backend`, or another pack's hook, may send the op somewhere else than the registry's first."""
    if chosen_backend() not in (None, NAME):
        return True
    return not _all_kitchens(registry.get_implementation, registry.get_capable_backend, _public(name))
