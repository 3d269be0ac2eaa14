"""Which setting holds while an upscale model runs. Its layers are torch's own, so they are watched for."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import comfy.utils
from spandrel import ImageModelDescriptor

from .context import holding
from .conv.direct import watched
from .runs import KEY, begin_run
from .undo import Patches

_tiling: ContextVar[bool] = ContextVar("amd_kernels_tiling", default=False)


def _tile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with holding(_tiling, True):
        return original(*args, **kwargs)


def _upscale(original: Callable[..., Any], upscaler: Any, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI calls it tile by tile. A pack that uses spandrel in its own way is left alone, unless our node asks."""
    binding = getattr(upscaler, KEY, None)
    if binding is None and not _tiling.get():
        return original(upscaler, *args, **kwargs)
    with begin_run(binding):
        return watched(original, upscaler, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(comfy.utils, "tiled_scale", _tile)
    patches.wrap(ImageModelDescriptor, "__call__", _upscale)
