"""ComfyUI's side of the self-test: its user directory, progress bar, cancel button, queue and GPU memory."""

import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_base
import comfy.model_management
import comfy.ops
import folder_paths
import torch
from comfy.ldm.modules import attention
from comfy_execution.utils import get_executing_context

from ..dispatch.scope import Setting, current_scope
from ..dispatch.store import FOLDER, INTERPRETER, keep_in
from ..internals.of_comfyui import convolves_in_kitchen
from ..kernels.gpu import Gpu, gpu_of
from ..ops import peers
from ..selftest import room, service
from ..selftest.host import Host
from ..selftest.peers import of_this_process
from ..selftest.schedule import Progress
from ..selftest.task import Task
from . import needs, records
from .context import holding
from .runs import KEY
from .undo import Patches

_for_inference: dict[torch.device, float] = {}  # the bytes that the last load left free for its run
_needs: WeakKeyDictionary[Any, tuple[object, list[Task]]] = WeakKeyDictionary()  # by patcher
_making_room: ContextVar[bool] = ContextVar("amd_kernels_making_room", default=False)
_unload_is_ours = threading.Event()


def host_facts() -> dict[str, str]:
    """For `selftest.report.report`. A flag's value is left out: it may be a path or an address."""
    flags = [argument.partition("=")[0] for argument in sys.argv[1:] if argument.startswith("--")]
    return {"ComfyUI": getattr(sys.modules.get("comfyui_version"), "__version__", "unknown"), "flags": " ".join(flags)}


def running_server() -> Any:
    """None in a script that only imports ComfyUI."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _has_prompts() -> bool:
    queue = getattr(running_server(), "prompt_queue", None)
    return bool(queue and queue.get_tasks_remaining())


def _busy() -> bool:
    """A server that does not listen yet is still importing other packs."""
    server = running_server()
    return _has_prompts() or bool(server and not hasattr(server, "address"))


def _new_progress() -> Progress:
    """The page shows the wait on the node. ComfyUI's own bar there would read as the sampler's steps."""
    node = getattr(get_executing_context(), "node_id", None)

    def show(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        for testing in service.status()["testing"][:1]:
            _show_wait({"node": node, "op": testing["op"], "ops": testing["ops"]})

    return show


def _show_wait(testing: dict[str, Any] | None = None) -> None:
    if (record := records.current.get()) and record.testing != testing:
        record.testing, record.has_waited = testing, True
        running_server().send_sync("amd_kernels.testing", {"prompt_id": record.id, "testing": testing})


def _unload() -> None:
    """On the thread that runs prompts, so that none is running. A model that runs on the CPU would stay loaded."""
    loaded = filter(None, comfy.model_management.loaded_models())
    if (server := running_server()) and any(_card(each.load_device) for each in loaded):
        _unload_is_ours.set()
        server.prompt_queue.set_flag("unload_models", True)


def _unload_all(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A quantized weight that is moved outside inference mode may not load again."""
    with torch.inference_mode() if _unload_is_ours.is_set() else nullcontext():
        _unload_is_ours.clear()
        return original(*args, **kwargs)


def _dynamic_models(gpu: Gpu, in_use: bool) -> list[Any]:
    loaded = filter(None, comfy.model_management.loaded_models(only_currently_used=in_use))
    return [each for each in loaded if each.load_device == gpu.device and each.is_dynamic()]


def _promised(gpu: Gpu) -> float:
    """Under dynamic VRAM a model's weights arrive as it runs, so their memory still looks free."""
    arriving = sum(each.model_size() - each.loaded_size() for each in _dynamic_models(gpu, in_use=True))
    return _for_inference.get(gpu.device, 0) + arriving


def _held(gpu: Gpu) -> float:
    return sum(each.loaded_size() for each in _dynamic_models(gpu, in_use=False))


def _prompt() -> object:
    return getattr(get_executing_context(), "prompt_id", None) or object()


