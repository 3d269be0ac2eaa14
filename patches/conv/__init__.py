"""ComfyUI's convolutions, a VAE's runs, and the memory that a VAE asks for."""

from ..undo import Patches


def install(patches: Patches) -> None:
    from . import layers, memory, vae  # not above: the node must load even if these do not fit this ComfyUI

    for module in (layers, vae, memory):
        module.install(patches)
