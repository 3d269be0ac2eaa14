"""The reason for the status where no guard can give it."""

from collections.abc import Callable
from typing import Any

import comfy.model_base
import torch

from ..fusion.guard import note_stock
from ..internals.of_comfyui import APPLY_MODEL
from ..internals.of_torch import is_compiled
from .undo import Patches


def _apply_model(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    # A block that is being traced can leave no note itself.
    if not torch.compiler.is_compiling() and is_compiled(model.diffusion_model):
        note_stock("blocks", "the model runs under torch.compile")
    return original(model, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(comfy.model_base.BaseModel, APPLY_MODEL, _apply_model)
