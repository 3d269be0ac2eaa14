"""Compiling a launch of the table for an AMD card that is not there.

Under a stand-in driver, a launch planned on the meta device compiles to exactly the binary that the card would get.
"""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
import triton

from ..children import serving
from ..children.compiler import stand_in_driver
from ..dispatch.candidates import plan_of
from ..dispatch.table import OPS
from ..kernels.gpu import Gpu
from ..kernels.plan import Launch
from ..ops.op import Call
from ..ops.sample import Sample
from .compile_assembly import describe

_NARROW_DOT = re.compile(r"tt\.dot .* : tensor<[\dx]+x(?!f32)[a-z]\w+> \*")


def stand_in(arch: str) -> Gpu:
    """From here on, this process compiles for `arch` and can launch nothing."""
    gpu = Gpu.named(torch.device("meta"), arch)
    stand_in_driver(gpu)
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


def described(compiled: Any) -> serving.Reply:
    dot = bool(_NARROW_DOT.search(compiled.asm["ttir"]))
    return describe(compiled.asm["amdgcn"]) | {"lds": compiled.metadata.shared, "dot": dot}


def serve_compiler(compile: Callable[..., serving.Reply]) -> None:
    """`compile` takes the stand-in GPU and the rest of a job."""

    def answer(arch: str, cache: str, **job: Any) -> serving.Reply:
        triton.knobs.cache.dir = cache
        try:
            return compile(stand_in(arch), **job)
        except Exception as error:  # Triton's errors have no common base
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            return {"raised": f"{type(cause).__name__}: {(str(cause).strip().splitlines() or [''])[-1][:200]}"}

    serving.serve(answer)


def _compile(gpu: Gpu, op: str, case: int, dtype: str, plan: str, launch: int) -> serving.Reply:
    chosen = plan_of(OPS[op], plan, gpu, call_of(op, case, dtype)).launches[launch]
    chosen.compile()
    return described(chosen.compiled)


def serve() -> None:
    serve_compiler(_compile)
