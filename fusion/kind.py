"""Blocks that must behave alike, and the check on each call that a block is still one of them."""

from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter, itemgetter
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import nn

from ..formats.int8 import INT8
from ..internals.of_torch import HOOKS, has_global_hooks, submodules
from ..kernels.plan import Declined
from ..patches.lora import bypass_terms
from ..patches.origin import METHODS, has_stock_forward, is_own_method, is_stock
from .host_code import Entry, HostCode

# LoRAs that ComfyUI merges on each call or each transfer.
WEIGHT_PATCHES = ("weight_function", "bias_function", "weight_lowvram_function", "bias_lowvram_function")

_HOOKED = "a layer is hooked or wrapped"
_PLAIN_VALUES = (bool, int, float, str, type(None))
_OF_WEIGHTS = ("quant_format", "in_features", "out_features", "in_channels", "out_channels")
_state_of = attrgetter("__dict__")


def is_linear(part: Any) -> bool:
    return "in_features" in vars(part)


def is_foreign(part: Any, callable_kinds: tuple[type, ...]) -> bool:
    """Whether it is another pack's layer, of a sort that fused code calls instead of restating it."""
    return (is_linear(part) or isinstance(part, callable_kinds)) and not has_stock_forward(type(part))


def is_altered(layer: Any) -> bool:
    """For a layer outside a fused block: whether a hook, or a method set on it, changes what calling it does."""
    state = vars(layer)
    methods = (name for name in METHODS if name in state and not is_own_method(layer, name))
    return has_global_hooks() or any(map(state.get, HOOKS)) or any(methods)


def _is_plain_value(value: Any) -> bool:
    return all(map(_is_plain_value, value)) if type(value) in (tuple, list) else type(value) in _PLAIN_VALUES


def _settings(part: Any, code: HostCode) -> dict[str, Any]:
    """The attributes that steer the host's code. What ComfyUI notes on a layer as it loads it does not."""
    state = vars(part)
    if is_linear(part):
        return {}
    if isinstance(part, nn.Dropout) and part.training and part.p:
        raise Declined("dropout is on")
    found = {}
    for name in sorted(state.keys() & code.names - code.methods - {*WEIGHT_PATCHES}):
        value = state[name]
        if callable(value) and not is_stock(value):
            raise Declined(f"another pack has replaced {name} in a {type(part).__name__}")
        if callable(value) or (_is_plain_value(value) and "comfy" not in name):
            found[name] = value.copy() if type(value) is list else value
    return found


class Kind:
    """Blocks with the same classes, settings, widths and weight formats, under the same host code."""

    def __init__(self, code: HostCode, settings: str, foreign: bool) -> None:
        self.code = code
        self.foreign = foreign  # whether fused code calls another pack's layer
        self.token = object()  # for a run's records, which must keep no class alive
        self.proofs = code.proofs.setdefault(settings, {})
        self.compiled: set[Hashable] = set()


class _Attributes:
    def __init__(self, places: list[tuple[int, str]]) -> None:
        # With fewer than two indices an `itemgetter` gives no tuple. `map` ends with the names, before the padding.
        self._states, self._names = itemgetter(*(at for at, _ in places), 0, 0), [name for _, name in places]

    def read(self, states: list[dict[str, Any]]) -> Iterator[Any]:
        return map(dict.get, self._states(states), self._names)


def _is_restated(part: Any, name: str, code: HostCode) -> bool:
    """Whether fused code does what this attribute of the instance does."""
    if is_own_method(part, name):
        return True
    # That function of ComfyUI's multiplies an int8 layer without calling it, and so without its bypass LoRAs.
    skipped = "linear_input_act" in code.names and vars(part).get("quant_format") in INT8.quant_formats
    return name == "forward" and is_linear(part) and not skipped and bypass_terms(part) is not None


class _Snapshot:
    """What a block was when it was inspected. It holds none of its modules, and so none of their weights.

    It is checked on every call, so it is laid out for `map`: a loop in Python would take three times as long.
    """

    def __init__(self, kind: Kind, parts: list[Any], settings: list[dict[str, Any]], entry: str) -> None:
        self.kind, self._types = kind, list(map(type, parts))
        self._settings = _Attributes([(at, name) for at, found in enumerate(settings) for name in found])
        self._values = [value for found in settings for value in found.values()]
        methods = [[name for name in kind.code.methods if hasattr(type(part), name)] for part in parts]
        # Whatever hooks or wraps the block's own call has run already.
        names = [{*methods[0]} - {entry, "forward"}, *((*HOOKS, *names) for names in methods[1:])]
        self._places = [(at, name) for at, found in enumerate(names) for name in found]
        self._hooks = _Attributes(self._places)

    def fits(self, parts: list[Any], states: list[dict[str, Any]]) -> bool:
        same = list(map(type, parts)) == self._types and list(self._settings.read(states)) == self._values
        return same and self.kind.code.is_unchanged()

    def is_hooked(self, parts: list[Any], states: list[dict[str, Any]]) -> bool:
        """Whether a hook, or a method set on an instance, changes what calling a part does."""
        if not any(self._hooks.read(states)):
            return False
        code = self.kind.code
        return any(states[at].get(name) and not _is_restated(parts[at], name, code) for at, name in self._places)


class Inspector:
    """Finds the kind of each block that one stock method runs on."""

    def __init__(self, entry: Entry, callable_kinds: tuple[type, ...], vet: Callable[[Any], None] | None) -> None:
        self._entry, self._callable_kinds, self._vet = entry, callable_kinds, vet
        self._snapshots: WeakKeyDictionary[Any, _Snapshot] = WeakKeyDictionary()
        self._codes: WeakValueDictionary[Hashable, HostCode] = WeakValueDictionary()
        self._kinds: WeakValueDictionary[Hashable, Kind] = WeakValueDictionary()

    def kind_of(self, block: Any) -> Kind:
        """Raises `Declined` unless all that fused code would skip is the host's own."""
        parts, snapshot = submodules(block), self._snapshots.get(block)
        states = list(map(_state_of, parts))
        if snapshot is None or not snapshot.fits(parts, states):
            snapshot = self._snapshots[block] = self._inspect(parts)
        if snapshot.is_hooked(parts, states) or (len(parts) > 1 and has_global_hooks()):
            raise Declined(_HOOKED)
        return snapshot.kind

    def _inspect(self, parts: list[Any]) -> _Snapshot:
        called = {type(part) for part in parts[1:] if is_foreign(part, self._callable_kinds)}
        held = {value.__code__: value for part in parts for value in vars(part).values() if type(value) is FunctionType}
        classes = *(id(type(part)) for part in parts), *held  # the code keeps the classes, and so their ids
        code = self._codes.get(classes)
        if code is None or not code.is_unchanged():
            skipped = set(map(type, parts[1:])) - called
            code = self._codes[classes] = HostCode(self._entry, type(parts[0]), skipped, called, held.values())
        if self._vet:
            for part in parts:
                self._vet(part)
        settings = [_settings(part, code) for part in parts]
        # Each layer may have a closure of its own, over the same code.
        values = [{name: getattr(value, "__code__", value) for name, value in found.items()} for found in settings]
        key = id(code), repr(values), *(vars(part).get(name) for part in parts for name in _OF_WEIGHTS)
        kind = self._kinds.setdefault(key, Kind(code, repr(values), bool(called)))
        return _Snapshot(kind, parts, settings, self._entry.name)
