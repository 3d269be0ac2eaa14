"""Which setting holds in a VAE's encode or decode."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import comfy.sd
from torch import nn

from ...internals.of_torch import is_compiled
from ...models import name_of
from ..context import holding
from ..runs import KEY, begin_run
from ..undo import Patches
from .direct import watched

# The memory estimates that the current run has asked for.
estimates: ContextVar[list[float] | None] = ContextVar("amd_kernels_estimates", default=None)


def _has_compiled_part(network: nn.Module) -> bool:
    return any(map(is_compiled, (network, *network.children())))


def _run(original: Callable[..., Any], vae: Any, *args: Any, **kwargs: Any) -> Any:
    with begin_run(getattr(vae, KEY, None)), holding(estimates, []):
        network = getattr(vae, "first_stage_model", None)
        # The VAEs that we fuse have only ComfyUI's layers, and are spared the cost of watching for others.
        if isinstance(network, nn.Module) and not name_of(network) and not _has_compiled_part(network):
            return watched(original, vae, *args, **kwargs)
        return original(vae, *args, **kwargs)


def install(patches: Patches) -> None:
    for name in ("encode", "decode", "encode_tiled", "decode_tiled"):
        patches.wrap(comfy.sd.VAE, name, _run)
