"""One file for each model whose blocks we fuse. Each has a `MODEL`, and is installed or left out alone."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from ..patches.undo import Patches

if TYPE_CHECKING:  # the guard imports ComfyUI
    from ..fusion.guard import Fusion, Guard

FILES = tuple(file.name for file in pkgutil.iter_modules(__path__))


class Model(NamedTuple):
    name: str  # on the node
    networks: tuple[str, ...]  # that go by this name, each as "module:Class"
    fusions: tuple["Fusion", ...]
    install: Callable[[Patches, "dict[Fusion, Guard]"], None] | None = None  # for whatever else it changes


_installed: dict[Model, "dict[Fusion, Guard]"] = {}


def install(file: str, patches: Patches) -> None:
    from ..fusion.guard import Guard

    model: Model = importlib.import_module(f".{file}", __name__).MODEL
    guards = _installed[model] = {}
    patches.callback(_installed.pop, model)
    for fusion in model.fusions:
        guards[fusion] = Guard(fusion)
        guards[fusion].install(patches)
    if model.install:
        model.install(patches, guards)


def name_of(network: nn.Module) -> str | None:
    """Of the first module in it that a model names."""
    names = {target: model.name for model in _installed for target in model.networks}
    targets = (f"{type(module).__module__}:{type(module).__name__}" for module in network.modules())
    return next((names[target] for target in targets if target in names), None)


def ops_for(network: nn.Module) -> set[str]:
    """The ops that fused code will call in this network, loaded or not, besides those of its weights' formats."""
    classes = set(map(type, network.modules()))
    guards = (guard for guards in _installed.values() for guard in guards.values())
    return {op for guard in guards if guard.owner in classes for op in guard.fusion.ops}
