"""One file for each model whose blocks we fuse. Each has a `MODEL`, and is installed or left out alone."""

import importlib
import pkgutil
from collections.abc import Callable
from importlib.util import find_spec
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
    relatives: tuple[tuple[str, str], ...] = ()  # other names, each with its "module:Class"


def where_present(*fusions: "Fusion") -> tuple["Fusion", ...]:
    """For blocks that are newer than the oldest ComfyUI that we support. A missing file is then no misfit."""

    def is_present(module: str) -> bool:
        try:
            return find_spec(module) is not None
        except ModuleNotFoundError:  # its folder is missing too
            return False

    return tuple(fusion for fusion in fusions if is_present(fusion.target.partition(":")[0]))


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
    """Of its configuration, or else of the first module in it that a model names. A subclass takes its base's."""
    names = {target: model.name for model in _installed for target in model.networks}
    names |= {target: name for model in _installed for name, target in model.relatives}
    kinds = dict.fromkeys(map(type, (getattr(network, "model_config", None), *network.modules())))
    targets = (f"{base.__module__}:{base.__name__}" for kind in kinds for base in kind.__mro__)
    return next((names[target] for target in targets if target in names), None)


def ops_for(network: nn.Module) -> set[str]:
    """The ops that fused code will call in this network, loaded or not, besides those of its weights' formats."""
    classes = {base for kind in set(map(type, network.modules())) for base in kind.__mro__}
    guards = (guard for guards in _installed.values() for guard in guards.values())
    return {op for guard in guards if guard.owner in classes for op in guard.fusion.ops}
