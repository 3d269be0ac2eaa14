"""Whether someone else has a say in a comfy-kitchen op, so that its calls must go through the registry."""

import os
from functools import lru_cache
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import registry

NAME = "amd_kernels"  # our backend's

_KITCHEN, _TORCH = (os.path.dirname(module.__file__ or "") + os.sep for module in (comfy_kitchen, torch))


@lru_cache(maxsize=1024)
def _is_kitchens(function: Any) -> bool:
    """By where its code lies, under any of torch's decorators."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    if file.startswith(_TORCH) and hasattr(function, "__wrapped__"):
        return _is_kitchens(function.__wrapped__)
    return file.startswith(_KITCHEN)


def has_foreign_kernel(name: str) -> bool:
    """Whether, without us, the registry would offer a call to another pack's kernel before eager."""
    for backend in registry._priority:
        if backend != NAME and name in registry._capabilities.get(backend, ()) and backend not in registry._disabled:
            if not _is_kitchens(getattr(registry._backends[backend], name, None)):
                return True
            if backend == "eager":
                break
    return False


def is_redirected(name: str) -> bool:
    """Whether `use_backend`, or another pack's hook, may send the op somewhere else than the registry's first."""
    if getattr(registry._thread_local, "backend_override", NAME) != NAME:
        return True
    ways = registry.get_implementation, registry.get_capable_backend, getattr(comfy_kitchen, name, None)
    return not all(way is None or _is_kitchens(way) for way in ways)
