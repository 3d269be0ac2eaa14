"""The `compile` command on kernels that each break one of its rules. Run as a script; its children import it too."""

import runpy
import sys
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "__init__.py"))["load_package"]()

import triton
import triton.language as tl

from comfyui_amd_kernels.cli import compile, compile_worker
from comfyui_amd_kernels.cli import main as cli
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.kernels.plan import Launch, Plan
from comfyui_amd_kernels.ops.op import Case, Op

serve = compile_worker.serve


@triton.jit
def product_kernel(x_ptr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    acc = tl.zeros((M, N), tl.float32)
    for step in range(STEPS):
        a = tl.load(x_ptr + m * 8192 + step * K + k[None, :])
        acc = tl.dot(a, tl.load(x_ptr + n * 8192 + step * K + k[:, None]), acc)
    tl.store(x_ptr + m * N + n, acc)


@triton.jit
def faulty_kernel(x_ptr, FAULT: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, 64))
    if FAULT == "source":
        x = tl.reshape(x, (3, 5))
    elif FAULT == "scalar":
        square = tl.broadcast_to(x[:, None], (64, 64)).to(tl.float64)
        x = tl.sum(tl.dot(square, square, out_dtype=tl.float64), 0).to(tl.float16)
    elif FAULT == "ptx":
        x = tl.inline_asm_elementwise("mov.b16 $0, $1;", "=h,h", [x], tl.float16, True, 1)
    tl.store(x_ptr + tl.arange(0, 64), x)


class ExamplePlan(Plan):
    def __init__(self, gpu, problem):
        x, kernel, values = problem
        self.launches = [Launch(gpu, kernel, 1, (x,), **values)]


def _add(name, kernel, warps=4, **values):
    def problem(x):
        return x, kernel, values | {"warps": warps}

    case = Case("only", lambda sample: {"x": sample.normal(1024, 8192)})
    OPS[name] = Op(name, "examples", problem, {"triton": ExamplePlan}, (case,))


_add("sound", product_kernel, M=64, N=64, K=32, STEPS=64)
_add("source", faulty_kernel, FAULT="source")
_add("ptx", faulty_kernel, FAULT="ptx")
_add("scalar", faulty_kernel, FAULT="scalar")
_add("lds", product_kernel, warps=16, stages=2, M=128, N=128, K=256, STEPS=2)
_add("spills", product_kernel, warps=1, M=128, N=64, K=16, STEPS=64)

if __name__ == "__main__":
    compile.WORKER = Path(__file__).stem
    sys.exit(cli.main(["compile", *sys.argv[1:]]))
