"""ComfyUI's side of the self-test: its user directory, progress bar, cancel button, queue and GPU memory."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.utils
import folder_paths
import torch

from ..dispatch.scope import current_scope
from ..dispatch.store import FOLDER, INTERPRETER, keep_in
from ..kernels.gpu import Gpu, gpu_of
from ..selftest import service
from ..selftest.needs import LINEARS, diffusion_ops
from ..selftest.supervisor import MEMORY, Task, Tick
from .undo import Patches


def host_facts() -> dict[str, str]:
    """For `selftest.report.report`. A flag's value is left out: it may be a path or an address."""
    flags = [argument.partition("=")[0] for argument in sys.argv[1:] if argument.startswith("--")]
    return {"ComfyUI": getattr(sys.modules.get("comfyui_version"), "__version__", "unknown"), "flags": " ".join(flags)}


def running_server() -> Any:
    """None in a script that only imports ComfyUI."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _busy() -> bool:
    queue = getattr(running_server(), "prompt_queue", None)
    return bool(queue and queue.get_tasks_remaining())


def _new_tick() -> Tick:
    bar = comfy.utils.ProgressBar(1) if _busy() else None  # outside a prompt, it has no node to show on

    def tick(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if bar:
            bar.update_absolute(done, total)

    return tick


def _needs_testing_first(patcher: Any) -> list[tuple[Gpu, Task]]:
    """What a diffusion model will call, if once it is loaded there may be no room to test that."""
    model, gpu = getattr(patcher, "model", None), gpu_of(torch.device(patcher.load_device))
    if not gpu or gpu.arch == INTERPRETER or not isinstance(model, comfy.model_base.BaseModel):
        return []
    to_load = patcher.model_size() - patcher.loaded_size()
    if to_load <= 0 or comfy.model_management.get_free_memory(gpu.device) - to_load > 2 * MEMORY:
        return []
    layers = [layer for layer in model.modules() if getattr(layer, "quant_format", None)]
    # Where the card multiplies a float format itself, ComfyUI never calls our linear for it.
    formats = {x.quant_format for x in layers if "fp" not in LINEARS.get(x.quant_format, "") or x._full_precision_mm}
    ops = diffusion_ops(formats, fused=isinstance(model, comfy.model_base.Flux | comfy.model_base.Krea2))
    setting = current_scope().setting
    return [(gpu, Task(op, model.get_dtype_inference())) for op in ops if setting.kernel_for(op.family) == "auto"]


def _load_models(original: Callable[..., Any], models: Any, *args: Any, **kwargs: Any) -> Any:
    """A loaded model can leave no room for a test. The start of a run is a safe time to make some."""
    scope, models = current_scope(), list(models)
    if not scope.verdicts and scope.setting.enabled and scope.setting.kernel == "auto":
        expected = []
        with suppress(AttributeError):  # other packs bring their own patchers and layers
            expected = [need for patcher in models for need in _needs_testing_first(patcher)]
        service.catch_up(lambda device: comfy.model_management.free_memory(MEMORY * 1.25, device), expected)
    return original(models, *args, **kwargs)


def install(patches: Patches) -> None:
    keep_in(Path(folder_paths.get_user_directory(), FOLDER))
    patches.callback(keep_in, None)
    service.set_host(service.Host(_new_tick, _busy))
    patches.callback(service.set_host, service.Host())
    patches.wrap(comfy.model_management, "load_models_gpu", _load_models)
