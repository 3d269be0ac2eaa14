"""Compiling a launch of the table for an AMD card that is not there.

Under a stand-in driver, a launch planned on the meta device compiles to exactly the binary that the card would get.
"""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ..dispatch.candidates import plan_of
from ..dispatch.table import OPS
from ..kernels.gpu import Gpu
from ..kernels.plan import Launch
from ..ops.op import Call
from ..ops.sample import Sample
from ..selftest import worker
from .compile_assembly import describe

_NARROW_DOT = re.compile(r"tt\.dot .* : tensor<[\dx]+x(?!f32)[a-z]\w+> \*")


def stand_in(arch: str) -> Gpu:
    """From here on, this process compiles for `arch` and can launch nothing."""
    gpu = Gpu.named(torch.device("meta"), arch)
    target = GPUTarget("hip", gpu.arch, gpu.tuning.lanes)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu.arch,  # Triton keeps its binaries by this
        get_current_stream=lambda device: 0,
        launcher_cls=lambda *args: None,
        # No limit on LDS here, so that a binary over the real one is still described.
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**31},
            load_binary=lambda *args: (None, 1, 0, 0, 1024),
        ),
    )
    triton.runtime.driver.set_active(driver)
    return gpu


class _Uncompiled(Exception):
    pass


def binary_of(launch: Launch) -> Hashable:
    """Equal for launches that share a binary, and None for one with nothing to do. Compiles nothing."""

    def interrupt(key: str, **details: Any) -> None:
        raise _Uncompiled(key)

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = interrupt
        try:
            launch.compile()
        except _Uncompiled as key:
            return launch.kernel.__name__, str(key)
    return None


@lru_cache(maxsize=1)
def call_of(op: str, case: int, dtype: str) -> Call:
    return OPS[op].cases[case].build(Sample("meta", getattr(torch, dtype)))


def described(compiled: Any) -> worker.Reply:
    dot = bool(_NARROW_DOT.search(compiled.asm["ttir"]))
    return describe(compiled.asm["amdgcn"]) | {"lds": compiled.metadata.shared, "dot": dot}


def serve_compiler(compile: Callable[..., worker.Reply]) -> None:
    """`compile` takes the stand-in GPU and the rest of a job."""

    def answer(arch: str, cache: str, **job: Any) -> worker.Reply:
        triton.knobs.cache.dir = cache
        try:
            return compile(stand_in(arch), **job)
        except Exception as error:  # Triton's errors have no common base
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            return {"raised": f"{type(cause).__name__}: {(str(cause).strip().splitlines() or [''])[-1][:200]}"}

    worker.serve(answer)


def _compile(gpu: Gpu, op: str, case: int, dtype: str, plan: str, launch: int) -> worker.Reply:
    chosen = plan_of(OPS[op], plan, gpu, call_of(op, case, dtype)).launches[launch]
    chosen.compile()
    return described(chosen.compiled)


def serve() -> None:
    serve_compiler(_compile)
