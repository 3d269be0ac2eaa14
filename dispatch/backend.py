"""Our backend in comfy-kitchen's registry, ahead of the others.

Every kitchen op asks the registry on each call, so this reaches models that imported an op by name.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import NoCapableBackendError, registry
from comfy_kitchen.constraints import FunctionConstraints, ValidationResult

from ..internals.of_kitchen import REGISTRY, implementation, priority, remove_backend
from ..internals.of_torch import untraced
from ..ops.op import Call, Op
from .candidates import name_arguments
from .claims import NAME, has_foreign_kernel, is_redirected
from .decide import gpu_for, run
from .scope import current_scope
from .table import usable_ops

_TAKEN = ValidationResult.ok()
_LEFT = ValidationResult.fail("__backend__", "switched off, not on a GPU, or left to another pack")


def takes(call: Call) -> bool:
    """False for a call that must run as if the pack were not there."""
    return current_scope().setting.enabled and gpu_for(call) is not None


def claimed_elsewhere(op: Op) -> bool:
    """Whether a call must go through comfy-kitchen, and not straight to our decision or into a fused step."""
    if is_redirected(op.name) or has_foreign_kernel(op.name):
        current_scope().served.setdefault((op.name, "registry"), "another pack, or `use_backend`, has a say in it")
        return True
    return False


def _is_ours(op: Op, call: Call) -> bool:
    return takes(call) and not (has_foreign_kernel(op.name) and claimed_elsewhere(op))


def _rule(op: Op, call: Mapping[str, Any]) -> ValidationResult:
    # A traced graph outlives the setting that it was traced under, so there the choice is left to `_serve_untraced`.
    return _TAKEN if torch.compiler.is_compiling() or _is_ours(op, call) else _LEFT  # type: ignore[arg-type]


def _serve(op: Op, call: Call) -> Any:
    if _is_ours(op, call):
        return run(op, call)
    for backend in priority():
        if backend != NAME and registry.validate_backend_for_call(backend, op.name, call).success:
            return implementation(op.name, backend)(**call)
    raise NoCapableBackendError(op.name, {NAME: str(_LEFT.failure_reason)})


_serve_untraced = untraced(_serve)


def _entry(op: Op) -> Callable[..., Any]:
    def entry(*args: Any, **call: Any) -> Any:
        if args:
            call = name_arguments(op, args) | call
        return _serve_untraced(op, call) if torch.compiler.is_compiling() else _serve(op, call)

    return entry


def public_call(op: Op, call: Call) -> Callable[[], Any]:
    """As a model reaches the op: by our decision if it is our own, else by comfy-kitchen's function or its registry."""
    if op.stock:
        return lambda: run(op, call)
    if function := getattr(comfy_kitchen, op.name, None):
        return lambda: function(**call)
    return lambda: registry.get_implementation(op.name, kwargs=call)(**call)


def is_registered() -> bool:
    return not REGISTRY.misfit and NAME in priority()


def _constraints(op: Op) -> FunctionConstraints:
    # comfy-kitchen 0.2.20 has no call rules: there every call comes to `_serve`, which passes on those we leave.
    if hasattr(FunctionConstraints, "call_rules"):
        return FunctionConstraints(call_rules=(partial(_rule, op),))
    return FunctionConstraints()


def register() -> list[str]:
    """Returns the names of the ops."""
    if REGISTRY.misfit:
        return []
    ops = [op for op in usable_ops() if not op.stock]
    entries = {op.name: _entry(op) for op in ops}
    registry.register(NAME, SimpleNamespace(**entries), {op.name: _constraints(op) for op in ops})
    registry.set_priority([NAME, *(name for name in priority() if name != NAME)])
    return list(entries)


def unregister() -> None:
    if not REGISTRY.misfit:
        remove_backend(NAME)
