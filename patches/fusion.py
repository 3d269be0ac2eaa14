"""Krea2's and Flux's blocks, restated in a few passes over the activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.model_base
import torch

from ..dispatch.scope import current_scope
from ..fusion.guard import forward, note_stock
from ..kernels.gpu import gpu_of
from ..models import flux, krea2
from .origin import is_compiled
from .undo import Patches


def _apply_model(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    # A block that is being traced can leave no note itself.
    if not torch.compiler.is_compiling() and is_compiled(model):
        note_stock("blocks", "the model runs under torch.compile")
    return original(model, *args, **kwargs)


def _krea2_conditions(original: Callable[..., Any], model: Any, **kwargs: Any) -> Any:
    """Krea2's prompt takes 120 KB a token, which stock copies on the CPU and then uploads, in every step."""
    prompt, device, setting = kwargs.get("cross_attn"), kwargs.get("device"), current_scope().setting
    fusing = setting.enabled and setting.kernel_for("fusion") != "eager"
    if fusing and type(prompt) is torch.Tensor and isinstance(device, torch.device) and gpu_of(device):
        kwargs["cross_attn"] = prompt.to(device).to(model.get_dtype_inference())
    return original(model, **kwargs)


def install(patches: Patches) -> None:
    for recipe in (krea2.BLOCK, flux.DOUBLE_BLOCK, flux.SINGLE_BLOCK):
        patches.wrap(recipe.block, "forward", partial(forward, recipe))
    patches.wrap(comfy.model_base.BaseModel, "_apply_model", _apply_model)
    patches.wrap(comfy.model_base.Krea2, "extra_conds", _krea2_conditions)
