"""A language model's output layer, which ComfyUI multiplies without calling it, and so dequantizes for each token."""

from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.text_encoders.llama
from torch import Tensor

from .linear import direct_linear
from .undo import Patches


def _logits(calls_head: bool, original: Callable[..., Tensor], owner: Any, x: Tensor, *args: Any, **kw: Any) -> Tensor:
    """Where `calls_head`, a separate output layer is called like any other, and so is patched already."""
    head = getattr(owner.model, "lm_head", None)
    layer = owner.model.embed_tokens if head is None else head
    multiplied = (head is None or not calls_head) and getattr(layer, "comfy_cast_weights", False)
    plain = multiplied and layer.bias is None and not args and not kw
    result = direct_linear(layer, x[:, -1:]) if plain else None
    return original(owner, x, *args, **kw) if result is None else result


def install(patches: Patches) -> None:
    patches.wrap(comfy.text_encoders.llama.BaseGenerate, "logits", partial(_logits, False))
    patches.wrap(comfy.text_encoders.llama.BaseQwen3, "logits", partial(_logits, True))
