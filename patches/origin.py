"""Telling ComfyUI's own code from what another pack has put in its place."""

import os
import sys
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import comfy.ops
import comfy_kitchen
import einops
import torch

from ..internals.of_comfyui import INNER_FORWARD
from ..internals.of_torch import CONV_METHOD
from ..internals.source import folder_of
from . import undo

_HOST = tuple(map(folder_of, (comfy.ops, torch, comfy_kitchen, einops)))
# ComfyUI's upscale models are spandrel's, which it can do without.
_HOST += tuple(folder + os.sep for folder in getattr(find_spec("spandrel"), "submodule_search_locations", None) or ())
_STANDARD = ("builtins", "contextlib", "functools")  # whose decorators and types the host uses
METHODS = frozenset({"forward", INNER_FORWARD, CONV_METHOD, "forward_comfy_cast_weights"})

_decorated: WeakKeyDictionary[FunctionType, bool] = WeakKeyDictionary()


def is_host_module(module: Any) -> bool:
    """A package without an `__init__`, as `comfy` is, has only a path."""
    state = vars(module)
    return (state.get("__file__") or next(iter(state.get("__path__", ())), "") + os.sep).startswith(_HOST)


def beneath_ours(function: Any) -> Any:
    while type(function) is FunctionType and function.__code__.co_filename == undo.__file__:
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


def enclosed(function: FunctionType) -> list[Any]:
    """The callables that a decorator's wrapper holds, among them the one that it decorates."""
    held = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            held.append(cell.cell_contents)
    return [value for value in held if callable(value) and not isinstance(value, type)]


def is_stock(function: Any) -> bool:
    """By where its code lies, since `functools.wraps` copies everything else. Our own patches are looked through.

    torch's decorators put torch's code in front of anyone's, so what a function encloses must be stock too.
    """
    if type(function) is FunctionType:
        if function.__closure__ is None:
            return function.__code__.co_filename.startswith(_HOST)
        if (known := _decorated.get(function)) is None:
            known = _decorated[function] = _is_stock_closure(function)
        return known
    if isinstance(function, MethodType):
        return is_stock(function.__func__)
    if isinstance(function, partial):
        return is_stock(function.func)
    if isinstance(function, BuiltinFunctionType):
        return True
    home = (function if isinstance(function, type) else type(function)).__module__
    inner = getattr(function, "__dict__", {}).get("__wrapped__")
    known = home in _STANDARD or (home in sys.modules and is_host_module(sys.modules[home]))
    return callable(function) and known and (inner is None or is_stock(inner))


def _is_stock_closure(function: FunctionType) -> bool:
    found: list[Any] = [beneath_ours(function)]
    for inner in found:
        if type(inner) is not FunctionType:
            if not is_stock(inner):
                return False
        elif inner.__code__.co_filename.startswith(_HOST) or inner.__globals__.get("__name__") in _STANDARD:
            found += [held for held in map(beneath_ours, enclosed(inner)) if held not in found]  # it may hold itself
        else:
            return False
    return True


def has_stock_forward(kind: Any) -> bool:
    """For a class of module. ComfyUI's layers have a second `forward`, for weights that need casting."""
    return is_stock(kind.forward) and is_stock(getattr(kind, "forward_comfy_cast_weights", kind.forward))


def is_hosts_wrapper(function: Any) -> bool:
    wraps = type(function) is FunctionType and hasattr(function, "__wrapped__")
    return wraps and function.__code__.co_filename.startswith(_HOST)


def is_own_method(module: Any, name: str, method: Any = None) -> bool:
    """Whether an instance attribute only repeats the class's method, as it does once a bypass LoRA is removed."""
    method = method or vars(module)[name]
    return (
        isinstance(method, MethodType)
        and method.__self__ is module
        and beneath_ours(method.__func__) is beneath_ours(getattr(type(module), name, None))
    )
