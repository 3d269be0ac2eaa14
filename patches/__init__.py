"""What the pack changes in ComfyUI. Each part is installed, left out or undone alone."""

import importlib
import logging
import sys
from collections.abc import Callable
from functools import partial

from ..dispatch import backend
from ..internals import fit
from ..internals.fit import left_out as left_out
from ..internals.of_kitchen import REGISTRY
from ..internals.of_torch import COMPILED_MODULES, CONVOLUTIONS, HOOK_TABLES, MODULE_STATE
from ..selftest import service, toolchain
from .undo import Patches

log = logging.getLogger("comfyui_amd_kernels")

# Each has an `install(patches: Patches)`, and is imported only inside ComfyUI.
MODULES = (
    "runs", "rope", "linear", "lora", "logits", "selftest", "attention", "fusion", "input_act", "conv", "upscale",
    "prompts",
)  # fmt: skip

_installed: dict[str, Patches] = {}


def install() -> None:
    parts = _parts() if "comfy.model_management" in sys.modules else {}
    wanted = {name: part for name, part in parts.items() if name not in _installed}
    fit.probe_names()
    if backend.is_registered() and not wanted:
        return
    ops = backend.register()
    service.start()
    patched = [name for name, part in wanted.items() if _install(name, part)]
    active = f"{len(ops)} comfy-kitchen ops" + (f" and patching ComfyUI ({', '.join(patched)})" if patched else "")
    if trouble := toolchain.known_trouble():
        log.warning("AMD Kernels: serving %s, but without our kernels. %s %s", active, *trouble)
    else:
        log.info("AMD Kernels: serving %s, with Triton %s", active, sys.modules["triton"].__version__)


def uninstall() -> None:
    while _installed:
        _installed.popitem()[1].close()
    service.stop()
    backend.unregister()
    fit.forget()


def _parts() -> dict[str, Callable[[Patches], None]]:
    from .. import models  # which imports this package
    from ..internals.of_comfyui import DYNAMIC_VRAM

    borrowing = (MODULE_STATE, DYNAMIC_VRAM)
    needs = {
        "rope": (REGISTRY,),
        "linear": (REGISTRY, *borrowing),
        "lora": borrowing,
        "logits": (REGISTRY, *borrowing),
        "input_act": (REGISTRY, HOOK_TABLES, *borrowing),
        "attention": (MODULE_STATE, COMPILED_MODULES),
        "conv": (CONVOLUTIONS,),
    }

    def install_module(name: str, patches: Patches) -> None:
        fit.require(*needs.get(name, ()))
        # By name, so that a patch whose imports have moved fails alone.
        importlib.import_module(f".{name}", __name__).install(patches)

    parts = {name: partial(install_module, name) for name in MODULES}
    return {**parts, **{file: partial(models.install, file) for file in models.FILES}}


def _install(name: str, part: Callable[[Patches], None]) -> bool:
    patches = _installed[name] = Patches()
    try:
        part(patches)
    except Exception as error:  # a ComfyUI that has changed what we patch loses that part alone
        patches.close()
        changed = f"it does not fit this ComfyUI ({type(error).__name__}: {error})"
        fit.leave_out(name, str(error) if isinstance(error, fit.Misfit) else changed)
        return False
    return True
