"""torch's private names."""

from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as base

from .fit import private
from .source import mentions

# Keys of a module's `vars`. Asking a module for a child or a parameter by name first fails to find an attribute.
CHILDREN, PARAMETERS = "_modules", "_parameters"
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
CONV_METHOD = "_conv_forward"

children_of = attrgetter(CHILDREN)
parameters_of = attrgetter(PARAMETERS)
conv_method_of = attrgetter(CONV_METHOD)
sides_of = attrgetter("_reversed_padding_repeated_twice")  # of a convolution, as `pad` takes them
version_of = attrgetter("_version")  # of a tensor: it counts writes


def submodules(root: Any) -> list[Any]:
    """The module and all below it, breadth first, in a tenth of the time that `modules()` takes."""
    found, gaps = [root], False
    for module in found:
        if module is None:
            gaps = True
        elif children := module._modules:
            found += children.values()
    return [module for module in found if module is not None] if gaps else found


def has_global_hooks() -> bool:
    return bool(base._global_forward_hooks or base._global_forward_pre_hooks)


def is_compiled(module: Any) -> bool:
    return hasattr(module, "_orig_mod")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike the public one, the private decorator does not import the compiler, which takes over a second."""
    return torch.compiler.disable(function) if LAZY_COMPILER.misfit else torch._disable_dynamo(function)


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


@private("torch", "Module._modules and _parameters", "layers and blocks run as in stock")
def MODULE_STATE() -> bool:
    module = nn.Module()
    module.child, module.weight = nn.Module(), nn.Parameter(torch.empty(0, device="cpu"))
    return vars(module)[CHILDREN]["child"] is module.child and vars(module)[PARAMETERS]["weight"] is module.weight


@private("torch", "tables of forward hooks", "no block is fused")
def HOOK_TABLES() -> bool:
    module, seen = nn.Module(), []
    with module.register_forward_hook(lambda *_: None), module.register_forward_pre_hook(lambda *_: None):
        seen += [bool(vars(module)[name]) for name in HOOKS]
    registers: tuple[Any, ...] = base.register_module_forward_hook, base.register_module_forward_pre_hook
    for register in registers:
        with register(lambda *_: None):
            seen.append(has_global_hooks())
    return all(seen)


@private("torch", "Conv2d._conv_forward and its padding", "convolutions run as in stock")
def CONVOLUTIONS() -> bool:
    padded = list(sides_of(nn.Conv2d(1, 1, (2, 3), padding="same", device="meta"))) == [1, 1, 0, 1]
    return padded and all(callable(conv_method_of(kind)) for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d))


@private("torch", "Tensor._version", "Krea2's prompt is uploaded for each step")
def VERSIONS() -> bool:
    with torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        return bool(version_of(tensor) != version_of(tensor.zero_()))


@private("torch", "OptimizedModule._orig_mod", "attention runs as in stock")
def COMPILED_MODULES() -> bool:
    return mentions(Path(torch.__file__).parent / "_dynamo" / "eval_frame.py", "_orig_mod")


@private("torch", "_disable_dynamo", "loading the pack takes a second longer")
def LAZY_COMPILER() -> bool:
    return callable(torch._disable_dynamo)


@private("torch", "_int_mm", "int8 linears that are not ours take a plain torch path")
def INT_MM() -> bool:
    return callable(torch._int_mm)
