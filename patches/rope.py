"""ComfyUI's own rope functions, sent straight to the decision.

Models that imported them by name before we loaded still arrive, a little later, through comfy-kitchen's registry.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.ldm.flux.math
import comfy.model_management
import torch

from ..dispatch.backend import takes
from ..dispatch.decide import run
from ..dispatch.table import OPS
from ..ops.op import Op
from .undo import Patches


def _rope(op: Op, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    stock = torch.compiler.is_compiling() or comfy.model_management.in_training
    if not stock and not kwargs and len(args) == len(op.parameters):
        call = dict(zip(op.parameters, args, strict=True))
        if takes(call):
            return run(op, call)
    return original(*args, **kwargs)


def install(patches: Patches) -> None:
    for name in ("apply_rope", "apply_rope1"):
        patches.wrap(comfy.ldm.flux.math, name, partial(_rope, OPS[name]))
