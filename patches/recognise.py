"""What a loaded model is, in words for the user."""

from typing import Any

import torch

from ..models import name_of
from . import gguf


def _formats(module: torch.nn.Module) -> str:
    found = {name for layer in module.modules() if (name := getattr(layer, "quant_format", None))}
    found |= {name for layer in filter(gguf.is_gguf, module.modules()) if (name := gguf.type_of(layer.weight))}
    return ", ".join(sorted(found)) or "not quantized"


def describe_model(model: Any) -> str:
    name = name_of(model.model) or f"Other: {type(model.model).__name__}"
    return f"{name} ({_formats(model.model)})"


def describe_clip(clip: Any) -> str:
    encoder = clip.cond_stage_model
    return f"{getattr(encoder, 'clip_name', None) or type(encoder).__name__.rstrip('_')} ({_formats(encoder)})"


def describe_vae(vae: Any) -> str:
    if vae.first_stage_model is None:
        return "No VAE"
    return name_of(vae.first_stage_model) or type(vae.first_stage_model).__name__


def describe_upscaler(upscaler: Any) -> str:
    """Other packs hand on upscale models that are not spandrel's."""
    return getattr(getattr(upscaler, "architecture", None), "name", None) or type(upscaler).__name__
