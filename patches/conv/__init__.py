"""ComfyUI's convolutions, the runs of VAEs and upscale models, and the memory that a VAE asks for."""

from ..undo import Patches


def install(patches: Patches) -> None:
    from . import direct, layers, memory, vae  # not above: the nodes must load even if these do not fit

    for module in (layers, direct, vae, memory):
        module.install(patches)
