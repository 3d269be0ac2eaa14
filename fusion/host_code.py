"""The host's code that a fused block skips, found by reading the stock block's bytecode.

No list of names would stay complete: each ComfyUI release moves some of a block's work into new helpers.
"""

import sys
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import comfy.ops
from torch import nn

from ..dispatch.table import OPS
from ..internals.source import folder_of
from ..kernels.plan import Declined
from ..ops.op import Op
from ..patches.bytecode import global_paths, names_in, strings_in
from ..patches.origin import METHODS, beneath_ours, enclosed, is_host_module, is_stock

_COMFY = folder_of(comfy.ops)
# Fused code calls these as the stock block does, so what they call in turn is not skipped.
_SHARED_MODULES = {"comfy.model_management", "comfy.memory_management", "comfy.ldm.modules.attention"}
_SHARED_FUNCTIONS = {"cast_bias_weight", "uncast_bias_weight"}
# They compute no values, and packs that manage memory wrap them.
_HOUSEKEEPING = {"soft_empty_cache", "get_free_memory", "raise_non_oom", "throw_exception_if_processing_interrupted"}
# Fused code calls a model's attention function by the same name, so another pack may set it.
_ATTENTION = {"optimized_attention", "optimized_attention_masked"}


class Entry(NamedTuple):
    """The stock method that fused code stands in for."""

    owner: type
    name: str
    function: Callable[..., Any]


class HostCode:
    """The methods and functions that a stock method can reach. Raises `Declined` if one is another pack's."""

    def __init__(
        self, entry: Entry, root: type, skipped: Iterable[type], called: Iterable[type], held: Iterable[Any]
    ) -> None:
        """`root` is the block's class. Its parts' classes are `skipped` or `called`, and they have `held` functions."""
        self.names: set[str] = set()  # that this code may read from a module
        self.proofs: dict[str, dict[Hashable, Any]] = {}  # by the settings, and then by the form of the call
        self.kitchen_ops: set[Op] = set()
        self.foreign_attention: set[tuple[ModuleType, str]] = set()
        self._found: dict[tuple[Any, str], Any] = {}
        self._visited: set[FunctionType] = set()
        skipped = set(skipped)
        self._visit(entry.function, f"{entry.owner.__name__}.{entry.name}", is_method=True)
        for function in filter(is_stock, held):
            self._visit(function, "")
        for kind in skipped:
            self._watch(kind, "__call__")
        for kind in called:
            self._found |= {(kind, name): getattr(kind, name) for name in METHODS if hasattr(kind, name)}
        self.methods = set(METHODS)
        known = -1
        while known < len(self._found):  # a method may name further methods
            known = len(self._found)
            for kind in {root, *skipped}:
                self._visit_methods(kind, None if kind in skipped else entry)
        self._owners, self._attributes = [owner for owner, _ in self._found], [name for _, name in self._found]
        self._values = list(self._found.values())

    def is_unchanged(self) -> bool:
        try:
            return list(map(getattr, self._owners, self._attributes)) == self._values
        except AttributeError:
            return False

    def _watch(self, owner: Any, name: str) -> Any:
        value = self._found[owner, name] = getattr(owner, name)
        if callable(value) and not is_stock(value):
            raise Declined(f"another pack has replaced {owner.__name__}.{name}")
        return value

    def _visit_methods(self, kind: type, entry: Entry | None) -> None:
        """Whatever wraps the `entry` method has run by the time that we are called."""
        for name in self.names | {"forward"} if entry is None else self.names.copy():
            owners = [base for base in kind.__mro__ if name in vars(base) and base not in (nn.Module, object)]
            if not owners or isinstance(vars(owners[0])[name], type) or not callable(getattr(kind, name)):
                continue
            self.methods.add(name)
            if entry is not None and name == entry.name:
                owners = [base for base in owners if not issubclass(base, entry.owner)]
            else:
                owners.append(kind)
            for owner in owners:
                if (owner, name) not in self._found:
                    self._visit(self._watch(owner, name), f"{owner.__name__}.{name}", is_method=True)

    def _visit(self, function: Any, name: str, is_method: bool = False) -> None:
        function = beneath_ours(function)
        if not is_stock(function):
            raise Declined(f"another pack has replaced {name}")
        if isinstance(function, type) and not issubclass(function, nn.Module):
            for member in filter(is_stock, vars(function).values()):
                if type(member) is FunctionType:
                    self._visit(member, name)
        if type(function) is not FunctionType or function in self._visited:
            return
        self._visited.add(function)
        for inner in enclosed(function):
            self._visit(inner, name, is_method)
        home = function.__globals__.get("__name__", "")
        shared = home in _SHARED_MODULES or function.__name__ in _SHARED_FUNCTIONS
        if shared or not (is_method or function.__code__.co_filename.startswith(_COMFY)):
            return
        self.names |= names_in(function.__code__) | strings_in(function.__code__)
        for path in global_paths(function.__code__):
            self._follow(sys.modules[home], path)

    def _follow(self, owner: Any, path: list[str]) -> None:
        for name in path:
            if not (isinstance(owner, ModuleType) and is_host_module(owner)):
                return
            value = vars(owner).get(name)
            if name in _HOUSEKEEPING or not (callable(value) or isinstance(value, ModuleType)):
                return
            if name in _ATTENTION and not is_stock(value):
                self._found[owner, name] = value
                return self.foreign_attention.add((owner, name))
            self._watch(owner, name)
            if callable(value):
                if owner.__name__.startswith("comfy_kitchen") and name in OPS:
                    self.kitchen_ops.add(OPS[name])
                return self._visit(value, name)
            owner = value