def _card(device: Any) -> Gpu | None:
    gpu = gpu_of(torch.device(device))
    return gpu if gpu and gpu.arch != INTERPRETER else None


def _usual_tasks() -> dict[Gpu, list[Task]]:
    gpu = _card(comfy.model_management.get_torch_device())
    return {gpu: needs.usual_tasks(gpu)} if gpu else {}


def _peers() -> peers.Peers:
    name = getattr(attention.optimized_attention, "__name__", "")
    return of_this_process(
        attention=name if name in peers.TIMED_ATTENTION else peers.SDPA,
        comfyui=str(Path(comfy.ops.__file__).parents[1]),
        miopen=bool(torch.version.hip) and torch.backends.cudnn.enabled,
        kitchen_conv=bool(torch.version.hip) and convolves_in_kitchen(),
    )


def _needed_now(patcher: Any, gpu: Gpu, setting: Setting) -> list[Task]:
    key = gpu, setting, patcher.patches_uuid
    if patcher not in _needs or _needs[patcher][0] != key:
        _needs[patcher] = key, needs.tasks_of(patcher, gpu, setting)
    return _needs[patcher][1]


def _make_room(gpu: Gpu) -> None:
    with holding(_making_room, True):
        comfy.model_management.free_memory(room.MEMORY * 1.25, gpu.device)


def _test_ahead(patcher: Any, for_inference: float) -> None:
    """A loaded model can leave no room for a test. The start of a run is a safe time to make some."""
    binding = patcher.get_attachment(KEY)
    setting = (binding or current_scope()).setting
    if current_scope().verdicts or not (setting.enabled and (gpu := _card(patcher.load_device))):
        return
    if not (tasks := _needed_now(patcher, gpu, setting)):
        return
    # A text encoder that leaves room tests an op when it meets it, and passes the child on to the next model.
    if getattr(patcher, "is_clip", False):
        after_it = patcher.model_size() - patcher.loaded_size() + for_inference
        if not service.lacks_verdicts(gpu, tasks) or room.has_room(gpu, after_it):
            # What it has not met by its next load, as in its vision tower, is not worth a child and an unloading.
            _needs[patcher] = _needs[patcher][0], []
            return
    is_sampling = isinstance(patcher.model, comfy.model_base.BaseModel)
    service.test_before_load(gpu, tasks, partial(_make_room, gpu), needs.decoder_tasks if is_sampling else None)


def _load_models(
    original: Callable[..., Any], models: Any, memory_required: float = 0, *args: Any, **kwargs: Any
) -> Any:
    host, models = comfy.model_management, list(models)
    for_inference = max(host.minimum_inference_memory(), memory_required + host.extra_reserved_memory())
    for patcher in models:
        with suppress(Exception):  # other packs bring their own patchers and layers; their ops are tested on first use
            _for_inference[torch.device(patcher.load_device)] = for_inference
            _test_ahead(patcher, for_inference)
    with service.loading():
        return original(models, memory_required, *args, **kwargs)


def _free_memory(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some nodes ask for memory in this way alone. The child gives its own back before any model does."""
    if not _making_room.get():
        service.clear_the_gpu()
    return original(*args, **kwargs)


def install(patches: Patches) -> None:
    keep_in(Path(folder_paths.get_user_directory(), FOLDER))
    patches.callback(keep_in, None)
    peers.current = _peers()
    patches.wrap(comfy.model_management, "load_models_gpu", _load_models)
    patches.wrap(comfy.model_management, "free_memory", _free_memory)
    patches.wrap(comfy.model_management, "unload_all_models", _unload_all)
    patches.callback(service.set_host, Host())
    check_cancel = comfy.model_management.throw_exception_if_processing_interrupted
    usual_tasks = _usual_tasks if running_server() else None
    service.set_host(
        Host(_new_progress, _busy, _promised, _held, _prompt, check_cancel, usual_tasks, _show_wait, _unload)
    )
