"""Telling ComfyUI's own code from what another pack has put in its place."""

import os
from collections.abc import Iterable
from typing import Any

import comfy.ops
import torch

from . import undo

_HOST = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (comfy.ops, torch))
_METHODS = ("forward", "_forward", "_conv_forward", "forward_comfy_cast_weights")


def is_stock(function: Any) -> bool:
    """By where its code lies, since `functools.wraps` copies everything else. Our own patches are looked through."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return is_stock(function.__wrapped__) if file == undo.__file__ else file.startswith(_HOST)


def has_stock_forward(kind: Any) -> bool:
    """For a class of module. ComfyUI's layers have a second `forward`, for weights that need casting."""
    return is_stock(kind.forward) and is_stock(getattr(kind, "forward_comfy_cast_weights", kind.forward))


def is_hooked(modules: Iterable[Any]) -> bool:
    """Whether a hook, or a method set on an instance, changes what calling any of them does."""
    registry = torch.nn.modules.module
    for state in map(vars, modules):
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or not state.keys().isdisjoint(_METHODS):
            return True
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)


def is_compiled(model: Any) -> bool:
    """For a `BaseModel`, inside the wrapper with which ComfyUI applies `torch.compile`."""
    return hasattr(model.diffusion_model, "_orig_mod")
