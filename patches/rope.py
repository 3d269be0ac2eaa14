"""ComfyUI's own rope functions, sent straight to the decision.

Models that imported them by name before we loaded still arrive, a little later, through comfy-kitchen's registry.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.ldm.flux.math
import comfy.model_management
import comfy_kitchen
import torch

from ..dispatch.backend import claimed_elsewhere, takes
from ..dispatch.decide import run
from ..dispatch.table import OPS
from ..ops.op import Op
from .origin import is_stock
from .undo import Patches


def _is_plain(op: Op, original: Callable[..., Any]) -> bool:
    """Whether going straight to the decision skips no other pack's code."""
    return is_stock(original) and is_stock(getattr(comfy_kitchen, op.name)) and not claimed_elsewhere(op)


def _rope(op: Op, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    stock = torch.compiler.is_compiling() or comfy.model_management.in_training
    if not stock and not kwargs and len(args) == len(op.parameters):
        call = dict(zip(op.parameters, args, strict=True))
        if takes(call) and _is_plain(op, original):
            return run(op, call)
    return original(*args, **kwargs)


def install(patches: Patches) -> None:
    for name in ("apply_rope", "apply_rope1"):
        patches.wrap(comfy.ldm.flux.math, name, partial(_rope, OPS[name]))
