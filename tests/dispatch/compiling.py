"""Real compiles for a card that is not there. Run as: compiling.py SCENE ARCH. Its last line is what happened."""

import json
import runpy
import sys
from pathlib import Path

import torch
import triton

runpy.run_path(str(Path(__file__).resolve().parents[2] / "__init__.py"))["load_package"]()

from comfyui_amd_kernels.children import compilers  # noqa: E402
from comfyui_amd_kernels.children.compiler import stand_in_driver  # noqa: E402
from comfyui_amd_kernels.dispatch.candidates import bind  # noqa: E402
from comfyui_amd_kernels.dispatch.table import OPS  # noqa: E402
from comfyui_amd_kernels.kernels.gpu import Gpu  # noqa: E402
from comfyui_amd_kernels.kernels.plan import Declined  # noqa: E402
from comfyui_amd_kernels.ops.sample import Sample  # noqa: E402
from comfyui_amd_kernels.selftest.task import Task  # noqa: E402

gpu = Gpu.named(torch.device("meta"), sys.argv[2])
stand_in_driver(gpu)
cache_hits = []
triton.knobs.compilation.listener = lambda cache_hit, **details: cache_hits.append(cache_hit)


def outcome(name, case=0):
    try:
        bind(OPS[name], "triton", gpu, OPS[name].cases[case].build(Sample("meta", torch.float16)))
    except Declined as refusal:
        return str(refusal)
    return "ours"


def in_children():
    tasks = [
        Task(OPS[name], torch.float16) for name in ("dequantize_per_tensor_fp8", "quantize_int8_rowwise", "fp8_linear")
    ]
    launches = [launch for task in tasks for launch in task.launches(gpu, "triton", task.checks()[:1])]
    compilers.FEWEST_BINARIES, compilers._most = 1, lambda: 3  # each meets the shared helpers in another order
    compilers.precompile(launches)
    compilers.close()
    compilers.precompile(launches)
    started_again = len(compilers._pool)
    for launch in launches:
        launch.compile()
    return {"started again": started_again}


def unlisted():
    return {"rope": outcome("apply_rope1"), "gemm": outcome("int8_linear", 1)}


def failed_load():
    def load(*arguments):
        loads.append(arguments)
        if len(loads) == 1:
            raise RuntimeError("Triton Error [HIP]: Code: 2, Message: out of memory")
        return "module", "function", 0, 0, 1024

    utils, loads = triton.runtime.driver.active.utils, []
    utils.load_binary, triton.runtime.driver.active.launcher_cls = load, lambda *_: print
    outcomes = [outcome("apply_rope1") for _ in range(2)]
    task = Task(OPS["apply_rope1"], torch.float16)
    (launch,) = task.launches(gpu, "triton", task.checks()[:1])
    return {"outcomes": outcomes, "function": launch.build().function}


print(json.dumps(globals()[sys.argv[1]]() | {"cache hits": cache_hits}))
