"""Which setting holds in a VAE's encode or decode."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import comfy.sd

from ..context import holding
from ..runs import KEY, Binding, begin_run
from ..undo import Patches

# The memory estimates that the current run has asked for.
estimates: ContextVar[list[float] | None] = ContextVar("amd_kernels_estimates", default=None)


def bind_vae(vae: Any, binding: Binding) -> Any:
    """A copy of the VAE that shares its weights, and encodes and decodes under the binding."""
    vae = copy.copy(vae)
    setattr(vae, KEY, binding)
    return vae


def _run(original: Callable[..., Any], vae: Any, *args: Any, **kwargs: Any) -> Any:
    with begin_run(getattr(vae, KEY, None)), holding(estimates, []):
        return original(vae, *args, **kwargs)


def install(patches: Patches) -> None:
    for name in ("encode", "decode", "encode_tiled", "decode_tiled"):
        patches.wrap(comfy.sd.VAE, name, _run)
