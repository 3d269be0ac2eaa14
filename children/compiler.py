"""A child that compiles launches into Triton's cache. It never touches the GPU."""

import base64
import io
import pickle
import pkgutil
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..kernels.gpu import Gpu
from ..kernels.language import triton
from ..kernels.plan import Launch
from . import serving
from .blame import summary, trouble_in


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.JITFunction):
            return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__qualname__}",)
        return NotImplemented


def packed(launch: Launch) -> str:
    """As the child takes it, for one that has not been compiled."""
    _Pickler(buffer := io.BytesIO()).dump(launch)
    return base64.b64encode(buffer.getvalue()).decode()


def stand_in_driver(gpu: Gpu) -> None:
    """From here on, this process compiles exactly the binaries that the card would get, and can launch nothing."""
    from triton.backends.compiler import GPUTarget

    if gpu.amd:
        target = GPUTarget("hip", gpu.arch, gpu.tuning.lanes)
    else:
        target = GPUTarget("cuda", int(gpu.arch.removeprefix("sm_")), gpu.tuning.lanes)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu.arch,  # Triton keeps its binaries by this
        get_current_stream=lambda device: 0,
        launcher_cls=lambda *args: None,
        # No limit on LDS here, so that a binary over the real one can still be described.
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**31},
            load_binary=lambda *args: (None, 1, 0, 0, 1024),
        ),
    )
    triton.runtime.driver.set_active(driver)


def _build_launcher(gpu: Gpu, compiled: Any) -> None:
    """Up to Triton 3.6 each kernel has one in C, which takes as long to compile as a small kernel."""
    with suppress(Exception):  # the server's own try says why
        launcher = "amd.driver:HIPLauncher" if gpu.amd else "nvidia.driver:CudaLauncher"
        pkgutil.resolve_name(f"triton.backends.{launcher}")(compiled.src, compiled.metadata)


def _answer(launch: str, cache: str, step: str) -> serving.Reply:
    """The `step` "build" is followed by "finish", or by "discard" for a binary that the compiler complained of."""
    triton.knobs.cache.dir = cache
    try:
        unpacked: Launch = pickle.loads(base64.b64decode(launch))
        stand_in_driver(unpacked.gpu)
        compiled = unpacked.build()
        if step == "finish":
            _build_launcher(unpacked.gpu, compiled)
        elif step == "discard":
            shutil.rmtree(Path(next(iter(compiled.metadata_group.values()))).parent)
    except Exception as error:  # Triton's errors have no common base
        return {"raised": summary(error), "trouble": trouble_in(error)}
    return {}


def serve() -> None:
    serving.serve(_answer)
