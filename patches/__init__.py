"""The only code that touches ComfyUI's internals."""

import importlib
import logging
import sys

import torch

from ..dispatch import backend
from ..dispatch.candidates import triton_fault
from ..selftest import service
from .undo import Patches

log = logging.getLogger("comfyui_amd_kernels")

# Each has an `install(patches: Patches)`, and is imported only inside ComfyUI.
MODULES = ("runs", "rope", "linear", "logits", "selftest", "attention", "fusion", ".models.qwen3", "conv")

_installed: dict[str, Patches] = {}


def install() -> None:
    wanted = [name for name in MODULES if name not in _installed and "comfy.model_management" in sys.modules]
    if backend.is_registered() and not wanted:
        return
    ops = backend.register()
    service.start()
    patched = [name for name in wanted if _install(name)]
    active = f"{len(ops)} comfy-kitchen ops" + (f" and patching ComfyUI ({', '.join(patched)})" if patched else "")
    if fault := triton_fault():
        log.warning("AMD Kernels: serving %s, but without our kernels: %s. Install %s.", active, fault, _triton_build())
    else:
        log.info("AMD Kernels: serving %s, with Triton %s", active, sys.modules["triton"].__version__)


def uninstall() -> None:
    while _installed:
        _installed.popitem()[1].close()
    service.stop()
    backend.unregister()


def _install(name: str) -> bool:
    patches = _installed[name] = Patches()
    try:
        importlib.import_module(f".{name}", __name__).install(patches)
    except (ImportError, AttributeError) as error:  # a ComfyUI that has moved what we patch loses that part alone
        patches.close()
        log.warning("AMD Kernels: the %s patch does not fit this ComfyUI, and is left out (%s)", name, error)
        return False
    return True


def _triton_build() -> str:
    if sys.platform == "win32":
        return "the triton-windows release that matches your torch"
    return "the Triton that matches your torch, from the same package index as torch" + (
        " (a ROCm build: triton-rocm or pytorch-triton-rocm)" if torch.version.hip else ""
    )
